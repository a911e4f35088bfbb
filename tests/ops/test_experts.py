"""Mixtures of experts, with onnxruntime's kernels as their definition."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run_onnxruntime
from support.models import parse, random

from lockstep.errors import InvalidGraph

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


def test_weights_that_are_prepacked_for_cuda_are_refused():
    weights = quantized(64, 64, 4, 32)
    weights["w1"] = weights["w1"].reshape(EXPERTS, 64, 64)
    node = f'QMoE <{SWIGLU}, block_size = 32> (x, logits, w1, s1, "", w2, s2)'
    with pytest.raises(InvalidGraph, match="qmoe_weights_prepacked=0"):
        open_model(mixture(node, 64, **weights), "reference")
