"""Kernels whose lanes lie across planes, or across the pixels of a few channels."""

import numpy as np
import pytest
from fuzzing.trial import fenced
from support.engines import assert_matches_onnxruntime, assert_same, open_model
from support.models import parse, random, whole


@pytest.fixture
def device(device_of_each_width):
    return device_of_each_width


# Whole vectors, and then more than a register but less than a vector on each target.
CHANNELS = 16, 45
# Planes of fewer elements than a quad, of a ragged number, and beyond the largest.
PLANES = (2, 2), (3, 7), (19, 19), (2, 700), (65, 66)


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
        "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)",
        "sums = Conv <group = CHANNELS, pads = [1, 1, 1, 1]> (x, w, b)  y = Add(sums, x)",
        'y = Resize <mode = "linear"> (x, , scales)',
        'y = Pad <mode = "reflect"> (x, pads)',
    ],
)
@pytest.mark.parametrize("channels", CHANNELS)
def test_planes_of_any_size(device, body, channels):
    graph = f"(float[N, CHANNELS, H, W] x) => (float y) {{ {body} }}"
    model = parse(
        graph.replace("CHANNELS", str(channels)),
        w=random(channels, 1, 3, 3),
        b=random(channels),
        scales=np.float32([1, 1, 0.5, 1.5]),
        pads=np.int64([0, 0, 1, 1] * 2),
    )
    images = [random(1 + i % 2, channels, *plane) for i, plane in enumerate(PLANES)]
    feeds = [{"x": fenced(x, at_end)} for x in images for at_end in (False, True)]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_pool_keeps_a_nan_in_its_own_plane(device, dtype):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    node = "MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)"
    x = random(1, 70, 7, 7).astype(dtype)
    x[0, [0, 17, 69], [0, 3, 5], [1, 2, 5]] = np.nan
    runner = open_model(parse(f"({kind}[1, 70, 7, 7] x) => ({kind} y) {{ y = {node} }}"), device)
    expected = x[..., :6, :6].reshape(1, 70, 3, 2, 3, 2).max((3, 5))
    assert_same(runner.run({"x": x}), [expected], 0, 0)


@pytest.mark.parametrize("channels", [3, 32])
def test_a_plane_has_the_same_sums_in_any_batch(device, channels):
    node = "AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)"
    runner = open_model(
        parse(f"(float[N, {channels}, H, W] x) => (float y) {{ y = {node} }}"), device
    )
    for side in (9, 30):
        x = random(20, channels, side, side)
        assert_same(runner.run({"x": x[:1]}), [runner.run({"x": x})[0][:1]], 0, 0)


def test_a_pool_of_some_channels_reads_no_others(device):
    graph = """(float[1, 40, H, W] x) => (float y) {
        some = Slice(x, start, end, axis)
        y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (some)
    }"""
    model = parse(graph, start=np.int64([7]), end=np.int64([40]), axis=np.int64([1]))
    assert_matches_onnxruntime(model, {"x": fenced(random(1, 40, 7, 7))}, device, 0, 0)


@pytest.mark.parametrize("shape", ["N, A, B", "N, 5, B", "N, A, 21"])
def test_few_channels_change_places_with_their_pixels(device, shape):
    graph = f"""(float[{shape}] x, float[N, B, A] z) => (float y) {{
        moved = Transpose <perm = [0, 2, 1]> (x)  y = Add(moved, z)
    }}"""
    sides = {
        "N, A, B": [(7, 1001), (1001, 7), (12, 24), (32, 16), (33, 600)],
        "N, 5, B": [(5, 16), (5, 41), (5, 2000)],
        "N, A, 21": [(17, 21), (1031, 21)],
    }[shape]
    feeds = [{"x": fenced(whole(2, a, b)), "z": fenced(whole(2, b, a, seed=1))} for a, b in sides]
    assert_matches_onnxruntime(parse(graph), feeds, device, 0, 0)
