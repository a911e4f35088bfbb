import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model
from support.models import parse, random

from lockstep.errors import InvalidArgument


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_grouped_heads_decode_from_an_empty_cache_with_one_variant(device):
    model = parse(
        """(float[N, S, 32] q, float[N, S, 16] k, float[N, 2, P, 8] past)
            => (float y, float keys, float values) {
            y, keys, values = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1>
                (q, k, k, "", past, past)
        }""",
        23,
    )
    feeds = [
        {"q": random(n, new, 32), "k": random(n, new, 16), "past": random(n, 2, old, 8)}
        for n, new, old in [(2, 5, 0), (2, 1, 5), (1, 1, 6)]
    ]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


def test_a_query_that_sees_no_key_gives_zeros(device):
    model = parse(
        """(float[1, 2, S, 4] q, float[1, 2, T, D] k, bool[S, M] mask) => (float y) {
            y = Attention(q, k, k, mask)
        }""",
        24,
    )
    q, k, mask = random(1, 2, 2, 4), random(1, 2, 3, 4), np.array([[1, 1], [0, 0]], bool)
    expected = softmax(q @ k[:, :, :2].swapaxes(2, 3) / 2) @ k[:, :, :2]
    expected[:, :, 1] = 0
    runner = open_model(model, device)
    assert_same(runner.run({"q": q, "k": k, "mask": mask}), [expected])
    with pytest.raises(InvalidArgument, match=r"key must have the shape \[1, 2, 3, 4\]"):
        runner.run({"q": q, "k": random(1, 2, 3, 5), "mask": mask})


@pytest.mark.parametrize("interleaved", [0, 1])
def test_partial_rotary_embedding(device, interleaved):
    model = parse(
        f"""(float[N, S, 16] x, int64[N, S] at) => (float y) {{
            y = RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 4,
                interleaved = {interleaved}> (x, cosines, sines, at)
        }}""",
        23,
        cosines=np.cos(random(9, 2)),
        sines=np.sin(random(9, 2)),
    )
    feed = {"x": random(2, 3, 16), "at": np.array([[0, 1, 2], [8, 4, 4]])}
    runner = assert_matches_onnxruntime(model, feed, device)
    with pytest.raises(InvalidArgument, match="index 9 is out of range"):
        runner.run({"x": random(1, 1, 16), "at": np.array([[9]])})


def test_one_query_without_any_key_gives_zeros(device):
    graph = """(float[M, 40] query, float[P, 40] keys) => (float y) {
        turned = Transpose(keys)
        scores = MatMul(query, turned)
        weights = Softmax(scores)
        y = MatMul(weights, keys)
    }"""
    feed = {"query": random(1, 40), "keys": random(0, 40)}
    assert_same(open_model(parse(graph), device).run(feed), [np.zeros((1, 40), np.float32)], 0, 0)
