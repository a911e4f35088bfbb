"""Scans, sorts, scatters, and operators whose results have a size that depends on data."""

import numpy as np

from benchmarks.operators.case import single
from benchmarks.operators.operands import Operand, boxes, distinct, integers, mask, normal, uniform


def cases():
    for family in (_scans, _sorts, _scatters, _compactions):
        yield from family()


def _scans():
    yield single("CumSum", uniform(200000), 0)
    yield single("CumSum", uniform(2048, 2048), 0, about="axis 0")
    yield single("CumSum", integers(32, 512, below=2), 1, about="axis 1")
    for shape in ((4096, 192), (8, 1000)):
        yield single("CumProd", uniform(*shape, low=0.99, high=1.01), 1, opset=26)


def _sorts():
    for rows, length, k in [
        (1, 50000, 50000),
        (1, 151936, 50),
        (1, 672000, 300),
        (64, 1000, 5),
        (4096, 64, 8),
    ]:
        # onnxruntime-gpu orders equal values in no fixed way.
        values = distinct(rows, length, below=1 << 22).of(np.float32).freeing(0, 1)
        yield single("TopK", values, [k], outputs=2, about=f"k {k}")
    for count in (2000, 100000):
        yield single("Unique", integers(count, below=count // 4), outputs=4)


def _scatters():
    nodes, messages = normal(10000, 64), normal(50000, 64)
    anywhere = integers(50000, 64, below=10000)
    whole_rows = anywhere.mapped(lambda x: x[:, :1].repeat(64, 1))
    for about, targets in {"add": whole_rows, "add, by column": anywhere}.items():
        yield single("ScatterElements", nodes, targets, messages, reduction="add", about=about)
    for rows, length, count in ((1, 151936, 512), (4096, 64, 8)):
        places = Operand((rows, count), _distinct_in_rows(length), np.int64)
        inputs = normal(rows, length), places, normal(rows, count)
        yield single("ScatterElements", *inputs, axis=1)
        yield single("Scatter", *inputs, axis=1, opset=10)
    yield single(
        "ScatterND", normal(100000, 64), distinct(30000, 1, below=100000), normal(30000, 64)
    )
    yield single("ScatterND", normal(1000000), distinct(5000, 1, below=1000000), normal(5000))


def _distinct_in_rows(length):
    return lambda rng, shape: rng.random((shape[0], length)).argsort(1)[:, : shape[1]]


def _compactions():
    yield single("NonZero", mask(1024, 1024).freeing(0, 1))
    yield single("NonZero", mask(76725, share=0.02))
    yield single("Compress", normal(8400, 84), mask(8400, share=0.1), axis=0)
    yield single("Compress", normal(1000000), mask(1000000))
    for count, classes, least_score in ((1000, 1, 0.05), (8400, 80, 0.995), (20000, 1, 0.5)):
        corners = boxes(1, count, side=640, smallest=20, largest=200)
        scores = distinct(1, classes, count, below=1 << 22).mapped(lambda x: x / (1 << 22))
        scores = scores.of(np.float32).freeing(0, 2)
        yield single("NonMaxSuppression", corners, scores, [100], [0.5], [least_score])
