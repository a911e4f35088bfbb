"""Runs a small network on every device, and measures how far each is from the reference."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

from lockstep.diagnosis.tolerances import TOLERANCES, relative_error
from lockstep.dtypes import Array
from lockstep.errors import DeviceError
from lockstep.program.target import PRECISIONS
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.engines import Engine, Progress

_NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
demo (float[batch, 3, 64, 64] image) => (float[batch, 10] logits)
<int64[3] flat = {0, 64, 256}, float scale = {0.125}, int64[1] across = {1}> {
    patches = Conv<strides = [4, 4]>(image, stem)
    inner = Conv<pads = [1, 1, 1, 1]>(patches, block)
    residual = Add(inner, patches)
    features = Relu(residual)
    columns = Reshape(features, flat)
    rows = Transpose<perm = [0, 2, 1]>(columns)
    tokens = LayerNormalization(rows, gain)
    queries = MatMul(tokens, query)
    keys = MatMul(tokens, key)
    values = MatMul(tokens, value)
    turned = Transpose<perm = [0, 2, 1]>(keys)
    products = MatMul(queries, turned)
    scores = Mul(products, scale)
    attention = Softmax(scores)
    mixed = MatMul(attention, values)
    active = Gelu(mixed)
    pooled = ReduceMean<keepdims = 0>(active, across)
    logits = MatMul(pooled, head)
}
"""
# Each weight's shape, and how many inputs an output of its layer sums.
_WEIGHTS = {
    "stem": ((64, 3, 4, 4), 48),
    "block": ((64, 64, 3, 3), 576),
    "gain": ((64,), 1),
    "query": ((64, 64), 64),
    "key": ((64, 64), 64),
    "value": ((64, 64), 64),
    "head": ((64, 10), 64),
}


@dataclass(frozen=True)
class Trial:
    """The network on one device. `error` is the relative L2 distance from the reference."""

    device: str
    target: str
    precision: str
    load_seconds: float
    median_ms: float
    error: float
    tolerance: float

    @property
    def is_acceptable(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Demo:
    """The trials, and for each device that is `absent`, the reason."""

    trials: list[Trial]
    absent: dict[str, str]


def run_demo(progress: Progress | None = None) -> Demo:
    random = np.random.default_rng(0)
    model, feed = _network(random), {"image": random.standard_normal((2, 3, 64, 64), np.float32)}
    (expected,) = Engine("reference").open(model).run(feed)
    engines, absent = [Engine("cpu")], {}
    try:
        Engine("cuda").new_device()
        engines += [Engine("cuda", precision) for precision in PRECISIONS]
    except DeviceError as error:
        absent["cuda"] = str(error)
    return Demo([_trial(engine, model, feed, expected, progress) for engine in engines], absent)


def _network(random: np.random.Generator) -> bytes:
    model = onnx.parser.parse_model(_NETWORK)
    for name, (shape, terms) in _WEIGHTS.items():
        weight = random.standard_normal(shape, np.float32) / np.float32(terms**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return bytes(model.SerializeToString())


def _trial(
    engine: Engine, model: bytes, feed: dict[str, Array], expected: Array, progress: Progress | None
) -> Trial:
    start = time.perf_counter()
    runner = engine.open(model, progress)
    load_seconds = time.perf_counter() - start
    error = relative_error(runner.run(feed)[0], expected)
    (timing,) = time_interleaved({"": functools.partial(runner.run, feed)}, 0.2, 2).values()
    target, precision = engine.new_device().target.name, engine.precision
    return Trial(
        engine.device,
        target,
        precision,
        load_seconds,
        timing.median_ms,
        error,
        TOLERANCES[precision],
    )
