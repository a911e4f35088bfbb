import sys

import numpy as np
import pytest
from support.engines import (
    assert_matches_onnxruntime,
    assert_same,
    open_model,
    run,
    run_onnxruntime,
)
from support.models import parse, random

from lockstep.errors import InvalidArgument, UnsupportedModel

BOXES = np.float32([[0, 0, 8, 6], [-3, 2.2, 4.5, 30], [5, 5, 5, 5]])


def grid_sample(attributes, opset=21):
    graph = "(float[N, 2, H, W] x, float[N, A, B, 2] grid) => (float y)"
    return parse(f"{graph} {{ y = GridSample <{attributes}> (x, grid) }}", opset)


@pytest.mark.parametrize(
    ("attributes", "opset"),
    [
        ('mode = "bilinear"', 16),
        ('mode = "cubic", padding_mode = "reflection"', 20),
        ('mode = "nearest", padding_mode = "border", align_corners = 1', 20),
    ],
)
def test_grid_sample_far_outside_images_of_any_size(device, attributes, opset):
    feeds = [
        {"x": random(2, 2, 4, 5), "grid": 3 * random(2, 3, 7, 2)},
        {"x": random(1, 2, 1, 3), "grid": random(1, 2, 2, 2)},
    ]
    assert_matches_onnxruntime(grid_sample(attributes, opset), feeds, device)


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_grid_sample_stays_in_bounds_for_wild_positions(device, padding):
    grid = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 0, 0, 0]).reshape(1, 1, 4, 2)
    x = random(1, 2, 3, 3)
    (y,) = run(grid_sample(f'padding_mode = "{padding}"'), {"x": x, "grid": grid}, device)
    assert_same(y[0, :, 0, 3], x[0, :, 1, 1])


def test_affine_grid_of_any_size(device):
    model = parse("(float[N, 2, 3] t, int64[4] s) => (float y) { y = AffineGrid(t, s) }")
    feeds = [{"t": random(n, 2, 3), "s": np.array([n, 3, 5, n + 2])} for n in (1, 4)]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


@pytest.mark.parametrize(
    ("opset", "more"), [(10, "sampling_ratio = 2"), (16, "spatial_scale = 0.9")]
)
def test_roi_align_with_any_number_of_boxes(device, opset, more):
    graph = f"""(float[2, 3, H, W] x, float[R, 4] boxes, int64[R] n) => (float y) {{
        y = RoiAlign <output_height = 2, output_width = 3, {more}> (x, boxes, n)
    }}"""
    x, images = random(2, 3, 7, 9), np.array([1, 0, 1])
    feeds = [{"x": x, "boxes": BOXES[:count], "n": images[:count]} for count in (3, 1, 0)]
    runner = assert_matches_onnxruntime(parse(graph, opset), feeds, device)
    assert runner.variants.built == 1
    with pytest.raises(InvalidArgument, match=r"RoiAlign.*index 2"):
        runner.run(feeds[0] | {"n": images + 1})


def test_max_roi_pool(device):
    model = parse("""(float[2, 3, H, W] x, float[R, 5] boxes) => (float y) {
        y = MaxRoiPool <pooled_shape = [3, 2]> (x, boxes)
    }""")
    feed = {"x": random(2, 3, 7, 9), "boxes": np.float32(np.c_[[1, 0, 1], BOXES])}
    assert_matches_onnxruntime(model, feed, device)


def test_image_decoder_says_what_to_install(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    model = parse("(uint8[N] file) => (uint8 y) { y = ImageDecoder(file) }")
    with pytest.raises(UnsupportedModel, match="pip install pillow"):
        run(model, {"file": np.zeros(4, np.uint8)}, device)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_takes_as_many_samples_as_each_box_needs(device, mode):
    graph = f"""(float[2, 20, 30, 40] x, float[R, 4] boxes, int64[R] n) => (float y) {{
        y = RoiAlign <output_height = 2, output_width = 3, mode = "{mode}"> (x, boxes, n)
    }}"""
    boxes = np.float32([[0, 0, 39, 29], [3, 4, 5, 5], [1, 2, 30, 4], [20, -4, 22, 35]])
    feed = {"x": random(2, 20, 30, 40), "boxes": boxes, "n": np.array([1, 0, 1, 0])}
    assert_matches_onnxruntime(parse(graph), feed, device)


@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align_averages_only_the_pixels_that_it_samples(device, transform):
    graph = f"""(float[1, 4, H, W] x, float[R, 4] boxes, int64[R] n) => (float y) {{
        y = RoiAlign <output_height = 3, output_width = 2,
            coordinate_transformation_mode = "{transform}"> (x, boxes, n)
    }}"""
    runner, corners = open_model(parse(graph), device), 8 * random(60, 2) + 5
    boxes = np.hstack([corners, corners + abs(12 * random(60, 2, seed=1))])
    for shape in [(13, 17), (1, 2)]:
        feed = {"x": random(1, 4, *shape), "boxes": boxes, "n": np.zeros(60, np.int64)}
        assert_same(runner.run(feed), run_onnxruntime(parse(graph), feed))
    x = np.ones((1, 4, 13, 17), np.float32)
    x[..., 0], x[..., -1] = np.nan, np.inf
    boxes = np.float32([[3, 1, 12, 9], [30, 2, 40, 8], [-20, 2, -9, 8]])
    (y,) = runner.run({"x": x, "boxes": boxes, "n": np.zeros(3, np.int64)})
    assert_same(y, np.broadcast_to(np.float32([1, 0, 0])[:, None, None, None], y.shape))


def test_grid_sample_of_many_channels(device):
    model = parse(
        "(float[2, 20, 5, 6] x, float[2, 7, 9, 2] g) => (float y) { y = GridSample(x, g) }"
    )
    assert_matches_onnxruntime(model, {"x": random(2, 20, 5, 6), "g": random(2, 7, 9, 2)}, device)
