"""The com.microsoft operators of transformers, with onnxruntime's kernels as their definition."""

import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, open_model
from support.models import contrib_model, parse, random

from lockstep.errors import UnsupportedModel

ANGLES = {"cosines": np.cos(random(16, 8)), "sines": np.sin(random(16, 8))}
PROJECTION = {"weights": random(8, 24) / 3, "bias": random(24)}


def check(device, outputs, node, *feeds, **weights):
    model = contrib_model(outputs, node, feeds[0], **weights)
    return assert_matches_onnxruntime(model, list(feeds), device)


@pytest.mark.parametrize(
    "masks",
    [
        [[3, 2], [3, 2, 1, 0]],
        [[[1, 0, 1], [0, 1, 1]]],
        [[np.tri(3), np.eye(3)]],
    ],
    ids=["ends and starts", "keys", "pairs"],
)
def test_attention_with_each_kind_of_mask(device, masks):
    feeds = [{"x": random(2, 3, 8), "mask": np.int32(mask)} for mask in masks]
    node = "Attention <num_heads = 2> (x, weights, bias, mask)"
    assert check(device, "float y", node, *feeds, **PROJECTION).variants.built == 1


def test_unidirectional_attention_extends_its_past(device):
    feeds = [
        {"x": random(2, new, 8), "past": random(2, 2, 2, old, 4)}
        for new, old in [(3, 0), (1, 3), (2, 4)]
    ]
    node = 'Attention <num_heads = 2, unidirectional = 1> (x, weights, bias, "", past)'
    assert check(device, "float y, float present", node, *feeds, **PROJECTION).variants.built == 1


def test_attention_with_a_bias_and_wider_values(device):
    node = """Attention <num_heads = 2, qkv_hidden_sizes = [4, 4, 16], scale = 0.3>
        (x, weights, bias, "", "", extra)"""
    check(
        device, "float y", node, {"x": random(2, 3, 8), "extra": random(1, 2, 3, 3)}, **PROJECTION
    )


def test_quantized_attention(device):
    feed = {"x": np.uint8(abs(random(2, 3, 8)) * 40), "mask": np.int32([3, 2])}
    weights = {"weights": np.int8(random(8, 24) * 15), "bias": random(24)}
    scales = {"x_scale": np.float32(0.02), "scales": abs(random(24)) / 50}
    zeros = {"x_zero": np.uint8(30), "zeros": np.int8(random(24) * 3)}
    node = "QAttention <num_heads = 2> (x, weights, bias, x_scale, scales, mask, x_zero, zeros)"
    check(device, "float y", node, feed, **weights, **scales, **zeros)


def test_multi_head_attention_with_a_past(device):
    feeds = [
        {
            "q": random(2, new, 8),
            "k": random(2, new, 8, seed=1),
            "mask": np.int32(np.arange(new + old) != [[1], [2]]),
            "past": random(2, 2, old, 4),
        }
        for new, old in [(3, 2), (1, 5)]
    ]
    node = """MultiHeadAttention <num_heads = 2, unidirectional = 1>
        (q, k, q, bias, mask, "", past, past)"""
    check(device, "float y, float keys, float values", node, *feeds, bias=random(24))


def test_multi_head_attention_to_keys_that_are_already_split(device):
    feed = {"q": random(2, 3, 8), "k": random(2, 2, 5, 4), "v": random(2, 2, 5, 4, seed=1)}
    node = "MultiHeadAttention <num_heads = 2, unidirectional = 1> (q, k, v, bias)"
    check(device, "float y", node, feed, bias=random(24))


@pytest.mark.parametrize(
    ("attributes", "inputs", "width"),
    [
        ("do_rotary = 1", "q, k, k, past, past, lasts, total, cosines, sines", 64),
        ("local_window_size = 2, softcap = 2.0", 'q, "", "", past, past, lasts, total', 128),
        ("smooth_softmax = 1", "q, k, k, past, past, lasts, total", 64),
    ],
    ids=["rotary", "packed with a window", "smooth"],
)
def test_group_query_attention_prefills_and_decodes(device, attributes, inputs, width):
    feeds = [
        {
            "q": random(len(lasts), new, width),
            "k": random(len(lasts), new, 32),
            "past": random(len(lasts), 2, old, 16),
            "lasts": np.int32(lasts),
            "total": np.array(max(lasts) + 1, np.int32),
        }
        for new, old, lasts in [(4, 0, [3, 3]), (1, 4, [4, 2]), (3, 5, [7])]
    ]
    node = f"GroupQueryAttention <num_heads = 4, kv_num_heads = 2, {attributes}> ({inputs})"
    runner = check(device, "float y, float keys, float values", node, *feeds, **ANGLES)
    assert runner.variants.built == 1


def test_group_query_attention_takes_one_prompt_of_fixed_length(device):
    graph = """(float[1, 4, 64] q, float[1, 4, 32] k, int32[1] lasts) => (float y) {
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            q, k, k, "", "", lasts, total) }"""
    model = parse(graph, domains={"com.microsoft": 1}, total=np.int32(4))
    feed = {"q": random(1, 4, 64), "k": random(1, 4, 32), "lasts": np.int32([3])}
    assert_matches_onnxruntime(model, feed, device)


def test_a_shared_cache_buffer_is_refused_by_name(device):
    node = "Attention <num_heads = 2, past_present_share_buffer = 1> (x, weights, bias)"
    with pytest.raises(UnsupportedModel, match="past_present_share_buffer"):
        open_model(contrib_model("float y", node, {"x": random(1, 2, 8)}, **PROJECTION), device)


@pytest.mark.parametrize(
    ("shape", "positions"), [((2, 3, 32), [5]), ((1, 2, 3, 16), [[7, 0, 15]])], ids=["3-D", "4-D"]
)
def test_rotary_embedding(device, shape, positions):
    feed = {"x": random(*shape), "at": np.array(positions)}
    check(device, "float y", "RotaryEmbedding(x, at, cosines, sines)", feed, **ANGLES)


def test_embedding_with_layer_norm(device):
    tokens = np.int32([[4, 0, 2], [1, 1, 3]])
    feed = {"tokens": tokens, "segments": tokens % 2, "mask": np.int32([[1, 1, 1], [1, 0, 0]])}
    tables = {"words": random(5, 8), "places": random(4, 8), "kinds": random(2, 8)}
    node = "EmbedLayerNormalization(tokens, segments, words, places, kinds, scale, scale, mask)"
    check(device, "float y, int32 lengths, float total", node, feed, **tables, scale=random(8))


def test_quantized_embedding_without_segments(device):
    codes = {"words": (5, 8), "places": (4, 8), "scale": (8,)}
    weights = {name: np.uint8(128 + 30 * random(*shape)) for name, shape in codes.items()}
    node = """QEmbedLayerNormalization(tokens, "", words, places, "", scale, scale, "",
        step, step, "", step, step, zero, zero, "", zero, zero)"""
    weights |= {"step": np.float32(0.03), "zero": np.uint8(120)}
    check(device, "float y, int32 lengths", node, {"tokens": np.int32([[4, 0, 2]])}, **weights)


@pytest.mark.parametrize(
    "node",
    [
        "SkipLayerNormalization(x, skip, scale, bias, bias)",
        "SkipSimplifiedLayerNormalization(x, skip, scale, bias)",
        "Gelu(x)",
        "BiasGelu(x, bias)",
        "FastGelu(x, bias)",
        "QuickGelu(x)",
        "FusedMatMul <transB = 1, alpha = 0.5> (x, skip)",
        "FusedMatMul <transBatchA = 1, transBatchB = 1, transA = 1> (x, x)",
        """FusedGemm <transB = 1, activation = "LeakyRelu", activation_alpha = 0.2> (skip, skip)""",
    ],
    ids=lambda node: node.replace("(", " ").split()[0],
)
def test_fused_layers(device, node):
    feed = {"x": random(2, 3, 8), "skip": random(3, 8)}
    check(device, "float y", node, feed, scale=random(8), bias=random(8, seed=1))
