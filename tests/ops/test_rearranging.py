import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model
from support.models import parse, random

from lockstep.errors import InvalidArgument


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_crops_first_and_takes_pads_from_data(device, mode):
    graph = f'(float[N, M] x, int64[4] p) => (float y) {{ y = Pad <mode = "{mode}"> (x, p) }}'
    runner, x = open_model(parse(graph), device), random(3, 5)
    for pads, kept in [([1, 2, 2, 0], x), ([0, -1, -1, 3], x[:2, 1:]), ([7, 0, 0, 11], x)]:
        expected = np.pad(kept, np.maximum(pads, 0).reshape(2, 2).T, mode)
        assert_same(runner.run({"x": x, "p": np.array(pads)}), [expected])
    assert runner.variants.built == (2 if mode == "reflect" else 1)
    with pytest.raises(InvalidArgument, match=r"remove more than the shape \[3, 5\] has"):
        runner.run({"x": x, "p": np.array([-2, 0, -2, 0])})


@pytest.mark.parametrize("pads", [[1, 3, 2, 2], [0, 0, 0, 4], [0, -1, 0, 2]])
def test_a_line_of_any_length_wraps_by_constant_pads(device, pads):
    graph = '(float[N, M] x) => (float y) { y = Pad <mode = "wrap"> (x, pads) }'
    runner = open_model(parse(graph, pads=pads), device)
    for x in (random(2, 70), random(3, 4), random(2, 3), random(1, 2)):
        expected = np.pad(x[:, max(-pads[1], 0) :], np.maximum(pads, 0).reshape(2, 2).T, "wrap")
        assert_same(runner.run({"x": x}), [expected])


def test_only_a_constant_can_pad_an_empty_axis(device):
    graph = '(float[N] x) => (float y) {{ y = Pad <pads = [1, 2], value = 4.0, mode = "{}"> (x) }}'
    constant, edge = (open_model(parse(graph.format(x), 7), device) for x in ("constant", "edge"))
    assert_same(constant.run({"x": random(0)}), [np.float32([4, 4, 4])])
    with pytest.raises(InvalidArgument, match="cannot pad an axis that has 0 elements"):
        edge.run({"x": random(0)})


def test_long_and_free_periods_are_tiled(device):
    for shape, sizes in [("N, M", [(3, 17), (1, 1), (0, 4), (2, 0)]), ("20, 33", [(20, 33)])]:
        model = parse(f"(float[{shape}] x) => (float y) {{ t = Tile(x, n) y = Neg(t) }}", n=[2, 3])
        runner = open_model(model, device)
        for x in (random(*size) for size in sizes):
            assert_same(runner.run({"x": x}), [-np.tile(x, (2, 3))])


def test_tile_and_trilu_with_values_from_data(device):
    model = parse("""(float[N, M] x, int64[2] repeats, int64 k) => (float y) {
        tiled = Tile(x, repeats)
        y = Trilu <upper = 0> (tiled, k)
    }""")
    cases = [((2, 3), [2, 3], 1), ((1, 4), [5, 1], -2), ((2, 3), [0, 2], 0), ((0, 3), [2, 2], 0)]
    feeds = [{"x": random(*x), "repeats": np.array(n), "k": np.array(k)} for x, n, k in cases]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


def test_one_hot_leaves_out_of_range_indices_cold(device):
    graph = "(int64[N] i, int64 depth) => (float y) { y = OneHot <axis = 0> (i, depth, values) }"
    feeds = [{"i": np.array([0, -1, 3, -4]), "depth": np.array(depth)} for depth in (3, 5)]
    assert_matches_onnxruntime(parse(graph, values=np.float32([-1, 2])), feeds, device)


def test_reverse_sequence_names_a_length_that_is_too_long(device):
    model = parse("(float[T, N] x, int64[N] n) => (float y) { y = ReverseSequence(x, n) }")
    runner = assert_matches_onnxruntime(
        model, {"x": random(4, 3), "n": np.array([4, 1, 2])}, device
    )
    with pytest.raises(InvalidArgument, match=r"ReverseSequence node .* out of range"):
        runner.run({"x": random(4, 1), "n": np.array([5])})


def test_blocks_move_between_depth_and_space(device):
    model = parse("""(float[N, C, H, W] x) => (float deep, float wide) {
        deep = SpaceToDepth <blocksize = 2> (x)
        wide = DepthToSpace <blocksize = 2, mode = "CRD"> (deep)
    }""")
    feeds = [{"x": random(2, 3, 4, 6)}, {"x": random(1, 1, 2, 2)}]
    runner = assert_matches_onnxruntime(model, feeds, device)
    with pytest.raises(InvalidArgument, match=r"\[1, 1, 3, 2\] cannot be divided into blocks"):
        runner.run({"x": random(1, 1, 3, 2)})


def test_center_crop_pad_takes_any_size(device):
    model = parse("(float[N, M] x) => (float y) { y = CenterCropPad(x, shape) }", shape=[4, 5])
    feeds = [{"x": random(*shape)} for shape in [(7, 2), (1, 8), (4, 5)]]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


def test_long_runs_are_copied_in_pieces(device):
    model = parse("""(float[A, B] x, float[C, B] more) => (float tiled, float cut, float joined) {
        repeats = Constant<value_ints = [3, 1]>() one = Constant<value_ints = [1]>()
        end = Constant<value_ints = [-2]>()
        tiled = Tile(x, repeats) cut = Slice(x, one, end, one) joined = Concat<axis = 0>(x, more)
    }""")
    feeds = [{"x": random(2, n), "more": random(1, n, seed=1)} for n in (16384 + 7, 3, 70)]
    assert_matches_onnxruntime(model, feeds, device, rtol=0, atol=0)
