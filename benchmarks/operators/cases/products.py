"""Matrix products, convolutions, attention and recurrences."""

import numpy as np

from benchmarks.operators.case import MICROSOFT, single
from benchmarks.operators.cases.vision import window
from benchmarks.operators.operands import codes, filled, image, integers, normal, uniform, weights


def cases():
    for family in (
        _matrices,
        _convolutions,
        _attention,
        _experts,
        _states,
        _rotations,
        _recurrences,
    ):
        yield from family()


def _heads(*shape):
    return normal(*shape).freeing(0, 2)


def _matrices():
    yield single("MatMul", normal(1, 384), normal(384, 50000).freeing(1))
    yield single("MatMul", _heads(8, 12, 128, 64), normal(8, 12, 64, 128).freeing(0, 3))
    yield single("Gemm", normal(1, 384), normal(50000, 384), transB=1)
    for rows in (1, 512):
        x, matrix = normal(rows, 768), weights(768, 3072)
        yield single("MatMul", x, matrix)
        yield single("Gemm", x, matrix, weights(3072))
        yield single("FusedGemm", x, matrix, weights(3072), activation="Relu", domain=MICROSOFT)
        for name in ("FusedMatMul", "TransposeMatMul"):
            yield single(name, x, matrix, alpha=0.125, domain=MICROSOFT)
        yield single("CDist", normal(rows, 64), weights(2000, 64), domain=MICROSOFT)
    yield single("Einsum", normal(1, 100, 256), image(1, 256, 64, 64), equation="bqc,bchw->bqhw")
    yield single("Einsum", normal(8, 512, 64), normal(8, 512, 64), equation="bld,bld->bl")


def _convolutions():
    for x, filters, side, stride, groups in [
        (image(1, 3, 640, 640), 32, 3, 2, 1),
        (image(8, 64, 56, 56), 64, 3, 1, 1),
        (image(1, 1024, 14, 14), 256, 1, 1, 1),
        (image(8, 144, 56, 56), 144, 3, 1, 144),
        (image(1, 128, 56, 56), 128, 31, 1, 128),
        (image(1, 256, 56, 56), 256, 3, 1, 32),
    ]:
        kernel = weights(filters, x.shape[1] // groups, side, side)
        yield single("Conv", x, kernel, weights(filters), **window(side, stride), group=groups)
    yield single("Conv", image(1, 128, 8000), weights(128, 128, 7), dilations=[3], pads=[9, 9])
    for x in (image(1, 64, 56, 56), image(8, 256, 14, 14)):
        inputs = x, weights(x.shape[1], x.shape[1], 3, 3), weights(x.shape[1])
        yield single("FusedConv", *inputs, **window(3), activation="Relu", domain=MICROSOFT)
    yield single("ConvTranspose", image(1, 128, 64, 64), weights(128, 64, 2, 2), strides=[2, 2])
    yield single(
        "ConvTranspose", image(1, 256, 400), weights(256, 128, 16), strides=[8], pads=[4, 4]
    )


def _attention():
    for batch, length in ((8, 128), (1, 1024)):
        x, heads = normal(batch, length, 768), _heads(batch, 12, length, 64)
        yield single("Attention", heads, heads, heads, is_causal=1, opset=23)
        yield single("MultiHeadAttention", x, x, x, num_heads=12, domain=MICROSOFT)
        projection = weights(768, 2304), weights(2304)
        yield single("Attention", x, *projection, num_heads=12, domain=MICROSOFT)
    for new, past in ((1, 1023), (256, 0)):
        query, key, cache = normal(1, new, 896), normal(1, new, 128), _heads(1, 2, 1024, 64)
        last, total = filled(1, value=past + new - 1, dtype=np.int32), np.int32(past + new)
        inputs = query, key, key, cache, cache, last, total
        heads = {"num_heads": 14, "kv_num_heads": 2}
        yield single("GroupQueryAttention", *inputs, **heads, outputs=3, domain=MICROSOFT)
    token, encoded = normal(1, 1, 768), _heads(1, 12, 1500, 64)
    name = "DecoderMaskedMultiHeadAttention"
    yield single(name, token, encoded, encoded, num_heads=12, domain=MICROSOFT)


def _experts():
    experts, width, inner = 16, 1024, 512
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    first, second = (normal(*shape, deviation=0.03).constant for shape in shapes)
    packed = [codes(*shape[:2], shape[2] // 2).constant for shape in shapes]
    steps = [uniform(*shape[:2], shape[2] // 32, high=0.01).constant for shape in shapes]
    gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    for tokens in (1, 256):
        routed, settings = (normal(tokens, width), normal(tokens, experts)), gated | {"k": 4}
        yield single("MoE", *routed, first, None, second, **settings, domain=MICROSOFT)
        layers = packed[0], steps[0], None, packed[1], steps[1]
        yield single("QMoE", *routed, *layers, block_size=32, **settings, domain=MICROSOFT)


def _states():
    heads, size, contrib = 16, 128, {"domain": MICROSOFT}
    width, counts = heads * size, {"q_num_heads": heads, "kv_num_heads": heads}
    for tokens in (1, 256):
        x, key = normal(1, tokens, width), normal(1, tokens, width, deviation=size**-0.5)
        decay, rate = uniform(1, tokens, heads, low=-1, high=0), uniform(1, tokens, heads)
        inputs = key, key, x, normal(1, heads, size, size), decay, rate
        yield single("LinearAttention", *inputs, **counts, outputs=2, **contrib)
        inputs = decay, weights(heads), weights(heads), rate
        yield single("LinearAttentionGate", *inputs, outputs=2, **contrib)
        inputs = normal(1, width, tokens), weights(width, 1, 4), weights(width), normal(1, width, 3)
        yield single("CausalConvWithState", *inputs, activation="silu", outputs=2, **contrib)
        yield single("GatedRMSNorm", x, weights(size), x, **contrib)
        yield single("GatedAdd", x, x, uniform(1, tokens, 1), **contrib)
        table = uniform(2048, 64, low=-1).constant
        inputs = x, integers(3, 1, tokens, below=2048), table, table
        sections = {"mrope_section": [16, 24, 24], "num_heads": heads}
        yield single("MRotaryEmbedding", *inputs, **sections, **contrib)


def _rotations():
    for length in (1, 1024):
        x, table = _heads(1, 32, length, 128), uniform(2048, 64, low=-1).constant.sampled
        positions = integers(1, length, below=2048).freeing(0, 1)
        yield single("RotaryEmbedding", x, table, table, positions, opset=23)
        yield single("RotaryEmbedding", x, positions, table, table, domain=MICROSOFT)


def _recurrences():
    for name, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
        # As PyTorch exports it, and the only form that cuDNN has.
        form = {"linear_before_reset": 1} if name == "GRU" else {}
        for steps, batch, width, direction in [
            (200, 1, 256, "bidirectional"),
            (50, 32, 512, "forward"),
            (1, 1, 128, "forward"),
        ]:
            ways = 2 if direction == "bidirectional" else 1
            matrix = normal(ways, gates * width, width, deviation=0.5 * width**-0.5).constant
            inputs = normal(steps, batch, width), matrix, matrix, weights(ways, 2 * gates * width)
            yield single(name, *inputs, hidden_size=width, direction=direction, **form, outputs=2)
