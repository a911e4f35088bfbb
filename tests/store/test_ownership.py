"""What happens to files after a model is loaded changes none of its answers."""

import gc
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.building import W, flipped
from support.external_data import stored_outside
from support.models import parse
from support.stored import assert_sums, files_in, store
from support.systems import needs_links

import lockstep
from lockstep import InferenceSession, system
from lockstep.compiler.codegen import toolchain
from lockstep.compiler.frontend import load
from lockstep.models.loading import model_digest
from lockstep.store import folder as storage

FORMS = ["inline", "external", "engine"]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(byte ^ 0x80 for byte in path.read_bytes()))


def truncate(path):
    os.truncate(path, 0)


def rename_over(path):
    path.with_name("new").write_bytes(b"other")
    system.replace_file(path.with_name("new"), path)


def harm_all(folder, harm):
    for path in files_in(folder):
        harm(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_small_model_outlives_the_ruin_of_every_file(tmp_path, form):
    path = store(tmp_path / "model", form)
    sessions = [InferenceSession(path), InferenceSession(path)]
    for session, harm in zip(sessions, [overwrite, truncate], strict=True):
        harm_all(tmp_path, harm)
        assert_sums(session, axes=(1, 0))


@pytest.mark.parametrize(
    ("form", "to_the_model", "to_the_cache"),
    [
        ("inline", overwrite, Path.unlink),
        ("external", truncate, rename_over),
        ("external", None, overwrite),
        ("engine", overwrite, Path.unlink),
        ("engine", None, truncate),
        ("inline", Path.unlink, None),
    ],
)
def test_a_large_model_outlives_harm_after_a_warm_start(
    tmp_path, cache, large, form, to_the_model, to_the_cache
):
    path = store(tmp_path / "model", form)
    session = [InferenceSession(path), InferenceSession(path)][1]
    assert len(list(cache.glob("*.model"))) == 1
    for folder, harm in [(path.parent, to_the_model), (cache, to_the_cache)]:
        if harm:
            harm_all(folder, harm)
    assert_sums(session, axes=(1, 0))


def test_a_large_model_with_both_copies_overwritten_is_refused_not_mixed(tmp_path, large):
    session = InferenceSession(store(tmp_path / "model"))
    assert_sums(session, axes=[1])
    harm_all(tmp_path, overwrite)
    assert_sums(session, axes=[1])
    with pytest.raises(lockstep.InvalidArgument, match="has changed"):
        assert_sums(session)


@pytest.mark.parametrize("state", ["off", "unwritable", "damaged"])
def test_a_large_model_needs_no_sound_cache(tmp_path, cache, large, monkeypatch, state):
    path = store(tmp_path / "model")
    if state == "off":
        monkeypatch.setenv("LOCKSTEP_NO_CACHE", "1")
    elif state == "unwritable":
        cache.write_text("A file is in the way, which stops even root.")
    else:
        InferenceSession(path)
        (copy,) = cache.glob("*.model")
        copy.write_bytes(flipped(copy.read_bytes(), 3000))
        os.utime(copy, (0, 0))
    session = InferenceSession(path)
    harm_all(path.parent, overwrite)
    assert_sums(session)
    assert cache.exists() == (state != "off")


@pytest.mark.parametrize("form", ["external", "engine"])
def test_other_providers_and_verify_use_the_loaded_bytes(tmp_path, any_size, form):
    path = store(tmp_path / "model", form)
    session = InferenceSession(path, lockstep.SessionOptions(verify=True))
    harm_all(path.parent, overwrite)
    session.set_providers(["CPUExecutionProvider"])
    assert_sums(session)


@pytest.mark.parametrize("harm", ["rename", "truncate"])
def test_data_replaced_during_a_compile_poisons_nothing(tmp_path, any_size, monkeypatch, harm):
    path, new = store(tmp_path / "old"), store(tmp_path / "new", w=-W).with_name("weights")
    data, compile_object = path.with_name("weights"), toolchain.compile_object

    def interfere(*arguments):
        if new.exists():
            new.replace(data) if harm == "rename" else truncate(data)
        return compile_object(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "compile_object", interfere)
        assert_sums(InferenceSession(path))
    data.write_bytes((-W).tobytes())
    assert_sums(InferenceSession(path), -W)


def test_one_cache_entry_copied_over_another_is_not_taken(tmp_path, cache):
    paths = [store(tmp_path / "a"), store(tmp_path / "b", w=-W)]
    assert_sums(InferenceSession(paths[0]))
    first = max(cache.glob("*.program"), key=os.path.getsize)
    assert_sums(InferenceSession(paths[1]), -W)
    for entry in set(cache.glob("*.program")) - {first}:
        shutil.copyfile(first, entry)
    assert_sums(InferenceSession(paths[1]), -W)


@needs_links
def test_a_link_out_of_the_folder_is_refused_with_a_warm_cache_too(tmp_path, any_size):
    path = store(tmp_path / "model")
    InferenceSession(path)
    path.with_name("weights").rename(tmp_path / "outside")
    path.with_name("weights").symlink_to(tmp_path / "outside")
    with pytest.raises(lockstep.InvalidGraph, match="outside the model's folder"):
        InferenceSession(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_pickle_loads_the_same_model_or_refuses(tmp_path, form):
    path = store(tmp_path / "model", form)
    pickled = pickle.dumps(session := InferenceSession(path))
    assert pickle.loads(pickled)._digest == session._digest == model_digest(path)
    shutil.rmtree(path.parent)
    with pytest.raises(lockstep.NoSuchFile):
        pickle.loads(pickled)
    store(path.parent, form, -W)
    with pytest.raises(lockstep.InvalidArgument, match="has changed since the session was made"):
        pickle.loads(pickled)


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(("size", "held"), [("small", 0), ("large", 1)])
def test_neither_files_nor_sessions_hold_descriptors(tmp_path, request, size, held):
    if size == "large":
        request.getfixturevalue(size)
    names = [f"w{i}" for i in range(20)]
    model = parse(f"(float[3] x) => (float y) {{ y = Sum(x, {', '.join(names)}) }}")
    for name in names:
        (tmp_path / name).write_bytes(np.ones(3, np.float32).tobytes())
        model.graph.initializer.append(stored_outside(name, [3], name))
    onnx.save(model, tmp_path / "model.onnx")
    InferenceSession(tmp_path / "model.onnx")
    before = descriptors()
    sessions = [InferenceSession(tmp_path / "model.onnx") for _ in range(5)]
    assert descriptors() - before == held
    assert sessions[-1].run(None, {"x": [0, 1, 2]})[0].tolist() == [20, 21, 22]


def test_a_model_larger_than_the_cache_keeps_all_its_files(tmp_path, cache, large, monkeypatch):
    monkeypatch.setattr(storage, "MOST_BYTES", 1)
    InferenceSession(store(tmp_path / "model"))
    assert {".model", ".program"} <= {path.suffix for path in files_in(cache)}


def test_a_cold_start_parses_once_and_a_warm_one_never(tmp_path, monkeypatch):
    path, parses, parse_model = store(tmp_path / "model"), [], load._parse
    monkeypatch.setattr(load, "_parse", lambda *x: parses.append(x) or parse_model(*x))
    InferenceSession(path), InferenceSession(path)
    assert len(parses) == 1
