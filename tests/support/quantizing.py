"""Float32 networks to quantize, and folders of feeds for them."""

from pathlib import Path

import numpy as np

from support.models import parse, random


def convolutions(opset=17):
    """A batch norm, a residual, a Concat, pooling, a grouped ConvTranspose and a classifier."""
    return parse(
        """(float[N, 3, 12, 12] x) => (float y) {
            [stem] a = Conv<pads=[1, 1, 1, 1]>(x, w1)
            b = BatchNormalization(a, gain, shift, mean, variance)
            c = Relu(b)
            [depthwise] d = Conv<pads=[1, 1, 1, 1], group=8>(c, w2, b2)
            e = Add(d, c)
            f = Relu(e)
            [side] g = Conv(f, w3, b3)
            h = Concat<axis=1>(f, g)
            i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(h)
            [up] j = ConvTranspose<strides=[2, 2], group=2>(i, w4, b4)
            k = GlobalMaxPool(j)
            l = Flatten(k)
            [head] y = Gemm<transB=1>(l, w5, b5)
        }""",
        opset,
        w1=random(8, 3, 3, 3) / 5,
        gain=random(8, seed=1) / 4 + 1,
        shift=random(8, seed=2),
        mean=random(8, seed=3),
        variance=np.abs(random(8, seed=4)) + 1,
        w2=random(8, 1, 3, 3) / 3,
        b2=random(8),
        w3=random(8, 8, 1, 1) / 3,
        b3=random(8, seed=5),
        w4=random(16, 4, 2, 2) / 3,
        b4=random(8, seed=6),
        w5=random(10, 8),
        b5=random(10),
    )


def products(opset=17):
    """Three layers, whose inner extents are no multiples of a block."""
    return parse(
        """(float[N, 72] x) => (float y) {
            [first] a = MatMul(x, w1)
            b = Relu(a)
            [second] c = Gemm<transB=1>(b, w2, b2)
            d = Add(c, x)
            [third] y = MatMul(d, w3)
        }""",
        opset,
        w1=random(72, 48) / 8,
        w2=random(72, 48, seed=1) / 8,
        b2=random(72),
        w3=random(72, 16) / 8,
    )


def feeds_for(model, count=8, rows=8, seed=1):
    shape = [x.dim_value or rows for x in model.graph.input[0].type.tensor_type.shape.dim]
    return [{"x": random(*shape, seed=100 * seed + number)} for number in range(count)]


def save_feeds(feeds, folder="feeds"):
    Path(folder).mkdir(exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(Path(folder, f"{number}.npz"), **feed)
