"""Operators on quantized tensors."""

import functools

import numpy as np

from benchmarks.operators.case import MICROSOFT, single
from benchmarks.operators.cases.vision import window
from benchmarks.operators.operands import (
    codes,
    integers,
    mask,
    normal,
    scales,
    weight_codes,
    weights,
)

# A scale and a zero point.
ACTIVATION, WEIGHT, SUM = (0.02, np.uint8(128)), (0.002, np.int8(0)), (0.1, np.uint8(128))

contributed = functools.partial(single, domain=MICROSOFT)


def cases():
    for shape in ((1, 64, 56, 56), (8, 256, 28, 28)):
        yield from _conversions(shape)
        yield from _layers(codes(*shape).freeing(0, 2, 3))
    for rows in (1, 256):
        yield from _products(rows)
    for batch in (1, 8):
        yield from _language_layers(batch)


def _conversions(shape):
    for domain in ("", MICROSOFT):
        yield single("QuantizeLinear", normal(*shape), *ACTIVATION, domain=domain, steps=1)
        yield single("DequantizeLinear", codes(*shape), *ACTIVATION, domain=domain)
    yield single("DynamicQuantizeLinear", normal(*shape), outputs=3, steps=1)


def _layers(x):
    layer, given = functools.partial(contributed, steps=1), (x, *ACTIVATION)
    yield layer("QLinearAdd", *given, *given, *SUM)
    yield layer("QLinearMul", *given, *given, *SUM)
    yield layer("QLinearLeakyRelu", *given, *ACTIVATION, alpha=0.1)
    yield layer("QLinearSigmoid", *given, 1 / 256, np.uint8(0))
    yield layer("QLinearSoftmax", *given, 1 / 256, np.uint8(0), lazy=lambda: {"opset": 13})
    yield layer("QLinearWhere", mask(*x.shape), *given, *given, *SUM)
    yield layer("QLinearConcat", *SUM, *given, *given, axis=1)
    yield layer("QLinearAveragePool", *given, *ACTIVATION, **window(2, 2))
    yield layer("QLinearGlobalAveragePool", *given, *ACTIVATION)
    batch, channels, *sides = x.shape
    yield contributed("NhwcMaxPool", codes(batch, *sides, channels), **window(3, 2))
    kernel = weight_codes(64, channels, 3, 3)
    yield single("ConvInteger", x, kernel, ACTIVATION[1], **window(3))
    for domain in ("", MICROSOFT):
        yield layer("QLinearConv", *given, kernel, *WEIGHT, *SUM, **window(3), domain=domain)


def _products(rows):
    x, matrix = codes(rows, 768), weight_codes(768, 3072)
    yield single("MatMulInteger", x, matrix, ACTIVATION[1])
    yield single("QLinearMatMul", x, *ACTIVATION, matrix, *WEIGHT, *SUM, steps=1)
    yield contributed("QGemm", x, *ACTIVATION, matrix, *WEIGHT, None, *SUM, steps=1)
    yield contributed("MatMulIntegerToFloat", x, matrix, ACTIVATION[0], WEIGHT[0], ACTIVATION[1])
    yield contributed("DynamicQuantizeMatMul", normal(rows, 768), matrix, WEIGHT[0])
    blocks = codes(4096, 32, 16).constant, scales(4096 * 32)
    yield contributed("MatMulNBits", normal(rows, 1024), *blocks, K=1024, N=4096, block_size=32)
    halves = codes(4096 * 512).constant, scales(4096 * 16)
    sizes = {"K": 1024, "N": 4096, "block_size": 64}
    yield contributed("MatMulBnb4", normal(rows, 1024), *halves, **sizes, quant_type=1)
    table, ids = codes(32000, 256).constant.sampled, integers(1, rows, below=32000).freeing(0, 1)
    yield contributed("GatherBlockQuantized", table, ids, scales(32000, 16).sampled, block_size=32)


def _language_layers(batch):
    projection = weight_codes(768, 2304), weights(2304), ACTIVATION[0], WEIGHT[0]
    x = codes(batch, 128, 768)
    yield contributed("QAttention", x, *projection, None, ACTIVATION[1], num_heads=12)
    ids = [integers(batch, 128, below=size, dtype=np.int32) for size in (30522, 2)]
    tables = [codes(rows, 384).constant.sampled for rows in (30522, 512, 2)]
    inputs = *ids, *tables, *[codes(384).constant] * 2, None
    quantization = *[ACTIVATION[0]] * 5, *[ACTIVATION[1]] * 5
    yield contributed("QEmbedLayerNormalization", *inputs, *quantization, outputs=2)
    matrix, quantization = weight_codes(1, 256, 1024), ([WEIGHT[0]], [WEIGHT[1]])
    inputs = normal(1, 16 * batch, 256), matrix, matrix, *[None] * 5, *quantization * 2
    # onnxruntime rounds the activations to eight bits, and lockstep does not.
    yield contributed("DynamicQuantizeLSTM", *inputs, hidden_size=256, tolerance=0.03)
