"""Runs that repeat the shapes of earlier ones take a shortcut."""

import numpy as np
import pytest
from support.engines import skip_unless_present
from support.models import parse, random
from support.sessions import LAYERS, calls_to, layers_of, session_on

import lockstep
from lockstep.runtime.execution import Execution
from lockstep.runtime.replay import Replay


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    skip_unless_present(request.param)
    return request.param


def test_repeated_shapes_skip_the_steps_and_follow_new_data(place, monkeypatch):
    session, stepped = session_on(place, LAYERS), calls_to(monkeypatch, Execution, "run")
    rows = [3] * 6 + [900, 3, 3, 3, 5, 900, 900, 900]
    feeds = [random(count, 64, seed=seed) for seed, count in enumerate(rows)]
    results = [session.run(None, {"x": x})[0] for x in feeds]
    for x, y in zip(feeds, results, strict=True):
        np.testing.assert_allclose(y, layers_of(x), atol=1e-5)
    assert len(stepped) == 8


def test_a_repeated_run_may_take_the_other_branch(place):
    model = parse("""(float[N] x, bool flag) => (float y, float z) {
        a = Neg(x)
        y = If(flag) <
            then_branch = first() => (float r) { r = Relu(a) },
            else_branch = second() => (float s) { s = Concat<axis = 0>(a, x) }
        >
        z = Abs(y)
    }""")
    session = session_on(place, model)
    for seed, flag in enumerate([True] * 4 + [False] * 4 + [True, False, True]):
        x = random(7, seed=seed)
        expected = np.maximum(-x, 0) if flag else np.concatenate([-x, x])
        y, z = session.run(None, {"x": x, "flag": np.array(flag)})
        np.testing.assert_array_equal([y, z], [expected, abs(expected)])


def test_a_repeated_short_loop_follows_new_data_and_trips(place, monkeypatch):
    model = parse("""(float[N] x, float[N] step, int64 trips) => (float y, float z) {
        y, other = Loop(trips, "", x, step) <body = body (int64 i, bool go, float[N] a, float[N] b)
            => (bool again, float[N] c, float[N] d) {
            again = Identity(go) number = Cast<to = 1>(i) c = Add(b, number) d = Sub(a, step) }>
        z = Add(y, other)
    }""")
    session, stepped = session_on(place, model), calls_to(monkeypatch, Execution, "run")
    results, expected = [], []
    for seed, trips in enumerate([3] * 5 + [4] * 4 + [0] * 3 + [2000] * 3 + [1] * 3):
        a, b = x, step = random(5, seed=seed), random(5, seed=seed + 100)
        results.append(session.run(None, {"x": x, "step": step, "trips": np.array(trips)}))
        for i in range(trips):
            a, b = b + np.float32(i), a - step
        expected.append([a, a + b])
    np.testing.assert_array_equal(results, expected)
    assert len(stepped) == 10


def test_a_repeated_run_follows_sizes_that_are_fed(place, monkeypatch):
    graph = "(float[N] x, int64[1] k) => (float y) { best, at = TopK(x, k) y = ReduceSum(best) }"
    session, stepped = session_on(place, parse(graph)), calls_to(monkeypatch, Execution, "run")
    for seed, k in enumerate([3] * 5 + [4] * 4):
        (y,) = session.run(None, {"x": (x := random(9, seed=seed)), "k": np.int64([k])})
        np.testing.assert_allclose(y, np.sort(x)[-k:].sum(), 1e-6)
    assert len(stepped) == 3
    for _ in range(2):
        with pytest.raises(lockstep.InvalidArgument, match="k is 10"):
            session.run(None, {"x": x, "k": np.int64([10])})


def test_a_repeated_scan_keeps_earlier_results_and_reports_a_bad_index(place):
    text = """(float start, int64[N] places) => (float last, float sums) {
        last, sums = Scan(start, places) <num_scan_inputs = 1,
            body = body (float total, int64 place) => (float next, float out) {
            entry = Gather(table, place) next = Add(total, entry) out = Identity(next) }>
    }"""
    session = session_on(place, parse(text, table=np.arange(9, dtype=np.float32)))
    feeds = [{"start": np.array(i, np.float32), "places": np.arange(3) + i} for i in range(6)]
    for feed, (last, sums) in [(feed, session.run(None, feed)) for feed in feeds]:
        np.testing.assert_array_equal(sums, feed["start"] + feed["places"].cumsum())
        assert last == sums[-1]
    with pytest.raises(lockstep.InvalidArgument, match="index 9 is out of range"):
        session.run(None, feeds[0] | {"places": np.array([0, 9, 0])})


def test_a_repeated_run_reports_a_bad_index(place):
    model = parse("(int64[N] i) => (float y) { y = Gather(table, i) }", table=random(4))
    session = session_on(place, model)
    for _ in range(2):
        for _ in range(4):
            np.testing.assert_array_equal(session.run(None, {"i": [3]}), [random(4)[3:]])
        with pytest.raises(lockstep.InvalidArgument, match="index 9 is out of range"):
            session.run(None, {"i": [9]})


def test_a_repeated_run_returns_no_input_and_no_array_twice(place):
    model = parse("(float[N] x) => (float x, float y, float y) { y = Neg(x) }")
    session, x = session_on(place, model), random(5)
    for _ in range(4):
        same, first, second = session.run(None, {"x": x})
        assert not np.shares_memory(same, x) and not np.shares_memory(first, second)


def test_a_large_output_is_recycled_only_when_no_view_of_it_is_left(place):
    session = session_on(place, parse("(float[N] x) => (float y) { y = Neg(x) }"))

    def run(number):
        return session.run(None, {"x": np.full(1 << 19, number, np.float32)})[0]

    views = [run(1)[5:].reshape(-1, 1).T, memoryview(run(2)), np.from_dlpack(run(3))]
    assert len({run(number).ctypes.data for number in range(4, 9)}) == 1
    assert [np.unique(view).tolist() for view in views] == [[-1], [-2], [-3]]


def test_repeated_steps_on_the_host_follow_new_strings(place, monkeypatch):
    model = parse("""(string[N] x, int64[N] at) => (string y, string z, bool same, int64 n) {
        suffix = Constant<value = string {"!"}>()
        picked = Gather(x, at)
        y = StringConcat(picked, suffix)
        z = Gather(y, at)
        same = Equal(x, picked)
        n = Constant<value = int64 {7}>()
    }""")
    session, stepped = session_on(place, model), calls_to(monkeypatch, Execution, "run")
    for turn in range(6):
        x, at = np.array([f"a{turn}", "!", f"b{turn}"], object), np.array([turn % 3, 2, 0])
        y, z, same, n = session.run(None, {"x": x, "at": at})
        np.testing.assert_array_equal([y, z], [x[at] + "!", x[at][at] + "!"])
        assert (same.tolist(), n) == ((x == x[at]).tolist(), 7)
        y[:], n[...] = "changed", 0
    assert len(stepped) == (2 if place == "cpu" else 6)
    with pytest.raises(lockstep.errors.InvalidArgument, match="Gather"):
        session.run(None, {"x": x, "at": np.array([0, 1, 3])})


def test_a_size_that_a_host_function_finds_may_change_between_repeated_runs(place):
    split = "(string[N] x) => (string y, int64 n) {{ parts, n = StringSplit(x) y = {} }}"
    for last, copies in (("Identity(parts)", 1), ("Concat<axis = 1>(parts, parts)", 2)):
        session = session_on(place, parse(split.format(last)))
        for text in ["a b"] * 4 + ["c", "d e f"]:
            y, n = session.run(None, {"x": np.array([text], object)})
            assert (y.tolist(), n.tolist()) == ([text.split() * copies], [len(text.split())])


def test_repeated_strings_pass_through_kernels_to_a_host_function(place, monkeypatch):
    model = parse("""(string[N] x, int64[N] at) => (string y, bool same, string z) {
        y = Gather(x, at)
        same = Equal(x, y)
        z = StringConcat(y, x)
    }""")
    session, stepped = session_on(place, model), calls_to(monkeypatch, Execution, "run")
    for turn in range(6):
        x, at = np.array([f"a{turn}", "!", f"b{turn}"], object), np.array([turn % 3, 1, 0])
        y, same, z = session.run(None, {"x": x, "at": at})
        np.testing.assert_array_equal([y, z], [x[at], x[at] + x])
        np.testing.assert_array_equal(same, x == x[at])
    assert len(stepped) == 2
    with pytest.raises(lockstep.errors.InvalidArgument, match="Gather"):
        session.run(None, {"x": x, "at": np.array([0, 1, 3])})


def test_repeated_runs_draw_the_samples_that_stepping_would(place, monkeypatch):
    model = parse("""(float[N, 4] x) => (float y) {
        noise = RandomUniformLike<seed = 3.0>(x) total = ReduceSum(noise) y = Mul(noise, total)
    }""")
    session, feed = session_on(place, model), {"x": random(5, 4)}
    with monkeypatch.context() as patched:
        patched.setattr(Replay, "can_follow", lambda execution: False)
        expected = [session.run(None, feed)[0] for _ in range(8)]
    session, stepped = session_on(place, model), calls_to(monkeypatch, Execution, "run")
    np.testing.assert_array_equal([session.run(None, feed)[0] for _ in range(8)], expected)
    assert (len(stepped), len({x.tobytes() for x in expected})) == (2, 8)


def test_a_fed_position_picks_from_a_sequence_of_equal_shapes(place):
    model = parse("""(float[N] x, int64 at) => (float y) {
        negated = Neg(x) clamped = Relu(x)
        three = SequenceConstruct(x, negated, clamped) y = SequenceAt(three, at)
    }""")
    session, x = session_on(place, model), random(6)
    for at in range(-3, 3):
        expected = [x, -x, np.maximum(x, 0)][at]
        np.testing.assert_array_equal(session.run(None, {"x": x, "at": np.array(at)})[0], expected)
    with pytest.raises(lockstep.InvalidArgument, match=r"SequenceAt.*3 is out of range"):
        session.run(None, {"x": x, "at": np.array(3)})


def test_repeated_runs_on_the_cpu_follow_sizes_from_data(monkeypatch):
    graph = """(float[N, 300] x, bool[N] keep, int64 place) => (float y, float z, float first) {
        y = Compress <axis = 0> (x, keep)
        sums = CumSum(y, one)
        z = CumSum(sums, one)
        first = Gather(z, place)
    }"""
    session = session_on("cpu", parse(graph, one=np.array(1)))
    stepped, results, expected = calls_to(monkeypatch, Execution, "run"), [], []

    def run(count, place=0):
        x, keep = np.sign(random(500, 300, seed=count)), np.arange(500) < count
        results.append(session.run(None, {"x": x, "keep": keep, "place": np.array(place)}))
        expected.append([x[:count], (z := x[:count].cumsum(1).cumsum(1)), z[place]])

    for count in (40, 40, 40, 3, 17, 1, 40):
        run(count)
    assert len(stepped) == 2
    with pytest.raises(lockstep.InvalidArgument, match="Gather"):
        run(3, place=3)
    # These outgrow the arena.
    for count in (5, 5, 5, 500, 499, 2):
        run(count)
    for actual, wanted in zip(results, expected, strict=True):
        for one, other in zip(actual, wanted, strict=True):
            np.testing.assert_array_equal(one, other)
