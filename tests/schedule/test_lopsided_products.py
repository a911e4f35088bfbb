"""Products and convolutions whose shapes suit no tile. Whole numbers make every sum exact."""

import numpy as np
import pytest
from fuzzing.trial import fenced
from support.compiling import compile_for, gpu_target
from support.engines import assert_matches_onnxruntime, open_model, skip_unless_present
from support.models import parse, whole


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    skip_unless_present(request.param)
    return request.param


def rules_for(model, device):
    target = gpu_target(75) if device == "cuda" else None
    return {decision.rule for decision in compile_for(model, target).ledger.applied}


def product_of(left, right):
    return parse(f"(float[{left}] a, float[{right}] b) => (float y) {{ y = MatMul(a, b) }}")


def assert_exact(model, shapes, device, **settings):
    runner = open_model(model, device, **settings)
    for left, right in shapes:
        a, b = whole(*left), whole(*right, seed=1)
        np.testing.assert_array_equal(runner.run({"a": a, "b": b})[0], a @ b, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("N, 3", "3, 3"),
        ("N, 1", "1, 70"),
        ("N, 4", "4, 70"),
        ("N, 8", "8, 3"),
        ("N, 4, 4", "N, 4, 4"),
        ("N, 1, 37", "N, 37, 1"),
    ],
)
def test_thin_products_need_no_tiles(device, left, right):
    def shape(text, count):
        return [count if extent == "N" else int(extent) for extent in text.split(", ")]

    model = product_of(left, right)
    assert "thin_products" in rules_for(model, device)
    assert_exact(model, [(shape(left, n), shape(right, n)) for n in (1, 0, 301)], device)


def test_a_product_with_every_size_free(device):
    sizes = (1, 1, 1), (5, 3, 70), (33, 12, 9), (33, 13, 9), (70, 300, 77), (2, 0, 3)
    shapes = [((3, rows, depth), (3, depth, columns)) for rows, depth, columns in sizes]
    assert_exact(product_of("B, M, K", "B, K, N"), shapes, device)


def test_one_row_for_each_matrix_of_a_batch(device):
    shapes = [((n, 1, depth), (n, depth, 40)) for n, depth in ((3, 130), (1, 1), (2, 0))]
    assert_exact(product_of("N, 1, K", "N, K, 40"), shapes, device)


@pytest.mark.parametrize("depth", [2, 7, 66])
@pytest.mark.parametrize("kind", ["uint8", "int8"])
def test_two_fed_matrices_of_bytes(device, depth, kind):
    graph = f"""(uint8[B, M, {depth}] a, {kind}[B, {depth}, N] b, uint8 low, {kind} high)
        => (int32 y) {{ y = MatMulInteger(a, b, low, high) }}"""
    runner, rng = open_model(parse(graph), device), np.random.default_rng(0)
    for batch, rows, columns in ((1, 1, 1), (3, 37, 70), (2, 0, 5)):
        a = rng.integers(0, 256, (batch, rows, depth)).astype(np.uint8)
        b = rng.integers(0, 256, (batch, depth, columns)).astype(kind)
        feed = {"a": a, "b": b, "low": np.array(255, np.uint8), "high": np.array(127, kind)}
        expected = (a.astype(np.int32) - 255) @ (b.astype(np.int32) - 127)
        np.testing.assert_array_equal(runner.run(feed)[0], expected, strict=True)


def test_a_long_sum_is_split_whatever_its_length(device):
    model = product_of("8, K", "K, 5")
    assert "split_depth" in rules_for(model, device)
    assert_exact(model, [((8, n), (n, 5)) for n in (0, 3, 4096, 4097, 4352, 5001)], device)


def test_a_long_sum_is_split_whatever_its_rows(device):
    model = product_of("N, 4400", "4400, 9")
    assert "split_depth" in rules_for(model, device)
    assert_exact(model, [((n, 4400), (4400, 9)) for n in (1, 0, 70, 2100)], device)


def test_free_columns_that_turn_out_few(device):
    sizes = (70, 1), (1, 1), (3, 4), (70, 5), (0, 2), (9, 0)
    shapes = [((rows, 132), (132, columns)) for rows, columns in sizes]
    assert_exact(product_of("M, 132", "132, N"), shapes, device)


def test_a_batch_of_long_sums_with_one_shared_operand(device):
    shapes = [((n, 70, 5200), (5200, 66)) for n in (1, 0, 9)]
    assert_exact(product_of("N, 70, 5200", "5200, 66"), shapes, device)


def test_a_long_sum_with_weights(device):
    w = whole(17_000, 10, seed=1)
    model = parse("(float[N, 17000] x) => (float y) { y = MatMul(x, w) }", w=w)
    assert "split_depth" in rules_for(model, device)
    runner = open_model(model, device)
    for x in (whole(1, 17_000), whole(19, 17_000)):
        np.testing.assert_array_equal(runner.run({"x": x})[0], x @ w)


@pytest.mark.parametrize("depth", [64, 17_000])
def test_weights_tell_the_depth_of_a_flattened_input(device, depth):
    w, x = whole(depth, 10, seed=1), whole(2, depth // 8, 8)
    model = parse("(float[N, L, 8] x) => (float y) { flat = Flatten(x)  y = Gemm(flat, w) }", w=w)
    assert ("split_depth" in rules_for(model, device)) == (depth > 64)
    (y,) = open_model(model, device).run({"x": x})
    np.testing.assert_array_equal(y, x.reshape(2, -1) @ w)


@pytest.mark.parametrize("extents", ["5000, N", "K, 3"])
def test_a_long_sum_with_weights_on_the_left(device, extents):
    w, x = whole(10, 5000, seed=1), whole(5000, 3)
    model = parse(f"(float[{extents}] x) => (float y) {{ y = MatMul(w, x) }}", w=w)
    np.testing.assert_array_equal(open_model(model, device).run({"x": x})[0], w @ x)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_a_large_fed_matrix_is_transposed_for_many_rows(device, precision):
    model = product_of("N, 520", "520, 530")
    if device == "cuda":
        applied = compile_for(model, gpu_target(90), precision=precision).ledger.applied
        assert "transpose_operand" in {decision.rule for decision in applied}
    shapes = [((n, 520), (520, 530)) for n in (1, 0, 4, 5, 48, 49, 130)]
    assert_exact(model, shapes, device, precision=precision if device == "cuda" else "fp32")


def test_a_batch_of_fed_matrices_with_odd_lines_is_transposed(device):
    model = product_of("12, N, 300", "12, 300, 77")
    if device == "cuda":
        applied = compile_for(model, gpu_target(90)).ledger.applied
        assert "transpose_operand" in {decision.rule for decision in applied}
    assert_exact(model, [((12, n, 300), (12, 300, 77)) for n in (1, 130)], device)


@pytest.mark.parametrize(("channels", "filters"), [(1, 1), (3, 3), (4, 1), (1, 4)])
def test_a_filter_of_an_image_is_a_window(device, channels, filters):
    graph = f"""(float[N, {channels}, H, W] x) => (float y) {{
        y = Conv <pads = [2, 1, 2, 0], dilations = [1, 2]> (x, w)
    }}"""
    model = parse(graph, w=whole(filters, channels, 5, 3, seed=1))
    assert "thin_groups" in rules_for(model, device)
    feeds = [{"x": whole(n, channels, *size)} for n, size in ((1, (1, 4)), (2, (23, 70)))]
    assert_matches_onnxruntime(model, feeds, device, 0, 0)


@pytest.mark.parametrize("node", ["Conv(x, w)", "ConvTranspose <strides = [2, 2]> (x, v)"])
def test_a_lone_convolution_with_few_filters_is_a_window(node):
    graph = f"(float[N, 20, H, W] x) => (float y) {{ y = {node} }}"
    model = parse(graph, w=whole(3, 20, 3, 3, seed=1), v=whole(20, 1, 3, 3, seed=1))
    assert "thin_groups" in rules_for(model, "cpu")
    feeds = [{"x": whole(n, 20, *size)} for n, size in ((1, (3, 4)), (2, (23, 70)))]
    assert_matches_onnxruntime(model, feeds, "cpu", 0, 0)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv <pads = [2, 0, 1, 3], dilations = [1, 2]> (x, w)",
        "t = Conv(x, u)  r = Relu(t)  y = Conv <pads = [1, 1, 1, 1]> (r, w)",
        "y = ConvTranspose <strides = [2, 1], pads = [1, 1, 1, 1]> (x, v)",
    ],
)
def test_few_deep_filters_take_their_taps_as_filters(nodes):
    weights = {"w": whole(1, 50, 3, 2), "u": whole(50, 50, 1, 1), "v": whole(50, 1, 4, 3)}
    model = parse(f"(float[N, 50, H, W] x) => (float y) {{ {nodes} }}", **weights)
    assert "taps_as_filters" in rules_for(model, "cpu")
    feeds = [{"x": fenced(whole(n, 50, *size))} for n, size in ((1, (2, 2)), (2, (23, 37)))]
    assert_matches_onnxruntime(model, feeds, "cpu", 0, 0)


@pytest.mark.parametrize(("groups", "plane"), [(1, "H, W"), (3, "17, 19"), (3, "H, W")])
def test_a_lone_pointwise_convolution_keeps_its_channels_first(groups, plane):
    def model(more):
        graph = f"""(float[N, {groups * 7}, {plane}] x) => (float y) {{
            sums = Conv <group = {groups}> (x, w, b)  y = {more}
        }}"""
        weights = {"w": whole(18, 7, 1, 1), "b": whole(18), "v": whole(9, 18, 3, 3)}
        return parse(graph, **weights)

    assert "planar_product" not in rules_for(model("Conv(sums, v)"), "cpu")
    assert "planar_product" in rules_for(model("Relu(sums)"), "cpu")
    planes = [(17, 19), (1, 1), (40, 3)] if plane == "H, W" else [(17, 19)]
    feeds = [{"x": whole(2, groups * 7, *x)} for x in planes]
    assert_matches_onnxruntime(model("Relu(sums)"), feeds, "cpu", 0, 0)


@pytest.mark.parametrize("form", ["strides = [5]", "pads = [4, 1], dilations = [2]"])
def test_a_lone_bank_of_filters_keeps_its_channels_first(form):
    graph = f"(float[N, 4, T] x) => (float y) {{ y = Conv <group = 2, {form}> (x, w) }}"
    model = parse(graph, w=whole(48, 2, 10, seed=1))
    assert "planar_product" in rules_for(model, "cpu")
    feeds = [{"x": fenced(whole(2, 4, n), at_end)} for n in (19, 333) for at_end in (False, True)]
    assert_matches_onnxruntime(model, feeds, "cpu", 0, 0)


@pytest.mark.parametrize("at_end", [False, True])
def test_filters_that_share_their_lines_read_no_padding(at_end):
    graph = """(float[N, 2, 2, W] x) => (float y) {
        y = Conv <pads = [2, 2, 2, 2], strides = [3, 1]> (x, w)
    }"""
    feed = {"x": fenced(whole(1, 2, 2, 9), at_end)}
    assert_matches_onnxruntime(parse(graph, w=whole(3, 2, 5, 5)), feed, "cpu", 0, 0)


@pytest.mark.parametrize("filters", [17, 70])
def test_a_result_with_its_channels_first_is_transposed_in_blocks(device, filters):
    graph = """(float[N, 6, H, W] x) => (float y) {
        sums = Conv <strides = [1, 2]> (x, w, bias)  y = Relu(sums)
    }"""
    model = parse(graph, w=whole(filters, 6, 1, 3, seed=1), bias=whole(filters, seed=2))
    feeds = [{"x": whole(*shape)} for shape in ((1, 6, 1, 3), (3, 6, 5, 9), (2, 6, 31, 101))]
    assert_matches_onnxruntime(model, feeds, device, 0, 0)


@pytest.mark.parametrize("kind", ["float", "double", "float16"])
def test_few_rows_of_a_fed_matrix(device, kind):
    graph = f"({kind}[B, M, K] a, {kind}[B, K, N] b) => ({kind} y) {{ y = MatMul(a, b) }}"
    dtype = {"float": np.float32, "double": np.float64, "float16": np.float16}[kind]
    runner = open_model(parse(graph), device)
    shapes = (2, 5, 600), (7, 24, 129), (13, 6, 301), (10, 32, 197), (48, 70, 3), (49, 9, 40)
    for rows, depth, columns in (*shapes, (3, 4100, 530), (1, 40, 700)):
        a, b = (np.sign(whole(2, *x)).astype(dtype) for x in ((rows, depth), (depth, columns)))
        (y,) = runner.run({"a": fenced(a), "b": fenced(b)})
        np.testing.assert_array_equal(y, (a.astype(float) @ b.astype(float)).astype(dtype))


@pytest.mark.parametrize("depth", [49, 300])
def test_a_batch_of_short_matrices_with_few_columns(device, depth):
    graph = f"""(float[B, M, {depth}] a, float[B, N, {depth}] b) => (float y) {{
        y = Einsum <equation = "bik,bjk->bij"> (a, b)
    }}"""
    shapes = (12, 10, 1), (12, 32, 4), (12, 33, 4), (12, 9, 5), (12, 32, 100), (2, 32, 100)
    feeds = [
        {"a": whole(n, m, depth), "b": fenced(whole(n, x, depth, seed=1))} for n, m, x in shapes
    ]
    assert_matches_onnxruntime(parse(graph), feeds, device, 0, 0)


@pytest.mark.parametrize("form", ["strides = [2, 3]", "strides = [2, 2], pads = [0, 0, 3, 3]"])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_lone_pointwise_convolution_with_a_stride(device, form, groups):
    graph = f"(float[N, 24, H, W] x) => (float y) {{ y = Conv <group = {groups}, {form}> (x, w) }}"
    model = parse(graph, w=whole(24, 24 // groups, 1, 1, seed=1))
    assert "subsample_first" in rules_for(model, "cpu")
    feeds = [{"x": fenced(whole(2, 24, *plane))} for plane in ((1, 1), (8, 9), (41, 50))]
    assert_matches_onnxruntime(model, feeds, device, 0, 0)
