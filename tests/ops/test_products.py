import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random

from lockstep.errors import InvalidArgument, InvalidGraph


def test_matmul_broadcasts_batches_and_takes_vectors(device):
    model = parse("""(float[A, M, K] a, float[B, L, N] b, float[J] v) => (float y, float z) {
        y = MatMul(a, b)
        z = MatMul(v, b)
    }""")
    runner = open_model(model, device)
    for first, second, inner in [(2, 2, 5), (1, 3, 5), (2, 2, 0), (0, 0, 2)]:
        a, b, v = random(first, 3, inner), random(second, inner, 4), random(inner)
        assert_same(runner.run({"a": a, "b": b, "v": v}), [a @ b, v @ b])
    with pytest.raises(InvalidArgument, match=r"inner sizes of the shapes \[2, 3, 5\] and"):
        runner.run({"a": random(2, 3, 5), "b": random(2, 6, 4), "v": random(6)})


def test_gemm_with_transposes_and_a_column_addend(device):
    model = parse(
        """(float[5, M] a, float[M, 1] c) => (float y) {
            y = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = -2.0> (a, w, c)
        }""",
        w=random(4, 5),
    )
    feeds = [{"a": random(5, rows), "c": random(rows, 1)} for rows in (3, 1)]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("Ba,ac", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_with_symbolic_extents(device, equation, shapes):
    feed = {f"x{i}": random(*shape) for i, shape in enumerate(shapes)}
    inputs = ", ".join(f"float[{','.join('?' * x.ndim)}] {name}" for name, x in feed.items())
    node = f'y = Einsum <equation = "{equation}"> ({", ".join(feed)})'
    model = parse(f"({inputs}) => (float y) {{ {node} }}")
    assert_same(run(model, feed, device), [np.einsum(equation, *feed.values())])


def test_einsum_refuses_an_equation_that_does_not_fit(device):
    model = parse('(float[2, 3] x) => (float y) { y = Einsum <equation = "ijk->i"> (x) }')
    with pytest.raises(InvalidGraph, match=r"does not fit the ranks \[2\]"):
        open_model(model, device)


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_family_follows_its_opset(device, opset):
    model = parse(
        """(float[N, M, 3] x) => (float a, float b, float c) {
            a = Softmax <axis = 1> (x)
            b = LogSoftmax <axis = 1> (x)
            c = Hardmax <axis = 1> (x)
        }""",
        opset,
    )
    feeds = [{"x": random(2, 4, 3) * 100}, {"x": np.ones((1, 2, 3), np.float32)}]
    assert_matches_onnxruntime(model, feeds, device)


def test_log_softmax_keeps_a_log_probability_near_zero(device):
    model = parse("(float[3] x) => (float y) { y = LogSoftmax(x) }")
    [y] = run(model, {"x": np.float32([0, -20, -np.inf])}, device)
    assert_same(y, np.float32([-np.exp(-20), -20, -np.inf]), atol=0)
