import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random

from lockstep.errors import InvalidArgument, InvalidGraph


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("round_prefer_floor", [1, 4, 8, 11, 14, 18]), ("round_prefer_ceil", [1, 5, 8, 11, 15, 18])],
)
def test_nearest_ties_are_exact(device, rounding, expected):
    model = parse(
        f'(int32[W] x) => (int32 y) {{ y = Resize <nearest_mode = "{rounding}"> (x, "", "", s) }}',
        s=[6],
    )
    assert_same(run(model, {"x": np.arange(20, dtype=np.int32)}, device), [np.int32(expected)])


@pytest.mark.parametrize(
    "attributes",
    [
        'mode = "nearest", coordinate_transformation_mode = "tf_half_pixel_for_nn", '
        'nearest_mode = "floor"',
        'mode = "linear", coordinate_transformation_mode = "align_corners"',
        'mode = "linear", antialias = 1',
        'mode = "cubic", coordinate_transformation_mode = "pytorch_half_pixel", '
        "exclude_outside = 1",
    ],
)
def test_sizes_from_data_cost_no_variant(device, attributes):
    model = parse(f"""(float[N, 2, H, W] x, int64[4] s) => (float y) {{
        y = Resize <{attributes}> (x, "", "", s)
    }}""")
    feeds = [
        {"x": random(1, 2, 5, 8), "s": np.array([1, 2, 11, 3])},
        {"x": random(3, 2, 9, 1), "s": np.array([3, 2, 1, 4])},
    ]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


@pytest.mark.parametrize(
    ("opset", "node"),
    [(9, 'Upsample <mode = "linear">'), (9, "Upsample"), (10, "Resize")],
)
def test_scales_from_data_in_older_opsets(device, opset, node):
    model = parse(f"(float[1, 2, H, W] x, float[4] s) => (float y) {{ y = {node} (x, s) }}", opset)
    scales = [[1, 1, 2, 3], [1, 1, 1.5, 0.7 if opset == 10 else 1]]
    feeds = [{"x": random(1, 2, 5, 10), "s": np.float32(scale)} for scale in scales]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


def test_upsample_takes_its_scales_as_an_attribute_in_opset_7(device):
    model = parse("(float[H, W] x) => (float y) { y = Upsample <scales = [1.0, 2.0]> (x) }", 7)
    for x in (random(2, 3), random(2, 0)):
        assert_same(run(model, {"x": x}, device), [x.repeat(2, axis=1)])


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_the_aspect_ratio_is_kept_for_any_input(device, policy):
    node = f'Resize <mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "{policy}">'
    model = parse(f'(float[1, 1, H, W] x) => (float y) {{ y = {node} (x, "", "", s) }}', s=[8, 8])
    feeds = [{"x": random(1, 1, 4, 6)}, {"x": random(1, 1, 12, 3)}]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize(
    ("mode", "transform"),
    [
        ("linear", "half_pixel"),
        ("linear", "half_pixel_symmetric"),
        ("linear", "asymmetric"),
        ("linear", "align_corners"),
        ("linear", "tf_half_pixel_for_nn"),
        ("cubic", "pytorch_half_pixel"),
    ],
)
def test_float32_positions_are_rounded_as_frameworks_round_them(device, mode, transform):
    """Exact positions would put these results about 1e-4 off."""
    node = f'Resize <mode = "{mode}", coordinate_transformation_mode = "{transform}">'
    model = parse(f'(float[1, W] x) => (float y) {{ y = {node} (x, "", "", s) }}', s=[1, 1531])
    feeds = [{"x": random(1, 1999)}, {"x": random(1, 700)}]
    assert_matches_onnxruntime(model, feeds, device, rtol=0, atol=5e-6)


def test_float64_positions_are_exact(device):
    node = 'Resize <mode = "linear", coordinate_transformation_mode = "align_corners">'
    model = parse(f'(double[W] x) => (double y) {{ y = {node} (x, "", "", s) }}', s=[1531])
    assert_same(run(model, {"x": np.arange(700.0)}, device), [np.linspace(0, 699, 1531)], 1e-14, 0)


def test_interpolated_integers_are_rounded_and_saturate(device):
    model = parse('(uint8[W] x) => (uint8 y) { y = Resize <mode = "cubic"> (x, "", "", s) }', s=[8])
    expected = np.uint8([0, 0, 0, 58, 197, 255, 255, 255])
    assert_same(run(model, {"x": np.uint8([0, 0, 255, 255])}, device), [expected])


def test_impossible_requests_are_refused(device):
    graph = '(float[W] x, int64[1] s) => (float y) {{ y = Resize <mode = "{}"> (x, "", "", s) }}'
    with pytest.raises(InvalidGraph, match="mode is 'area'"):
        open_model(parse(graph.format("area")), device)
    with pytest.raises(InvalidArgument, match="empty axis 0 cannot be resized to 3"):
        run(parse(graph.format("linear")), {"x": random(0), "s": np.array([3])}, device)


def test_a_free_image_is_resized_through_all_lines_or_only_those_it_needs(device):
    graph = """(float[N, H, W, 3] x) => (float y) { y = Resize <mode = "linear"> (x, , , size) }"""
    feeds = [{"x": random(1, *size, 3)} for size in ((5, 7), (24, 9), (25, 40), (90, 3), (1, 1))]
    runner = assert_matches_onnxruntime(parse(graph, size=[1, 12, 10, 3]), feeds, device)
    # The batch is resized too, if it is not the one that the sizes give.
    two = random(2, 6, 6, 3)
    assert_same(runner.run({"x": two}), runner.run({"x": two.mean(0, keepdims=True)}))
