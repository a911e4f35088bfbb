"""Pooling and resampling."""

import numpy as np

from benchmarks.operators.case import MICROSOFT, single
from benchmarks.operators.operands import Operand, boxes, filled, image, normal, uniform, weights


def cases():
    for family in (_pools, _resizes, _samplers, _regions):
        yield from family()


def window(side, stride=1):
    return {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [(side - 1) // 2] * 4}


def _pools():
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield single(name, image(8, 64, 112, 112), **window(3, 2), about="3x3, stride 2")
        yield single(name, image(1, 256, 40, 40), **window(13), about="13x13")
    yield single("MaxPool", image(1, 64, 360, 480), **window(2, 2), outputs=2, about="indices")
    for x in (image(1, 64, 180, 240), image(4, 256, 22, 30)):
        places = Operand(x.shape, _corners_of_windows, np.int64, x.free)
        yield single("MaxUnpool", x, places, **window(2, 2))
    yield single(
        "Col2Im", normal(1, 64 * 9, 64 * 64).freeing(0), [64, 64], [3, 3], pads=[1] * 4, opset=18
    )
    yield single(
        "Col2Im", normal(8, 768, 196).freeing(0), [224, 224], [16, 16], strides=[16, 16], opset=18
    )


def _corners_of_windows(rng, shape):
    *planes, height, width = shape
    whole = np.arange(4 * np.prod(shape)).reshape(*planes, 2 * height, 2 * width)
    return whole[..., ::2, ::2] + rng.integers(2, size=shape)


def _resizes():
    for mode in ("nearest", "linear", "cubic"):
        doubling = image(1, 128, 80, 80), None, [1.0, 1.0, 2.0, 2.0]
        yield single("Resize", *doubling, mode=mode, about=f"{mode}, doubled")
    shrinking = image(1, 3, 2160, 3840).freeing(2, 3), None, None, [1, 3, 224, 224]
    yield single("Resize", shrinking[0].sampled, *shrinking[1:], mode="linear", about="to 224")
    yield single("Resize", *shrinking, mode="linear", antialias=1, opset=18, about="antialiased")
    yield single("Resize", image(1, 21, 64, 64), None, [1.0, 1.0, 8.0, 8.0], mode="linear")
    for x in (image(1, 256, 20, 20), image(1, 64, 160, 160)):
        yield single("Upsample", x, [1.0, 1.0, 2.0, 2.0], opset=9)


def _samplers():
    for x, points in ((image(1, 3, 720, 1280), (720, 1280)), (image(8, 32, 80, 80), (300, 4))):
        grid = uniform(x.shape[0], *points, 2, low=-1)
        yield single("GridSample", x.sampled, grid)
        yield single("GridSample", x.sampled, grid, domain=MICROSOFT)
    for batch, side in ((1, 512), (64, 64)):
        yield single("AffineGrid", normal(batch, 2, 3).freeing(0), [batch, 3, side, side], opset=20)
    for channels, side in ((64, 64), (256, 20)):
        x, offsets = image(1, channels, side, side), image(1, 18, side, side)
        kernel = weights(channels, channels, 3, 3)
        yield single("DeformConv", x, kernel, offsets, pads=[1] * 4, opset=19)


def _regions():
    features = image(1, 256, 100, 100)
    usual = boxes(200, side=100, smallest=4, largest=60)
    uneven = boxes(301, side=100, smallest=2, largest=7).mapped(
        lambda x: np.vstack([x[1:], [0, 0, 99, 99]])
    )
    for regions, ratio, about in [
        (usual, 2, "2 samples"),
        (usual, 0, "adaptive"),
        (uneven, 0, "adaptive, one large box"),
    ]:
        inputs = features, regions, filled(regions.shape[0], value=0)
        sizes = {"output_height": 7, "output_width": 7}
        yield single("RoiAlign", *inputs, **sizes, sampling_ratio=ratio, about=about)
    for count in (32, 300):
        corners = boxes(count, side=38, smallest=4, largest=30)
        regions = Operand((count, 5), lambda rng, _, x=corners: np.insert(x.make(rng), 0, 0, 1))
        yield single("MaxRoiPool", image(1, 256, 38, 38), regions, pooled_shape=[7, 7])
