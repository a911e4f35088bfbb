"""Which GPUs lockstep opens, and what it leaves of the caller's state."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
from support.engines import skip_unless_present
from support.mock_driver import PASCAL, use_driver
from support.models import random
from support.processes import run_script
from support.sessions import LAYERS, session_on

import lockstep
from lockstep import OrtValue
from lockstep.runtime.cuda.driver import Driver
from lockstep.tools.engines import Engine
from lockstep.tools.runners.child import device_probe

# Like NVIDIA's, it counts no card before `cuInit`.
STUB_DRIVER = """
#include <stdlib.h>
int is_started;
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuInit(int flags) { is_started = *getenv("CUDA_VISIBLE_DEVICES"); return is_started ? 0 : 100; }
int cuDeviceGetCount(int *count) { if (is_started) *count = 1; return is_started ? 0 : 3; }
"""


@pytest.fixture
def driver(monkeypatch, tmp_path):
    return use_driver(monkeypatch, tmp_path, cards=[PASCAL, PASCAL])


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a library")
def test_asking_for_providers_does_not_start_the_driver(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=STUB_DRIVER, text=True, check=True)
    script = """
        import ctypes, os, lockstep
        for os.environ["CUDA_VISIBLE_DEVICES"] in ("", "0"):
            print(lockstep.get_device(), len(lockstep.get_available_providers()))
        print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "is_started").value)
    """
    printed = run_script(script, LD_LIBRARY_PATH=str(tmp_path)).stdout
    assert printed.splitlines() == ["CPU 1", "GPU 3", "0"]


def test_asking_a_running_driver_for_providers_makes_no_context(driver):
    assert lockstep.get_device() == "GPU"
    assert not driver.opened


@pytest.mark.skipif("EMULATE_GPU" in os.environ, reason="the child would have no GPU")
def test_cuda_works_in_a_child_forked_after_asking_for_providers(tmp_path):
    skip_unless_present("cuda")
    (path := tmp_path / "model.onnx").write_bytes(LAYERS)
    script = """
        import os, sys, numpy, lockstep
        assert lockstep.get_device() == "GPU"
        if not os.fork():
            session = lockstep.InferenceSession(sys.argv[1], providers=["CUDAExecutionProvider"])
            print(session.run(None, {"x": numpy.zeros((2, 64), "f")})[0].any(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(script, path).stdout == "False\n"


class Torch:
    """What matters of PyTorch: a tensor is exported only from the current device."""

    def __init__(self):
        self.current, self.cuda, torch = 0, types.SimpleNamespace(device=self._select), self

        class Tensor:
            def __init__(self, value):
                self._value, self.__dlpack_device__ = value, value.__dlpack_device__

            def __dlpack__(self, stream):
                if torch.current != self.__dlpack_device__()[1]:
                    raise BufferError("The tensor is not on the current device.")
                return self._value.__dlpack__(stream=stream)

        self.Tensor = Tensor

    @contextlib.contextmanager
    def _select(self, gpu):
        previous, self.current = self.current, gpu
        yield
        self.current = previous


@pytest.mark.parametrize("current", [None, 0, 1])
def test_tensors_on_the_second_gpu_leave_the_first_and_the_context_alone(
    driver, monkeypatch, current
):
    monkeypatch.setitem(sys.modules, "torch", torch := Torch())
    driver.thread.gpu = current
    session = session_on("cuda", LAYERS, device_id=1)
    x = OrtValue.ortvalue_from_numpy(random(4, 64), "cuda", 1)
    interface = x.__cuda_array_interface__ | {"stream": 77}
    array = types.SimpleNamespace(__cuda_array_interface__=interface)
    empty = types.SimpleNamespace(__cuda_array_interface__=interface | {"shape": (0, 64)})
    for feed in (x, torch.Tensor(x), array, empty):
        session.run(None, {"x": feed})
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", OrtValue.from_dlpack(feed))
        binding.bind_output("y", "cuda", 1)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].__dlpack_device__() == (2, 1)
    binding.bind_input("x", "cuda", 1, np.float32, (4, 64), x.data_ptr())
    del session, binding
    assert (driver.opened, driver.thread.gpu, torch.current) == ({1}, current, 0)


@pytest.fixture
def cache_switches(driver, monkeypatch):
    """Gets the value of the driver's variable at each of its starts."""
    seen, attempt = [], Driver.attempt

    def note_the_start(self, name, *arguments):
        if name == "cuInit":
            seen.append(os.environ.get("CUDA_CACHE_DISABLE"))
        return attempt(self, name, *arguments)

    monkeypatch.delenv("CUDA_CACHE_DISABLE", raising=False)
    # A real driver may have started in an earlier test.
    monkeypatch.setattr("lockstep.runtime.cuda.driver.load_driver", functools.cache(Driver))
    monkeypatch.setattr(Driver, "attempt", note_the_start)
    yield seen
    assert "CUDA_CACHE_DISABLE" not in os.environ


@pytest.mark.parametrize("is_off", ["1", ""])
def test_the_drivers_cache_is_off_with_ours_in_commands_too(is_off, cache_switches, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_NO_CACHE", is_off)
    Engine("cuda").new_device()
    device_probe.driver(lambda facts: None)
    assert cache_switches == [is_off or None] * 2


@pytest.mark.parametrize("as_bytes", [True, False])
def test_a_model_from_memory_starts_the_driver_without_its_cache(
    as_bytes, cache_switches, tmp_path
):
    (path := tmp_path / "model.onnx").write_bytes(LAYERS)
    lockstep.InferenceSession(LAYERS if as_bytes else path, providers=["CUDAExecutionProvider"])
    assert cache_switches == ["1" if as_bytes else None]
