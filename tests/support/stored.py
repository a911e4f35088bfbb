"""A model that needs a new variant after it is loaded, in each form that it can be stored in."""

import time

import numpy as np
import onnx

from support.building import W, X, build
from support.engines import assert_same
from support.models import parse

# Each value of `axes` needs a variant of its own, since it decides the loops of a kernel.
SUM = """(float[N, 32] x, int64[1] axes) => (float y) {
    p = MatMul(x, w)
    y = ReduceSum<keepdims = 0>(p, axes)
}"""


def store(folder, form="external", w=W):
    """The path to load. `form` is inline, external or engine."""
    folder.mkdir(exist_ok=True)
    model, path = parse(SUM, w=w), folder / "model.onnx"
    if form == "engine":
        path, _ = build(folder, model, inputs={"x": X, "axes": np.int64([1])})
    else:
        onnx.save(model, path, save_as_external_data=form == "external", location="weights")
    time.sleep(0.03)  # The clock of a file system is coarse.
    return path


def assert_sums(session, w=W, axes=(0,)):
    for axis in axes:
        assert_same(session.run(None, {"x": X, "axes": [axis]}), [(X @ w).sum(axis)], atol=1e-4)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
