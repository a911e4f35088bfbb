"""Operators that copy, fill or rearrange."""

import numpy as np

from benchmarks.operators.case import MICROSOFT, several, single
from benchmarks.operators.operands import codes, image, integers, normal, weights


def cases():
    for family in (_transposes, _views, _joins, _fills, _gathers):
        yield from family()


def _transposes():
    for x, order in [
        (normal(2048, 2048).freeing(0, 1), (1, 0)),
        (normal(1, 84, 8400).freeing(0, 2), (0, 2, 1)),
        (normal(8, 512, 12, 64).freeing(0, 1), (0, 2, 1, 3)),
        (normal(8, 384, 12, 64).freeing(0, 1), (0, 2, 3, 1)),
        (image(8, 96, 56, 56), (0, 2, 3, 1)),
        (normal(1, 1080, 1920, 3), (0, 3, 1, 2)),
        (image(1, 3, 1080, 1920), (0, 2, 3, 1)),
        (codes(4, 720, 1280, 3), (0, 3, 1, 2)),
    ]:
        yield single("Transpose", x, perm=order, about="".join(map(str, order)))
    for x in (image(1, 48, 270, 480), image(8, 256, 28, 28)):
        yield single("DepthToSpace", x, blocksize=4, mode="CRD")
        yield single("SpaceToDepth", x, blocksize=2)


def _views():
    for x in (normal(1, 128, 768), normal(1, 4096, 1024)):
        yield single("Identity", x)
        yield single("Flatten", x, axis=2)
        yield single("Reshape", x, [0, 0, -1, 64])
        yield single("Squeeze", x.freeing(1), [0])
        yield single("Unsqueeze", x, [1])
        yield single("Slice", x.sampled, [0], [384], [2])
        yield single("DynamicSlice", x.sampled, [0], [384], [2], opset=9)
    for x in (image(1, 3, 640, 640), image(8, 64, 112, 112)):
        yield single("Slice", x.sampled, [0, 1], [9999, 9999], [2, 3], [2, 2], about="strided")
        yield single("Crop", x, border=[8, 8, 8, 8], opset=9)
        yield single("ImageScaler", x, scale=0.5, bias=[0.1] * x.shape[1], opset=9)
    for steps, batch in ((200, 16), (50, 256)):
        lengths = integers(batch, low=1, below=steps)
        yield single("ReverseSequence", normal(steps, batch, 256), lengths)


def _joins():
    yield single("Concat", *[image(1, 64, 160, 160)] * 3, axis=1)
    yield single("Concat", normal(4, 12, 1023, 64), normal(4, 12, 1, 64), axis=2)
    yield single("Concat", *[normal(1, 76725, 1)] * 4, axis=2)
    yield single("Split", normal(8, 128, 2304), axis=2, outputs=3)
    yield single("Split", image(1, 64, 160, 160), axis=1, outputs=2)
    for x in (image(1, 3, 720, 1280), image(8, 64, 56, 56)):
        for mode in ("constant", "reflect"):
            yield single("Pad", x, [0, 0, 3, 3] * 2, mode=mode, about=mode)
    yield single("Expand", normal(8, 1, 1, 512), [1, 1, 512, 1])
    yield single("Expand", normal(1, 8, 1, 1024, 128), [1, 1, 4, 1, 1])
    yield single("Tile", normal(1, 900, 256), [8, 1, 1])
    yield single("Tile", normal(8400, 1), [1, 80])


def _fills():
    for side in (512, 2048):
        square = normal(side, side).freeing(0, 1)
        yield single("Trilu", square, upper=0)
        yield single("Trilu", square, upper=0, domain=MICROSOFT)
        yield single("EyeLike", square)
        yield several("ConstantOfShape", "shape = Shape(x) y = ConstantOfShape(shape)", x=square)
        counting = "count = Size(x) y = Range(zero, count, one)"
        yield several("Range", counting, x=normal(side * 100).sampled, zero=0, one=1)
    yield single("OneHot", integers(8, 512, below=1000), 1000, [0.0, 1.0])
    yield single("OneHot", integers(1, 512, 512, below=21), 21, [0.0, 1.0])


def _gathers():
    yield single("Gather", weights(30522, 384).sampled, integers(32, 128, below=30522))
    yield single("Gather", normal(76725, 4).sampled, integers(5000, below=76725))
    yield single("Gather", normal(64, 8400).sampled, integers(2000, below=8400), axis=1)
    for rows, picked, width in ((8400, 300, 256), (50000, 50000, 64)):
        table = normal(1, rows, width).sampled
        yield single("GatherElements", table, integers(1, picked, width, below=rows), axis=1)
        yield single("GatherND", table, integers(1, picked, 1, below=rows), batch_dims=1)
    for cache, new in (((1, 8, 4096, 128), 1), ((4, 8, 1024, 64), 128)):
        update, starts = normal(*cache[:2], new, cache[3]), np.full(cache[0], 100)
        yield single("TensorScatter", normal(*cache), update, starts, opset=24)
