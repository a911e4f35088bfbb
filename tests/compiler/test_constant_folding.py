"""What constants alone decide is computed once, whatever the operator."""

import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, open_model
from support.lowered import lower
from support.models import parse, random

from lockstep import InvalidArgument
from lockstep.compiler.ir import primitives as prim

CONSTANTS = {
    "w": random(4, 4),
    "image": random(1, 1, 4, 4),
    "rows": np.int64([[2], [0], [3], [1]]),
    "one": np.int64(1),
    "k": np.int64([4]),
    "trips": np.int64(5),
}
LOOP = """c = Loop(trips, "", w) <body = body (int64 i, bool go, float[4, 4] state)
    => (bool again, float[4, 4] next) { again = Identity(go) next = Sin(state) }>"""
SUBGRAPHS = {
    "MatMul": "c = MatMul(w, w)",
    "Conv": "c = Conv(image, image)",
    "CumSum": "c = CumSum(w, one)",
    "TopK": "c, order = TopK(w, k)",
    "ScatterND": "c = ScatterND(w, rows, w)",
    "NonZero": "places = NonZero(k) c = Cast<to = 1>(places)",
    "Unique": "values = Unique(rows) c = Cast<to = 1>(values)",
    "strings": "text = Cast<to = 8>(k) twice = StringConcat(text, text) c = Cast<to = 1>(twice)",
    "Loop": LOOP,
}


def adding(nodes, **constants):
    graph = f"(float[1] x) => (float y) {{ {nodes} y = Add(x, c) }}"
    return parse(graph, **{k: v for k, v in (CONSTANTS | constants).items() if k in nodes})


def assert_folded(model):
    assert [type(step) for step in lower(model).primitives] == [prim.Map]
    assert_matches_onnxruntime(model, [{"x": random(1)}], "cpu")


@pytest.mark.parametrize("name", SUBGRAPHS)
def test_a_constant_subgraph_is_folded(name):
    assert_folded(adding(SUBGRAPHS[name]))


def test_a_scatter_into_many_zeros_is_folded():
    nodes = "zeros = ConstantOfShape(extents) c = ScatterND(zeros, rows, w)"
    assert_folded(adding(nodes, extents=[8, 4096], w=random(4, 4096)))


@pytest.mark.parametrize(
    ("nodes", "constants", "kind"),
    [
        ("t = Transpose(w) c = MatMul(w, t)", {"w": random(512, 2)}, prim.MatMul),
        (LOOP, {"trips": np.int64(10**9)}, prim.Loop),
    ],
)
def test_what_grows_or_takes_long_is_left_for_the_run(nodes, constants, kind):
    assert any(isinstance(step, kind) for step in lower(adding(nodes, **constants)).primitives)


def test_a_bad_constant_index_fails_the_run():
    model = open_model(adding(SUBGRAPHS["ScatterND"], rows=CONSTANTS["rows"] + 1), "cpu")
    with pytest.raises(InvalidArgument, match="index 4 is out of range"):
        model.run({"x": random(1)})
