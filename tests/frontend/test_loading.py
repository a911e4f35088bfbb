import mmap

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.external_data import adding, stored_outside, write
from support.lowered import lower
from support.models import parse, random
from support.systems import IS_WINDOWS, needs_links

from lockstep.compiler.frontend.load import load_model
from lockstep.errors import (
    InvalidArgument,
    InvalidGraph,
    NoSuchFile,
    UnsupportedModel,
)
from lockstep.store.reading import File
from lockstep.store.source import Overrides, Source

ADD = "(float[2, 3] x) => (float y) { y = Add(x, w) }"


def with_sparse(indices):
    model, values = parse(ADD), numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    indices = numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(device, indices):
    assert_matches_onnxruntime(with_sparse(indices), {"x": random(2, 3)}, device)


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [1], [[0], [1]], [[0, 1], [1, 3]]])
def test_faulty_sparse_initializers(indices):
    with pytest.raises(InvalidGraph, match="Sparse tensor 'w'"):
        lower(with_sparse(indices))


def test_an_initializer_that_is_an_input_may_be_fed(device):
    graph = "(float[N] x, int64[K] shape) => (float y) { y = Reshape(x, shape) }"
    x = {"x": random(6)}
    feeds = [x, x | {"shape": np.array([3, 2])}, x | {"shape": np.array([1, 1, 6])}, x]
    assert_matches_onnxruntime(parse(graph, shape=[2, -1]), feeds, device)


def test_inputs_of_unknown_rank(device):
    model = parse("(float[] x, float[] z) => (float y) { s = Add(x, z) y = Transpose(s) }")
    shapes = [((2, 3), (3,)), ((), ()), ((4, 5), (5,)), ((2,), (3, 1, 2))]
    assert_matches_onnxruntime(
        model, [{"x": random(*x), "z": random(*z)} for x, z in shapes], device
    )


def test_what_exporters_really_write(device):
    """Unsorted nodes, stale annotations, a negative extent, a name for two sizes, odd imports."""
    model = parse(
        """(float[N, N] x, float[1] z) => (float y) <float[7] a, float[1, 1] b> {
            y = Concat<axis = 0>(b, z)  b = Reshape(a, size)  size = Unsqueeze(n, zero)
            n = Size(a)  a = Relu(x) }""",
        domains={"ai.onnx.ml": 2, "com.example": 9},
        zero=[0],
    )
    model.opset_import[0].domain = "ai.onnx"
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.node[-1].attribute.append(helper.make_attribute("__scope", "encoder"))
    x, z = random(2, 3), random(4)
    assert_same(run(model, {"x": x, "z": z}, device), [np.append(np.maximum(x, 0), z)])


def test_layer_normalization_may_have_any_attribute(device):
    graph = "(float[2, 3] x) => (float y) { y = LayerNormalization<note = 1>(x, w) }"
    assert_matches_onnxruntime(parse(graph, w=random(3)), {"x": random(2, 3)}, device)


def test_a_node_is_sorted_behind_what_its_subgraph_reads(device):
    model = parse("""(bool c, float[N] x) => (float y) {
        y = If(c) <then_branch = yes () => (float[N] a) { a = Neg(t) t = Abs(late) },
                   else_branch = no () => (float[N] late) { }>
        late = Sin(x) }""")
    runner, x = open_model(model, device), random(3)
    assert_same(runner.run({"c": np.array(True), "x": x}), [-abs(np.sin(x))])
    assert_same(runner.run({"c": np.array(False), "x": x}), [np.sin(x)])


def test_an_error_behind_an_assumption_waits_for_a_run(device):
    """At load the condition is taken to be true, which gives a rank that does not fit."""
    model = parse("""(float[2, 3] x, bool c) => (float y) {
        z = If(c) <then_branch = yes () => (float[] a) { a = ReduceMax<keepdims = 0>(x) },
                   else_branch = no () => (float[] b) { b = Neg(x) }>
        y = Transpose<perm = [1, 0]>(z) }""")
    runner, x = open_model(model, device), random(2, 3)
    assert_same(runner.run({"x": x, "c": np.array(False)}), [-x.T])
    with pytest.raises((InvalidArgument, InvalidGraph), match="no permutation of 0 axes"):
        runner.run({"x": x, "c": np.array(True)})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg(y) y = Neg(a)", "the graph has a cycle"),
        ("y = Add(x, lost)", "Add node with output 'y' needs 'lost'"),
        ("y = Neg(x) y = Abs(x)", "writes 'y', which already has a value"),
        ("a = Neg(x)", "The graph needs 'y'"),
        ("y = Neg<colour = 1>(x)", "do not fit opset 21 .*colour"),
        ("y = Transpose<perm = 0>(x)", "its attribute perm must have the type ints"),
        ("y = Softmax<axis = 0.0>(x)", "its attribute axis must have the type int"),
        ('y = Add("", x)', "an input that it needs is left out"),
        ("y, z = Neg(x)", "no value for its output 'z'"),
    ],
)
def test_faulty_graphs(nodes, message):
    with pytest.raises(InvalidGraph, match=message):
        lower(parse(f"(float[N] x) => (float y) {{ {nodes} }}"))


def test_faulty_declarations():
    untyped, unversioned = parse(ADD, w=random(3)), parse(ADD, w=random(3))
    untyped.graph.input[0].ClearField("type")
    unversioned.ClearField("opset_import")
    with pytest.raises(InvalidGraph, match="Input 'x' has no element type"):
        lower(untyped)
    with pytest.raises(InvalidGraph, match="which opset"):
        lower(unversioned)
    with pytest.raises(UnsupportedModel, match="opset 99"):
        lower(parse(ADD, opset=99, w=random(3)))


def test_external_data_at_an_odd_offset(device, tmp_path):
    write(tmp_path / "weights/data", b"abc" + random(3).tobytes())
    path, x = write(tmp_path / "model.onnx", adding("weights/data", 3)), random(2, 3)
    assert_same(run(path, {"x": x}, device), [x + random(3)])


def test_external_data_past_four_gigabytes(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        file.seek(5 << 30)  # A hole, which takes no room on the disk.
        file.write(random(3).tobytes())
    content = mmap.mmap(-1, (5 << 30) + 12)  # Nor do untouched pages take memory.
    content[5 << 30 :] = File(tmp_path / "data").read(5 << 30, 12).tobytes()
    model = parse(ADD)
    model.graph.initializer.append(stored_outside("w", [3], "data", 5 << 30))
    model.graph.initializer.append(stored_outside("table", [5, 1 << 28], "data"))
    source = Source(model.SerializeToString(), Overrides(files={"data": content}))
    weights = load_model(source).body.initializers
    assert_same(weights["w"], random(3))
    assert weights["table"].nbytes == 5 << 30 and not weights["table"].flags.owndata


def test_external_data_inside_a_function(device, tmp_path):
    model = parse("(float[3] x) => (float y) { w = own.F() y = Add(x, w) }", domains={"own": 1})
    constant = helper.make_node("Constant", [], ["w"], value=stored_outside("", [3], "data"))
    model.functions.append(helper.make_function("own", "F", [], ["w"], [constant], []))
    data = write(tmp_path / "data", random(3).tobytes())
    path = write(tmp_path / "model.onnx", model.SerializeToString())
    assert list(load_model(path).reader.data) == [data.name]
    assert_same(run(path, {"x": random(3)}, device), [random(3) * 2])


@pytest.mark.parametrize("blob", ["models--a--b/blobs/2222", "blobs/22/2222"])
@needs_links
def test_the_links_of_a_hugging_face_cache(device, tmp_path, blob):
    snapshot = tmp_path / "models--a--b/snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(write(tmp_path / "models--a--b/blobs/1", adding("data")))
    (snapshot / "data").symlink_to(write(tmp_path / blob, random(3).tobytes()))
    x = random(2, 3)
    assert_same(run(snapshot / "model.onnx", {"x": x}, device), [x + random(3)])


@pytest.mark.skipif(not IS_WINDOWS, reason="only Windows has drives")
def test_another_drive_or_host_is_refused_without_a_look_at_it(tmp_path, monkeypatch):
    path, looked_at = write(tmp_path / "model.onnx", adding("Q:/weights")), []
    monkeypatch.setattr("os.path.realpath", lambda x, **_: looked_at.append(str(x)) or x)
    with pytest.raises(InvalidGraph, match="outside the model's folder"):
        load_model(path)
    assert not [x for x in looked_at if "weights" in x]


@needs_links
def test_external_data_must_be_beside_the_model(tmp_path):
    outside, path = write(tmp_path / "outside", bytes(12)), tmp_path / "folder/model.onnx"
    write(path.with_name("short"), bytes(11))
    path.with_name("link").symlink_to(outside)
    for location in ("../outside", str(outside), "link"):
        with pytest.raises(InvalidGraph, match="outside the model's folder"):
            load_model(write(path, adding(location)))
    with pytest.raises(NoSuchFile, match="Put that file beside the model"):
        load_model(write(path, adding("absent")))
    with pytest.raises(InvalidGraph, match=r"needs bytes 0 to 12 .* has 11"):
        load_model(write(path, adding("short")))
    with pytest.raises(InvalidGraph, match="Pass the model's path"):
        load_model(adding("short"))
