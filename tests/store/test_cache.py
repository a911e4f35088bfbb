"""The disk cache saves compiles, and never gives a stale or damaged program."""

import os
import time

import numpy as np
import onnx
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.processes import PRINT_COMPILER_IMPORTS, run_script

import lockstep
from lockstep.store import folder as storage

X, W = random(2, 32), random(32, 32)
# Each value of `axes` needs a variant of its own, since it decides the loops of a kernel.
SUM = """(float[N, 32] x, int64[1] axes) => (float y) {
    p = MatMul(x, w)
    y = ReduceSum<keepdims = 0>(p, axes)
}"""
PRODUCT = "(float[N, 32] x) => (float y) { y = MatMul(x, w) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def save(path, graph=PRODUCT, w=W, external=False):
    onnx.save(parse(graph, w=w), path, save_as_external_data=external, location="weights")


def assert_multiplies_by(path, w):
    assert_same(lockstep.InferenceSession(path).run(None, {"x": X}), [X @ w])


def compiler_imports(path, feed, provider="CPUExecutionProvider"):
    """What a new process imports to run the model on ones and the given lists."""
    script = f"""
import sys, lockstep
session = lockstep.InferenceSession(sys.argv[1], providers=["{provider}"])
print(session.run(None, {{"x": [[1] * 32], **{feed}}})[0].sum())
"""
    total, imports = run_script(script + PRINT_COMPILER_IMPORTS, path).stdout.splitlines()
    assert float(total) == pytest.approx(W.sum(), abs=1e-3)
    return imports


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_warm_start_imports_no_compiler(path, device):
    skip_unless_present(device)
    save(path, external=True)
    provider = f"{device.upper()}ExecutionProvider"
    assert "lockstep.compiler" in compiler_imports(path, {}, provider)
    assert compiler_imports(path, {}, provider) == "[]"


def test_a_later_process_finds_every_variant(path, folder):
    save(path, SUM)
    session = lockstep.InferenceSession(path)
    for axis in (0, 1):
        assert_same(session.run(None, {"x": X, "axes": [axis]}), [(X @ W).sum(axis)])
    assert len(list(folder.glob("*.program"))) > 1
    assert [compiler_imports(path, {"axes": [axis]}) for axis in (0, 1)] == ["[]", "[]"]


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_noticed_though_size_and_date_stay(path, external, monkeypatch):
    monkeypatch.setattr(storage, "_SETTLING_SECONDS", -1)
    save(path, external=external)
    assert_multiplies_by(path, W)
    file = path.with_name("weights") if external else path
    before = file.stat()
    time.sleep(0.05)  # The clock of a file system is coarse.
    file.write_bytes(file.read_bytes().replace(W.tobytes(), (-W).tobytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_multiplies_by(path, -W)


def test_missing_external_data_is_an_error_even_when_cached(path):
    save(path, external=True)
    assert_multiplies_by(path, W)
    path.with_name("weights").unlink()
    with pytest.raises(lockstep.NoSuchFile, match="weights"):
        lockstep.InferenceSession(path)


def test_a_session_takes_no_variant_that_was_stored_for_other_weights(path):
    save(path, SUM, external=True)
    old = lockstep.InferenceSession(path)
    path.with_name("weights").write_bytes((-W).tobytes())
    lockstep.InferenceSession(path).run(None, {"x": X, "axes": [0]})
    lockstep.InferenceSession(path)
    assert_same(old.run(None, {"x": X, "axes": [0]}), [(X @ W).sum(0)])


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 0xFF]) + content[position + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut in the header": lambda content: content[:20],
    "cut in the weights": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "wrong length": lambda content: flipped(content, 15),
    "changed manifest": lambda content: flipped(content, 100),
    "changed code": lambda content: flipped(content, content.index(b"ELF") + 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(path, folder, damage):
    save(path)
    assert_multiplies_by(path, W)
    (entry,) = folder.glob("*.program")
    entry.write_bytes(damaged := DAMAGE[damage](entry.read_bytes()))
    assert_multiplies_by(path, W)
    assert entry.read_bytes() != damaged


def test_an_unwritable_folder_costs_one_warning(path, folder, caplog):
    folder.write_text("A file is in the way, which stops even root.")
    save(path, SUM)
    result = lockstep.InferenceSession(path).run(None, {"x": X, "axes": [0]})
    assert_same(result, [(X @ W).sum(0)])
    (record,) = caplog.records
    assert "LOCKSTEP_CACHE_DIR" in record.getMessage()


def test_options_have_entries_of_their_own(path, folder):
    save(path)
    for threads, level in [(1, 99), (2, 99), (1, 0)]:
        lockstep.InferenceSession(path, lockstep.SessionOptions(threads, 0, level))
    assert len(list(folder.glob("*.program"))) == 2


def test_a_full_cache_drops_old_entries_and_abandoned_writes(path, folder, monkeypatch):
    monkeypatch.setattr(storage, "MOST_BYTES", 1)
    save(path)
    first = lockstep.InferenceSession(path)
    (old,) = folder.glob("*.program")
    abandoned = folder / f"{32 * 'a'}.{16 * 'b'}.partial"
    for file in (old, abandoned):
        file.touch()
        os.utime(file, (0, 0))
    save(path, w=np.float32(2) * W)
    assert_multiplies_by(path, 2 * W)
    assert not old.exists() and not abandoned.exists()
    assert len(list(folder.glob("*.program"))) == 1
    assert_same(first.run(None, {"x": X}), [X @ W])
