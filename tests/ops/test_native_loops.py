"""Loops that need no step on the host, though their bodies branch or collect a sequence."""

import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, open_model
from support.lowered import lower, runs_natively
from support.models import parse, random

from lockstep import InvalidArgument
from lockstep.compiler.ir import primitives as prim
from lockstep.runtime.execution import Execution

HEADER = "(float[N, M] x, int64 trips) => "
FEEDS = [{"x": random(5, 3), "trips": np.array(trips)} for trips in (4, 1)]


def branching(when_positive):
    graph = f"""(float y) {{
        y = Loop(trips, "", x) <body = body (int64 i, bool go, float[?, ?] state)
            => (bool again, float[?, ?] next) {{
            again = Identity(go)
            total = ReduceSum<keepdims = 0>(state)
            positive = Greater(total, zero)
            next = If(positive) <
                then_branch = yes () => (float[?, ?] a) {{ {when_positive} }},
                else_branch = no () => (float[?, ?] b) {{ n = Neg(state) b = Add(n, one) }}>
        }}>
    }}"""
    return parse(HEADER + graph, zero=np.float32(0), one=np.float32(1))


def collecting(step, outputs="(float y)", after="y = ConcatFromSequence<axis = -1>(rows)"):
    graph = f"""{outputs} {{
        empty = SequenceEmpty()
        rows = Loop(trips, "", empty) <body = body (int64 i, bool go, seq(float[?]) before)
            => (bool again, seq(float[?]) next) {{ again = Identity(go) {step} }}>
        {after}
    }}"""
    return parse(HEADER + graph, zero=np.int64(0), first=[0])


def is_native(model):
    steps = lower(model).primitives
    loops = [step for step in steps if isinstance(step, prim.Loop)]
    return all(map(runs_natively, loops)) and not any(isinstance(x, prim.Host) for x in steps)


def test_a_cheap_if_becomes_a_choice(device):
    model = branching("d = Add(state, state) a = Sub(x, d)")
    assert is_native(model)
    assert_matches_onnxruntime(model, FEEDS, device)


def test_a_branch_that_may_fail_runs_only_if_it_is_taken():
    model = branching("k = Cast<to = 7>(state) a = GatherElements(state, k)")
    assert not is_native(model)
    feed = {"x": np.full((2, 2), -9, np.float32), "trips": np.array(1)}
    assert_matches_onnxruntime(model, [feed], "cpu")


APPEND = "row = Gather(x, i) next = SequenceInsert(before, row)"


@pytest.mark.parametrize("join", ["axis = 0", "axis = 0, new_axis = 1", "axis = -1, new_axis = 1"])
def test_appending_becomes_a_stack(device, join):
    model = collecting(APPEND, after=f"y = ConcatFromSequence<{join}>(rows)")
    assert is_native(model)
    assert_matches_onnxruntime(model, FEEDS, device)


def test_a_stacked_sequence_may_be_an_output_and_empty(device):
    model = collecting(APPEND, "(seq(float[?]) rows, int64 n)", "n = SequenceLength(rows)")
    assert_matches_onnxruntime(model, [*FEEDS, FEEDS[0] | {"trips": np.array(0)}], device)


def test_an_empty_stack_cannot_be_joined():
    with pytest.raises(InvalidArgument, match="the sequence is empty"):
        open_model(collecting(APPEND), "cpu").run(FEEDS[0] | {"trips": np.array(0)})


@pytest.mark.parametrize(
    "step",
    [
        "row = Gather(x, i) next = SequenceInsert(before, row, zero)",
        "n = SequenceLength(before) row = Gather(x, n) next = SequenceInsert(before, row)",
        """end = Unsqueeze(i, first) row = Gather(x, i) part = Slice(row, first, end)
        next = SequenceInsert(before, part)""",
    ],
    ids=["at the front", "read in the body", "of varying shapes"],
)
def test_other_sequences_stay_sequences(step):
    assert not is_native(collecting(step))
    assert_matches_onnxruntime(collecting(step), FEEDS, "cpu")


@pytest.mark.parametrize("split", ["axis = 0", "axis = 1", "axis = -1, keepdims = 0"])
def test_a_map_over_the_slices_of_a_tensor(device, split):
    model = parse(f"""(float[N, M] x, int64 place) => (float y, float z) {{
        parts = SplitToSequence<{split}>(x)
        mapped = SequenceMap(parts) <body = body (float[] part) => (float[] out) {{
            out = Softmax<axis = 0>(part) }}>
        y = ConcatFromSequence<axis = 0>(mapped)
        z = SequenceAt(mapped, place)
    }}""")
    assert is_native(model)
    feeds = [{"x": random(5, 3), "place": np.array(place)} for place in (2, -3)]
    assert_matches_onnxruntime(model, feeds, device)
    with pytest.raises(InvalidArgument, match="position 5 is out of range"):
        open_model(model, device).run(feeds[0] | {"place": np.array(5)})


def accumulating(piece, axis=0, start="float[A, B] first", again="Identity(go)"):
    graph = f"""(float[N, M] x, int64 trips, {start}) => (float y, float last, float steps) {{
        y, last, steps = Loop(trips, "", first, x) <
            body = body (int64 i, bool go, float[?, ?] before, float[?, ?] state)
            => (bool again, float[?, ?] after, float[?, ?] next, float[?, ?] step) {{
            again = {again} next = Add(state, x) step = Neg(next) {piece}
            after = Concat<axis = {axis}>(before, piece)
        }}>
    }}"""
    return parse(graph, zero=[0], one=[1], two=np.int64(2))


def feeds_from(first, trips=(4, 1)):
    return [{"x": random(6, 4), "trips": np.array(n), "first": first} for n in trips]


def carried_count(model):
    (loop,) = (step for step in lower(model).primitives if isinstance(step, prim.Loop))
    return len(loop.initial)


@pytest.mark.parametrize(("axis", "shapes"), [(0, [(3, 4), (0, 4)]), (-1, [(6, 1), (6, 0)])])
def test_a_concat_onto_a_carried_tensor_becomes_a_stack(device, axis, shapes):
    model = accumulating("piece = Relu(next)", axis)
    assert is_native(model) and carried_count(model) == 1
    feeds = [feed for shape in shapes for feed in feeds_from(random(*shape))]
    runner = assert_matches_onnxruntime(model, feeds, device)
    (never,), (misfit,) = feeds_from(random(2, 3), [0]), feeds_from(random(2, 3), [2])
    np.testing.assert_array_equal(runner.run(never)[0], never["first"], strict=True)
    with pytest.raises(InvalidArgument, match="must agree except on axis"):
        runner.run(misfit)


def test_pieces_whose_width_is_read_back_are_written_into_their_stack(device, monkeypatch):
    piece = """ends = Cast<to = 7>(state) low = ReduceMin<keepdims = 0>(ends, one)
        end = Gather(low, zero) piece = Slice(next, zero, end, one)"""
    model = accumulating(piece, start="float[0, B] first")
    assert not is_native(model) and carried_count(model) == 1
    monkeypatch.setattr(Execution, "_stack", None)
    feeds = [x | {"x": 4 + abs(x["x"])} for x in feeds_from(random(0, 4))]
    runner = assert_matches_onnxruntime(model, feeds, device)
    assert runner.run(feeds_from(random(0, 9), [0])[0])[0].shape == (0, 9)


@pytest.mark.parametrize(
    "change",
    [
        {"piece": "end = Unsqueeze(i, zero) piece = Slice(next, zero, end)"},
        {"piece": "piece = ReduceSum(before, zero)"},
        {"piece": "piece = Relu(next)", "again": "Less(i, two)"},
    ],
)
def test_an_irregular_or_a_read_accumulator_stays_carried(device, change):
    model = accumulating(**change)
    assert carried_count(model) == 2
    assert_matches_onnxruntime(model, feeds_from(random(3, 4)), device)
