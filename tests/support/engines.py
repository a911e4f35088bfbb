"""Runs a model on lockstep's devices and on onnxruntime, and compares the results."""

import os

import numpy as np
import onnxruntime
import pytest

import lockstep
from lockstep.models.runner import open_compiled, open_reference
from lockstep.program.target import Options
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.processor import runnable_targets

DEVICES = ["reference", "cpu", "cuda"]

if os.environ.get("EMULATE_GPU"):
    import emulation

    emulation.install()


def skip_unless_present(device):
    if (
        device.startswith("cuda")
        and "CUDAExecutionProvider" not in lockstep.get_available_providers()
    ):
        pytest.skip("there is no GPU")


def new_device(device):
    """`cuda-generic` is the GPU without its tensor-core kernels."""
    return CpuDevice(2) if device == "cpu" else CudaDevice(tensor_cores=device == "cuda")


def open_model(model, device, **settings):
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    if device == "reference":
        return open_reference(source)
    return open_compiled(source, new_device(device), Options(**settings))


def run(model, feed, device, **settings):
    return open_model(model, device, **settings).run(feed)


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)


def assert_equal(actual, expected):
    assert_same(actual, expected, 0, 0)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Equal types and shapes; floats within the tolerances, everything else exactly."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, rtol, atol)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol, atol)
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(expected)
        expected = expected.astype(object) if expected.dtype.kind == "U" else expected
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            wide = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def assert_matches_onnxruntime(model, feeds, device, rtol=1e-4, atol=1e-5, **settings):
    """Runs one feed, or each of a list, through one loaded model, which it returns."""
    runner = open_model(model, device, **settings)
    for feed in feeds if isinstance(feeds, list) else [feeds]:
        assert_same(runner.run(feed), run_onnxruntime(model, feed), rtol, atol)
    return runner


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def vector_widths():
    """The best target for each width of vector that this processor has."""
    targets = reversed(runnable_targets().values())
    return list({target.vector_bytes: target.name for target in targets}.values())[::-1]
