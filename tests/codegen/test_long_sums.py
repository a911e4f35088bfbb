"""Contractions add their terms in blocks, so that none errs more than onnxruntime's."""

import numpy as np
import pytest
from support.engines import (
    assert_same,
    relative_error,
    run,
    run_onnxruntime,
    skip_unless_present,
)
from support.models import parse, random


@pytest.fixture(params=["cpu", "cuda", "cuda-generic"])
def place(request):
    skip_unless_present(request.param)
    return request.param


def mean_as(operator, terms):
    """A model and a feed whose every output is the mean of so many ones."""
    share = np.float32(1 / terms)
    if operator == "Conv":
        graph = f"(float[1, {terms // 25}, 5, 6] x) => (float y) {{ y = Conv(x, w) }}"
        weights = np.full((4, terms // 25, 5, 5), share)
        return parse(graph, w=weights), {"x": np.ones((1, terms // 25, 5, 6), np.float32)}
    feed, weights = {"x": np.ones((2, terms), np.float32)}, np.full((terms, 4), share)
    if operator == "MatMul":
        return parse(f"(float[2, {terms}] x) => (float y) {{ y = MatMul(x, w) }}", w=weights), feed
    model = parse("(float[2, K] x, float[K, 4] w) => (float y) { y = MatMul(x, w) }")
    return model, feed | {"w": weights}


@pytest.mark.parametrize("operator", ["MatMul", "MatMul of two inputs", "Conv"])
def test_the_mean_of_a_million_ones(place, operator):
    (mean,) = run(*mean_as(operator, 1_000_000), place)
    assert abs(mean - 1).max() < 4e-6


def test_attention_takes_the_mean_of_a_million_values():
    graph = """(float[1, 2, 8] q, float[1, 8, K] k, float[1, K, 8] v) => (float y) {
        scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, v)
    }"""
    keys = np.zeros((1, 8, 1_000_000), np.float32)
    keys[..., 0] = 0.1
    feed = {"q": np.ones((1, 2, 8), np.float32), "k": keys, "v": np.full_like(keys, 0.7).mT.copy()}
    assert abs(run(parse(graph), feed, "cpu")[0] / 0.7 - 1).max() < 4e-6


@pytest.mark.parametrize("terms", [700, 4096, 50_001])
@pytest.mark.parametrize("place", ["cpu", "cuda-generic"])
def test_a_matmul_is_as_accurate_as_onnxruntimes(place, terms):
    skip_unless_present(place)
    x, weights = abs(random(24, terms)), abs(random(terms, 40))
    model = parse(f"(float[24, {terms}] x) => (float y) {{ y = MatMul(x, w) }}", w=weights)
    exact = x.astype(np.float64) @ weights
    ours, theirs = run(model, {"x": x}, place)[0], run_onnxruntime(model, {"x": x})[0]
    assert relative_error(ours, exact) <= relative_error(theirs, exact)


@pytest.mark.parametrize("terms", [700, 8192, 50_001])
def test_tensor_cores_keep_a_long_sum_within_a_few_roundings(terms):
    skip_unless_present("cuda")
    x, weights = abs(random(24, terms)), abs(random(terms, 40))
    model = parse(f"(float[24, {terms}] x) => (float y) {{ y = MatMul(x, w) }}", w=weights)
    assert relative_error(run(model, {"x": x}, "cuda")[0], x.astype(np.float64) @ weights) < 5e-7


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_a_long_sum_of_rounded_operands_does_not_drift(precision):
    skip_unless_present("cuda")
    x, weights = np.full((2, 1 << 20), 1.25, np.float32), np.full((1 << 20, 4), 1.75, np.float32)
    model = parse(f"(float[2, {1 << 20}] x) => (float y) {{ y = MatMul(x, w) }}", w=weights)
    (sums,) = run(model, {"x": x}, "cuda", precision=precision)
    np.testing.assert_array_equal(sums, 1.25 * 1.75 * (1 << 20))


def test_infinities_survive_a_compensated_sum(place):
    x = random(5, 9000)
    x[0, 10], x[1, 8999], x[2, [10, 5000]], x[3, :400] = np.inf, -np.inf, (np.inf, -np.inf), 3e36
    model = parse(
        "(float[5, 9000] x) => (float y) { y = MatMul(x, w) }", w=np.ones((9000, 3), np.float32)
    )
    assert_same(run(model, {"x": x}, place), run(model, {"x": x}, "reference"), atol=1e-3)
