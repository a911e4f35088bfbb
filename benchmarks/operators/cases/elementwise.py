"""Operators that compute each element by itself."""

import numpy as np
from onnx import TensorProto

from benchmarks.operators.case import MICROSOFT, single
from benchmarks.operators.operands import image, integers, mask, normal, uniform, weights

# A feed-forward layer of BERT, and an early layer of a detector.
TOKENS, PIXELS = (1, 128, 3072), (1, 32, 320, 320)

_OF_ANY_NUMBER = """
    Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish IsInf IsNaN LeakyRelu
    Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu
"""
_OF_FRACTIONS = "Acos Asin Atanh Log Reciprocal Sqrt Tan"
_OF_TWO_NUMBERS = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"
_LATER_OPSETS = {"Mish": 18, "Gelu": 20, "Swish": 24}


def cases():
    for shape in (TOKENS, PIXELS):
        for family in (_unary, _binary, _logical, _random, _withdrawn):
            yield from family(shape)
    yield single("Add", image(8, 256, 56, 56), weights(256, 1, 1))
    yield single("Add", normal(8, 12, 128, 128), normal(8, 1, 1, 128).freeing(0))
    yield single("Mul", image(8, 96, 56, 56), normal(8, 96, 1, 1).freeing(0))
    yield single("Sub", normal(1, 1080, 1920, 3), weights(3))
    yield single("Cast", integers(1, 1080, 1920, 3, below=256, dtype=np.uint8), to=1)


def _unary(shape):
    x = normal(*shape)
    yield from (single(name, x) for name in _OF_ANY_NUMBER.split())
    yield from (single(name, x, opset=opset) for name, opset in _LATER_OPSETS.items())
    yield from (
        single(name, uniform(*shape, low=0.01, high=0.99)) for name in _OF_FRACTIONS.split()
    )
    yield from (single(name, x, domain=MICROSOFT) for name in ("FastGelu", "Gelu", "QuickGelu"))
    yield single("Acosh", uniform(*shape, low=1.1, high=9))
    yield single("BiasGelu", x, weights(shape[-1]), domain=MICROSOFT)
    yield single("Clip", x, 0.0, 6.0)
    yield single("PRelu", x, weights(shape[-1]))
    yield single("Pow", x, 2.0, about="square")
    yield single("Pow", uniform(*shape), 2.2, about="gamma")
    yield single("Cast", x, to=TensorProto.FLOAT16)
    yield single("CastLike", x, np.float16(0))
    yield single("BitCast", x, to=TensorProto.INT32, opset=26)


def _binary(shape):
    x = normal(*shape)
    yield from (single(name, x, x) for name in _OF_TWO_NUMBERS.split())
    yield single("Where", mask(*shape), x, x)
    yield single("Mod", integers(*shape, below=1 << 20), 91)


def _logical(shape):
    truths, bits = mask(*shape), integers(*shape, below=1 << 30, dtype=np.int32)
    yield single("Not", truths)
    yield single("BitwiseNot", bits, opset=18)
    yield single("BitShift", bits.of(np.uint32), np.uint32(3), direction="RIGHT")
    for name in ("And", "Or", "Xor"):
        yield single(name, truths, truths)
        yield single(f"Bitwise{name}", bits, bits, opset=18)


def _random(shape):
    for name in ("RandomNormal", "RandomUniform"):
        yield single(name, shape=shape, about="x".join(map(str, shape)), random=True)
        yield single(f"{name}Like", normal(*shape), random=True)
    yield single("Bernoulli", uniform(*shape), random=True)
    yield single("Dropout", normal(*shape), 0.1, True, random=True)


def _withdrawn(shape):
    for name in ("Affine", "ParametricSoftplus", "ScaledTanh"):
        yield single(name, normal(*shape), alpha=0.5, beta=2.0, opset=9)
    yield single("Scale", normal(*shape), scale=0.5, opset=9)
