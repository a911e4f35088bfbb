"""Common operators with one or three spatial axes, along other axes, and on lopsided shapes."""

import numpy as np

from benchmarks.operators.case import single
from benchmarks.operators.cases.vision import window
from benchmarks.operators.operands import (
    boxes,
    codes,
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
    for family in (_sounds, _volumes, _images, _products, _axes, _movements, _selections):
        yield from family()


def _sounds():
    x = image(2, 256, 4000)
    yield single("Conv", image(1, 1, 160000), weights(512, 1, 10), strides=[5])
    yield single("Conv", image(1, 1, 160000), weights(514, 1, 512), strides=[160])
    yield single("Conv", x, weights(256, 1, 31), group=256, pads=[15, 15])
    yield single("Conv", image(1, 32, 64000), weights(1, 32, 7), pads=[3, 3])
    yield single("Conv", image(1, 768, 500), weights(768, 48, 128), group=16, pads=[64, 64])
    yield single("ConvTranspose", image(1, 514, 500), weights(514, 1, 512), strides=[128])
    yield single("ConvTranspose", x, weights(256, 1, 12), group=256, strides=[2])
    yield single("MaxPool", x, kernel_shape=[3], strides=[3])
    yield single("AveragePool", x, kernel_shape=[100], strides=[100])
    yield single("AveragePool", image(32, 7, 720), kernel_shape=[25])
    yield single("Resize", image(1, 9, 400), None, [1.0, 1.0, 300.0], mode="linear")
    yield single("Pad", x, [0, 0, 5] * 2, mode="edge")
    yield single("InstanceNormalization", x, *[weights(256)] * 2)
    yield single("CumSum", uniform(1, 48000, 9), 1)


def _volumes():
    x, cube = image(1, 16, 48, 48, 48), {"kernel_shape": [2] * 3, "strides": [2] * 3}
    yield single("Conv", x, weights(16, 16, 3, 3, 3), pads=[1] * 6)
    yield single("Conv", image(1, 96, 8, 28, 28), weights(96, 1, 3, 3, 3), pads=[1] * 6, group=96)
    yield single("ConvTranspose", image(1, 32, 24, 24, 24), weights(32, 16, 2, 2, 2), **cube)
    yield single("MaxPool", x, **cube)
    yield single("AveragePool", x, **cube)
    for mode in ("nearest", "linear"):
        doubled = image(1, 8, 32, 32, 32), None, [1.0, 1.0, 2.0, 2.0, 2.0]
        yield single("Resize", *doubled, mode=mode, about=mode)
    yield single("GridSample", x.sampled, uniform(1, 32, 32, 32, 3, low=-1), opset=20)
    yield single("Softmax", x, axis=1)


def _images():
    x = image(1, 64, 128, 128)
    yield single("Conv", x, weights(3, 64, 3, 3), **window(3))
    yield single("Conv", x, weights(1, 64, 1, 1))
    yield single("Conv", image(1, 1, 1080, 1920), weights(1, 1, 5, 5), **window(5))
    yield single("Conv", image(1, 3, 720, 1280), weights(3, 1, 11, 11), **window(11), group=3)
    yield single(
        "Conv", image(1, 256, 33, 33), weights(256, 256, 3, 3), dilations=[12] * 2, pads=[12] * 4
    )
    yield single("Conv", image(512, 1, 28, 28), weights(8, 1, 3, 3))
    yield single("Conv", x, weights(128, 1, 3, 3), **window(3), group=64)
    yield single("Conv", image(1, 256, 31, 31), normal(256, 1, 7, 7).freeing(), group=256)
    yield single("Conv", image(1, 128, 64, 64), normal(128, 128, 3, 3).freeing(), **window(3))
    yield single("ConvTranspose", x, weights(64, 3, 4, 4), **window(4, 2))
    yield single(
        "ConvTranspose", image(1, 21, 32, 32), weights(21, 1, 16, 16), **window(16, 8), group=21
    )
    yield single("AveragePool", image(1, 512, 60, 60), kernel_shape=[30] * 2, strides=[30] * 2)
    yield single("AveragePool", x, kernel_shape=[128, 128], about="all")
    yield single("MaxPool", image(32, 1024, 1024), kernel_shape=[1024])
    yield single("GlobalMaxPool", image(4096, 64, 2, 2))
    yield single("Conv", image(1, 8, 512, 512), weights(2, 8, 5, 5), **window(5))
    yield single(
        "Conv",
        image(1, 512, 28, 28),
        weights(512, 1, 3, 3),
        group=512,
        dilations=[6] * 2,
        pads=[6] * 4,
    )
    yield single("ConvTranspose", image(64, 100, 1, 1), weights(100, 512, 4, 4))
    yield single("Resize", image(1, 3, 333, 500), None, None, [1, 3, 800, 1201], about="nearest")
    yield single("MaxPool", image(1, 1, 1024, 1024), **window(9))
    yield single("MaxPool", image(16, 256, 2, 200), kernel_shape=[2, 1], strides=[2, 1])
    yield single("Resize", image(1, 3, 480, 640), None, None, [1, 3, 777, 1036], mode="cubic")
    # With the channels last, onnxruntime-gpu's result is wrong, and it may read out of bounds.
    larger = normal(1, 480, 640, 3), None, None, [1, 600, 800, 3]
    yield single("Resize", *larger, mode="linear", has_gpu_peer=False)
    yield single("Resize", image(1, 256, 1, 1), None, None, [1, 256, 65, 65], mode="linear")
    for mode, padding in (("nearest", "border"), ("bicubic", "reflection")):
        inputs = x.sampled, uniform(1, 128, 128, 2, low=-1)
        yield single("GridSample", *inputs, mode=mode, padding_mode=padding, about=mode)
    regions = (
        image(2, 256, 50, 50),
        boxes(100, side=50, smallest=4, largest=30),
        filled(100, value=1),
    )
    sizes = {"output_height": 14, "output_width": 14, "sampling_ratio": 2}
    yield single("RoiAlign", *regions, **sizes)


def _products():
    yield single("MatMul", normal(100000, 3), weights(3, 3))
    yield single("MatMul", normal(20000, 4, 4).freeing(0), normal(20000, 4, 4).freeing(0))
    yield single("MatMul", normal(20000, 1, 64).freeing(0), normal(20000, 64, 1).freeing(0))
    yield single("MatMul", normal(20000, 512), weights(512, 1))
    yield single("MatMul", normal(20000, 256), normal(256).freeing())
    yield single("MatMul", normal(8, 200000).freeing(1), normal(200000, 8))
    yield single("MatMul", normal(2000, 1), normal(1, 2000).freeing(1))
    yield single("MatMul", normal(32, 1, 2048).freeing(2), normal(32, 2048, 128).freeing(1))
    yield single("MatMul", weights(80, 257), normal(8, 257, 1000).freeing(0, 2))
    for rows, depth, columns in ((3, 5000, 5000), (1000, 128, 20000), (50000, 17, 33)):
        yield single("MatMul", normal(rows, depth), normal(depth, columns).freeing())
    yield single("MatMulInteger", codes(12, 128, 64), codes(12, 64, 128).mapped(lambda x: x // 2))
    for count, side in ((1, 200), (64, 64), (1, 700)):
        matrices = normal(count, side, side, deviation=4 / side)
        yield single("Det", matrices.mapped(lambda x: x + np.eye(len(x[0]))[::-1]))
    yield single("GRU", normal(3000, 1, 1), weights(1, 12, 1), weights(1, 12, 4), hidden_size=4)
    yield single("Gemm", normal(20000, 64), normal(20000, 64), transA=1)
    for rows in (1, 64):
        yield single("Gemm", normal(rows, 100352), weights(10, 100352), transB=1)
    yield single("Gemm", normal(7, 4096), weights(1000, 4096), weights(1000), transB=1)
    yield single("Einsum", normal(12, 64, 64, 64), normal(64, 64, 64), equation="bhwc,wkc->bhwk")
    yield single("Einsum", normal(256, 64, 64).freeing(0), equation="bii->bi")
    for steps, batch, inputs, width in ((2000, 1, 8, 16), (10, 2000, 16, 32)):
        layers = weights(1, 4 * width, inputs), weights(1, 4 * width, width)
        yield single("LSTM", normal(steps, batch, inputs), *layers, hidden_size=width)


def _axes():
    tall, wide = uniform(1000000, 2), uniform(3, 500000).freeing(1)
    for x, axis in ((tall, 1), (tall, 0), (wide, 0), (wide, 1)):
        along = {"about": f"axis {axis}"}
        yield single("Softmax", x, axis=axis, **along)
        yield single("ArgMax", x, axis=axis, **along)
        yield single("ReduceMax", x, axes=[axis], **along)
        yield single("CumSum", x, axis, **along)
    yield single("ArgMax", normal(100000, 21), axis=1)
    yield single("CumSum", uniform(64, 4096), 1, reverse=1, exclusive=1)
    yield single("ReduceMean", image(32, 64, 32, 32), axes=[0, 2, 3])
    yield single("ReduceSum", normal(300, 8, 32, 12), [3])
    yield single("ReduceSum", normal(64, 17, 64, 3, 5), [1, 3])
    yield single("ReduceL2", normal(1024, 1024, 3), axes=[2])
    yield single("LayerNormalization", normal(200000, 6), *[weights(6)] * 2)
    yield single(
        "LayerNormalization", normal(2, 64, 96, 96).freeing(0), *[weights(64, 96, 96)] * 2, axis=1
    )
    yield single("LpNormalization", image(1, 256, 60, 80), axis=1)
    yield single("BatchNormalization", normal(50000, 20), *[uniform(20, low=0.5).constant] * 4)
    yield single("Sub", normal(1000, 1, 3).freeing(0), normal(1, 1000, 3).freeing(1))
    yield single("Max", normal(2000, 1, 2).freeing(0), normal(500, 2))
    yield single("Mul", normal(300000, 4), normal(300000, 1))
    yield single("Sum", *[normal(64, 4096)] * 12)


def _movements():
    for x, order in [
        (normal(1, 8, 7, 8, 7, 96), (0, 1, 3, 2, 4, 5)),
        (normal(8, 2, 58, 28, 28), (0, 2, 1, 3, 4)),
        (normal(1, 3, 85, 80, 80).freeing(0, 3, 4), (0, 1, 3, 4, 2)),
        (normal(1, 3, 32, 16, 32, 16), (0, 2, 4, 3, 5, 1)),
        (normal(100000, 3, 3).freeing(0), (0, 2, 1)),
        (normal(1000000, 2), (1, 0)),
        (normal(37, 41, 43, 47).freeing(0, 1, 2, 3), (3, 2, 1, 0)),
    ]:
        yield single("Transpose", x, perm=order, about="".join(map(str, order)))
    yield single("Concat", *[normal(10000, 8)] * 40, axis=1)
    yield single("Concat", normal(200000, 4), normal(200000, 1), normal(200000, 2), axis=1)
    yield single("Split", normal(200000, 4), axis=1, outputs=4)
    yield single("Split", normal(64, 32, 512).freeing(1), axis=0, outputs=64)
    yield single("Slice", normal(25200, 85).sampled, [4], [5], [1], about="a column")
    yield single("Slice", normal(512, 2048), [-1], [-9999], [1], [-1], about="reversed")
    yield single("Slice", normal(1, 32, 512, 128), [1], [128], [3], [2], about="odd ones")
    yield single("Pad", normal(300000, 3), [0, 0, 0, 1], 1.0)
    yield single("Pad", image(1, 32, 180, 360), [0, 0, 0, 4] * 2, mode="wrap", opset=19)
    yield single("Tile", normal(100000, 2), [1, 2])
    yield single("Tile", normal(3, 5, 7), [50, 40, 30])
    yield single("Expand", normal(500000, 1), [1, 3])
    yield single("Trilu", normal(4096, 16, 16).freeing(0))
    yield single("DepthToSpace", image(1, 12, 360, 640), blocksize=2)
    yield single("OneHot", integers(1, 256, 256, below=19), 19, [0.0, 1.0], axis=1)
    yield single("Gather", normal(100000), integers(1000000, below=100000))
    yield single("Gather", normal(200000, 6), 4, axis=1)
    yield single("Gather", normal(8, 64, 4096), integers(1024, 16, below=4096), axis=2)
    yield single(
        "GatherElements", normal(4096, 1000).sampled, integers(4096, 1, below=1000), axis=1
    )
    yield single("GatherElements", normal(12, 256, 512), integers(12, 256, 256, below=512), axis=2)
    yield single("GatherND", normal(512, 512, 3).freeing(0, 1), integers(200000, 2, below=512))


def _selections():
    for shape, k, axis in [
        ((2048, 2048), 20, 1),
        ((100000, 8), 2, 1),
        ((8400, 80), 100, 0),
        ((256, 1024), 1024, 1),
        ((16, 50000), 1, 1),
        ((5, 200000), 2000, 1),
        ((128, 32000), 1000, 1),
        ((1, 1000000), 100000, 1),
        ((1, 4000000), 10, 1),
    ]:
        values = distinct(*shape, below=1 << 24).of(np.float32)
        yield single("TopK", values, [k], axis=axis, outputs=2, about=f"k {k}, axis {axis}")
    yield single("TopK", uniform(300000).mapped(np.sort), [1000], outputs=2, about="ascending")
    few, values = integers(200000, below=16), uniform(200000)
    yield single("ScatterElements", uniform(16), few, values, reduction="add", about="into 16")
    yield single(
        "ScatterElements",
        uniform(50000),
        integers(200000, below=50000),
        values,
        reduction="max",
        opset=18,
        about="max",
    )
    # The nodes of a batch of graphs are pooled, and one hub has a tenth of all edges.
    graphs = integers(50000, 64, below=32).mapped(lambda x: np.sort(x[:, :1], 0) + 0 * x)
    features = normal(50000, 64)
    yield single("ScatterElements", normal(32, 64), graphs, features, reduction="add", about="pool")
    edges = integers(50000, 64, below=11000).mapped(lambda x: (x[:, :1] - 1000).clip(0) + 0 * x)
    yield single(
        "ScatterElements", normal(10000, 64), edges, features, reduction="add", about="hub"
    )
    # onnxruntime's threads lose updates of one cell.
    cells = distinct(30000, 2, below=60000).mapped(lambda x: np.stack(divmod(x[:, 0], 200), -1))
    yield single(
        "ScatterND", normal(300, 200, 64), cells, normal(30000, 64), reduction="add", about="add"
    )
    places = distinct(1, 12000, below=200000)
    yield single("ScatterElements", normal(1, 200000), places, normal(1, 12000), axis=1)
    yield single("NonZero", mask(8, 17, 64, 48, share=0.001))
    yield single("Compress", normal(64, 20000).freeing(1), mask(20000), axis=1)
    yield single("Unique", integers(20000, 3, below=30), axis=0, outputs=4)
    yield single("Unique", uniform(100000), sorted=0, about="unsorted")
    for batch, count, classes, most in ((16, 2000, 4, 50), (1, 6000, 1, 2000), (1, 100, 90, 100)):
        scores = distinct(batch, classes, count, below=1 << 22).mapped(lambda x: x / (1 << 22))
        corners = boxes(batch, count, side=1000, smallest=20, largest=200)
        yield single(
            "NonMaxSuppression", corners, scores.of(np.float32).freeing(0, 2), [most], [0.7]
        )
