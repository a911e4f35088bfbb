"""Runs a model with two operators that ONNX does not have.

    python examples/own_operators.py

`lockstep run MODEL --operators examples/own_operators.py` adds the same two to any command.
"""

import numpy as np
import onnx

import lockstep

MODEL = """
<ir_version: 10, opset_import: ["": 21, "acme": 1]>
smoothing (float[rows, length] signal) => (float[rows] level) {
    smooth = acme.MovingAverage<radius = 1>(signal)
    positive = Relu(smooth)
    level = acme.Median(positive)
}
"""


def moving_average(b, x, *, radius):
    """A lowering: it is compiled for the CPU or the GPU, and fuses with its neighbours."""
    width = 2 * radius + 1
    return b.reduce(
        "sum", x.shape, [width], x.dtype, lambda row, i, tap: x.get((row, i + tap - radius)) / width
    )


def median(x):
    """A NumPy function: it runs on the host."""
    return np.median(x, axis=-1)


def register(options):
    options.add_operator("acme", "MovingAverage", moving_average)
    options.add_numpy_operator("acme", "Median", median, lambda x: [(x.shape[:-1], x.dtype)])


if __name__ == "__main__":
    options = lockstep.SessionOptions()
    register(options)
    session = lockstep.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString(), options)
    print("level:", session.run(None, {"signal": np.float32([[3, 6, 9, -30, 3]])})[0])
    for step in session.placement():
        print(step.device, step.kind, step.nodes)
