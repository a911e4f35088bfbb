"""Runs a session of lockstep or onnxruntime with its inputs and outputs on the GPU."""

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


def bound_run(package, session, feed):
    """A function that runs and waits, and the outputs that it gives."""
    binding, on_gpu = session.io_binding(), package.OrtValue.ortvalue_from_numpy
    values = [on_gpu(x, "cuda", 0) for x in (*feed.values(), *session.run(None, feed))]
    for name, value in zip(feed, values, strict=False):
        binding.bind_ortvalue_input(name, value)
    for port, value in zip(session.get_outputs(), values[len(feed) :], strict=True):
        # What the timed runs do not write must not pass for a result.
        value.update_inplace(value.numpy() * float("nan"))
        binding.bind_ortvalue_output(port.name, value)

    def run(kept_alive=values):
        session.run_with_iobinding(binding)

    for _ in range(3):
        run()
    return run, binding.copy_outputs_to_cpu()
