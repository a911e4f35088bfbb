"""Builds engines in the test's own process, which is quicker, and looks into them."""

import gc
import sys

import onnx

from lockstep.store import engine
from lockstep.tools import building
from support.models import parse, random

X, W = random(3, 32), random(32, 32)
PRODUCT = parse("(float[N, 32] x) => (float y) { [product] y = MatMul(x, w) }", w=W)


def build(folder, model=PRODUCT, name="out.trt", **settings):
    """The engine's path, with the build's report as the second value."""
    onnx.save(model, folder / "model.onnx")
    isolated = building.call_isolated
    building.call_isolated = lambda function, progress: function(progress)
    try:
        return folder / name, building.build_engine(
            folder / "model.onnx", folder / name, **settings
        )
    finally:
        building.call_isolated = isolated
        if sys.platform == "win32":
            gc.collect()  # The end of the child would have closed the model's file.


def stored_programs(path):
    file, loaded = engine.EngineFile(path), {}
    return [program for code in file.targets for program in file.programs(code, loaded)]


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
