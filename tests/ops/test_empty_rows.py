"""A query that sees no key gives zeros, by whatever route its keys are hidden."""

import numpy as np
import pytest
from support.compiling import compile_for, kinds
from support.engines import assert_same, open_model, run_onnxruntime
from support.models import parse, random

TOKENS, PADDED = 5, 2
IS_REAL = np.arange(TOKENS) >= PADDED
FEED = {
    "x": random(1, TOKENS, 32),
    "bias": np.float32(np.where(IS_REAL, 0, -np.inf) * np.ones((1, 1, TOKENS, 1))),
}
WEIGHTS = {
    "w": random(32, 96) / 6,
    "offsets": random(96),
    "codes": np.int8(random(32, 96) * 10),
    "step": np.float32(0.02),
    "zero": np.uint8(128),
    "flags": np.int32([IS_REAL]),
    "pairs": np.int32([np.tile(IS_REAL, (TOKENS, 1))]),
    "bounds": np.int32([TOKENS, PADDED]),
    "seen": np.tile(IS_REAL, (TOKENS, 1)),
    "last": np.int32([TOKENS - 1]),
    "total": np.int32(TOKENS),
    "sinks": np.float32([-np.inf] * 2),
}
CAUSAL = "num_heads=2, unidirectional=1"
HIDING = f"{CAUSAL}, mask_filter_value=-inf"
GROUPED = (
    'GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, "", "", last, total, "", "", ""'
)
STANDARD = "Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>"
ROUTES = {
    "bias": f'y = com.microsoft.Attention<{CAUSAL}>(x, w, offsets, "", "", bias)',
    "bounds": f"y = com.microsoft.Attention<{HIDING}>(x, w, offsets, bounds)",
    "pairs": f"y = com.microsoft.Attention<{HIDING}>(x, w, offsets, pairs)",
    "quantized": f"""q = QuantizeLinear(x, step, zero)
        y = com.microsoft.QAttention<{HIDING}>(q, codes, offsets, step, step, flags, zero)""",
    "multi-head bias": f'y = com.microsoft.MultiHeadAttention<{CAUSAL}>(x, x, x, "", "", bias)',
    "multi-head flags": f'y = com.microsoft.MultiHeadAttention<{HIDING}>(x, x, x, "", flags)',
    "grouped": f"y, keys, values = com.microsoft.{GROUPED}, bias)",
    "grouped with sinks": f"y, keys, values = com.microsoft.{GROUPED}, bias, sinks)",
    "standard bias": f"y = {STANDARD}(x, x, x, bias)",
    "standard flags": f"y = {STANDARD}(x, x, x, seen)",
}


def model_of(route):
    inputs = f"float[1, S, 32] x, float[1, 1, {TOKENS}, {TOKENS}] bias"
    return parse(
        f"({inputs}) => (float y) {{ {ROUTES[route]} }}", 23, {"com.microsoft": 1}, **WEIGHTS
    )


@pytest.mark.parametrize("route", ROUTES)
def test_left_padding_gives_zeros(device, route):
    model = model_of(route)
    [expected] = run_onnxruntime(model, FEED)
    [actual] = open_model(model, device).run(FEED)
    assert not actual[:, :PADDED].any()
    assert_same(actual[:, PADDED:], expected[:, PADDED:])


@pytest.mark.parametrize("route", ROUTES)
def test_a_hidden_row_does_not_prevent_fusion(route):
    assert "attention" in kinds(compile_for(model_of(route)))


@pytest.mark.parametrize("optimize", [True, False], ids=["fused", "plain"])
def test_only_minus_infinity_hides_a_row(device, optimize):
    bias = FEED["bias"].copy()
    bias[..., 1, 0], bias[..., 2, 2] = np.nan, np.finfo(np.float32).min
    runner = open_model(model_of("multi-head bias"), device, optimize=optimize)
    [[hidden, spoiled, faint, *_]] = runner.run(FEED | {"bias": bias})[0]
    assert not hidden.any() and np.isnan(spoiled).all()
    assert_same(faint, FEED["x"][0, 2])


def test_an_overflowing_sum_of_mask_and_bias_hides_a_row(device):
    lowest = np.finfo(np.float32).min
    node = f"MultiHeadAttention<{CAUSAL}, mask_filter_value={lowest}>"
    graph = f"""(float[1, S, 32] x, float[1, 1, S, S] bias) => (float y) {{
        y = com.microsoft.{node}(x, x, x, "", flags, bias)
    }}"""
    runner = open_model(parse(graph, 23, {"com.microsoft": 1}, **WEIGHTS), device)
    assert np.isfinite(runner.run(FEED | {"bias": np.maximum(FEED["bias"], lowest)})[0]).all()
