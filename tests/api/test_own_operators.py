"""Operators that users add, as lowerings and as NumPy functions."""

import itertools
import json
import pickle
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.engines import skip_unless_present
from support.models import parse, random
from support.serving import await_line, call, server
from support.sessions import session_on

import lockstep
from lockstep import InferenceSession, InvalidArgument, OperatorError, SessionOptions
from lockstep.cli import main
from lockstep.host.operator_file import forget_file
from lockstep.scoring.model import Model, Recipe
from lockstep.tools.engines import Engine

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_operators.py"
X = random(3, 5)


def model_of(nodes, outputs="float y", **weights):
    model = parse(f"(float[N, M] x) => ({outputs}) {{ {nodes} }}", **weights)
    model.opset_import.add(domain="acme", version=1)
    return model


def with_lowering(lowering):
    options = SessionOptions()
    options.add_operator("acme", "Own", lowering)
    return options


def with_function(function, outputs=None):
    options = SessionOptions()
    options.add_numpy_operator("acme", "Own", function, outputs)
    return options


def run(options, nodes="y = acme.Own(x)", source=None):
    source = source or model_of(nodes).SerializeToString()
    return InferenceSession(source, options).run(None, {"x": X})[0]


def scaling(factor):
    return with_lowering(lambda b, x: b.map(x.shape, x.dtype, lambda *at: x[at] * factor))


@pytest.fixture
def path(tmp_path):
    onnx.save(model_of("y = acme.Own(x)"), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_example_runs_at_any_size_with_one_host_step(device):
    skip_unless_present(device)
    example, options = runpy.run_path(str(EXAMPLE)), SessionOptions(verify=True)
    example["register"](options)
    session = session_on(device, onnx.parser.parse_model(example["MODEL"]), options)
    for x in X, random(2, 40), random(1, 1):
        padded = np.pad(x, [(0, 0), (1, 1)])
        smooth = (padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]) / 3
        expected = np.median(np.maximum(smooth, 0), axis=1)
        np.testing.assert_allclose(session.run(None, {"signal": x})[0], expected, atol=1e-6)
    steps = [(x.device, [node.split()[0] for node in x.nodes]) for x in session.placement()]
    assert (device, ["MovingAverage", "Relu"]) in steps and steps[-1] == ("host", ["Median"])


def test_a_lowering_uses_standard_operators_constants_and_data_as_indices():
    def lowering(b, x, *, table):
        _, best = b.call("TopK", x, b.constant([1]), outputs=2)
        weights, mish = b.constant(table), b.call("Mish", x)
        b.require(x.shape[1] > 0, "it needs {columns}")

        def element(i, j):
            return b.where(x[i, j] > 0, b.apply("exp", weights[best[i, 0]]), mish[i, j])

        return b.map(x.shape, x.dtype, element)

    table = np.float32([0, 1, 2, 3, 4])
    result = run(with_lowering(lowering), "y = acme.Own<table = float[5] {0, 1, 2, 3, 4}>(x)")
    mish = X * np.tanh(np.log1p(np.exp(X)))
    expected = np.where(X > 0, np.exp(table[X.argmax(1)])[:, None], mish)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda b, x, i, j: b.where(x[i, j] != x[0, 2], x[i, j], 0), X * (X[0, 2] != X)),
        (lambda b, x, i, j: b.cast(x[i, j] == x[0, 2], x.dtype), X[0, 2] == X),
        (lambda b, x, i, j: b.where(x[i, j] > 0, 1.5, 0), 1.5 * (X > 0)),
        (lambda b, x, i, j: b.where(x.ndim == 2, x[i, j], 0), X),
        (lambda b, x, i, j: b.cast(i == j, x.dtype), np.eye(3, 5)),
        (
            lambda b, x, i, j: b.cast((i < j) & (j != x.shape[0]), "f"),
            np.triu([1, 1, 1, 0, 1], 1)[:3],
        ),
        (lambda b, x, i, j: np.float32(2) - x[i, x.shape[1] - 1 - j], 2 - X[:, ::-1]),
    ],
)
def test_comparisons_in_a_lowering_are_of_values(element, expected):
    def lowering(b, x):
        assert x.shape == b.call("Relu", x).shape
        return b.map(x.shape, x.dtype, lambda i, j: element(b, x, i, j))

    np.testing.assert_array_equal(run(with_lowering(lowering)), expected)


@pytest.mark.parametrize("test", [lambda x: x[0, 0] > 0, lambda x: x.shape[0] == 3])
def test_a_lowering_cannot_branch_on_what_only_a_run_gives(test):
    with pytest.raises(OperatorError, match=r"no truth value; use b\.where"):
        run(with_lowering(lambda b, x: x if test(x) else b.call("Neg", x)))


@pytest.mark.parametrize(
    "value",
    [lambda b, j: j < 1.5, lambda b, j: b.cast(j, "i4") * 0.5, lambda b, j: b.cast(j, "u1") > 300],
)
def test_a_number_that_an_integer_cannot_hold_is_refused(value):
    options = with_lowering(lambda b, x: b.map(x.shape, "f", lambda i, j: b.cast(value(b, j), "f")))
    with pytest.raises(OperatorError, match="cannot hold"):
        run(options)


def test_an_operator_that_exits_is_reported():
    for options in (with_function(sys.exit), with_lowering(lambda b, x: sys.exit("no licence"))):
        with pytest.raises(OperatorError, match="raised SystemExit"):
            run(options)


def test_a_numpy_function_gets_attributes_and_may_choose_an_extent():
    def function(x, absent, w, *, least, axes, table):
        assert absent is None and axes == [1, 2] and not x.flags.writeable
        return x[x > least] * w * table[1], np.array(["done"])

    def outputs(x, *_, **__):
        return [([None], x.dtype), ([1], str)]

    attributes = "least = 0.5, axes = [1, 2], table = float[2] {0, 3}"
    model = model_of(f"y, z = acme.Own<{attributes}>(x, , w)", "float y, string z", w=np.float32(2))
    session = InferenceSession(model.SerializeToString(), with_function(function, outputs))
    values, words = session.run(None, {"x": X})
    np.testing.assert_array_equal(values, X[X > 0.5] * 2 * 3)
    assert words.tolist() == ["done"]


def test_a_numpy_function_of_constants_runs():
    model = model_of("c = acme.Own(w)  y = Add(x, c)", w=np.float32([4]))
    assert np.array_equal(run(with_function(np.sqrt), source=model.SerializeToString()), X + 2)


def test_a_read_outside_a_tensor_fails_the_run():
    shifted = with_lowering(lambda b, x: b.map(x.shape, x.dtype, lambda i, j: x[i, j + 1]))
    with pytest.raises(InvalidArgument, match=r"Own.*index 5 is out of range"):
        run(shifted)


def test_an_integer_divisor_of_zero_fails_the_run():
    def lowering(b, x):
        return b.map(x.shape, np.int32, lambda *at: 7 / b.cast(x[at] * 0, np.int32))

    with pytest.raises(InvalidArgument, match=r"Own.*a divisor is 0"):
        run(with_lowering(lowering))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (with_lowering(lambda b, x: x.absent), r"AttributeError.*test_own_operators\.py"),
        (with_lowering(lambda b, x: None), "NoneType is given in the place of a tensor"),
        (with_lowering(lambda b, x: []), "gives 0 outputs"),
        (with_lowering(lambda b, x: b.call("Absent", x)), "'Absent' is no operator"),
        (with_lowering(lambda b, x: b.map([1], x.dtype, lambda i: x[i])), "rank 2 was given 1"),
        (with_function(lambda x, y: x), "missing a required argument"),
        (with_function(lambda x: x.reshape(7)), "ValueError: cannot reshape"),
        (with_function(lambda x: x.fill(0)), "read-only"),
        (with_function(lambda x: x[:2]), r"shape \[2, 5\], but .* shape \[3, 5\]"),
        (with_function(np.float64), "returned float64"),
        (with_function(lambda x: (x, x)), "returned 2 arrays"),
    ],
)
def test_a_bug_is_reported_as_the_operators(options, problem):
    with pytest.raises(OperatorError, match=rf"Own.*added for acme\.Own .*{problem}"):
        run(options)


def test_an_unknown_operator_points_to_the_page():
    with pytest.raises(lockstep.UnsupportedModel, match=r"acme\.Own.*docs/own-operators\.md"):
        run(SessionOptions())
    assert (EXAMPLE.parents[1] / "docs" / "own-operators.md").is_file()


def test_the_cache_tells_definitions_apart_that_have_one_source(path, monkeypatch):
    for factor in 2, 3:
        assert np.array_equal(run(scaling(factor), source=path), X * factor)
    with pytest.raises(lockstep.UnsupportedModel):
        InferenceSession(path)
    monkeypatch.delattr("lockstep.compiler.pipeline.compile_model")
    assert np.array_equal(run(scaling(3), source=path), X * 3)


def test_the_cache_tells_definitions_apart_by_each_computed_index(path):
    def picking(row, column):
        def lowering(b, x):
            places = b.call("Cast", b.call("Abs", x), to=onnx.TensorProto.INT64)
            return b.map([], x.dtype, lambda: x[places[row], places[column]])

        return with_lowering(lowering)

    places = np.abs(X).astype(int)
    for row, column in itertools.product([(0, 0), (0, 1), (1, 2), (2, 4)], repeat=2):
        assert run(picking(row, column), source=path) == X[places[row], places[column]]


def test_live_sessions_keep_their_own_functions(path):
    sessions = [InferenceSession(path, with_function(x)) for x in (np.negative, np.abs)]
    sessions.append(pickle.loads(pickle.dumps(sessions[1])))
    for session, expected in zip(sessions, (-X, abs(X), abs(X)), strict=True):
        assert np.array_equal(session.run(None, {"x": X})[0], expected)


def test_a_definition_replaces_a_cached_standard_operator(tmp_path):
    onnx.save(model_of("y = Relu(x)"), path := tmp_path / "relu.onnx")
    options = SessionOptions()
    assert np.array_equal(run(options, source=path), X.clip(0))
    options.add_operator("", "Relu", lambda b, x: b.call("Neg", b.call("Relu", x)))
    assert np.array_equal(run(options, source=path), -X.clip(0))


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "def register(options):\n"
        "    twice = lambda b, x: b.map(x.shape, x.dtype, lambda *at: x[at] * 2)\n"
        "    options.add_operator('acme', 'Own', twice)\n"
    )
    return file


def test_the_workers_of_serve_and_batch_take_a_file(path, file, tmp_path):
    pytest.importorskip("uvicorn")
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [3]}]}
    with server(path, "--name", "own", "--workers", 2, "--operators", file) as (_, port):
        assert call(port, "/v2/models/own/infer", request)[1]["outputs"][0]["data"] == [6]
    (feeds := tmp_path / "feeds").mkdir()
    np.savez(feeds / "one.npz", x=X)
    words = [path, feeds, "--output", tmp_path / "out", "--whole-feeds", "--operators", file]
    assert main(["batch", *map(str, words), "--workers", "1"]) == 0
    with np.load(tmp_path / "out" / "one.npz") as results:
        assert np.array_equal(results["y"], X * 2)


def test_commands_and_their_children_take_a_file(path, file, tmp_path, capsys, caplog):
    engine = tmp_path / "model.engine"
    assert main(["build", str(path), "--output", str(engine), "--operators", str(file)]) == 0
    capsys.readouterr()
    assert main(["compare", str(path), "--operators", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "agree"
    assert np.array_equal(run(scaling(2), source=engine), X * 2) and not caplog.records
    assert np.array_equal(run(scaling(5), source=engine), X * 5)
    assert "other definitions of its operators" in caplog.text
    with pytest.raises(lockstep.UnsupportedModel):
        InferenceSession(engine)


@pytest.mark.parametrize(
    ("text", "problem"), [("", "adds no operator"), ("\n1 / 0", "ZeroDivisionError.*line 2")]
)
def test_a_faulty_file_is_named(path, tmp_path, monkeypatch, text, problem):
    (file := tmp_path / "own.py").write_text(text)
    monkeypatch.setenv("LOCKSTEP_OPERATORS", str(file))
    with pytest.raises(OperatorError, match=problem):
        InferenceSession(path)


def save_file_with_a_module(folder, factor):
    (folder / "acme_factor.py").write_text(f"print('importing')\nFACTOR = {factor}")
    (file := folder / "operators.py").write_text(
        "from acme_factor import FACTOR\n"
        "def register(options): options.add_numpy_operator('acme', 'Own', lambda x: x * FACTOR)"
    )
    return file


def test_a_reload_takes_up_a_change_in_a_module_beside_the_file(path, tmp_path):
    ask = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    with server(path, "--operators", save_file_with_a_module(tmp_path, 2)) as (process, port):
        assert call(port, "/v2/models/model/infer", ask)[1]["outputs"][0]["data"] == [2]
        save_file_with_a_module(tmp_path, 30)
        process.send_signal(signal.SIGHUP)
        await_line(process, "Serving")
        assert call(port, "/v2/models/model/infer", ask)[1]["outputs"][0]["data"] == [30]


def test_a_file_that_runs_again_forgets_what_its_functions_have_imported(tmp_path, monkeypatch):
    (tmp_path / "acme_package").mkdir()
    (file := tmp_path / "operators.py").write_text(
        "import acme_package\n"
        "def own(x):\n    import acme_package.late\n    return x * acme_package.late.FACTOR\n"
        "def register(options): options.add_numpy_operator('acme', 'Own', own)"
    )
    monkeypatch.setenv("LOCKSTEP_OPERATORS", str(file))
    for factor in (2, 30):
        (tmp_path / "acme_package/late.py").write_text(f"FACTOR = {factor}")
        forget_file()
        np.testing.assert_array_equal(run(SessionOptions()), X * factor)


def test_what_a_file_prints_stays_out_of_json(path, tmp_path, capsys):
    file = save_file_with_a_module(tmp_path, 2)
    assert main(["inspect", str(path), "--json", "--operators", str(file)]) == 0
    assert json.loads(capsys.readouterr().out)


def test_a_job_knows_its_operators_by_their_modules_and_lowerings(path, tmp_path, monkeypatch):
    def digest(file):
        monkeypatch.setenv("LOCKSTEP_OPERATORS", str(file))
        forget_file()
        return Model(Recipe(str(path), Engine())).recipe.digest

    first, again, other = (digest(save_file_with_a_module(tmp_path, x)) for x in (2, 2, 30))
    assert first == again != other
    (file := tmp_path / "weighted.py").write_text(
        f"import numpy\nw = numpy.load({str(tmp_path / 'w.npy')!r})\ndef register(options):\n"
        "    options.add_operator('acme', 'Own', lambda b, x: b.call('Mul', x, b.constant(w)))"
    )
    digests = [np.save(tmp_path / "w.npy", np.float32(x)) or digest(file) for x in (2, 2, 30)]
    assert digests[0] == digests[1] != digests[2]
