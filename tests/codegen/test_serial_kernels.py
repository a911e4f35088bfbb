"""Scans, sorts, scatters, compaction and suppression, at sizes that take each way of a kernel."""

import numpy as np
import pytest
from support.engines import assert_same, open_model, run, run_onnxruntime, skip_unless_present
from support.models import parse, random

from lockstep.errors import InvalidArgument


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    skip_unless_present(request.param)
    return request.param


def integers(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(0, limit, shape)


def assert_equal(actual, expected):
    assert_same(actual, expected, 0, 0)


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


def scattered_in_order(x, at, updates, reduction):
    result = x.copy()
    if reduction == "none":
        result[at] = updates
    else:
        functions = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
        functions[reduction].at(result, at, updates)
    return result


SCATTERS = [("float", "none"), ("float", "add"), ("int64", "max")]


@pytest.mark.parametrize(("kind", "reduction"), SCATTERS)
def test_scattered_rows_apply_in_order(device, kind, reduction):
    graph = f"""({kind}[N, M] x, int64[K, 1] at, {kind}[K, M] new) => ({kind} y) {{
        y = ScatterND<reduction = "{reduction}">(x, at, new)
    }}"""
    runner, dtype = open_model(parse(graph), device), {"float": "f4", "int64": "i8"}[kind]
    for rows, width, count in [(4, 600, 7), (3, 5, 200), (45, 19, 2500), (900, 2, 700), (5, 3, 0)]:
        x, new = ((99 * random(n, width)).astype(dtype) for n in (rows, count))
        at = integers(2 * rows, count, 1) - rows
        expected = scattered_in_order(x, at[:, 0], new, reduction)
        assert_equal(runner.run({"x": x, "at": at, "new": new}), [expected])
    with pytest.raises(InvalidArgument, match="index 5 is out of range"):
        runner.run({"x": x, "at": np.full((40, 1), 5), "new": np.ones((40, 3), dtype)})


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scattered_elements_apply_in_order(device, reduction, axis):
    graph = f"""(float[N, M] x, int64[A, B] at, float[A, B] new) => (float y) {{
        y = ScatterElements<axis = {axis}, reduction = "{reduction}">(x, at, new)
    }}"""
    runner = open_model(parse(graph), device)
    for shape in [(4, 35), (30, 5), (1900, 3)]:
        x, at = random(40, 40), integers(40, *shape[:: -1 if axis else 1])
        places = list(np.indices(at.shape))
        places[axis] = at
        expected = scattered_in_order(x, tuple(places), random(*at.shape), reduction)
        assert_equal(runner.run({"x": x, "at": at, "new": random(*at.shape)}), [expected])


@pytest.mark.parametrize("pattern", [[0] * 8, range(8), [0, 1, 0, 1, 2, 3, 3, 2]])
def test_neighbouring_columns_that_share_their_indices_apply_in_order(device, pattern):
    graph = """(float[N, 8] x, int64[K, 8] at, float[K, 8] new) => (float y) {
        y = ScatterElements<reduction = "add">(x, at, new)
    }"""
    runner = open_model(parse(graph), device)
    for rows, count in [(40, 25), (20, 90), (4, 380)]:
        x, new, at = random(rows, 8), random(count, 8), integers(rows, count, 8)[:, list(pattern)]
        expected = scattered_in_order(x, (at, np.indices(at.shape)[1]), new, "add")
        assert_equal(runner.run({"x": x, "at": at, "new": new}), [expected])


@pytest.mark.parametrize(
    ("shape", "count", "reduction"),
    [
        ((900, 64), 4200, "add"),
        ((17_001, 63), 4400, "add"),
        ((3001, 1), 270_001, "max"),
        ((34_001, 63), 17_000, "add"),
        ((9, 70), 1900, "add"),
    ],
)
def test_many_elements_with_indices_of_their_own_apply_in_order(device, shape, count, reduction):
    graph = f"""(float[N, M] x, int64[K, M] at, float[K, M] new) => (float y) {{
        y = ScatterElements<reduction = "{reduction}">(x, at, new)
    }}"""
    runner, (rows, width) = open_model(parse(graph), device), shape
    x, new, at = random(*shape), random(count, width), integers(2 * rows, count, width) - rows
    # A target that has a whole chunk of updates to itself, and many rounds in later ones.
    at[: 4100 // width], at[-100:] = 5, -1
    expected = scattered_in_order(x, (at, np.indices(at.shape)[1]), new, reduction)
    assert_equal(runner.run({"x": x, "at": at, "new": new}), [expected])
    # With one index for each row, the GPU takes another method. One exception rules that out.
    at[:] = at[:, :1]
    for exception in (at[1001, -1], 7):
        at[1001, -1] = exception
        expected = scattered_in_order(x, (at, np.indices(at.shape)[1]), new, reduction)
        assert_equal(runner.run({"x": x, "at": at, "new": new}), [expected])
    for spoiled in (np.s_[count // 2, -1], np.s_[count // 2]):
        at[:] = at[:, :1]
        at[spoiled] = rows
        with pytest.raises(InvalidArgument, match=f"index {rows} is out of range"):
            runner.run({"x": x, "at": at, "new": new})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_many_rows_with_indices_of_their_own_apply_in_order(device, axis):
    graph = f"""(float[A, B, C] x, int64[D, E, F] at, float[D, E, F] new) => (float y) {{
        y = ScatterElements<axis = {axis}, reduction = "add">(x, at, new)
    }}"""
    runner = open_model(parse(graph), device)
    # Several rows in a chunk, a row in several chunks, and fewer rows than a tile has.
    for rows, slots, count in [
        ((9, 31), 21, 21),
        ((2, 3), 9000, 1500),
        ((1, 2), 700, 2047),
        ((1, 7), 5000, 4500),
        ((8, 8), 9000, 8500),
        ((13, 41), 2400, 20),
    ]:
        x, new = (random(*np.insert(rows, axis, n)) for n in (slots, count))
        for spread in (slots, 3):
            at = integers(2 * spread, *new.shape) - spread
            places = list(np.indices(at.shape))
            places[axis] = at
            expected = scattered_in_order(x, tuple(places), new, "add")
            assert_equal(runner.run({"x": x, "at": at, "new": new}), [expected])
    at[-1, -1, -1] = slots
    with pytest.raises(InvalidArgument, match=f"index {slots} is out of range"):
        runner.run({"x": x, "at": at, "new": new})


@pytest.mark.parametrize("kind", ["float", "double", "int8", "bool"])
@pytest.mark.parametrize("reduction", ["add", "mul", "min"])
def test_few_slots_with_many_updates_apply_in_order(device, kind, reduction):
    graph = f"""({kind}[N, M] x, int64[K, M] at, {kind}[K, M] new) => ({kind} y) {{
        y = ScatterElements<reduction = "{reduction}">(x, at, new)
    }}"""
    runner, dtype = open_model(parse(graph), device), {"float": "f4"}.get(kind, kind)
    for rows, width, count in [(1, 1, 4099), (13, 3, 1500), (5, 2, 128), (256, 1, 2600)]:
        x, new = ((1 + random(n, width) / 50) for n in (rows, count))
        x, new = (
            (v if dtype in ("f4", "double") else v * 999 % 99).astype(dtype) for v in (x, new)
        )
        # Some slots have no update.
        at = integers(2 * rows, count, width) // 3 * 3 - rows
        expected = scattered_in_order(x, (at, np.indices(at.shape)[1]), new, reduction)
        assert_equal(runner.run({"x": x, "at": at, "new": new}), [expected])
    at[-1] = rows
    with pytest.raises(InvalidArgument, match=f"index {rows} is out of range"):
        runner.run({"x": x, "at": at, "new": new})


@pytest.mark.parametrize("rows", [7, 1100, 66_000])
def test_long_runs_of_rows_apply_in_order_and_keep_a_negative_zero(device, rows):
    graph = """(float[N, M] x, int64[K, 1] at, float[K, M] new) => (float y) {
        y = ScatterND<reduction = "add">(x, at, new)
    }"""
    slots = np.repeat([0, 1, 2, 3, 5, rows - 1], [33, 31, 64, 63, 900, 65])
    at = np.random.default_rng(0).permutation(slots)
    x, new = random(rows, 19), random(len(at), 19)
    x[5], new[at == 5] = -0.0, -0.0
    (y,) = run(parse(graph), {"x": x, "at": at[:, None], "new": new}, device)
    assert y.tobytes() == scattered_in_order(x, at, new, "add").tobytes()


@pytest.mark.parametrize(("kind", "reduction"), [("float", "add"), ("float16", "max")])
def test_rows_of_whole_vectors_apply_in_order(device, kind, reduction):
    graph = f"""({kind}[N, 12] x, int64[K, 1] at, {kind}[K, 12] new) => ({kind} y) {{
        y = ScatterND<reduction = "{reduction}">(x, at, new)
    }}"""
    at = np.concatenate([integers(300, 900), np.full(200, 7), integers(300, 100) - 300])
    x, new = (random(n, 12).astype({"float": "f4", "float16": "f2"}[kind]) for n in (300, len(at)))
    actual = run(parse(graph), {"x": x, "at": at[:, None], "new": new}, device)
    assert_equal(actual, [scattered_in_order(x, at, new, reduction)])


def test_many_points_are_added_to_an_image_in_order(device):
    graph = """(float[H, W] x, int64[K, 2] at, float[K] new) => (float y) {
        flipped = Transpose(x) y = ScatterND<reduction = "add">(flipped, at, new)
    }"""
    x, new = random(70, 300), random(263_000)
    at = np.stack([integers(300, len(new)), integers(70, len(new))], axis=1)
    expected = scattered_in_order(x.T, tuple(at.T), new, "add")
    assert_equal(run(parse(graph), {"x": x, "at": at, "new": new}, device), [expected])


@pytest.mark.parametrize("rows", [[*range(20)], [*range(19), 3], [*range(19), -37]])
def test_constant_indices_may_repeat_too(device, rows):
    graph = "(float[N, 9] x, float[20, 9] new) => (float y) { y = ScatterND(x, at, new) }"
    feed = {"x": random(40, 9), "new": random(20, 9)}
    expected = scattered_in_order(feed["x"], rows, feed["new"], "none")
    assert_equal(run(parse(graph, at=np.array(rows)[:, None]), feed, device), [expected])


def test_the_base_of_a_scatter_spans_many_tasks(device):
    graph = """(float[N] x, int64[K] at, float[K] new) => (float y, float z) {
        y = ScatterElements(x, at, new)
        shape = Shape(x)
        zeros = ConstantOfShape(shape)
        z = ScatterElements(zeros, at, new)
    }"""
    runner, at, new = open_model(parse(graph), device), np.array([1, -2]), random(2)
    for x in (random(3), random(150_001)):
        expected = [scattered_in_order(base, at, new, "none") for base in (x, np.zeros_like(x))]
        assert_equal(runner.run({"x": x, "at": at, "new": new}), expected)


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
