"""Decoder layers with a state of fixed size, with onnxruntime's kernels as their definition."""

import numpy as np
import pytest
from support.engines import (
    assert_matches_onnxruntime,
    assert_same,
    run_onnxruntime,
    skip_unless_present,
)
from support.models import parse, random
from support.sessions import session_on

from lockstep import OrtValue


def contrib(graph, **weights):
    return parse(graph, 21, {"com.microsoft": 1}, **weights)


@pytest.mark.parametrize(
    ("rule", "queries", "keys", "gates"),
    [("gated_delta", 2, 2, 4), ("gated", 8, 4, 80), ("delta", 4, 4, 4)],
    ids=["shared keys", "shared states with a gate for each row", "no gates"],
)
def test_linear_attention(device, rule, queries, keys, gates):
    widths = {"q": queries * 20, "k": keys * 20, "v": 4 * 40, "decay": gates, "beta": 4}
    declared = ", ".join(f"float[B, T, {n}] {name}" for name, n in widths.items())
    model = contrib(f"""({declared}, float[B, 4, 20, 40] past) => (float y, float present) {{
        y, present = com.microsoft.LinearAttention
            <q_num_heads = {queries}, kv_num_heads = 4, update_rule = "{rule}">
            (q, k, v, past, {"decay" if "gated" in rule else '""'}{", beta" * ("delta" in rule)})
    }}""")
    feeds = []
    for batch, tokens in [(2, 9), (1, 1)]:
        feed = {x: random(batch, tokens, n, seed=ord(x[0])) / 4 for x, n in widths.items()}
        feeds.append(feed | {"decay": -abs(feed["decay"]), "past": random(batch, 4, 20, 40)})
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


HYBRID = contrib(
    """(float[1, T, 16] x, float[1, 16, 3] recent, float[1, 2, 8, 8] memory)
        => (float y, float next_recent, float next_memory) {
    channels = Transpose <perm = [0, 2, 1]> (x)
    mixed, next_recent = com.microsoft.CausalConvWithState <activation = "silu">
        (channels, taps, offsets, recent)
    h = Transpose <perm = [0, 2, 1]> (mixed)
    raw = MatMul(x, gating)
    decay, beta = com.microsoft.LinearAttentionGate(raw, shift, speed, raw)
    read, next_memory = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2>
        (h, h, x, memory, decay, beta)
    normal = com.microsoft.GatedRMSNorm(read, gain, x)
    share = MatMul(x, sharing)
    y = com.microsoft.GatedAdd(x, normal, share)
}""",
    taps=random(16, 1, 4) / 4,
    offsets=random(16) / 4,
    gating=random(16, 2),
    shift=random(2),
    speed=-abs(random(2, seed=1)),
    gain=random(8),
    sharing=random(16, 1),
)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_hybrid_layer_keeps_its_states_in_place(device):
    skip_unless_present(device)
    session, pasts = (
        session_on(device, HYBRID),
        {"recent": random(1, 16, 3), "memory": random(1, 2, 8, 8)},
    )
    binding = session.io_binding()
    binding.bind_output("y")
    for name, x in pasts.items():
        state = OrtValue.ortvalue_from_numpy(x.copy(), device)
        binding.bind_ortvalue_input(name, state)
        binding.bind_ortvalue_output(f"next_{name}", state)
    for seed, tokens in enumerate([5, 1, 1, 1, 2]):
        binding.bind_cpu_input("x", x := random(1, tokens, 16, seed=seed))
        session.run_with_iobinding(binding)
        expected = run_onnxruntime(HYBRID, pasts | {"x": x})
        assert_same(binding.copy_outputs_to_cpu(), expected)
        pasts = dict(zip(pasts, expected[1:], strict=True))


def test_causal_convolution_with_gaps_and_channels_last(device):
    model = contrib(
        """(float[B, T, 5] x, float[B, 4, 5] past) => (float y, float present) {
        y, present = com.microsoft.CausalConvWithState <dilation = 2, channels_last = 1>
            (x, taps, "", past)
    }""",
        taps=random(5, 1, 3),
    )
    feeds = [{"x": random(2, tokens, 5), "past": random(2, 4, 5, seed=1)} for tokens in (1, 7)]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("layout", [0, 1])
def test_rotary_embedding_of_three_positions(device, layout):
    model = contrib(
        f"""(float[B, T, 40] x, int64[3, B, T] at) => (float y) {{
        y = com.microsoft.MRotaryEmbedding <mrope_section = [4, 2, 2], mrope_layout = {layout},
            num_heads = 2, rotary_embedding_dim = 16, scale = 0.5> (x, at, cosines, sines)
    }}""",
        cosines=np.cos(random(9, 8)),
        sines=np.sin(random(9, 8)),
    )
    at = np.random.default_rng(0).integers(0, 9, (3, 2, 5))
    assert_matches_onnxruntime(model, {"x": random(2, 5, 40), "at": at}, device)
