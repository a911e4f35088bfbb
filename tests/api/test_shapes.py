"""The shapes that inputs take, and those that `get_outputs` reports."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.models import parse
from support.sessions import session_on

from lockstep import InferenceSession, InvalidArgument, SessionOptions
from lockstep.tools.building import build_engine

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def declaring(graph, **weights):
    """Like `parse`, but the outputs keep their declared shapes."""
    model = parse(graph, **weights)
    del model.graph.output[:]
    model.graph.output.extend(onnx.parser.parse_graph(f"test {graph}").output)
    return model


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("f = Cast<to = 1>(k)  y = Mul(x, f)", (1,)),
        ("f = Cast<to = 1>(k)  y = Mul(x, f)", (1, 1, 1)),
        ("f = Cast<to = 1>(k)  y = Mul(x, f)", (4,)),
        ("y = Gather(x, k)", (1,)),
        ("f = Cast<to = 1>(k)  y = Clip(x, f)", (1,)),
        ("r = Range(k, five, k)  y = Cast<to = 1>(r)", (1,)),
        ("y = CumSum(x, k)", (1,)),
        ("y = Trilu(x, k)", (1,)),
        (
            """c = Less(k, five)  y = If(c) <
                then_branch = a () => (float[] p) { p = Neg(x) },
                else_branch = b () => (float[] q) { q = Abs(x) }>""",
            (1,),
        ),
        (
            """y = Loop(k, , x) <body = step (int64 i, bool go, float[] v) => (bool on, float[] w) {
                on = Identity(go)  w = Add(v, v) }>""",
            (1,),
        ),
    ],
)
def test_a_scalar_input_takes_other_shapes_as_in_onnxruntime(nodes, shape):
    graph = f"(float[N, 4] x, int64 k) => (float[] y) {{ {nodes} }}"
    model = parse(graph, five=5).SerializeToString()
    session, theirs = InferenceSession(model), onnxruntime.InferenceSession(model)
    for k in (np.ones(shape, np.int64), np.array(1)):
        (expected,) = theirs.run(None, {"x": X, "k": k})
        np.testing.assert_array_equal(session.run(None, {"x": X, "k": k})[0], expected, strict=True)


def test_a_binding_takes_one_element_for_a_scalar_but_no_scalar_for_a_vector():
    session = session_on("cpu", parse("(float k, float[1] v) => (float[] y) { y = Add(k, v) }"))
    binding, one = session.io_binding(), np.ones(1, np.float32)
    binding.bind_input("k", "cpu", 0, np.float32, [1], one.ctypes.data)
    binding.bind_cpu_input("v", one)
    binding.bind_output("y")
    for value in (1, 4):
        one[0] = value
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == [2 * value]
    with pytest.raises(InvalidArgument, match=r"shape \[1\], but has \[\]"):
        session.run(None, {"k": one, "v": one.reshape(())})


@pytest.mark.parametrize(
    ("graph", "shapes"),
    [
        ("(float[n, 2] x) => (float[a, b] y) { y = Concat<axis = 1>(x, x) }", [["a", 4]]),
        ("(float[n, 2] x) => (float[] y) { y = Concat<axis = 1>(x, x) }", [["n", 4]]),
        ("(float[n, 2] x) => (float[?, ?] y) { y = Concat<axis = 0>(x, x) }", [[None, 2]]),
        ("(float[n, 2] x) => (float[1, 7] y) { y = Relu(x) }", [["n", 2]]),
        ("(float[3, 2] x) => (float[a, b] y) { s = Shape(x)  y = Reshape(x, s) }", [[3, 2]]),
        # Behind the guard that n is m.
        ("(float[n, 2] x, float[m, 2] z) => (float[a, b] y) { y = Add(x, z) }", [["a", 2]]),
        # It is 2 only while n is m.
        (
            """(float[n, 2] x, float[m, 2] z) => (float[a, b] y) { t = Add(x, z)
            n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, rest)  y = Reshape(t, s) }""",
            [["a", "b"]],
        ),
        # n may be 1 or 3.
        (
            "(float[n] x, float[3] z) => (float[a] y, float[b] w) { y = Add(x, z)  w = Neg(x) }",
            [[3], ["b"]],
        ),
        # The rank depends on n, but not that of the other output.
        (
            "(float[n, 2] x) => (float[] y, float[] w) { y = Squeeze(x)  w = Neg(x) }",
            [[], ["n", 2]],
        ),
        ("(float[] x, float[2] z) => (float[] y, float[] w) { y = Neg(x)  w = Neg(z) }", [[], [2]]),
        # A run may replace the default.
        ("(float[6] x, int64[1] rest) => (float[a] y) { y = Tile(x, rest) }", [["a"]]),
        (
            """(float[n, 2] x, bool c) => (float[a, b] y) { y = If(c) <
                then_branch = a () => (float[] p) { p = Concat<axis = 1>(x, x) },
                else_branch = b () => (float[] q) { s = Squeeze(x)  q = Expand(s, ones) }> }""",
            [["a", "b"]],
        ),
    ],
)
def test_outputs_show_the_sizes_that_hold_in_every_run(graph, shapes):
    model = declaring(graph, rest=[1] if "Tile" in graph else [-1], ones=[1, 1])
    assert [x.shape for x in session_on("cpu", model).get_outputs()] == shapes


def test_an_output_without_a_declared_type_shows_its_own():
    model = parse("(float[n] x) => (int64 y) { y = ArgMax(x) }")
    model.graph.output[0].ClearField("type")
    (output,) = session_on("cpu", model).get_outputs()
    assert (output.type, output.shape) == ("tensor(int64)", [1])


def test_inferred_sizes_come_from_the_cache_and_from_engines(tmp_path):
    graph = "(float[n, 2] x, float[m, 2] z) => (float[a, b] y) { y = Add(x, z) }"
    (path := tmp_path / "model.onnx").write_bytes(declaring(graph).SerializeToString())
    engine = tmp_path / "model.engine"
    build_engine(path, engine, opt_shapes={"x": (1, 2), "z": (5, 2)})
    for source in (path, path, engine):
        assert InferenceSession(source).get_outputs()[0].shape == ["a", 2]
    options = SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    assert InferenceSession(path, options).get_outputs()[0].shape == [3, 2]
