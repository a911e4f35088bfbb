"""Weights that come from the options replace the model's, and none from memory reach the disk."""

import pickle
import tempfile

import numpy as np
import pytest
from support.building import W, X
from support.engines import assert_same, open_model
from support.models import parse
from support.stored import assert_sums, files_in, store

import lockstep
from lockstep import InferenceSession, OrtValue, SessionOptions

FOLDER = "session.model_external_initializers_file_folder_path"


def giving(how, w, name="w"):
    options, value = SessionOptions(), OrtValue.ortvalue_from_numpy(w)
    if how == "initializer":
        options.add_initializer(name, value)
    elif how == "external":
        options.add_external_initializers([name], [value])
    else:
        file = "./weights" if name == "w" else name
        options.add_external_initializers_from_files_in_memory([file], [w], [w.nbytes])
    return options


@pytest.mark.parametrize("form", ["inline", "engine"])
def test_a_model_given_as_bytes_leaves_nothing_on_the_disk(tmp_path, cache, large, form):
    content = store(tmp_path / "model", form).read_bytes()
    before = files_in(tmp_path)
    assert_sums(InferenceSession(content, SessionOptions(allow_engine_code=True)))
    assert files_in(tmp_path) == before


def test_a_gpu_compile_of_bytes_leaves_nothing_on_the_disk(tmp_path, monkeypatch, device):
    for variable in ("HOME", "TMPDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    model = parse("(float[N, 32] x) => (float y) { y = MatMul(x, w) }", w=W)
    assert_same(open_model(model, device).run({"x": X}), [X @ W])
    # The driver keeps the code that it has compiled there.
    assert not [path for path in files_in(tmp_path) if ".nv" not in path.parts]


@pytest.mark.parametrize(
    ("how", "form"),
    [
        ("initializer", "inline"),
        ("initializer", "engine"),
        ("external", "external"),
        ("files", "external"),
    ],
)
def test_given_weights_are_owned_and_never_stored(tmp_path, large, how, form):
    path = store(tmp_path / "model", form)
    assert_sums(InferenceSession(path))
    if how != "initializer":
        path.with_name("weights").unlink()
    before, w = files_in(tmp_path / "cache"), -W
    options = giving(how, w)
    options.verify = True
    session = InferenceSession(path, options)
    w[:] = 0
    assert_sums(session, -W)
    assert_sums(pickle.loads(pickle.dumps(session)), -W)
    added = set(files_in(tmp_path / "cache")) - set(before)
    assert all(file.stat().st_size <= 64 for file in added), "only digests of files on the disk"


def test_an_initializer_of_a_subgraph_or_with_an_input_is_replaced():
    model = parse(
        """(bool c, float[2] b) => (float y) <float[2] b = {1, 1}> {
            y = If(c) <
                then_branch = t () => (float r) <float[2] a = {1, 1}> { r = Add(a, b) },
                else_branch = e () => (float s) { s = Identity(b) }
            >
        }"""
    )
    options = giving("initializer", np.float32([10, 20]), "a")
    options.add_initializer("b", OrtValue.ortvalue_from_numpy(np.float32([3, 4])))
    options.add_initializer("of another model", OrtValue.ortvalue_from_numpy(W))
    session = InferenceSession(model.SerializeToString(), options)
    assert session.run(None, {"c": np.array(True)})[0].tolist() == [13, 24]


@pytest.mark.parametrize(
    ("options", "form", "message"),
    [
        (("initializer", W[:3]), "inline", r"shape \[32, 32\].*shape \[3, 32\]"),
        (("external", np.float64(W)), "external", "float32 of the shape.*float64"),
        (("external", W), "inline", "not external data"),
        (("external", W, "other"), "external", r"no initializers \['other'\]"),
        (("files", W, "other"), "external", "'weights', which is not among"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, options, form, message):
    with pytest.raises(lockstep.Fail, match=message):
        InferenceSession(store(tmp_path, form), giving(*options))


def test_bad_arguments_are_refused_and_add_nothing():
    options, value = giving("initializer", W), OrtValue.ortvalue_from_numpy(W)
    for add in (
        lambda: options.add_initializer("w", value),
        lambda: options.add_initializer("array", W),
        lambda: options.add_external_initializers(["a", "b"], [value]),
        lambda: options.add_external_initializers(["a", "a"], [value, value]),
        lambda: options.add_external_initializers_from_files_in_memory(["a"], [b"1"], [2]),
    ):
        with pytest.raises(lockstep.InvalidArgument):
            add()
    assert options == giving("initializer", W)


def test_external_data_comes_from_the_chosen_folder(tmp_path, any_size, monkeypatch):
    path, other = store(tmp_path / "a"), store(tmp_path / "b", w=-W).parent
    assert_sums(InferenceSession(path))
    monkeypatch.chdir(tmp_path)
    options = SessionOptions()
    options.add_session_config_entry(FOLDER, other.name)
    sessions = [InferenceSession(given, options) for given in (path, path.read_bytes())]
    (other / "weights").unlink()
    for session in sessions:
        assert_sums(session, -W)
    with pytest.raises(lockstep.NoSuchFile, match=r"b[/\\]+weights', which is missing"):
        InferenceSession(path, options)


def test_a_cache_that_is_switched_off_is_neither_read_nor_written(tmp_path, cache, monkeypatch):
    path = store(tmp_path / "model")
    InferenceSession(path)
    before = {file: file.stat().st_atime_ns for file in files_in(cache)}
    monkeypatch.setenv("LOCKSTEP_NO_CACHE", "1")
    assert_sums(InferenceSession(path))
    assert {file: file.stat().st_atime_ns for file in files_in(cache)} == before
