"""The proof that rows are independent, against running each row alone."""

import random as randomness

import numpy as np
import pytest
from fuzzing import graphs
from fuzzing.sketch import BF16, F32, I64, fixed
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from support.models import parse, random

from lockstep import LockstepError
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.rows.prover import Prover
from lockstep.models.runner import open_reference
from lockstep.program.signature import has_rows

X = random(3, 4, 6)
ML = {"ai.onnx.ml": 3}


def prover_of(model, outputs=()):
    return Prover(lambda: load_model(model.SerializeToString()), outputs)


def obstacle(model, feed):
    return prover_of(model).obstacle({name: array.shape for name, array in feed.items()})


def assert_rows_are_as_alone(model, feed):
    runner = open_reference(model.SerializeToString())
    ports = [x for x in runner.signature.inputs if x.name in feed]
    names = [x.name for x in ports if has_rows(x.type.shape, feed[x.name].ndim)]
    count, merged = len(feed[names[0]]), runner.run(feed)
    assert all(len(output) == count for output in merged)
    for row in range(count):
        alone = runner.run(feed | {name: feed[name][row : row + 1] for name in names})
        for whole, own in zip(merged, alone, strict=True):
            if isinstance(own, list):
                assert whole[row : row + 1] == own
            elif own.dtype in (np.float32, np.float64):
                assert whole[row : row + 1].shape == own.shape
                assert_allclose(whole[row : row + 1], own, rtol=1e-5, atol=1e-6)
            else:
                assert whole[row : row + 1].shape == own.shape
                assert_array_equal(_plain(whole[row : row + 1]), _plain(own))


def _plain(array):
    """NumPy's comparison does not know the NaN of bfloat16."""
    return array.astype(F32) if array.dtype == BF16 else array


def on_x(body):
    """A model of `x[N, T, 6]`, in whose `body` a list of integers stands for a constant."""
    weights = {"w": random(6, 6), "kernel": random(2, 4, 3), "gates": random(1, 8, 6)}
    weights |= {"state": random(1, 8, 2), "zero": np.int64(0), "one": np.int64(1)}
    while "{{" in body:
        before, rest = body.split("{{", 1)
        numbers, after = rest.split("}}", 1)
        weights[name := f"k{len(weights)}"] = np.int64(numbers.split(","))
        body = before + name + after
    return parse(f"(float[N, T, 6] x) => (float y) {{ {body} }}", **weights)


COUNT = "s = Shape(x) n = Gather(s, zero) "
POSITIONS = COUNT + "r = Range(zero, n, one) "
TWICE = "<body = g (int64 i, bool go, float a) => (bool on, float b) { on = Identity(go) %s }>"


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w) y = Softmax<axis=1>(p)",
        "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)",
        "y = Conv<pads=[1,1]>(x, kernel)",
        "y = CumSum(x, one)",
        "y, i = TopK<axis=1>(x, {{2}})",
        "i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)",
        "i = ArgMax<axis=1>(x) m = ReduceMin(x, {{1}}) y = ScatterElements<axis=1>(x, i, m)",
        "f = Reshape(x, {{-1,6}}) p = MatMul(f, w) s = Shape(x) y = Reshape(p, s)",
        "f = Reshape(x, {{-1}}) p = Relu(f) s = Shape(x) y = Reshape(p, s)",
        "t = Transpose<perm=[1,0,2]>(x) f = Reshape(t, {{-1,6}}) p = MatMul(f, w) s = Shape(t) "
        "u = Reshape(p, s) y = Transpose<perm=[1,0,2]>(u)",
        "t = Transpose<perm=[1,0,2]>(x) f = Reshape(t, {{-1}}) p = Neg(f) s = Shape(t) "
        "u = Reshape(p, s) y = Transpose<perm=[1,0,2]>(u)",
        "t = Transpose<perm=[1,0,2]>(x) a, h = LSTM<hidden_size=2>(t, gates, state) "
        "y = Squeeze(h, {{0}})",
        "s = Shape(x) t = Gather(s, one) f = Cast<to=1>(t) y = Div(x, f)",
        "s = Shape(x) y = ConstantOfShape(s)",
        POSITIONS + "y = Gather(x, r)",
        "y = Slice(x, {{0}}, {{9223372036854775807}}, {{0}})",
        "s = Shape(x) t = Gather(s, one) y = Loop" + TWICE % "b = MatMul(a, w)" + '(t, "", x)',
        "s = Shape(x) t = Gather(s, one) c = Greater(t, one) y = If(c) <then_branch = a () => "
        "(float p) { p = Neg(x) }, else_branch = b () => (float q) { q = Abs(x) }>",
    ],
)
def test_independent_rows_are_proved(body):
    assert obstacle(on_x(body), {"x": X}) is None
    assert_rows_are_as_alone(on_x(body), {"x": X})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[it] y = Softmax<axis=0>(x)", "'it' combines"),
        ("[it] q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "'it' combines"),
        ("[it] y = CumSum(x, zero)", "'it' combines"),
        ("s = Shape<end=1>(x) [it] y, i = TopK<axis=0>(x, s)", "'it' combines"),
        ("f = Flatten(x) t = Transpose(f) [it] y = MatMul(f, t)", "'it'"),
        ("t = Transpose<perm=[2,1,0]>(x) [it] c = Conv<pads=[1,1]>(t, kernel) "
         "y = Transpose<perm=[2,1,0]>(c)", "'it' combines"),
        (COUNT + "f = Cast<to=1>(n) y = Div(x, f)", "number of rows"),
        (POSITIONS + "f = Cast<to=1>(r) u = Unsqueeze(f, {{1,2}}) y = Add(x, u)", "position"),
        (POSITIONS + "b = Cast<to=3>(r) i = Cast<to=7>(b) y = Gather(x, i)", "Range"),
        ("[it] y = RandomUniformLike(x)", "'it'"),
        ("[it] y = RandomUniformLike<seed=1.0>(x)", "'it'"),
        ("[it] r = RandomNormal<shape=[6]>() y = Add(x, r)", "'it' is random"),
        ("[it] r = RandomNormal<shape=[6], seed=1.0>() y = Add(x, r)", "'it' is random"),
        ("[it] y = Slice(x, {{-1}}, {{-9223372036854775807}}, {{0}}, {{-1}})", "'it'"),
        ("[it] r = Gather(x, zero) y = Sub(x, r)", "'it'"),
        ("i = ArgMax<axis=2>(x) [it] y = GatherElements<axis=0>(x, i)", "'it'"),
        ("i = ArgMax<axis=2>(x) m = ReduceMin(x, {{2}}) [it] y = ScatterElements(x, i, m)", "'it'"),
        ("t = Transpose<perm=[1,0,2]>(x) s = Shape(x) [it] y = Reshape(t, s)", "'it'"),
        ("f = Reshape(x, {{-1}}) [it] p = Pad(f, {{1,-1}}) s = Shape(x) y = Reshape(p, s)", "'it'"),
        ("[it] y = Squeeze(x)", "'it' depends on the number of rows"),
        ("[it] p = Reshape(x, {{5,-1}}) y = Neg(x)", "'it' depends on the number of rows"),
        ("[it] y = Concat<axis=0>(x, x)", "'it'"),
        ("y = Transpose<perm=[1,0,2]>(x)", "output 'y'"),
        ("y = Reshape(x, {{-1,6}})", "output 'y'"),
        ("y = Neg(w)", "output 'y'"),
        ("[it] i = NonZero(x) y = Cast<to=1>(i)", "'it'"),
        (COUNT + "y = Loop" + TWICE % "b = Neg(a)" + '(n, "", x)', "number of rows"),
        ("y = Loop" + TWICE % "[it] b = Softmax<axis=0>(a)" + '(one, "", x)', "'it' combines"),
        ("[it] m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) y = If(c) <then_branch = a () => "
         "(float p) { p = Neg(x) }, else_branch = b () => (float q) { q = Abs(x) }>", "'it'"),
    ],
)  # fmt: skip
def test_the_node_that_mixes_rows_is_named(body, cause):
    assert cause in obstacle(on_x(body), {"x": X})


def test_the_proof_is_that_of_the_variant_for_the_feed():
    """The branches differ in rank, so each has a variant. Only one of them mixes rows."""
    model = parse("""(float[N, A] a, float[N, B] b) => (float y) {
        sa = Shape<start=1>(a) sb = Shape<start=1>(b) c = Equal(sa, sb)
        y = If(c) <then_branch = t () => (float p) { p = Add(a, b) },
            else_branch = e () => (float q) { [it] m = Softmax<axis=0>(a) q = Unsqueeze(m, k) }>
    }""", k=[2])  # fmt: skip
    prover = prover_of(model)
    for _ in range(2):
        assert prover.obstacle({"a": (3, 2), "b": (3, 2)}) is None
        assert "'it' combines" in prover.obstacle({"a": (3, 2), "b": (3, 5)})


def test_an_input_of_unknown_rank_is_proved_for_each_rank():
    model = parse("(float[] x) => (float y) { y = Softmax(x) }")
    assert prover_of(model).usual.is_partial
    assert obstacle(model, {"x": random(3, 2)}) is None
    assert "combines" in obstacle(model, {"x": random(3)})


def test_an_axis_that_is_fed_is_not_trusted():
    model = parse("(float[N, 3] x, int64[1] k) => (float y) { y = ReduceSum(x, k) }")
    assert obstacle(model, {"x": random(3, 3), "k": np.int64([1])}) is not None


def test_outputs_that_are_not_asked_for_may_mix_unless_they_can_fail():
    harmless = "(float[N, 3] x) => (float y, float z) { y = Neg(x) z = ReduceMax(x) }"
    assert prover_of(parse(harmless), ["y"]).usual.obstacle is None
    assert prover_of(parse(harmless)).usual.obstacle is not None
    fallible = "(float[N] x, int64[N] i) => (float y, float z) { y = Neg(x) z = Gather(x, i) }"
    assert "Gather" in prover_of(parse(fallible), ["y"]).usual.obstacle


def test_steps_on_strings():
    texts = {"x": np.array(["1", "Ab c", "1"], object)}
    body = """n = StringNormalizer<case_change_action="LOWER">(x) c = StringConcat(n, x)
        e = ai.onnx.ml.LabelEncoder<keys_strings=["11"], values_int64s=[5]>(c)
        m = RegexFullMatch<pattern="a.*">(c) y = Where(m, z, e)"""
    model = parse(f"(string[N] x) => (int64 y) {{ {body} }}", domains=ML, z=np.int64(0))
    assert obstacle(model, texts) is None
    assert_rows_are_as_alone(model, texts)
    for body in ("y, n = StringSplit(x)", 'y = StringNormalizer<stopwords=["1"]>(x)'):
        assert "whole batch" in obstacle(parse(f"(string[N] x) => (string y) {{ {body} }}"), texts)


@pytest.mark.parametrize("depth", [2, 40])
def test_a_forest_with_a_zip_map(depth):
    model = parse(
        """(float[N, 6] x) => (string label, seq(map(string, float)) y) {
        i = ai.onnx.ml.Imputer<imputed_value_floats=[0.0], replaced_value_float=1.0>(x)
        s = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(i)
        n = ai.onnx.ml.Normalizer<norm="L1">(p)
        y = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(n) }""",
        domains=ML,
    )
    leaves = list(range(depth, 2 * depth + 1))
    tree = {
        "nodes_nodeids": range(2 * depth + 1),
        "nodes_treeids": [0] * (2 * depth + 1),
        "nodes_featureids": [node % 6 for node in range(2 * depth + 1)],
        "nodes_values": [node / 10 - 2 for node in range(2 * depth + 1)],
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * len(leaves),
        "nodes_truenodeids": leaves[1:] + [0] * len(leaves),
        "nodes_falsenodeids": [*range(1, depth + 1)] + [0] * len(leaves),
        "class_nodeids": leaves,
        "class_treeids": [0] * len(leaves),
        "class_ids": [leaf % 2 for leaf in leaves],
        "class_weights": [1.0] * len(leaves),
        "classlabels_strings": ["a", "b"],
    }
    node = helper.make_node(
        "TreeEnsembleClassifier", ["s"], ["label", "p"], domain="ai.onnx.ml", **tree
    )
    model.graph.node.insert(2, node)
    assert obstacle(model, {"x": X[0]}) is None
    assert_rows_are_as_alone(model, {"x": X[0]})


def _batched_input(s):
    others = [s.choose(1, 2, 3, 4, 6, (2, 3, 4), (3, 3, 2)) for _ in range(s.between(0, 3))]
    return s.input(fixed((3, 2, 4), *others), s.choose(F32, F32, F32, I64))


def proved_feeds(seed):
    """Those of a random graph, whose first input has several rows."""
    case = graphs.generate(randomness.Random(seed))
    prover = prover_of(case.model)
    for feed in case.feeds:
        ports = prover.signature.inputs
        counts = {len(feed[x.name]) for x in ports if has_rows(x.type.shape, feed[x.name].ndim)}
        shapes = {name: array.shape for name, array in feed.items()}
        if len(counts) == 1 and prover.obstacle(shapes) is None:
            yield case.model, feed


def test_no_random_graph_that_is_proved_mixes_rows(monkeypatch):
    monkeypatch.setattr(graphs, "_first_input", _batched_input)
    checked = 0
    for seed in range(150):
        for model, feed in proved_feeds(seed):
            try:
                open_reference(model.SerializeToString()).run(feed)
            except LockstepError:
                continue
            assert_rows_are_as_alone(model, feed)
            checked += 1
    assert checked > 60
