"""A scatter updates a base that nothing else needs, and never one that something does."""

import numpy as np
import pytest
from support.compiling import compile_for, kinds
from support.engines import assert_matches_onnxruntime, assert_same, skip_unless_present
from support.models import parse, random
from support.sessions import session_on

from lockstep import OrtValue
from lockstep.program.steps import Segment
from lockstep.program.updates import updatable_inputs

ADD = 'ScatterND<reduction = "add">'
HEAD = "(float[N, 4] x, int64[K, 1] at, float[K, 4] new) => "
FEED = {"x": random(6, 4), "at": np.array([[1], [4], [1]]), "new": random(3, 4)}
CHAIN = f"""(float y) {{
    a = {ADD}(x, at, new)
    b = {ADD}(a, at, new)
    y = {ADD}(b, at, new)
}}"""
ACROSS_A_READ_BACK = f"""(float y) {{
    a = Neg(x)
    found = NonZero(a)
    count = Size(found)
    factor = Cast<to = 1>(count)
    scaled = Mul(new, factor)
    y = {ADD}(a, at, scaled)
}}"""
IN_A_LOOP = f"""(float y) {{
    trips = Size(at)
    y = Loop(trips, "", x) <body = step (int64 i, bool go, float[N, 4] s) => (bool on, float t) {{
        on = Identity(go)
        t = {ADD}(s, at, new)
    }}>
}}"""
STILL_NEEDED = [
    f"(float y, float z) {{ a = Softmax(x) y = {ADD}(a, at, new) z = Mul(a, y) }}",
    f"(float y, float a) {{ a = {ADD}(x, at, new) y = {ADD}(a, at, new) }}",
    f"(float y) {{ a = {ADD}(x, at, new) old = GatherND(a, at) y = {ADD}(a, at, old) }}",
    f"(float y, float z) {{ y = {ADD}(x, at, new) z = Sub(y, x) }}",
]
GUARD_AFTERWARDS = f"""(float y, float z) {{
    y = {ADD}(x, at, new)
    found = NonZero(y)
    numbers = Cast<to = 1>(found)
    first = Gather(numbers, zero)
    column = Gather<axis = 1>(new, zero)
    z = Add(first, column)
}}"""


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    skip_unless_present(request.param)
    return request.param


@pytest.mark.parametrize("graph", [CHAIN, ACROSS_A_READ_BACK, IN_A_LOOP, *STILL_NEEDED])
def test_results_and_inputs_are_as_with_copies(place, graph):
    feed = FEED | {"x": FEED["x"].copy()}
    assert_matches_onnxruntime(parse(HEAD + graph), [feed] * 4, place)
    assert (feed["x"] == FEED["x"]).all()


def test_a_chain_has_one_copy():
    assert kinds(compile_for(parse(HEAD + CHAIN))) == ["map", "scatter", "scatter", "scatter"]


def test_an_output_takes_over_the_result_of_an_earlier_segment():
    steps = compile_for(parse(HEAD + ACROSS_A_READ_BACK)).program.body.steps
    assert [x.takes_over for x in [x for x in steps if isinstance(x, Segment)][-1].outputs] == [1]


@pytest.mark.parametrize(
    ("graph", "expected"), [(CHAIN, {0: 0}), (STILL_NEEDED[-1], {}), (GUARD_AFTERWARDS, {})]
)
def test_which_inputs_may_be_overwritten(graph, expected):
    assert updatable_inputs(compile_for(parse(HEAD + graph, zero=0)).program) == expected


def bound_to_one_buffer(place, graph, feed):
    session = session_on(place, parse(graph))
    values = {name: OrtValue.ortvalue_from_numpy(x.copy(), place) for name, x in feed.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("y", values["x"])
    return session, binding, values["x"]


def test_a_buffer_bound_as_input_and_output_is_not_copied(place):
    session, binding, x = bound_to_one_buffer(place, HEAD + CHAIN, FEED)
    expected = FEED["x"].copy()
    for _ in range(5):
        session.run_with_iobinding(binding)
        for _ in range(3):
            np.add.at(expected, FEED["at"][:, 0], FEED["new"])
        assert_same(x.numpy(), expected)
    variant = session._runner.variants.recent[0]
    (state,) = variant.device.idle[-1].executions[variant].states.values()
    launched = {x.kind for x in state.segment.launches if x.runs_with(state.table)}
    assert launched == {"scatter"}


def test_a_buffer_that_another_input_reads_is_updated_afterwards(place):
    graph = "(float[N, 4] x, int64[N, 1] at, float[N, 4] new) => (float y) {"
    feed = {"x": random(6, 4), "at": np.arange(6)[::-1, None].copy(), "new": random(6, 4)}
    session, binding, x = bound_to_one_buffer(place, graph + "y = ScatterND(x, at, new) }", feed)
    binding.bind_ortvalue_input("new", x)
    session.run_with_iobinding(binding)
    assert_same(x.numpy(), feed["x"][::-1])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("past = MatMul(keys, w) z = Identity(q)", ""),
        ("t = Transpose<perm = [1, 0, 2, 3]>(keys) past = Tanh(t) z = ReduceMax(past)", ""),
        ("past = Tanh(keys) found = NonZero(q)", "z = Transpose<perm = [0, 2, 1, 3]>(present)"),
    ],
)
def test_a_cache_in_another_layout_than_its_past_is_copied(before, after, place):
    attention = "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>"
    graph = f"""(float[2, 1, 32] q, float[2, 2, 6, 16] keys) => (float y, float z) {{
        {before} y, present, values = {attention}(q, q, q, past, keys, lengths, total) {after}
    }}"""
    constants = {"w": random(16, 16) / 4, "lengths": np.int32([5, 5]), "total": np.int32(6)}
    model = parse(graph, 17, {"com.microsoft": 1}, **constants)
    feed = {"q": random(2, 1, 32), "keys": random(2, 2, 6, 16)}
    assert_matches_onnxruntime(model, feed, place)


@pytest.mark.parametrize("has_buffer", [False, True])
def test_an_output_that_is_listed_twice_can_be_bound(has_buffer, place):
    session = session_on(place, parse("(float[3] x) => (float y, float y) { y = Relu(x) }"))
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32([1, -2, 3]))
    binding.bind_output("y")
    if has_buffer:
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(np.zeros(3, np.float32)))
    for _ in range(4):
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [np.float32([1, 0, 3])])
