"""Operators with their rarer attributes, and the short chains that exporters write for one call."""

import numpy as np

from benchmarks.operators.case import MICROSOFT, several, single
from benchmarks.operators.operands import (
    boxes,
    distinct,
    image,
    integers,
    mask,
    normal,
    uniform,
    weights,
)


def cases():
    for family in (
        _windows,
        _sampling,
        _products,
        _recurrences,
        _orders,
        _moves,
        _chains,
        _odd_sizes,
    ):
        yield from family()


def _windows():
    maps = image(2, 96, 75, 75)
    square = {"kernel_shape": [3, 3], "pads": [1] * 4}
    yield single("MaxPool", maps, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, about="ceil")
    yield single("MaxPool", maps, **square, dilations=[2, 2], about="dilated")
    yield single("AveragePool", maps, **square, count_include_pad=1, about="with padding")
    yield single("AveragePool", maps, kernel_shape=[75, 1], about="a strip")
    yield single("MaxPool", image(1, 80, 128, 128), **square, about="peaks")
    yield single("MaxPool", image(64, 100, 398), kernel_shape=[398], about="over time")
    yield single("Conv", maps, weights(96, 1, 5, 5), group=96, strides=[2, 2], pads=[2] * 4)
    yield single("Conv", maps, weights(96, 1, 3, 3), group=96, dilations=[6, 6], pads=[6] * 4)
    yield single("Conv", maps, weights(96, 1, 1, 21), group=96, pads=[0, 10, 0, 10])
    yield single("Conv", maps, weights(96, 96, 7, 1), pads=[3, 0, 3, 0])
    yield single("Conv", maps, weights(96, 24, 1, 1), group=4)
    yield single("Conv", image(4, 3, 224, 224), weights(768, 3, 16, 16), strides=[16, 16])
    yield single("Conv", image(32, 1, 400, 300), weights(100, 1, 4, 300))
    yield single("Conv", image(64, 1, 2048), weights(1, 1, 5), pads=[2, 2])
    yield single("Conv", image(1, 64, 20000), weights(128, 64, 2), dilations=[512])
    doubling = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    yield single("ConvTranspose", maps, weights(96, 48, 3, 3), **doubling)
    yield single("ConvTranspose", maps, weights(96, 12, 3, 3), group=4, **doubling)
    yield single("ConvTranspose", image(1, 64, 64, 64), weights(64, 64, 3, 3), pads=[1] * 4)


def _sampling():
    def resized(x, *shape, about, **form):
        return single("Resize", x, None, None, shape, about=about, opset=18, **form)

    scores, picture = image(1, 19, 128, 256), image(1, 3, 1080, 1920)
    corners = {"coordinate_transformation_mode": "align_corners"}
    yield resized(scores, 1, 19, 512, 1024, mode="linear", **corners, about="corners")
    yield resized(picture, 1, 3, 384, 640, mode="cubic", about="cubic, down")
    yield resized(picture, 1, 3, 384, 640, mode="cubic", antialias=1, about="cubic, antialiased")
    yield resized(picture, 1, 3, 384, 640, about="nearest, down")
    yield resized(image(1, 768, 37, 37), 1, 768, 46, 61, mode="cubic", about="positions")
    yield resized(image(100, 1, 28, 28), 100, 1, 200, 300, mode="linear", about="masks")
    grid = uniform(2, 96, 96, 2, low=-1.2, high=1.2)
    for padding in ("border", "reflection"):
        yield single("GridSample", image(2, 64, 96, 96), grid, padding_mode=padding, about=padding)
    yield single("GridSample", image(3000, 1, 46, 62), uniform(3000, 9, 9, 2, low=-1))
    regions = boxes(200, side=64, smallest=4, largest=40), integers(200, below=1)
    sides = {"output_height": 14, "output_width": 14}
    yield single("RoiAlign", image(1, 128, 64, 64), *regions, **sides, mode="max", about="max")


def _products():
    yield single(
        "Einsum", normal(8, 12, 256, 64), normal(8, 12, 256, 64), equation="bhid,bhjd->bhij"
    )
    yield single("Einsum", normal(2048), normal(512), equation="i,j->ij")
    yield single("Einsum", normal(4096, 256), normal(4096, 256), equation="ij,ij->i")
    yield single("Einsum", normal(16, 64, 30, 25), weights(25, 25), equation="nctv,vw->nctw")
    yield single(
        "Einsum", normal(64, 256), weights(32, 256, 256), normal(64, 256), equation="bi,oij,bj->bo"
    )
    yield single("MatMul", normal(64, 4, 49, 32), normal(64, 4, 32, 49))
    yield single("MatMul", normal(16, 1, 100, 64), normal(1, 16, 64, 100))
    yield single("MatMul", normal(100, 32), normal(32, 25600))
    yield single("MatMul", normal(4096), weights(4096, 4096))
    yield single("Gemm", normal(512, 300), normal(700, 512), normal(300, 700), transA=1, transB=1)
    for count, side in ((1, 200), (64, 64)):
        matrices = normal(count, side, side, deviation=0.02).mapped(lambda x: x + np.eye(len(x[0])))
        yield single("Inverse", matrices.freeing(0), domain=MICROSOFT)
    yield single("DFT", normal(64, 64, 64, 2).freeing(0), axis=1, inverse=1)
    yield single("DFT", normal(2000, 400, 1).freeing(0), axis=1, onesided=1)


def _recurrences():
    def layer(operator, gates, steps, batch, width, directions=1, lengths=None):
        rows = directions, gates * width
        return single(
            operator,
            *(normal(steps, batch, width), weights(*rows, width), weights(*rows, width)),
            *(weights(directions, 2 * gates * width), lengths),
            hidden_size=width,
            direction="forward" if directions == 1 else "bidirectional",
        )

    yield layer("LSTM", 4, 1000, 1, 64)
    yield layer("LSTM", 4, 600, 1, 128, directions=2)
    yield layer("LSTM", 4, 80, 6, 48, directions=2)
    yield layer("LSTM", 4, 100, 16, 200, lengths=integers(16, low=1, below=100, dtype=np.int32))
    yield layer("LSTM", 4, 20, 1, 1024)
    yield layer("GRU", 3, 500, 1, 96)
    yield layer("GRU", 3, 300, 1, 256)
    yield layer("RNN", 1, 5000, 1, 8)


def _orders():
    yield single("CumSum", normal(64, 20000), 1, reverse=1, exclusive=1, about="backwards")
    yield single("CumSum", normal(4, 100, 134), 1)
    yield single("CumSum", integers(500000, below=2), 0, about="integers")
    yield single("ArgMax", normal(64, 17, 3072), axis=2, select_last_index=1, about="last")
    yield single("TopK", normal(4, 1024, 1024), [16], largest=0, outputs=2, about="nearest")
    yield single("TopK", normal(1, 80, 16384), [100], sorted=1, outputs=2)
    yield single("TopK", normal(50000, 9), [9], outputs=2)
    yield single("TopK", normal(32, 300, 64), [3], axis=1, outputs=2)
    yield single("Unique", integers(50000, below=20000), outputs=4, about="all results")
    yield single("Hardmax", normal(100000, 10))
    yield single("LogSoftmax", normal(400, 8, 29))
    places = integers(100000, 1, below=5000)
    for how in ("min", "mul"):
        updates = uniform(100000, 8, low=0.9, high=1.1)
        yield single(
            "ScatterND", normal(5000, 8), places, updates, reduction=how, opset=18, about=how
        )
    yield single("ScatterND", normal(20000, 512), distinct(10, 1, below=20000), normal(10, 512))
    yield single("Compress", normal(16, 512, 256), mask(512), axis=1)
    yield single("NonZero", mask(16, 512, share=0.15))


def _moves():
    maps = image(2, 64, 128, 128)
    for mode in ("edge", "wrap"):
        yield single("Pad", maps, [0, 0, 3, 3] * 2, mode=mode, opset=19, about=mode)
    yield single("Pad", maps, [0, 0, 0, 0, 0, 32, 0, 0], about="channels")
    yield single("DepthToSpace", maps, blocksize=4, mode="CRD", about="CRD")
    yield single("Gather", maps, distinct(64, below=64).constant, axis=1, about="shuffled channels")
    yield single("Gather", maps, integers(300, below=128), axis=3, about="columns")
    yield single("GatherElements", normal(64, 30000), integers(64, 30000, below=30000), axis=1)
    yield single("GatherND", normal(32, 512, 768), integers(32, 20, 1, below=512), batch_dims=1)
    yield single("Concat", *[normal(256, 16)] * 200, axis=1, about="200 inputs")
    yield single("Split", normal(128, 200, 64), axis=1, outputs=200, about="200 outputs")
    yield single("Sum", *[normal(64, 4096)] * 40, about="40 inputs")
    yield single("Expand", normal(1, 64, 1, 1), [8, 64, 80, 80])
    yield single("Tile", normal(1, 64, 32, 32), [4, 1, 3, 3])


def _chains():
    scores, hidden = normal(4, 50000), normal(16, 256, 384)
    yield several(
        "MaskedSelect",
        "kept = Greater(x, limit) at = NonZero(kept) rows = Transpose(at) y = GatherND(x, rows)",
        x=normal(8400, 80),
        limit=2.5,
    )
    yield several(
        "MaskedAssign",
        """kept = Greater(x, limit) at = NonZero(kept) rows = Transpose(at) old = GatherND(x, rows)
        new = Neg(old) y = ScatterND(x, rows, new)""",
        x=normal(512, 512),
        limit=1.0,
    )
    yield several(
        "TopP",
        """sorted, order = TopK(x, all) shares = Softmax(sorted) sums = CumSum(shares, axis)
        y = ScatterElements <axis = 1> (x, order, sums)""",
        x=scores.freeing(0),
        all=[50000],
        axis=1,
    )
    yield several(
        "MeanPooling",
        """masked = Mul(x, kept) sum = ReduceSum(masked, axes) count = ReduceSum(kept, axes)
        y = Div(sum, count)""",
        x=hidden,
        kept=uniform(16, 256, 1),
        axes=[1],
    )
    yield several(
        "Distances",
        "apart = Sub(x, z) y = ReduceSumSquare <axes = [2]> (apart)",
        x=normal(500, 1, 64),
        z=normal(1, 512, 64),
    )
    yield several(
        "EmbeddingBag",
        "rows = Gather(table, ids) y = ReduceSum(rows, axes)",
        table=weights(100000, 64).sampled,
        ids=integers(512, 100, below=100000),
        axes=[1],
    )
    yield several(
        "MessagePassing",
        """sent = Gather(x, sources) weighted = Mul(sent, strengths) shape = Shape(weighted)
        targets = Expand(column, shape)
        y = ScatterElements <reduction = "add"> (x, targets, weighted)""",
        x=normal(20000, 32),
        sources=integers(200000, below=20000),
        strengths=uniform(200000, 1),
        column=integers(200000, 1, below=20000),
    )
    yield several(
        "Roll",
        "a = Slice(x, cut, end, axes) b = Slice(x, start, cut, axes) y = Concat <axis = 2> (a, b)",
        x=normal(4, 56, 56, 96),
        start=[0],
        cut=[3],
        end=[1 << 30],
        axes=[2],
    )
    yield several(
        "Unfold",
        """a = Gather <axis = 2> (x, taps) b = Gather <axis = 4> (a, taps)
        y = Transpose <perm = [0, 1, 2, 4, 3, 5]> (b)""",
        x=normal(2, 32, 66, 66).freeing(0),
        taps=np.arange(3)[:, None] + np.arange(64),
    )
    yield several(
        "Variance",
        """mean = ReduceMean <axes = [2]> (x) apart = Sub(x, mean) squares = Mul(apart, apart)
        y = ReduceMean <axes = [2]> (squares)""",
        x=normal(8, 1536, 300),
    )


def _odd_sizes():
    for side, maps in ((3, image(4, 64, 111, 111)), (5, image(8, 16, 56, 112))):
        yield single("MaxPool", maps, kernel_shape=[side] * 2, strides=[side] * 2)
    yield single("Resize", image(1, 128, 40, 80), None, [1, 1, 0.5, 0.5], mode="linear")
    yield single("Conv", image(1, 32, 128, 128), weights(3, 32, 3, 3), pads=[1] * 4)
    yield single("ConvTranspose", image(32, 24, 32, 64), weights(24, 1, 3, 3), strides=[2, 2])
    yield single("MatMul", normal(50000, 3), weights(3, 64))
    yield single("MatMul", normal(50000, 8), weights(8, 8))
    yield single("MatMul", normal(12, 1000, 512), normal(12, 512, 77).freeing(0))
    yield single("MatMul", normal(56, 30000), normal(30000, 96).freeing())
    yield single("MatMul", normal(4000, 512), normal(512, 1).freeing(1))
    yield single("Conv", image(1, 256, 64, 64), weights(2, 256, 3, 3), pads=[1] * 4)
    short = normal(50000, 3).freeing(0, 1)
    yield single("Softmax", short, about="free rows")
    yield single("ArgMax", short, axis=1, about="free rows")
    yield single("Concat", short, short, axis=1, about="free rows")
    yield single("Transpose", short, about="free rows")
    yield single("LogSoftmax", normal(30000, 49))
    yield single("ReduceMax", normal(1024, 128, 2), axes=[1, 2])
    yield single("Concat", *[normal(200000)] * 3, axis=0)
    yield single("Concat", *[normal(256, 49, 5)] * 4, axis=1)
    yield single("Tile", normal(1000, 56).freeing(0, 1), [2, 3])
    for shape, axis, count in (
        ((4096, 640), 1, 640),
        ((640, 4096), 0, 320),
        ((4096, 640), 0, 4096),
    ):
        updates = (count, shape[1]) if axis == 0 else (shape[0], count)
        inputs = normal(*shape), integers(*updates, below=shape[axis]), normal(*updates)
        yield single("ScatterElements", *inputs, axis=axis, reduction="add", about=f"axis {axis}")
