"""Common operators in element types besides float32."""

import numpy as np
from onnx import TensorProto

from benchmarks.operators.case import ML, single
from benchmarks.operators.cases.vision import window
from benchmarks.operators.operands import (
    codes,
    distinct,
    image,
    integers,
    mask,
    normal,
    texts,
    uniform,
    vocabulary,
    weights,
)


def cases():
    for family in (_halves, _doubles, _integers, _bytes, _strings):
        for case in family():
            yield case.about(family.__name__.strip("_"))


def _halves():
    half = np.float16
    x, gain = normal(4, 256, 1024).of(half), weights(1024).of(half)
    for name in ("Sigmoid", "Erf", "Softmax"):
        yield single(name, x)
    yield single("Add", x, x)
    yield single("Cast", x, to=TensorProto.FLOAT)
    yield single("LayerNormalization", x, gain, gain)
    yield single("ReduceMean", x, axes=[1])
    yield single("ArgMax", normal(8, 32000).of(half), axis=1)
    yield single("TopK", normal(8, 32000).of(half), [40], outputs=2)
    yield single("Transpose", x, perm=[0, 2, 1])
    yield single("Gather", weights(32000, 512).of(half).sampled, integers(8, 256, below=32000))
    pixels = image(2, 64, 128, 128).of(half)
    yield single("Concat", pixels, pixels, axis=1)
    yield single("MaxPool", pixels, **window(3, 2))
    yield single("Resize", pixels, None, [1.0, 1.0, 2.0, 2.0], mode="linear")
    yield single("InstanceNormalization", pixels, *[weights(64).of(half)] * 2)


def _doubles():
    x = uniform(2000, 500, low=0.1).of(np.float64)
    for name in ("Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Sin", "Softmax"):
        yield single(name, x)
    for name in ("Div", "Pow"):
        yield single(name, x, x)
    yield single("ReduceSum", x, [0])
    yield single("CumSum", x, 1)
    yield single("TopK", x, [10], outputs=2)
    yield single("MatMul", x, weights(500, 200).of(np.float64))
    yield single("MatMul", *[normal(1024, 1024).of(np.float64)] * 2)
    yield single("Gemm", normal(1, 500).of(np.float64), weights(500, 2000).of(np.float64))


def _integers():
    x = integers(1000, 1000, low=1, below=1 << 20)
    for name in ("Add", "Mul", "Div", "Mod", "Equal", "Max"):
        yield single(name, x, x)
    yield single("Div", x.of(np.int32), np.int32(80), about="by a constant")
    yield single("Pow", integers(1000, 1000, below=100), 2)
    yield single("Cast", x, to=TensorProto.FLOAT)
    yield single("Cast", normal(1000, 1000), to=TensorProto.INT64, about="from floats")
    yield single("Clip", x, 10, 1000)
    yield single("ReduceSum", x, [1])
    yield single("ReduceMax", x, axes=[0])
    yield single("ArgMax", x.of(np.int32), axis=1)
    yield single("TopK", distinct(100, 5000, below=1 << 40), [100], outputs=2)
    yield single("Transpose", x, perm=[1, 0])
    yield single("NonZero", integers(64, 4096, below=3))
    yield single("MatMul", *[integers(256, 256, below=100, dtype=np.int32)] * 2)
    counted = integers(100000, below=256), integers(100000, below=2)
    yield single("ScatterElements", integers(256, below=1), *counted, reduction="add")


def _bytes():
    pixels, truths = codes(1, 3, 720, 1280).freeing(0, 2, 3), mask(16, 512, 512)
    yield single("Resize", pixels, None, None, [1, 3, 360, 640])
    yield single(
        "Resize", codes(1, 720, 1280, 3), None, None, [1, 360, 640, 3], mode="linear", steps=1
    )
    yield single("Pad", codes(1, 720, 1280, 3), [0, 280, 0, 0] * 2, np.uint8(114))
    yield single("MaxPool", pixels, **window(5))
    yield single("Slice", codes(1, 720, 1280, 3), [-1], [-4], [3], [-1])
    yield single("Gather", codes(1, 720, 1280, 3), [2, 1, 0], axis=3)
    yield single("Gather", codes(256).constant, integers(720, 1280, below=256, dtype=np.int32))
    yield single("Transpose", truths, perm=[0, 2, 1])
    yield single("Cast", truths, to=TensorProto.FLOAT)
    yield single("Cast", uniform(1, 3, 720, 1280, high=255), to=TensorProto.UINT8)
    yield single("ReduceMax", codes(16, 512, 512), axes=[0])
    yield single("Where", mask(8, 1, 256, 256), normal(8, 12, 256, 256), -1e9)


def _strings():
    words, known = texts(20000, known=100000), vocabulary(1000)
    yield single("LabelEncoder", words, keys_strings=known, values_int64s=range(1000), domain=ML)
    numbers = integers(20000, below=1000)
    yield single(
        "LabelEncoder", numbers, keys_int64s=range(1000), values_strings=known, domain=ML
    ).about("to text")
    yield single("OneHotEncoder", texts(20000, 1, known=50), cats_strings=known[:50], domain=ML)
    yield single("Equal", words, words, opset=19)
    yield single("Gather", words, integers(5000, below=20000))
    yield single("Concat", words, words, axis=0)
    yield single("Cast", numbers, to=TensorProto.STRING, about="classes")
    yield single("Cast", integers(20000, below=1 << 30), to=TensorProto.STRING, about="numbers")
    yield single("Cast", normal(20000), to=TensorProto.STRING, about="floats")
    numerals = integers(20000, below=1 << 30).mapped(lambda x: x.astype(str)).of(object)
    yield single("Cast", numerals, to=TensorProto.INT64, about="from text")
    pairs = [word for number in range(1000) for word in (known[number], known[number * 7 % 1000])]
    pool = {"pool_strings": known + pairs, "ngram_counts": [0, 1000], "ngram_indexes": range(2000)}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    weighted = {"mode": "TFIDF", "weights": [0.5] * 2000}
    yield single("TfIdfVectorizer", texts(500, 200, known=3000), **weighted, **lengths, **pool)
