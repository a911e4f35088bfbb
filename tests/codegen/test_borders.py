"""Kernels that take other instructions away from a border, or at the end of a row."""

import numpy as np
import pytest
from fuzzing.trial import fenced
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random


@pytest.fixture
def device(device_of_each_width):
    return device_of_each_width


@pytest.mark.parametrize(
    "node",
    [
        "Conv <pads = [70, 3]> (x, w)",
        "Conv <pads = [0, 9], dilations = [40]> (x, w)",
        "MaxPool <kernel_shape = [5], pads = [4, 2]> (x)",
    ],
)
def test_long_signals_with_padding(device, node):
    model = parse(f"(float[N, 3, L] x) => (float y) {{ y = {node} }}", w=random(1, 3, 7))
    sizes = (1, 512), (1, 513), (2, 576), (3, 701)
    feeds = [{"x": fenced(random(count, 3, length))} for count, length in sizes]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool <kernel_shape = [5, 5], strides = [5, 5]> (x)",
        "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
        "AveragePool <kernel_shape = [4, 3], strides = [3, 2], pads = [2, 0, 1, 2]> (x)",
        "Conv <group = 2, dilations = [6, 6], pads = [6, 6, 6, 6]> (x, w)",
    ],
)
def test_planes_of_several_bands_and_spans(device, node):
    model = parse(f"(float[1, 2, H, W] x) => (float y) {{ y = {node} }}", w=random(2, 1, 3, 3))
    feeds = [{"x": fenced(random(1, 2, *x))} for x in ((5, 9), (17, 48), (33, 75), (70, 700))]
    assert_matches_onnxruntime(model, feeds, device)


def test_a_strided_pool_keeps_a_nan_in_any_of_its_lines(device):
    node = "MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (x)"
    x = random(1, 1, 9, 36)
    x[0, 0, [0, 4, 8], [1, 17, 35]] = np.nan
    actual = run(parse(f"(float[1, 1, 9, 36] x) => (float y) {{ y = {node} }}"), {"x": x}, device)
    assert_same(actual, [x.reshape(1, 1, 3, 3, 12, 3).max((3, 5))], 0, 0)


@pytest.mark.parametrize("extents", ["H, W", "1, 1", "1, W"])
@pytest.mark.parametrize(
    "more", ["", "strides = [2, 3], dilations = [2, 1], pads = [1, 0, 0, 1], "]
)
def test_a_transposed_convolution_of_one_pixel(device, extents, more):
    node = f"ConvTranspose <{more}group = 1> (x, w)"
    graph = f"(float[N, 32, {extents}] x) => (float y) {{ y = {node} }}"
    model = parse(graph, w=random(32, 20, 4, 5) / 8)
    sizes = [(1, 1), (1, 3), (2, 2)][: 1 + sum(map(str.isalpha, extents))]
    assert_matches_onnxruntime(model, [{"x": random(3, 32, *x)} for x in sizes], device)


def test_taps_under_wide_padding_change_no_sum_and_meet_an_infinite_weight(device):
    graph = """(float[N, 70, 5, 7] x) => (float y) {
        y = Conv <dilations = [4, 4], pads = [4, 4, 4, 4], strides = [1, 1]> (x, w)
    }"""
    x, w = random(3, 70, 5, 7), random(20, 70, 3, 3)
    assert_matches_onnxruntime(parse(graph, w=w), [{"x": x}], device, atol=1e-4)
    runner = open_model(parse(graph, w=w), device)
    assert_same(runner.run({"x": x[1:2]}), [runner.run({"x": x})[0][1:2]], 0, 0)
    w[0, 0, 0, 0] = np.inf
    (y,) = run(parse(graph, w=w), {"x": x}, device)
    assert np.isnan(y[:, 0, :4]).all()
    assert np.isfinite(y[:, 1:]).all()


@pytest.mark.parametrize("last", [0, 1])
def test_the_first_or_last_of_equal_peaks(device, last):
    node = f"ArgMax <axis = 1, keepdims = 0, select_last_index = {last}> (x)"
    runner = open_model(parse(f"(float[N, L] x) => (int64 y) {{ y = {node} }}"), device)
    for length in (63, 64, 65, 200):
        x = -np.ones((length, length), np.float32)
        x[np.arange(length), np.arange(length)] = x[1:, 40] = 0
        expected = length - 1 - x[:, ::-1].argmax(1) if last else x.argmax(1)
        assert_same(runner.run({"x": fenced(x)}), [expected], 0, 0)


@pytest.mark.parametrize(
    "node",
    [
        'Resize <mode = "linear"> (x, , wider)',
        'Resize <mode = "linear"> (x, , narrower)',
        'Resize <mode = "nearest", nearest_mode = "floor"> (x, , , extents)',
        "Gather <axis = 3> (x, picks)",
    ],
)
def test_lines_that_share_irregular_columns(device, node):
    constants = {
        "wider": np.float32([1, 1, 1, 1.5]),
        "narrower": np.float32([1, 1, 0.75, 0.375]),
        "extents": np.array([1, 2, 43, 1103]),
    }
    graph = f"(float[1, 2, H, W] x, int64[K] picks) => (float y) {{ y = {node} }}"
    feeds = [
        {"x": fenced(random(1, 2, height, width)), "picks": np.arange(-width, width, step)}
        for height, width, step in ((4, 8, 1), (40, 24, 3), (12, 704, 1))
    ]
    assert_matches_onnxruntime(parse(graph, **constants), feeds, device)


@pytest.mark.parametrize("columns", [7, 9, 22])
def test_running_sums_down_a_few_columns(device, columns):
    graph = f"(float[N, {columns}] x) => (float y) {{ y = CumSum(x, axis) }}"
    x = fenced(random(300, columns))
    assert_matches_onnxruntime(parse(graph, axis=np.array(0)), [{"x": x}], device, atol=1e-4)


def test_a_quantized_mean_of_any_length(device):
    graph = """(uint8[1, 3, H, W] x) => (uint8 y) {
        real = DequantizeLinear(x, scale, zero)  mean = GlobalAveragePool(real)
        y = QuantizeLinear(mean, scale, zero)
    }"""
    runner = open_model(parse(graph, scale=np.float32(0.5), zero=np.uint8(0)), device)
    for side in (3, 7, 9, 33):
        x = np.random.default_rng(side).integers(200, 256, (1, 3, side, side), np.uint8)
        expected = np.rint(x.mean((2, 3), keepdims=True)).astype(np.uint8)
        assert_same(runner.run({"x": fenced(x)}), [expected], 0, 0)


def test_a_quantized_mean_of_what_a_table_gives(device):
    graph = """(uint8[N, 4, 7, 7] x) => (uint8 y) {
        real = DequantizeLinear(x, scale, zero)  gate = Sigmoid(real)
        codes = QuantizeLinear(gate, fine, zero)  rounded = DequantizeLinear(codes, fine, zero)
        mean = GlobalAveragePool(rounded)  y = QuantizeLinear(mean, fine, zero)
    }"""
    model = parse(graph, scale=np.float32(0.02), fine=np.float32(1 / 128), zero=np.uint8(128))
    actual = run(model, {"x": np.full((2, 4, 7, 7), 128, np.uint8)}, device)
    assert_same(actual, [np.full((2, 4, 1, 1), 192, np.uint8)])


def test_a_search_whose_terms_are_read_again(device):
    graph = """(float[N, L] x) => (int64 y) {
        shape = Shape(x)  length = Gather(shape, one)  positions = Range(zero, length, one)
        bent = Tanh(x)  holds = Greater(bent, half)  at = Where(holds, positions, length)
        first = ReduceMin(at, last)  y = Sub(at, first)
    }"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "last": np.array([1])}
    model = parse(graph, half=np.float32(0.5), **numbers)
    assert_matches_onnxruntime(model, [{"x": random(2, 70)}], device)


@pytest.mark.parametrize("zero", [0, 77, 128, 255])
def test_codes_saturate_and_round_to_even_in_every_lane(device, zero):
    graph = "(float[N] x) => (uint8 y) { y = QuantizeLinear(x, scale, zero) }"
    x = np.concatenate([np.arange(-600, 601) / 2, [np.inf, -np.inf, 3e9, -3e9, 4e4, -4e4] * 11])
    x = np.random.default_rng(0).permutation(x.astype(np.float32))
    model = parse(graph, scale=np.float32(1), zero=np.uint8(zero))
    expected = (np.rint(x) + zero).clip(0, 255).astype(np.uint8)
    assert_same(run(model, {"x": fenced(x)}, device), [expected], 0, 0)


def test_the_terms_of_a_softmax_have_the_bits_of_any_exponential(device):
    graph = """(float[N, L] x) => (float y, float z) {
        peak = ReduceMax(x, last)  below = Sub(x, peak)  y = Exp(below)  z = Exp(x)
    }"""
    x = np.linspace(-190, 0, 400_000, dtype=np.float32).reshape(2000, 200)
    x[:, 0], x[:, 1] = 0, -np.inf
    y, z = run(parse(graph, last=np.array([-1])), {"x": x}, device)
    assert y.tobytes() == z.tobytes()


@pytest.mark.parametrize("width", [5, 7, 12, 17, "W"])
def test_lines_that_end_inside_a_vector(device, width):
    graph = f"""(float[N, {width}] x, float[{width}] line) => (float y, float z, float peaks) {{
        y = Add(x, line)
        z = Pad(x, pads)
        peaks = ReduceMax <axes = [0]> (x)
    }}"""
    widths = (*range(1, 19), 70, 2050) if width == "W" else [width]
    feeds = [
        {"x": fenced(random(9, x), at_end), "line": fenced(random(x), at_end)}
        for x in widths
        for at_end in (False, True)
    ]
    model = parse(graph, pads=np.int64([0, 2, 1, 1]), opset=17)
    assert_matches_onnxruntime(model, feeds, device, 0, 0)


@pytest.mark.parametrize(
    "form", ["strides = [2, 3]", "strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 1]"]
)
@pytest.mark.parametrize("window", [(1, 1), (1, 3)])
def test_a_transposed_convolution_of_one_tap_leaves_zeros_between(device, form, window):
    graph = f"(float[N, 4, H, W] x) => (float y) {{ y = ConvTranspose <{form}> (x, w) }}"
    feeds = [{"x": fenced(random(2, 4, *plane))} for plane in ((2, 2), (3, 21))]
    assert_matches_onnxruntime(parse(graph, w=random(4, 3, *window)), feeds, device)
