"""Scans, sorts, compaction and suppression, at sizes that take each way of a kernel."""

import numpy as np
import pytest
from support.engines import (
    assert_equal,
    open_model,
    run,
    run_onnxruntime,
    skip_unless_present,
)
from support.models import integers, parse, random

from lockstep.errors import InvalidArgument


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    skip_unless_present(request.param)
    return request.param


def blocked_sums(row):
    """Running sums in the order of `llvm/scans.py`."""
    level, earlier = np.pad(row, (0, -len(row) % 4096)).reshape(-1, 16, 16, 16), []
    terms = level = np.cumsum(level, -1)
    for _ in range(3):
        level = np.cumsum(level[..., -1], -1)
        earlier.append(np.insert(level[..., :-1], 0, 0, -1))
    chunks, groups, tiles = earlier
    base = (tiles[:, None] + groups)[..., None] + chunks
    return (base[..., None] + terms).ravel()[: len(row)]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_adds_in_one_order_for_every_device_and_shape(device, axis):
    model = parse("(double[N, M] x) => (double y) { y = CumSum(x, axis) }", axis=axis)
    runner = open_model(model, device)
    for length, rows in [(5, 3), (100, 70), (300, 1100), (4096, 1), (13_000, 2), (4100, 520)]:
        x = random(*(length, rows)[:: -1 if axis else 1], dtype=np.float64)
        assert_equal(runner.run({"x": x}), [np.apply_along_axis(blocked_sums, axis, x)])


def test_threads_that_share_the_steps_of_a_scan_keep_its_order(device):
    runner = open_model(
        parse("(float[N, M] x) => (float y) { y = CumSum(x, zero) }", zero=0), device
    )
    for shape in [(23, 2047), (24, 900), (700, 45), (6200, 20), (30, 3100)]:
        x = random(*shape) * np.float32(10) ** (3 * random(*shape, seed=1))
        expected = np.apply_along_axis(blocked_sums, 0, x.astype(np.float64)).astype(np.float32)
        # Which thread takes which task differs from run to run.
        for _ in range(5):
            assert_equal(runner.run({"x": x}), [expected])


def test_long_scans_of_integers_and_of_products(device):
    model = parse(
        """(int32[N] x, float[N] f) => (int32 y, float p) {
        y = CumSum<exclusive = 1, reverse = 1>(x, zero)
        p = CumProd(f, zero)
    }""",
        opset=26,
        zero=0,
    )
    x, f = integers(1000, 9000).astype(np.int32), np.full(9000, 1e30, np.float32)
    f[0] = 0
    after = (np.cumsum(x[::-1])[::-1] - x).astype(np.int32)
    assert_equal(run(model, {"x": x, "f": f}, device), [after, np.zeros_like(f)])


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_top_k_takes_the_first_of_equal_elements(device, kind, dtype):
    graph = f"({kind}[N, M] x, int64[1] k) => ({kind} y, int64 at) {{ y, at = TopK(x, k) }}"
    runner = open_model(parse(graph), device)
    cases = [
        (3, 1, 1),
        (150, 7, 3),
        (3, 65, 65),
        (2, 1025, 0),
        (2, 3000, 1500),
        (1, 9300, 9300),
        (2, 9300, 5),
    ]
    for rows, length, k in cases:
        tied = (integers(length // 2 + 1, rows, length) - length // 4 << 40).astype(dtype)
        for x in (tied, np.sort(tied), tied * 0)[: 1 if k > 2000 else 3]:
            at = np.argsort(-x, kind="stable")[:, :k]
            expected = [np.take_along_axis(x, at, 1), at]
            assert_equal(runner.run({"x": x, "k": np.array([k])}), expected)


@pytest.mark.parametrize("kind", ["float", "double", "int32"])
def test_top_k_of_long_rows_sorts_only_those_near_the_top(device, kind):
    graph = f"({kind}[N, M] x, int64[1] k) => ({kind} y, int64 at) {{ y, at = TopK(x, k) }}"
    runner, x = open_model(parse(graph), device), 1e6 * random(5, 105_001)
    # Many ties, only negative values, and a row that is nearly all masked.
    x[1], x[2], x[3, 40:] = x[1].round(-4), -abs(x[2]) - 1, -2e9
    x = x.astype({"float": "f4"}.get(kind, kind))
    for k in (1, 1100):
        at = np.argsort(-x, kind="stable")[:, :k]
        assert_equal(runner.run({"x": x, "k": np.array([k])}), [np.take_along_axis(x, at, 1), at])


@pytest.mark.parametrize("spread", [1, 3, 1 << 11, 1 << 22, 1 << 33, 1 << 63])
def test_a_whole_row_is_sorted_stably_however_far_apart_its_keys_lie(device, spread):
    graph = """(int64[2, M] x) => (int64 y, int64 at) {
        k = Shape<start = 1>(x)  y, at = TopK<largest = 0>(x, k)
    }"""
    x = integers(spread, 2, 3000) - spread // 2
    x[1, :2] = -spread, spread - 1
    expected = [np.sort(x), np.argsort(x, kind="stable")]
    assert_equal(run(parse(graph), {"x": x}, device), expected)


def test_top_k_refuses_a_row_that_is_too_long():
    graph = """(int64[1] n) => (float y, int64 at) {
        x = ConstantOfShape(n)
        y, at = TopK(x, k)
    }"""
    with pytest.raises(InvalidArgument, match="sort 2147483648 elements, but the limit"):
        run(parse(graph, k=[1]), {"n": np.array([1 << 31])}, "cpu")


def test_non_zero_over_many_chunks(device):
    runner = open_model(parse("(bool[N, M] x) => (int64 y) { y = NonZero(x) }"), device)
    for shape, threshold in [((1, 1024), 0), ((7, 1171), 2.5), ((3, 700), -9), ((400, 401), 3)]:
        x = random(*shape) > threshold
        assert_equal(runner.run({"x": x}), [np.array(np.nonzero(x))])


def test_suppression_of_a_detectors_boxes(device):
    graph = """(float[N, B, 4] boxes, float[N, C, B] scores, int64[1] most, float[1] lowest)
        => (int64 y) { y = NonMaxSuppression(boxes, scores, most, iou, lowest) }"""
    model = parse(graph, iou=np.float32([0.3]))
    runner = open_model(model, device)
    for count, most, lowest in [(33, 40, -9), (700, 700, -9), (9000, 45, 1.5)]:
        corner = 5 * random(2, count, 2)
        feed = {
            "boxes": np.concatenate([corner, corner + 1 + random(2, count, 2, seed=1)], -1),
            "scores": random(2, 2, count).round(2),
            "most": np.array([most]),
            "lowest": np.float32([lowest]),
        }
        assert_equal(runner.run(feed), run_onnxruntime(model, feed))
