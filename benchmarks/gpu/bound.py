"""Runs a session of lockstep or onnxruntime with its inputs and outputs on the GPU."""

import functools

import numpy as np
import onnxruntime

import lockstep

CUDA = "CUDAExecutionProvider"
# The provider's options for each mode, and the precision that the peer runs in beside it.
MODES = {
    "fp16": ({"precision": "fp16"}, "fp16"),
    "tf32": ({"precision": "tf32"}, "tf32"),
    "bf16": ({"precision": "bf16"}, "bf16"),
    "fp32": ({}, "fp32"),
    "generic": ({"use_tensor_cores": "0"}, "fp32"),
}


def open_session(model, mode):
    return lockstep.InferenceSession(model, providers=[(CUDA, MODES[mode][0])])


@functools.cache
def _load_peer():
    if CUDA not in onnxruntime.get_available_providers():
        raise RuntimeError("This onnxruntime has no CUDA provider. Install onnxruntime-gpu.")
    onnxruntime.preload_dlls()


def open_peer(model, **provider_options):
    """A session of onnxruntime-gpu."""
    _load_peer()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Idle threads that spin would rob whichever engine is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model, options, [(CUDA, provider_options)], enable_fallback=False
    )
    if session.get_providers()[0] != CUDA:
        raise RuntimeError("onnxruntime-gpu could not load its CUDA provider.")
    return session


def nodes_on_the_cpu(session):
    """The operators that a session from `open_peer` does not run on the GPU."""
    parts = session.get_provider_graph_assignment_info()
    return {node.op_type for part in parts if part.ep_name != CUDA for node in part.get_nodes()}


class Bound:
    """A session with its inputs and outputs on the GPU. The outputs are shaped like `examples`."""

    def __init__(self, package, session, feed, examples):
        self._session, self._binding = session, session.io_binding()
        # What the timed runs do not write must not pass for a result.
        blanks = [np.full_like(x, np.nan if x.dtype.kind == "f" else 111) for x in examples]
        on_gpu = package.OrtValue.ortvalue_from_numpy
        self._values = [on_gpu(x, "cuda", 0) for x in (*feed.values(), *blanks)]
        for name, value in zip(feed, self._values, strict=False):
            self._binding.bind_ortvalue_input(name, value)
        for port, value in zip(session.get_outputs(), self._values[len(feed) :], strict=True):
            self._binding.bind_ortvalue_output(port.name, value)
        # Both engines capture a CUDA graph within so many runs.
        for _ in range(5):
            self.run()

    def run(self):
        """Waits for the GPU."""
        self._session.run_with_iobinding(self._binding)

    def outputs(self):
        return self._binding.copy_outputs_to_cpu()


def bound_run(package, session, feed):
    """A function that runs and waits, and the outputs that it gives."""
    bound = Bound(package, session, feed, session.run(None, feed))
    return bound.run, bound.outputs()
