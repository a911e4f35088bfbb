"""Scatters give the result of applying their updates in order, at sizes that take each method."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target, kinds
from support.engines import assert_equal, open_model, run, skip_unless_present
from support.models import integers, parse, random

from lockstep.errors import InvalidArgument


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    skip_unless_present(request.param)
    return request.param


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


def scatter_along_the_middle(device, x, at, new, reduction="add", *, is_free=False):
    """Holds a scatter of arrays with three axes to the bits of one update after another."""
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    own, given = ["A, B, C", "D, E, F"] if is_free else [str(v.shape)[1:-1] for v in (x, at)]
    graph = f"""({kind}[{own}] x, int64[{given}] at, {kind}[{given}] new) => ({kind} y) {{
        y = ScatterElements<axis = 1, reduction = "{reduction}">(x, at, new)
    }}"""
    (y,) = run(parse(graph), {"x": x, "at": at, "new": new}, device)
    first, _, last = np.indices(at.shape, sparse=True)
    assert y.tobytes() == scattered_in_order(x, (first, at, last), new, reduction).tobytes()


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("rows", [1, 64])
def test_padding_comes_and_goes_among_other_updates(device, rows, reduction):
    count = 30_000 if rows == 1 else 9000
    x, new, at = random(rows, 9000, 1), random(rows, count, 1), integers(9000, rows, count, 1)
    # Most updates hit one element, then another, then one of two, and then they spread again.
    for first, last, targets in [(0, 0.3, [0]), (0.3, 0.6, [1]), (0.6, 0.8, [1, 2])]:
        part = at[0, int(first * count) : int(last * count)]
        part[:] = np.where(part % 8, np.take(targets, part % len(targets)), part)
    x[0, 0], new[0][at[0] == 0] = -0.0, -0.0
    scatter_along_the_middle(device, x, at, new, reduction)


@pytest.mark.parametrize(
    ("kind", "columns"), [("float", 1), ("float", 3), ("float", 20), ("double", 9), ("bool", 2)]
)
def test_padding_comes_and_goes_among_rows(device, kind, columns):
    graph = f"""({kind}[N, {columns}] x, int64[K, 1] at, {kind}[K, {columns}] new) => ({kind} y) {{
        y = ScatterND<reduction = "add">(x, at, new)
    }}"""
    # With 20 or 132 multiprocessors, the last row is in the bucket of the first.
    last, at = 39 * 263, integers(900, 30_000)
    for start, stop, targets in [
        (0, 16_000, [0, 0, 0, 0, last]),
        (16_000, 21_000, [0, last]),
        (22_000, 30_000, [last] * 9 + [0]),
    ]:
        part = at[start:stop]
        part[:] = np.where(part < 800, np.take(targets, part % len(targets)), part)
    dtype = {"float": "f4"}.get(kind, kind)
    x, new = (random(n, columns) for n in (last + 1, len(at)))
    x, new = (v > 3.5 if kind == "bool" else v.astype(dtype) for v in (x, new))
    actual = run(parse(graph), {"x": x, "at": at[:, None], "new": new}, device)
    assert_equal(actual, [scattered_in_order(x, at, new, "add")])


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("slots", "columns", "count"), [(7000, 20, 2500), (200_000, 3, 45_000)])
def test_padding_fills_whole_rows_with_indices_of_their_own(device, slots, columns, count, is_free):
    x, new = random(1, slots, columns), random(1, count, columns)
    at = integers(2 * slots, 1, count, columns)
    at = np.where(at < slots, at, np.take([0, 0, slots // 2 + 1, -1], at % 4))
    scatter_along_the_middle(device, x, at, new, is_free=is_free)


@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
@pytest.mark.parametrize("rows", [1, 64])
def test_crowds_of_any_size_apply_in_order(device, rows, reduction):
    slots, count = (60_000, 100_000) if rows == 1 else (4000, 8000)
    x, new = random(rows, slots, 1), 1 + random(rows, count, 1) / 99
    at = integers(slots, rows, count, 1)
    # In one row of a tile, or in one bucket with 20 or 132 multiprocessors.
    step = 1 if rows > 1 else 39 * 263
    stretches = np.array_split(at[0, :, 0], 4)
    for stretch, (targets, share) in zip(
        stretches, [(1, 99), (1, 5), (5, 2), (3, 30)], strict=True
    ):
        stretch[::share] = integers(targets, len(stretch[::share])) * step
    scatter_along_the_middle(device, x, at, new, reduction)
    scatter_along_the_middle(device, x, np.sort(at // 16, axis=1), new, reduction)


@pytest.mark.parametrize("is_free", [False, True])
def test_a_batch_of_long_columns_applies_in_order(device, is_free):
    x, new, at = random(4, 1500, 8), random(3, 1400, 7), integers(1500, 3, 1400, 7)
    scatter_along_the_middle(device, x, at, new, is_free=is_free)


@pytest.mark.parametrize("columns", [2, 3, 5, 8, 17, 20])
def test_any_number_of_columns_shares_its_indices(device, columns):
    graph = f"""(float[N, {columns}] x, int64[K, 1] at, float[K, {columns}] new) => (float y) {{
        y = ScatterND<reduction = "add">(x, at, new)
    }}"""
    x, new, at = random(70_000, columns), random(5000, columns), integers(70_000, 5000)
    at[::2] = 4
    actual = run(parse(graph), {"x": x, "at": at[:, None], "new": new}, device)
    assert_equal(actual, [scattered_in_order(x, at, new, "add")])


@pytest.mark.parametrize(("count", "columns"), [(12_000, 100), (23_000, 99)])
def test_very_many_updates_share_their_indices(device, count, columns):
    graph = f"""(float[N, {columns}] x, int64[K, 1] at, float[K, {columns}] new) => (float y) {{
        y = ScatterND<reduction = "add">(x, at, new)
    }}"""
    x, new, at = random(3000, columns), random(count, columns), integers(6000, count).clip(0, 2999)
    actual = run(parse(graph), {"x": x, "at": at[:, None], "new": new}, device)
    assert_equal(actual, [scattered_in_order(x, at, new, "add")])


def test_more_elements_than_a_gpu_keeps_in_shared_memory_apply_in_order(device):
    size, count = 3_400_001, 870_000
    at = integers(size, 3, count, 1)
    at[:, -1], at[:, ::500] = size - 1, size - 2
    at[-1, 100_000:130_000:2], at[-1, 200_000:230_000:2] = 7, size - 3
    scatter_along_the_middle(device, random(3, size, 1), at, random(3, count, 1))


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("rows", "count"), [(1, 4096), (7, 2049), (300, 140)])
def test_few_updates_in_long_rows_apply_in_order(device, rows, count, is_free):
    x, new = random(rows, 23_000, 1), random(rows, count, 1)
    for spread in (23_000, 40, 1):
        at = integers(2 * spread, rows, count, 1) - spread
        scatter_along_the_middle(device, x, at, new, is_free=is_free)


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("slots", "count", "reduction"), [(3, 300, "add"), (128, 37, "max")])
def test_many_columns_of_few_slots_apply_in_order(device, slots, count, reduction, is_free):
    x, new = random(60, slots, 70), random(59, count, 67)
    at = integers(2 * slots, *new.shape) - slots
    scatter_along_the_middle(device, x, at, new, reduction, is_free=is_free)
    at[-1, -1, -1] = slots
    with pytest.raises(InvalidArgument, match=f"index {slots} is out of range"):
        scatter_along_the_middle(device, x, at, new, reduction, is_free=is_free)


def test_few_updates_in_a_huge_table_apply_in_order(device):
    size = 18_000_000
    at = integers(size, 1, 1000, 1)[:, integers(1000, 5000)]
    new = (integers(3, 1, 5000, 1) + 1).astype(np.int8)
    scatter_along_the_middle(device, np.ones((1, size, 1), np.int8), at, new, "mul")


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


@pytest.mark.parametrize("capability", [61, 70, 75, 80, 89, 120])
def test_a_large_scatter_compiles_for_each_generation_of_cards(capability):
    graph = """(float[60000, 6] x, int64[70000, 6] at, float[70000, 6] new) => (float y) {
        y = ScatterElements<reduction = "add">(x, at, new)
    }"""
    assert "scatter" in kinds(compile_for(parse(graph), gpu_target(capability)))
