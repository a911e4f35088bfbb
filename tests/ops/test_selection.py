import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir.primitives import ReadBack
from lockstep.compiler.lowering.walk import lower_model
from lockstep.errors import InvalidArgument

SUPPRESSION = """(float[N, B, 4] boxes, float[N, C, B] scores, int64[1] most, float[1] iou)
    => (int64 y) {{
    y = NonMaxSuppression <center_point_box = {}> (boxes, scores, most, iou {})
}}"""


def test_non_zero_serves_every_count_with_one_variant(device):
    runner = open_model(parse("(float[N, M] x) => (int64 y) { y = NonZero(x) }"), device)
    sparse = np.maximum(random(7, 50), 0)
    for x in (sparse, sparse * 0, sparse + 1, random(0, 3), np.float32([[-0.0, np.nan]])):
        assert_same(runner.run({"x": x}), [np.array(np.nonzero(x))])
    assert runner.variants.built == 1


def test_one_mask_is_counted_once():
    model = parse("""(bool[N] x, bool[N] other) => (int64 a, int64 b, int64 c) {
        a = NonZero(x)
        b = NonZero(x)
        c = NonZero(other)
    }""")
    graph = lower_model(load_model(model.SerializeToString()), {}).graph
    assert sum(isinstance(step, ReadBack) for step in graph.primitives) == 2


def test_compress_with_a_short_condition(device):
    model = parse("""(float[N, M] x, bool[K] keep) => (float columns, float flat) {
        columns = Compress <axis = -1> (x, keep)
        flat = Compress(x, keep)
    }""")
    conditions = [[1, 0, 1, 1], [0, 1], [0, 0, 0], []]
    feeds = [{"x": random(3, 4), "keep": np.array(keep, bool)} for keep in conditions]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


def test_unique_rows_of_strings_in_order_of_appearance(device):
    model = parse("""(string[N, 2] x) => (string y, int64 first, int64 inverse, int64 counts) {
        y, first, inverse, counts = Unique <axis = 0, sorted = 0> (x)
    }""")
    runner, x = open_model(model, device), np.array([["z", "a"], ["b", "a"], ["z", "a"]], object)
    assert_same(runner.run({"x": x}), [x[:2], *map(np.int64, ([0, 1], [0, 1, 0], [2, 1]))])
    assert_same(runner.run({"x": x[:0]}), [x[:0], *[np.int64([])] * 3])


@pytest.mark.parametrize(("extent", "by_value"), [("N", 0), ("N", 1), ("1", 0), ("0", 1)])
def test_unique_numbers(device, extent, by_value):
    model = parse(f"""(float[{extent}] x) => (float y, int64 first, int64 inverse, int64 counts) {{
        y, first, inverse, counts = Unique <sorted = {by_value}> (x)
    }}""")
    runner = open_model(model, device)
    special = np.float32([np.nan, -0.0, np.inf, 0.0, np.nan, -1])
    samples = random(1500).round(1), special, random(1), random(0)
    for x in (x for x in samples if extent in ("N", str(len(x)))):
        _, first, inverse, counts = np.unique(x, True, True, True)
        order = np.arange(len(first)) if by_value else np.argsort(first)
        expected = x[first[order]], first[order], np.argsort(order)[inverse], counts[order]
        assert_same(runner.run({"x": x}), expected)


def test_unique_sorts_strings_by_their_text(device):
    model = parse("(string[N] x) => (string y) { y = Unique(x) }")
    x = np.array(["pear", "apple", "pear", "fig"], object)
    assert_same(run(model, {"x": x}, device), [x[[1, 3, 0]]])


@pytest.mark.parametrize(("centered", "threshold"), [(0, ", threshold"), (1, "")])
def test_suppression_of_many_boxes_with_tied_scores(device, centered, threshold):
    model = parse(SUPPRESSION.format(centered, threshold), threshold=np.float32([-0.5]))
    feeds = [
        {
            "boxes": abs(random(2, count, 4)),
            "scores": random(2, 3, count).round(1),
            "most": np.array([most]),
            "iou": np.float32([0.4]),
        }
        for count, most in [(1500, 10**12), (1500, 7), (5, 0), (0, 3)]
    ]
    runner = assert_matches_onnxruntime(model, feeds, device)
    with pytest.raises(InvalidArgument, match="iou_threshold must be from 0 to 1"):
        runner.run(feeds[0] | {"iou": np.float32([2])})


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [(None, [3, 0, 1, 5, 4]), (-np.inf, [3, 0, 1, 5]), (0, [3]), (np.inf, []), (np.nan, [])],
)
def test_suppression_orders_special_scores(device, threshold, expected):
    given = "" if threshold is None else ", threshold"
    model = parse(SUPPRESSION.format(0, given), threshold=np.float32([threshold or 0]))
    apart = np.float32([[[x, 0, x + 1, 1] for x in range(0, 12, 2)]])
    scores = np.float32([[[-0.0, 0.0, np.nan, np.inf, -np.inf, -1]]])
    feed = {"boxes": apart, "scores": scores, "most": np.array([9]), "iou": np.float32([0.5])}
    assert run(model, feed, device)[0][:, 2].tolist() == expected
