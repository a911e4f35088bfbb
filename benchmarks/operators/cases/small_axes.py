"""Many small planes, lines that end inside a vector, and products with few rows."""

from benchmarks.operators.case import single
from benchmarks.operators.operands import (
    boxes,
    filled,
    image,
    integers,
    mask,
    normal,
    uniform,
    weights,
)


def cases():
    for family in (_planes, _lines, _products, _others):
        yield from (case.about("small axes") for case in family())


def _planes():
    for side, window, stride in ((7, 2, 2), (14, 3, 1), (19, 3, 2), (38, 5, 2)):
        x = image(1, 300000 // side**2 // 16 * 16, side, side)
        form = {"strides": [stride] * 2, "pads": [(window - 1) // 2] * 4}
        for pool in ("MaxPool", "AveragePool"):
            yield single(pool, x, kernel_shape=[window] * 2, **form)
        yield single("Conv", x, weights(x.shape[1], 1, window, window), group=x.shape[1], **form)
        yield single("Resize", x, None, [1, 1, 0.75, 0.75], mode="linear")
    yield single("SpaceToDepth", image(16, 48, 6, 6), blocksize=2)
    yield single("Tile", image(1, 16384, 1, 1), [1, 1, 2, 2])


def _lines():
    yield single("Transpose", normal(96, 3000, 5), perm=[2, 0, 1])
    yield single("Transpose", normal(4, 7, 12000).freeing(0, 1, 2), perm=[0, 2, 1])
    yield single("Concat", normal(20000, 12), normal(20000, 12), axis=1)
    yield single("Expand", normal(1, 5).freeing(), [20000, 5])
    yield single("Pad", image(1, 2, 500, 500), [0, 0, 1, 1] * 2)
    yield single("Pad", normal(384, 77, 7), [0, 0, 0, 2, 1, 0], mode="edge")
    for shape in ((1000, 128), (17, 3000), (500, 1000)):
        yield single("CumSum", normal(*shape), 0)


def _products():
    yield single("MatMul", normal(96, 10, 32), normal(96, 32, 197))
    yield single("MatMul", normal(4, 1024), normal(1024, 1024))
    yield single("MatMul", normal(197, 3000), weights(3000, 10))
    yield single("Gemm", normal(3000, 3), normal(768, 3), transB=1)
    for rows, columns, depth in ((10, 1, 3000), (32, 768, 49)):
        operands = normal(96, rows, depth), normal(96, columns, depth)
        yield single("Einsum", *operands, equation="bik,bjk->bij")
    yield single("Conv", image(1, 24, 224, 224), weights(24, 6, 1, 1), group=4)
    yield single("Conv", image(2, 128, 56, 56), weights(128, 32, 1, 1), group=4, strides=[2, 2])
    yield single("Conv", image(16, 16, 400), weights(21, 16, 2))
    yield single("ConvTranspose", image(1, 16, 112, 112), weights(16, 8, 1, 1), strides=[2, 2])


# The batch, the slots, the updates and the columns: sparse, crowded, small and large.
_SCATTERS = [
    (1, 8000000, 400000, 1),
    (1, 15000, 1500000, 1),
    (1, 390, 1562, 64),
    (64, 22, 91, 256),
    (1, 35714, 571428, 7),
    (2, 30000, 30000, 70),
]


def _others():
    yield single("Compress", normal(96, 16, 56), mask(96, share=0.6), axis=0)
    for shape in ((16, 20000, 7), (112, 20000)):
        inputs = uniform(*shape), integers(*shape, below=shape[1]), uniform(*shape)
        yield single("ScatterElements", *inputs, axis=1, reduction="add")
    for batch, slots, count, columns in _SCATTERS:
        x, new = uniform(batch, slots, columns), uniform(batch, count, columns)
        own = integers(batch, count, columns, below=slots)
        kinds = {"own": own, "shared": own.mapped(lambda x: x[..., :1] + 0 * x)}
        for about, at in list(kinds.items())[:columns]:
            yield single("ScatterElements", x, at, new, axis=1, reduction="add", about=about)
    pixels = normal(1, 224, 224, 3).freeing(0, 1, 2)
    yield single("Pad", pixels, [0, 3, 3, 0, 0, 3, 3, 0], mode="reflect")
    yield single("Transpose", pixels, perm=[1, 2, 0, 3])
    yield single("Transpose", normal(1, 224, 224, 4).freeing(0, 1, 2), perm=[0, 3, 1, 2])
    regions = boxes(100, side=40, smallest=1, largest=39), filled(100, value=0)
    for channels in (3, 8):
        x = image(1, channels, 40, 40)
        yield single("RoiAlign", x, *regions, output_height=7, output_width=7)
