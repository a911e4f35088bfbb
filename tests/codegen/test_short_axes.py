"""Free axes that turn out short, on both sides of each length at which another way takes over."""

import numpy as np
import pytest
from fuzzing.trial import fenced
from support.engines import assert_matches_onnxruntime, assert_same, open_model
from support.models import parse, random


@pytest.fixture
def device(device_of_each_width):
    return device_of_each_width


def at_a_fence(*shape, seed=0):
    return fenced(random(*shape, seed=seed))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax(x)",
        "sums = Add(x, row)  scaled = Mul(sums, column)  y = LogSoftmax(scaled)",
        "y = LayerNormalization(x, column)",
        "y = ReduceMax(x, last)",
        "at = ArgMin<axis = -1>(x)  y = Cast<to = 1>(at)",
        "y = CumSum(x, axis)",
    ],
)
def test_rows_of_any_length(device, nodes):
    inputs = "float[2, N, L] x, float[N, 1] row, float[L] column"
    constants = {"last": np.array([-1]), "axis": np.array(-1)}
    model = parse(f"({inputs}) => (float y) {{ {nodes} }}", **constants)
    feeds = [
        {"x": at_a_fence(2, n, length), "row": at_a_fence(n, 1), "column": at_a_fence(length)}
        for length in (2, 4, 5, 8, 9, 16, 17, 28, 29, 32, 33, 56, 57)
        for n in (1, 83)
    ]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("length", [1, 21])
def test_a_short_row_depends_on_no_other(device, length):
    runner = open_model(parse("(float[N, L] x) => (float y) { y = Softmax(x) }"), device)
    x = random(70, length)
    x[3], x[5, 0] = np.nan, np.inf
    (together,) = runner.run({"x": x})
    for number in (0, 2, 4, 6, 69):
        assert_same(
            runner.run({"x": x[number : number + 1]}), [together[number : number + 1]], 0, 0
        )


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Transpose<perm = [0, 2, 1]>(x)",
        "turned = Transpose<perm = [0, 2, 1]>(x)  y = Concat<axis = 2>(turned, turned)",
        "y = Concat<axis = 2>(x, z, x)",
        "y = Pad(x, pads)",
        "y = Pad(x, lines)",
        "minus = Neg(x)  y = Concat<axis = 1>(x, minus, x)",
        "y = Gather<axis = 2>(x, picks)",
        "largest = ReduceMax(z, last)  y = Sub(x, largest)",
    ],
)
def test_lines_of_any_length(device, nodes):
    graph = f"(float[2, N, L] x, float[2, N, M] z, int64[K] picks) => (float y) {{ {nodes} }}"
    pads, lines = np.array([0, 1, 1, 0, 0, 0]), np.array([0, 2, 0, 0, -1, 0])
    model = parse(graph, pads=pads, lines=lines, last=np.array([-1]))
    feeds = [
        {"x": at_a_fence(2, n, length), "z": at_a_fence(2, n, 2), "picks": np.arange(-length, 0)}
        for n, length in [(300, 1), (16, 3), (15, 3), (257, 4), (20, 5), (20, 6), (3, 300), (4, 16)]
    ]
    assert_matches_onnxruntime(model, feeds, device, rtol=0, atol=0)


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 1, 1]>(x)",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2]>(x)",
        "Conv<group = 3, pads = [2, 2, 2, 2]>(x, w)",
    ],
)
def test_planes_of_any_width(device, node):
    model = parse(f"(float[2, 3, H, W] x) => (float y) {{ y = {node} }}", w=random(3, 1, 5, 5))
    feeds = [
        {"x": at_a_fence(2, 3, high, wide)} for high in (5, 13) for wide in (3, 4, 8, 9, 17, 25)
    ]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("transposed", [0, 1])
def test_products_of_any_depth_and_width(device, transposed):
    graph = f"""(float[M, K] a, float[P, Q] b, float[N] c) => (float y) {{
        sums = Gemm<transB = {transposed}>(a, b, c)  y = Relu(sums)
    }}"""
    feeds = [
        {
            "a": at_a_fence(rows, depth),
            "b": at_a_fence(*(depth, columns)[:: -1 if transposed else 1], seed=1),
            "c": at_a_fence(columns, seed=2),
        }
        for rows in (3, 9, 75)
        for depth in (1, 24, 25, 128, 129, 300)
        for columns in (1, 2, 16, 37)
    ]
    assert_matches_onnxruntime(parse(graph), feeds, device)


@pytest.mark.parametrize(("depth", "columns"), [(8, 13), (24, 80), (12, 1), (300, 1)])
def test_a_row_of_a_small_layer_depends_on_no_other(device, depth, columns):
    graph = f"(float[N, {depth}] x) => (float y) {{ y = MatMul(x, w) }}"
    model, x = parse(graph, w=random(depth, columns, seed=1)), at_a_fence(75, depth)
    runner = assert_matches_onnxruntime(model, {"x": x}, device)
    if device == "cpu":
        assert_same(runner.run({"x": x[-7:]}), [runner.run({"x": x})[0][-7:]], 0, 0)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("shape", ["2, 90, 3", "N, W, 3", "N, W, C"])
@pytest.mark.parametrize("pads", [(2, 3), (0, 1), (-2, 4)])
def test_short_lines_between_padded_ends_run_as_one(device, mode, shape, pads):
    graph = f"""(float[{shape}] x) => (float y) {{
        padded = Pad<mode = "{mode}">(x, pads)  y = Neg(padded)
    }}"""
    runner = open_model(parse(graph, opset=19, pads=[0, pads[0], 0, 0, pads[1], 0]), device)
    shapes = [(2, 90, 3), (1, 7, 3), (3, 34, 3), (3, 35, 3), (2, 1500, 3), (2, 99, 1), (2, 99, 25)]
    for case in shapes[: {"2, 90, 3": 1, "N, W, 3": 5}.get(shape)]:
        x, widths = at_a_fence(*case), [(0, 0), (max(pads[0], 0), pads[1]), (0, 0)]
        expected = -np.pad(x[:, max(-pads[0], 0) :], widths, mode)
        assert_same(runner.run({"x": x}), [expected], 0, 0)


@pytest.mark.parametrize("members", [2, 3])
def test_few_tuples_change_places_with_many(device, members):
    graph = f"(float[N, M, {members}] x) => (float y) {{ y = Transpose<perm = [1, 0, 2]>(x) }}"
    runner = open_model(parse(graph), device)
    for few in (1, 4, 5, 7, 8):
        x = at_a_fence(few, 515, members)
        assert_same(runner.run({"x": x}), [x.transpose(1, 0, 2)], 0, 0)


@pytest.mark.parametrize("members", [2, 3, 4])
def test_tuples_are_taken_apart_into_planes(device, members):
    graph = f"""(float[N, M, {members}] x, float[N, M, {members}] z) => (float y) {{
        sum = Add(x, z) scaled = Mul(sum, scale) y = Transpose<perm = [0, 2, 1]>(scaled)
    }}"""
    scale = np.arange(1, members + 1, dtype=np.float32)
    runner = open_model(parse(graph, scale=scale), device)
    for length in (1, 7, 16, 37, 2048, 4101):
        x = at_a_fence(2, length, members)
        z = x[::-1].copy()
        assert_same(runner.run({"x": x, "z": z}), [((x + z) * scale).transpose(0, 2, 1)], 0, 0)
