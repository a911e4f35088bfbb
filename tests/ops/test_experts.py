"""Mixtures of experts, with onnxruntime's kernels as their definition."""

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from support.compiling import compile_for, gpu_target
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run_onnxruntime
from support.models import parse, random
from support.prepacking import for_mixed_gemm

EXPERTS = 4
SWIGLU = """activation_type = "swiglu", swiglu_fusion = 1, activation_alpha = 1.7,
    activation_beta = 1.0, swiglu_limit = 2.0"""


def mixture(node, width, kind="float", **weights):
    graph = f"""({kind}[T, {width}] x, {kind}[T, {EXPERTS}] logits) => ({kind} y) {{
        y = com.microsoft.{node}
    }}"""
    return parse(graph, 21, {"com.microsoft": 1}, **weights)


def feeds(width, *counts, dtype=np.float32):
    """One expert is chosen far more often than the others, and one hardly ever."""
    liking = np.float32([2, 0, 0, -3])
    return [
        {"x": random(n, width, dtype=dtype), "logits": dtype(random(n, EXPERTS) + liking)}
        for n in counts
    ]


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, (EXPERTS, *shape), np.uint8)


def quantized(width, inner, bits, block, dtype=np.float32):
    weights = {}
    for layer, (rows, depth) in {"1": (2 * inner, width), "2": (width, inner)}.items():
        blocks = (depth // block,) if block else ()
        scales = (1 + abs(random(EXPERTS, rows, *blocks))) / (depth**0.5 * 2 ** (bits - 1))
        weights |= {
            f"w{layer}": codes(rows, depth * bits // 8),
            f"s{layer}": dtype(scales),
            f"b{layer}": random(EXPERTS, rows, dtype=dtype),
            f"z{layer}": codes(*scales.shape[1:-1], scales.shape[-1] * bits // 8),
        }
    return weights


@pytest.mark.parametrize(
    ("attributes", "fused"),
    [
        ('activation_type = "gelu", k = 1', 1),
        (f"{SWIGLU}, k = 2, normalize_routing_weights = 1", 2),
    ],
    ids=["gelu", "swiglu"],
)
def test_experts_of_floats(device, attributes, fused):
    weights = {"w1": random(EXPERTS, fused * 24, 20) / 4, "w2": random(EXPERTS, 20, 24) / 4}
    biases = {"b1": random(EXPERTS, fused * 24), "b2": random(EXPERTS, 20)}
    model = mixture(f"MoE <{attributes}> (x, logits, w1, b1, w2, b2)", 20, **weights, **biases)
    assert assert_matches_onnxruntime(model, feeds(20, 1, 5, 90), device).variants.built == 1


@pytest.mark.parametrize(
    ("bits", "block", "inner", "more"),
    [
        (4, 32, 64, ', "", "", "", z1, z2'),
        (8, 0, 48, ""),
        (4, 0, 12, ', "", "", "", z1, z2'),
    ],
    ids=["blocks", "rows", "too short for blocks"],
)
def test_quantized_experts(device, bits, block, inner, more):
    sizes = f"expert_weight_bits = {bits}" + f", block_size = {block}" * bool(block)
    node = f"""QMoE <{SWIGLU}, {sizes}, k = 2, normalize_routing_weights = 1>
        (x, logits, w1, s1, b1, w2, s2, b2{more})"""
    model = mixture(node, 64, **quantized(64, inner, bits, block))
    assert_matches_onnxruntime(model, feeds(64, 1, 14, 70), device, atol=1e-4)


def test_quantized_experts_in_float16(device):
    node = f"""QMoE <{SWIGLU}, block_size = 32, k = 2, normalize_routing_weights = 1>
        (x, logits, w1, s1, b1, w2, s2, b2)"""
    weights = quantized(128, 128, 4, 32, np.float16)
    wide = {name: np.float32(x) if x.dtype == np.float16 else x for name, x in weights.items()}
    runner = open_model(mixture(node, 128, "float16", **weights), device)
    for feed in feeds(128, 1, 210, dtype=np.float16):
        (expected,) = run_onnxruntime(
            mixture(node, 128, **wide), {name: np.float32(x) for name, x in feed.items()}
        )
        assert_same(np.float32(runner.run(feed)[0]), expected, rtol=2e-3, atol=4e-3)


@pytest.mark.parametrize("target", [None, gpu_target(80, tensor_cores=False)], ids=["cpu", "gpu"])
def test_the_experts_stay_packed(target):
    weights = quantized(256, 256, 4, 64)
    node = f'QMoE <{SWIGLU}, block_size = 64, k = 2> (x, logits, w1, s1, "", w2, s2)'
    program = compile_for(mixture(node, 256, **weights), target).program
    assert program.weight_bytes < 1.3 * (weights["w1"].nbytes + weights["w2"].nbytes)


ROUTING = f"{SWIGLU}, k = 2, normalize_routing_weights = 1"


def assert_same_mixtures(model, plain, device, width):
    runner = open_model(model, device)
    for feed in feeds(width, 1, 40):
        assert_same(runner.run(feed), run_onnxruntime(plain, feed), atol=1e-4)


def prepacked_pair(bits, block, mode="", width=128, inner=128, dtype=np.float32, kind="float"):
    """The same experts in onnxruntime's layouts for CUDA and for the CPU. fc2 is square."""
    raw = {x: y for x, y in quantized(width, inner, bits, block, dtype).items() if x[0] != "z"}
    packed = {
        name: np.stack([for_mixed_gemm(x, bits) for x in raw[name]]).reshape(EXPERTS, depth, -1)
        for name, depth in (("w1", width), ("w2", inner))
    }
    sizes = f"expert_weight_bits = {bits}" + f", block_size = {block}" * bool(block)
    node = f"QMoE <{ROUTING}, {sizes}{{}}> (x, logits, w1, s1, b1, w2, s2, b2)"
    return (
        mixture(node.format(mode), width, kind, **raw | packed),
        mixture(node.format(""), width, kind, **raw),
    )


@pytest.mark.parametrize(
    ("bits", "block", "mode"), [(4, 32, ""), (8, 0, ", weights_prepacked = 1")]
)
def test_experts_that_are_prepacked_for_cuda(bits, block, mode):
    assert_same_mixtures(*prepacked_pair(bits, block, mode), "cpu", 128)


def float4_pair(quant_type, prepacked=-1, width=64, inner=64, dtype=np.float32, kind="float"):
    """Experts in float4, and in the floats that those stand for."""
    block, narrow = (32, float8_e8m0fnu) if quant_type == "fp4" else (16, float8_e4m3fn)
    packed, plain = {}, {}
    for layer, (rows, depth) in {"1": (2 * inner, width), "2": (width, inner)}.items():
        fields, factors = codes(rows, depth) & 15, np.float32([1, 2, 3, 5]) / (16 * depth**0.5)
        scales = (1 + abs(random(EXPERTS, rows, depth // block))).astype(narrow)
        stored = fields if prepacked == 1 else fields.transpose(0, 2, 1)
        pairs = (stored[..., ::2] | stored[..., 1::2] << 4).reshape(EXPERTS, depth, -1)
        packed |= {f"w{layer}": pairs, f"s{layer}": scales, f"g{layer}": factors}
        levels = np.float32(fields.view(float4_e2m1fn)) * np.float32(scales).repeat(block, 2)
        plain[f"w{layer}"] = dtype(levels * factors[:, None, None])
    inputs = 'x, logits, w1, s1, "", w2, s2, ' + '"", ' * 8 + "g1, g2"
    node = f'QMoE <{ROUTING}, quant_type = "{quant_type}", weights_prepacked = {prepacked}>'
    return (
        mixture(f"{node} ({inputs})", width, kind, **packed),
        mixture(f'MoE <{ROUTING}> (x, logits, w1, "", w2)', width, kind, **plain),
    )


@pytest.mark.parametrize(("quant_type", "prepacked"), [("fp4", -1), ("nvfp4", 1)])
def test_experts_in_float4(device, quant_type, prepacked):
    assert_same_mixtures(*float4_pair(quant_type, prepacked), device, 64)


def test_the_sparse_mixer_shares_only_among_near_ties(device):
    node = 'MoE <k = 2, use_sparse_mixer = 1, activation_type = "identity"> (x, logits, w1, "", w2)'
    each = np.eye(EXPERTS, dtype=np.float32)
    model = mixture(node, EXPERTS, w1=each[:, None], w2=each[:, :, None])
    logits = np.float32([[3, 1, 2, 0], [1, 5, 4.95, 0], [-1, -2, -2.02, -9]])
    expected = [
        [1, 0, 1, 0],
        [0, 1 / (1 + np.exp(-0.05)), 1, 0],
        [1, 1 / (1 + np.exp(-0.02)), 0, 0],
    ]
    (y,) = open_model(model, device).run({"x": np.ones_like(logits), "logits": logits})
    assert_same(y, np.float32(expected))
