"""Kernels whose lanes are not neighbours in memory: strides, transpositions and windows."""

import numpy as np
import pytest
from fuzzing.trial import fenced
from support.engines import (
    assert_matches_onnxruntime,
    assert_same,
    open_model,
)
from support.models import parse, random

TYPES = {"float": np.float32, "uint8": np.uint8, "float16": np.float16, "double": np.float64}


@pytest.fixture
def device(device_of_each_width):
    return device_of_each_width


def values(name, *shape):
    return abs(40 * random(*shape)).astype(TYPES[name])


@pytest.mark.parametrize("name", ["float", "uint8"])
@pytest.mark.parametrize("step", [2, 3, -1, -4, 7])
def test_a_strided_slice_under_padding(device, name, step):
    start, end = (0, 1 << 40) if step > 0 else (-1, -(1 << 40))
    bounds = {"a": [start], "b": [end], "c": [1], "d": [step], "p": [0, 3, 0, 2]}
    graph = f"({name}[2, N] x) => ({name} y) {{ s = Slice(x, a, b, c, d)  y = Pad(s, p) }}"
    runner = open_model(parse(graph, **bounds), device)
    for x in (values(name, 2, length) for length in (1, 32, 131)):
        assert_same(runner.run({"x": x}), [np.pad(x[:, ::step], [(0, 0), (3, 2)])], 0, 0)


@pytest.mark.parametrize("name", TYPES)
def test_transpositions_in_whole_and_partial_tiles(device, name):
    graph = f"""({name}[2, H, W] x, {name}[2, W, H] z) => ({name} y) {{
        t = Transpose <perm = [0, 2, 1]> (x)
        y = Max(t, z)
    }}"""
    runner = open_model(parse(graph), device)
    for height, width in ((1, 1), (16, 32), (70, 19), (5, 131)):
        x, z = values(name, 2, height, width), values(name, 2, width, height)
        assert_same(runner.run({"x": x, "z": z}), [np.maximum(x.transpose(0, 2, 1), z)], 0, 0)


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool <kernel_shape = [13, 13], pads = [6, 6, 6, 6]> (x)",
        "MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)",
        "MaxPool <kernel_shape = [2, 3], dilations = [3, 2], pads = [1, 2, 1, 0]> (x)",
        "AveragePool <kernel_shape = [1, 9], strides = [2, 3], pads = [0, 4, 0, 4]> (x)",
        "Conv <group = 4, pads = [9, 9, 9, 9]> (x, wide)",
        "Conv <group = 4, strides = [2, 4], dilations = [2, 1]> (x, doubling)",
    ],
)
def test_windows_over_channels_first(device, node):
    weights = {"wide": random(4, 1, 19, 19) / 19, "doubling": random(8, 1, 3, 5)}
    used = {name: value for name, value in weights.items() if name in node}
    model = parse(f"(float[1, 4, H, W] x) => (float y) {{ y = {node} }}", **used)
    feeds = [{"x": random(1, 4, *shape)} for shape in ((5, 7), (21, 37), (9, 530))]
    assert_matches_onnxruntime(model, feeds, device)


def test_a_wide_maximum_keeps_nan_to_its_windows(device):
    x = random(1, 1, 12, 40)
    x[0, 0, 6, 20] = np.nan
    graph = "(float[1, 1, 12, 40] x) => (float y) { y = MaxPool <kernel_shape = [5, 9]> (x) }"
    windows = np.lib.stride_tricks.sliding_window_view(x, (5, 9), (2, 3))
    assert_same(open_model(parse(graph), device).run({"x": x}), [windows.max((4, 5))], 0, 0)


def test_a_sum_whose_length_comes_from_data(device):
    graph = """(float[R, 50] x, int64[R, 1] lengths, int64[50] order) => (float y) {
        steps = Range(zero, fifty, one)
        kept = Less(steps, lengths)
        picked = Gather <axis = 1> (x, order)
        terms = Where(kept, picked, nothing)
        y = ReduceSum(terms, axes)
    }"""
    constants = {"zero": 0, "one": 1, "fifty": 50, "nothing": np.float32(0), "axes": [1]}
    lengths = np.array([[0], [50], [-(2**63)], [2**63 - 1], *[[n] for n in range(17)]])
    feed = {"x": random(21, 50), "lengths": lengths, "order": np.arange(50)[::-1].copy()}
    assert_matches_onnxruntime(parse(graph, **constants), feed, device)


@pytest.mark.parametrize(("groups", "depth", "width"), [(5, 8, 8), (9, 2, 4), (3, 16, 16)])
@pytest.mark.parametrize("source", ["Identity(x)", "Conv(x, mix)"])
def test_thin_groups_keep_an_infinity_to_themselves(device, groups, depth, width, source):
    channels = groups * depth
    graph = f"""(float[1, {channels}, H, W] x, float[1, {channels}, 1, 1] shift) => (float y) {{
        mixed = {source}
        shifted = Add(mixed, shift)
        y = Conv <group = {groups}, pads = [1, 1, 1, 1], strides = [2, 1]> (shifted, w)
    }}"""
    weights = {"w": abs(random(groups * width, depth, 3, 3)) / depth}
    if "mix" in source:
        weights["mix"] = random(channels, channels, 1, 1) / channels
    shift = random(1, channels, 1, 1)
    shift[0, depth] = np.inf
    feeds = [{"x": random(1, channels, *shape), "shift": shift} for shape in ((1, 1), (19, 21))]
    assert_matches_onnxruntime(parse(graph, **weights), feeds, device)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_copies_that_are_contiguous_in_most_vectors(device, mode):
    graph = f"""(float[A, B, C] x) => (float padded, float tiled, float flat) {{
        padded = Pad <mode = "{mode}"> (x, pads)
        tiled = Tile(x, repeats)
        swapped = Transpose <perm = [1, 0, 2]> (x)
        flat = Reshape(swapped, line)
    }}"""
    model = parse(graph, pads=[0, 1, 2, 0, 0, 2], repeats=[1, 2, 7], line=[-1])
    feeds = [{"x": random(*shape)} for shape in ((2, 3, 53), (5, 2, 3), (3, 2, 8))]
    assert_matches_onnxruntime(model, feeds, device, 0, 0)


@pytest.mark.parametrize("rows", [1, "N"])
def test_many_pieces_of_a_long_line(device, rows):
    widths = 5, 2048, 1, 4100, 37
    inputs = ", ".join(f"float[{rows}, {x}] x{x}" for x in widths)
    joined = ", ".join(f"x{x}" for x in widths)
    model = parse(f"({inputs}) => (float y) {{ y = Concat <axis = 1> ({joined}) }}")
    feed = {f"x{x}": random(1 if rows == 1 else 3, x, seed=x) for x in widths}
    assert_matches_onnxruntime(model, feed, device, 0, 0)


@pytest.mark.parametrize("inner", ["", ", 3"])
@pytest.mark.parametrize("at_end", [False, True])
def test_pieces_of_any_length_are_read_only_within(inner, at_end):
    graph = f"""(float[N, A{inner}] a, float[N, B{inner}] b, float[N, C{inner}] c) => (float y) {{
        joined = Concat <axis = 1> (a, b, c)  y = Neg(joined)
    }}"""
    runner = open_model(parse(graph), "cpu")
    for lengths in [(5, 2049, 1), (0, 3, 0), (4100, 0, 17), (0, 0, 0), (1, 1, 1)]:
        pieces = [random(2, x, *[3] * bool(inner), seed=x) for x in lengths]
        feed = {name: fenced(x, at_end) for name, x in zip("abc", pieces, strict=True)}
        np.testing.assert_array_equal(runner.run(feed)[0], -np.concatenate(pieces, 1), strict=True)


@pytest.mark.parametrize(
    "node", ["Softmax(x)", "LogSoftmax(x)", "Hardmax(x)", "LayerNormalization(x, g)"]
)
def test_short_rows_in_blocks(device, node):
    model = parse(f"(float[2, N, 49] x) => (float y) {{ y = {node} }}", g=random(49))
    assert_matches_onnxruntime(model, [{"x": random(2, n, 49)} for n in (1, 8, 37)], device)


@pytest.mark.parametrize(("side", "pad"), [(2, 1), (3, 0), (3, 1), (5, 2), (8, 0)])
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_windows_that_only_touch(operator, side, pad):
    form = f"kernel_shape = {[side] * 2}, strides = {[side] * 2}, pads = {[pad] * 4}"
    model = parse(f"(float[1, 3, H, W] x) => (float y) {{ y = {operator} <{form}> (x) }}")
    sizes = (8, 8), (41, 99), (9, 1100)
    feeds = [{"x": fenced(random(1, 3, *x), end)} for x in sizes for end in (False, True)]
    assert_matches_onnxruntime(model, feeds, "cpu")


@pytest.mark.parametrize("node", ["Conv(x, w)", "ConvTranspose <strides = [2, 2]> (x, w)"])
def test_a_convolution_whose_result_has_its_channels_first(device, node):
    model = parse(
        f"(float[1, 20, H, W] x) => (float y) {{ y = {node} }}", w=random(20, 20, 2, 2) / 9
    )
    feeds = [{"x": random(1, 20, *shape)} for shape in ((2, 2), (9, 13))]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("name", ["float", "double"])
@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_the_edges_of_a_padded_line(device, name, mode):
    graph = f'({name}[2, N] x) => ({name} y) {{ y = Pad <mode = "{mode}"> (x, p) }}'
    runner = open_model(parse(graph, p=[0, 19, 0, 3]), device)
    for x in (values(name, 2, length) for length in (20, 26, 43, 131)):
        assert_same(runner.run({"x": x}), [np.pad(x, [(0, 0), (19, 3)], mode)], 0, 0)


def test_a_join_of_short_lines_within_and_across_blocks(device):
    inputs = "float[2, A, 40] a, float[2, B, 40] b, float[2, C, 40] c"
    runner = open_model(
        parse(f"({inputs}) => (float y) {{ y = Concat<axis = 1>(a, b, c) }}"), device
    )
    for lengths in ((1, 1, 1), (250, 1, 0), (102, 102, 102), (0, 230, 3), (150, 5, 160)):
        parts = [random(2, length, 40, seed=seed) for seed, length in enumerate(lengths)]
        feed = dict(zip("abc", parts, strict=True))
        assert_same(runner.run(feed), [np.concatenate(parts, 1)], 0, 0)


@pytest.mark.parametrize("width", [8, 36])
def test_short_lines_that_change_places(device, width):
    graph = f"""(float[2, A, B, {width}] x) => (float y) {{
        t = Transpose <perm = [0, 2, 1, 3]> (x)
        y = Neg(t)
    }}"""
    runner = open_model(parse(graph), device)
    for x in (random(2, *extents, width) for extents in ((1, 1), (37, 3), (3, 37), (0, 2))):
        assert_same(runner.run({"x": x}), [-x.transpose(0, 2, 1, 3)], 0, 0)


@pytest.mark.parametrize("operator", ["Softmax", "ArgMax"])
def test_a_few_long_rows_that_alternate_in_memory(device, operator):
    kind = "float" if operator == "Softmax" else "int64"
    model = parse(f"(float[B, N, 3] x) => ({kind} y) {{ y = {operator} <axis = 1> (x) }}")
    feeds = [{"x": random(*shape, 3)} for shape in ((1, 1), (2, 67), (3, 1000))]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("kind", TYPES)
def test_lines_that_pick_the_same_irregular_columns(device, kind):
    graph = f"""({kind}[H, 7] x) => ({kind} tiled, {kind} larger, {kind} smaller) {{
        tiled = Tile(x, repeats)
        larger = Resize(tiled, , , more)
        smaller = Resize(tiled, , , fewer)
    }}"""
    model = parse(graph, repeats=[3, 11], more=[41, 190], fewer=[9, 30])
    for x in ((abs(random(lines, 7)) * 50).astype(TYPES[kind]) for lines in (1, 23)):
        expected = open_model(model, "reference").run({"x": x})
        assert_same(open_model(model, device).run({"x": x}), expected, 0, 0)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_few_or_many_long_windows_side_by_side(device, operator):
    graph = f"""(float[1, 3, H, W] x) => (float y) {{
        y = {operator} <kernel_shape = [2, 40], pads = [0, 1, 0, 0]> (x)
    }}"""
    feeds = [{"x": random(1, 3, 3, width)} for width in (39, 45, 46, 100)]
    assert_matches_onnxruntime(parse(graph), feeds, device)
