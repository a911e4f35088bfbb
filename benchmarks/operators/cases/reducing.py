"""Reductions, and the operators that are made of them."""

import numpy as np

from benchmarks.operators.case import MICROSOFT, single
from benchmarks.operators.operands import filled, image, integers, normal, scales, uniform, weights

VOCABULARY = 151936
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def cases():
    for family in (_reductions, _softmaxes, _norms_of_rows, _norms_of_images, _signals):
        yield from family()


def _reduce(name, x, axes):
    about = f"axes {' '.join(map(str, axes))}"
    if name == "Sum":
        return single("ReduceSum", x, axes, about=about)
    return single(f"Reduce{name}", x, axes=axes, about=about)


def _reductions():
    for name in _REDUCTIONS.split():
        yield _reduce(name, uniform(8, 512, 768, low=0.9, high=1.1), [2])
        yield _reduce(name, uniform(1, 64, 160, 160, low=0.9, high=1.1).freeing(0, 2, 3), [1])
    photograph = uniform(1, 3, 1080, 1920).freeing(0, 2, 3)
    yield _reduce("Mean", photograph, [0, 1, 2, 3])
    yield _reduce("Max", photograph, [0, 1, 2, 3])
    yield _reduce("Mean", photograph, [2, 3])
    yield _reduce("Mean", uniform(1, 720, 1280, 3), [1, 2])
    yield _reduce("Mean", uniform(32, 128, 384), [1])
    yield _reduce("Sum", uniform(100000, 64), [0])
    yield _reduce("Sum", uniform(500000, 4), [1])
    yield _reduce("Max", normal(1, 8400, 80), [2])
    for name in ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"):
        yield single(name, image(32, 2048, 7, 7))
        yield single(name, image(1, 32, 256, 256))
    for name in ("ArgMax", "ArgMin"):
        yield single(name, normal(1, VOCABULARY), axis=1)
        yield single(name, normal(6, 40, 6625), axis=2)
        yield single(name, image(1, 21, 512, 512), axis=1)


def _softmaxes():
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield single(name, normal(1, VOCABULARY))
        yield single(name, normal(2, 12, 384, 384).freeing(0, 2, 3))
    yield single("Softmax", normal(32, 50257))
    yield single("Softmax", image(1, 21, 512, 512), axis=1)
    yield single("Softmax", normal(1, 8400, 4, 16))
    for x in (normal(1, VOCABULARY), normal(64, 32000)):
        yield single("Multinomial", x, sample_size=4096 // x.shape[0], random=True)


def _norms_of_rows():
    for shape in ((1, 1, 4096), (8, 512, 768)):
        x, gain = normal(*shape), weights(shape[-1])
        yield single("LayerNormalization", x, gain, gain)
        yield single("RMSNormalization", x, gain, opset=23)
        yield single("SimplifiedLayerNormalization", x, gain)
        yield single("LpNormalization", x)
        yield single("SkipLayerNormalization", x, x, gain, gain, domain=MICROSOFT)
        yield single("SkipSimplifiedLayerNormalization", x, x, gain, domain=MICROSOFT)
    for batch in (1, 32):
        ids = [integers(batch, 128, below=size, dtype=np.int32) for size in (30522, 2)]
        tables = [weights(rows, 384).sampled for rows in (30522, 512, 2)]
        gains, seen = [weights(384)] * 2, filled(batch, 128, value=1, dtype=np.int32)
        yield single(
            "EmbedLayerNormalization", *ids, *tables, *gains, seen, outputs=2, domain=MICROSOFT
        )


def _norms_of_images():
    for x in (image(1, 32, 512, 256), image(2, 320, 64, 64)):
        gain = weights(x.shape[1])
        yield single("BatchNormalization", x, gain, gain, gain, scales(x.shape[1]))
        yield single("InstanceNormalization", x, gain, gain)
        yield single("GroupNormalization", x, gain, gain, num_groups=32, opset=21)
        yield single("MeanVarianceNormalization", x)
    yield single("LRN", image(1, 96, 55, 55), size=5)
    yield single("LRN", image(8, 192, 56, 56), size=5)


def _signals():
    yield single("DFT", normal(1, 65536, 1), axis=1)
    yield single("DFT", normal(1000, 512, 1).freeing(0), axis=1, onesided=1)
    for samples, window, hop in ((160000, 400, 160), (220500, 1024, 256)):
        signal = normal(1, samples, 1)
        yield single("STFT", signal, hop, uniform(window).constant, window)
    for count, side in ((4096, 3), (16, 32)):
        matrices = normal(count, side, side).freeing(0)
        yield single("Det", matrices)
        yield single("Inverse", _dominant(matrices), domain=MICROSOFT)


def _dominant(matrices):
    """With a large diagonal, as the inverse of a random matrix is mostly rounding error."""
    side = matrices.shape[-1]
    return matrices.mapped(lambda x: x + 2 * side * np.eye(side))
