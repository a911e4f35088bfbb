"""The search for the first diverging node, with engines that run in this process."""

import io
import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.engines import assert_same
from support.models import parse, random

from lockstep.children import wire
from lockstep.diagnosis.divergence import Search
from lockstep.diagnosis.network import Network
from lockstep.diagnosis.running import RunFailed
from lockstep.diagnosis.searching import minimize
from lockstep.diagnosis.tolerances import differences
from lockstep.models.runner import open_reference


def reference(source, feed):
    return open_reference(source).run(feed)


def engine_that(edit):
    """The reference, after `edit` has had its way with each graph."""

    def execute(source, feed):
        model = onnx.ModelProto.FromString(source)
        edit(model.graph)
        return reference(model.SerializeToString(), feed)

    return execute


def swap(old, new):
    def edit(graph):
        for node in graph.node:
            node.op_type = new if node.op_type == old else node.op_type
            for attribute in node.attribute:
                edit(attribute.g) if attribute.HasField("g") else None

    return edit


def find(model, feed, edit, precision="fp32"):
    network = Network(model.SerializeToString(), feed)
    return Search(network, engine_that(edit), reference, precision).first_divergence()


def chain(*operators):
    nodes = "\n".join(f"t{at + 1} = {name}(t{at})" for at, name in enumerate(operators))
    return parse(f"(float[N] t0) => (float t{len(operators)}) {{ {nodes} }}")


def test_a_fault_that_exposing_a_value_would_hide_is_found_with_its_neighbour():
    def fuse_badly(graph):
        inner = {x.output[0] for x in graph.node if x.op_type == "Abs"}
        for node in graph.node:
            if node.op_type == "Sqrt" and node.input[0] in inner - {x.name for x in graph.output}:
                node.op_type = "Identity"

    model = chain(*["Sin"] * 40, "Abs", "Sqrt", *["Sin"] * 9)
    found = find(model, {"t0": random(50)}, fuse_badly)
    assert (found.node, found.cause) == ("Sqrt node with output 't42'", "wrong")
    assert found.window == (40, 41)
    assert find(model, {"t0": random(50)}, lambda graph: None) is None


def _reciprocal_for_division(graph):
    """As right as a division, but not the same in the last digit."""
    for node in [x for x in graph.node if x.op_type == "Div"]:
        graph.node.append(onnx.helper.make_node("Reciprocal", node.input[1:], ["inverse"]))
        node.op_type, node.input[1] = "Mul", "inverse"


def test_amplified_rounding_is_no_fault_and_hides_none():
    graph = "(float[N] x) => (float y) { q = Div(x, d)  whole = Floor(q)  y = Sin(whole) }"
    model = parse(graph, d=np.float32(0.37))
    feed = {"x": np.arange(1, 300, dtype=np.float32) * np.float32(0.37)}
    feed["x"][0] = 0.5
    found = find(model, feed, _reciprocal_for_division)
    assert (found.node, found.is_fault) == ("Floor node with output 'whole'", False)
    both = find(model, feed, lambda g: (_reciprocal_for_division(g), swap("Sin", "Cos")(g)))
    assert (both.node, both.cause) == ("Sin node with output 'y'", "wrong")


def test_a_wrong_answer_at_an_exact_tie_is_not_taken_for_rounding():
    found = find(chain("Neg", "Round"), {"t0": np.float32([2.5, -0.5])}, swap("Round", "Floor"))
    assert (found.node, found.cause) == ("Round node with output 't2'", "wrong")


def test_the_first_nan_and_the_first_overflow_are_named():
    found = find(chain("Sin", "Abs", "Sin"), {"t0": random(9)}, swap("Abs", "Sqrt"))
    assert (found.node, found.cause) == ("Abs node with output 't2'", "nan")

    def store_halves(graph):
        for node in [x for x in graph.node if x.op_type == "Log"]:
            graph.node.append(onnx.helper.make_node("Cast", node.input, ["half"], to=10))
            graph.node.append(onnx.helper.make_node("Cast", ["half"], ["back"], to=1))
            node.input[0] = "back"

    model, feed = chain("Abs", "Exp", "Log"), {"t0": np.float32([1.5, -12.5])}
    found = find(model, feed, store_halves, "fp16")
    assert (found.node, found.cause) == ("Exp node with output 't2'", "overflow")


def test_the_node_inside_a_branch_is_named():
    graph = """(float[N] x, bool flag) => (float y) {
        y = If(flag) <
            then_branch = a () => (float[N] p) { p = Neg(x) },
            else_branch = b () => (float[N] r) { q = Sin(x)  r = Tanh(q) }
        >
    }"""
    found = find(parse(graph), {"x": random(5), "flag": np.array(False)}, swap("Sin", "Cos"))
    assert found.node == "Sin node with output 'q'"
    assert found.explanation.startswith("Inside If node")


def test_a_cut_goes_around_sequences_and_random_numbers():
    graph = """(float[4] x) => (float y) {
        noise = RandomNormalLike(x)
        parts = SplitToSequence(noise)
        joined = ConcatFromSequence<axis = 0>(parts)
        y = Sin(joined)
    }"""
    assert find(parse(graph), {"x": random(4)}, lambda graph: None) is None
    assert find(parse(graph), {"x": random(4)}, swap("Sin", "Cos")).position == 3


def test_tolerances_follow_the_type_and_notice_single_elements():
    def accepts(actual, expected, precision="fp32"):
        return all(x.is_acceptable for x in differences({"y": actual}, {"y": expected}, precision))

    x = random(1000)
    assert accepts(x * np.float32(1.00001), x) and not accepts(x * np.float32(1.001), x)
    assert accepts(x * np.float32(1.001), x, "tf32")
    assert accepts(np.float16(x * 1.003), np.float16(x))
    assert not accepts(np.float64(x) * 1.00001, np.float64(x))
    assert not accepts(np.float64(x), x)
    assert not accepts(np.int64([2**60 + 1]), np.int64([2**60]))
    assert accepts(np.float32([np.nan, 1]), np.float32([np.nan, 1]))
    assert not accepts([x], [x, x])
    many = np.ones(4_000_000, np.float32)
    assert not accepts(np.concatenate([many[1:], np.float32([1.1])]), many)
    assert differences({"y": x[:5]}, {"y": x})[0].error == math.inf


def test_minimize_leaves_nothing_needless():
    assert minimize(range(1000), lambda kept: {3, 500, 999} <= set(kept)) == [3, 500, 999]
    assert minimize(range(9), lambda kept: True) == []


def test_an_error_is_the_same_at_other_sizes_and_names():
    first = RunFailed("error", "Node 'a' failed: sizes 3 and 4 do not broadcast")
    assert first.resembles(
        RunFailed("error", "Node 'other' failed: sizes 9 and 2 do not broadcast")
    )
    assert not first.resembles(RunFailed("error", "Node 'a' has an unknown attribute"))
    assert not first.resembles(RunFailed("crash", str(first)))


@pytest.mark.parametrize(
    "value",
    [
        random(3, 4).T,
        np.zeros((0, 3), np.int8),
        np.array(True),
        random(5).astype(ml_dtypes.bfloat16),
        np.array([["a", "\udcff"], ["", "日本"]], object),
        [random(2), [random(1)], None],
        {1: 0.5, 7: math.inf},
    ],
)
def test_values_cross_between_processes_unchanged(value):
    stream = io.BytesIO()
    wire.send(stream, {"value": value, "model": b"\0\1"})
    received = wire.receive(io.BytesIO(stream.getvalue()))
    assert_same(received["value"], value, 0, 0)
    assert received["model"] == b"\0\1"
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(stream.getvalue()[:-1]))
