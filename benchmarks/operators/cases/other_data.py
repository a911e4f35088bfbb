"""Operators whose time depends on their data, on the data that is hardest for them."""

import numpy as np

from benchmarks.operators.case import several, single
from benchmarks.operators.operands import (
    boxes,
    distinct,
    filled,
    image,
    integers,
    mask,
    normal,
    uniform,
    weights,
)


def cases():
    for family in (_orders, _scatters, _boxes, _values):
        yield from family()


def _orders():
    for about, x in [
        ("all equal", filled(4, 150000, value=1, dtype=np.float32)),
        ("mostly masked", normal(4, 150000).mapped(lambda x: np.where(x > 3.6, x, -np.inf))),
        ("few values", integers(4, 150000, below=5).of(np.float32)),
    ]:
        yield single("TopK", x, [100], outputs=2, about=about)
    rising = uniform(64, 8400).mapped(np.sort)
    yield single("TopK", rising, [30], outputs=2, about="ascending")
    yield single("ArgMax", rising, axis=1, select_last_index=1, about="ascending")
    yield single("NonZero", mask(2, 700, 700, share=1), about="all")
    yield single("NonZero", mask(4000000, share=0), about="none")
    yield single("Compress", normal(30000, 256), mask(30000, share=0.001), axis=0, about="few")
    yield single("Unique", integers(200000, below=4), outputs=4, about="few values")


def _scatters():
    rows, base = normal(50000, 64), normal(10000, 64)
    skewed = uniform(50000, 1).mapped(lambda x: 10000 * x**4).of(np.int64)
    for reduction in ("add", "max"):
        text = f"""
            at = Expand(edges, shape)
            y = ScatterElements<reduction = "{reduction}">(x, at, new)
        """
        inputs = {"x": base, "edges": skewed, "new": rows, "shape": [1, 64]}
        yield several("ScatterElements", text, f"power law, {reduction}", opset=18, **inputs)
    values = uniform(1000000)
    for slots in (256, 4096):
        bins = normal(1000000).mapped(lambda x, n=slots: (x * n / 8 + n / 2).clip(0, n - 1))
        yield single("ScatterElements", uniform(slots), bins.of(np.int64), values, reduction="add")
    padded = integers(200000, below=100000).mapped(lambda x: x * (x < 50000))
    yield single(
        "ScatterElements", uniform(50000), padded, uniform(200000), reduction="add", about="padded"
    )
    for slots, count, columns in ((50000, 200000, 3), (10000, 50000, 16)):
        x, new = uniform(slots, columns), uniform(count, columns)
        own = integers(count, columns, below=slots * 5 // 4).mapped(lambda x, n=slots: x * (x < n))
        kinds = {"padded rows": own.mapped(lambda x: x[:, :1] + 0 * x), "padded elements": own}
        for about, at in kinds.items():
            yield single("ScatterElements", x, at, new, reduction="add", about=about)
    segments = integers(1000000, below=60000).mapped(np.sort)
    yield single(
        "ScatterElements", uniform(60000), segments, values, reduction="add", about="sorted"
    )
    tokens = integers(64, 400, below=3000)
    yield single(
        "ScatterElements", normal(64, 30000), tokens, normal(64, 400), axis=1, reduction="add"
    )
    order = uniform(256, 4096).mapped(np.argsort).of(np.int64)
    yield single(
        "ScatterElements", normal(256, 4096), order, normal(256, 4096), axis=1, about="unsort"
    )
    grid = filled(1, 64, 64, 64, 4, value=0).mapped(
        lambda x: np.stack(np.indices(x.shape[:-1]), -1)
    )
    yield single("ScatterND", normal(1, 128, 64, 64), grid, normal(1, 64, 64, 64), about="a slice")
    yield single("ScatterND", normal(8, 512, 512), distinct(2, 1, below=8), normal(2, 512, 512))
    yield single("Gather", normal(1000, 128), filled(50000, value=3), about="one row")


def _boxes():
    scores = distinct(1, 1, 5000, below=1 << 22).mapped(lambda x: x / (1 << 22)).of(np.float32)
    for about, corners in [
        ("all overlap", boxes(1, 5000, side=100, smallest=95, largest=99)),
        ("none overlap", boxes(1, 5000, side=10000, smallest=2, largest=4)),
    ]:
        yield single("NonMaxSuppression", corners, scores.freeing(0, 2), [5000], [0.5], about=about)
    x = image(1, 256, 100, 100)
    for about, count, smallest, largest in (("tiny", 1000, 0.1, 1), ("huge", 20, 90, 99)):
        regions = boxes(count, side=100, smallest=smallest, largest=largest)
        sizes = {"output_height": 7, "output_width": 7}
        yield single("RoiAlign", x, regions, filled(count, value=0), **sizes, about=about)
    yield single(
        "GridSample",
        image(1, 16, 256, 256),
        uniform(1, 256, 256, 2, low=-9, high=9),
        about="outside",
    )


def _values():
    for name in ("Sin", "Tan"):
        yield single(name, uniform(1000, 1000, high=1e6), about="large angles")
    tiny = normal(1000, 1000, deviation=1e-39)
    yield single("Mul", tiny, normal(1000, 1000), about="subnormal")
    yield single("MatMul", normal(256, 256, deviation=1e-39), normal(256, 256), about="subnormal")
    for name in ("Exp", "Sigmoid", "Softmax", "Softplus", "Erf"):
        yield single(
            name, normal(1000, 1000, deviation=60).mapped(lambda x: -abs(x)), about="underflow"
        )
    yield single("Pow", uniform(1000, 1000), uniform(1000, 1000, high=200), about="underflow")
    yield single(
        "Mod",
        uniform(1000, 1000, high=1e9),
        uniform(1000, 1000, low=1, high=2),
        fmod=1,
        about="large",
    )
    sparse = image(1, 64, 112, 112).mapped(lambda x: x * (x > 2.5))

    yield single("Conv", sparse, weights(64, 64, 3, 3), pads=[1] * 4, about="sparse")
