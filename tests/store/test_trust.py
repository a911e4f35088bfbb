"""An engine's native code runs only where the caller has said that the file is an engine."""

import json
import shutil
import struct
import zlib

import pytest
from support.building import W, X, build
from support.engines import assert_same
from support.models import parse
from support.systems import needs_links

from lockstep import InferenceSession, SessionOptions
from lockstep.cli import main
from lockstep.store import engine


@pytest.fixture
def stored_code(monkeypatch):
    """Gets each Program that is read from an engine."""
    programs, read = [], engine.read_program
    monkeypatch.setattr(engine, "read_program", lambda *x: programs.append(read(*x)) or read(*x))
    return programs


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("engine"))[0]


@pytest.mark.parametrize(
    ("name", "is_allowed", "runs"),
    [
        ("model.onnx", False, False),
        ("a.engine.onnx", False, False),
        (None, False, False),
        ("model.onnx", True, True),
        (None, True, True),
        ("a.engine", False, True),
        ("a.PLAN", False, True),
    ],
)
def test_a_session(tmp_path, built, stored_code, caplog, name, is_allowed, runs):
    given = shutil.copy(built, tmp_path / name) if name else built.read_bytes()
    session = InferenceSession(given, SessionOptions(allow_engine_code=is_allowed))
    assert_same(session.run(None, {"x": X}), [X @ W])
    assert (bool(stored_code), "allow_engine_code" in caplog.text) == (runs, not runs)


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("run model.onnx", False),
        pytest.param("run link.onnx", False, marks=needs_links),
        ("bench model.onnx --seconds 0", False),
        ("trtexec --loadEngine=model.onnx --on=cpu --skipInference", True),
    ],
)
def test_a_command(tmp_path, monkeypatch, built, stored_code, line, runs):
    monkeypatch.chdir(tmp_path)
    shutil.copy(built, "model.onnx")
    if "link.onnx" in line:
        (tmp_path / "link.onnx").symlink_to(built)
    assert main(line.split()) == 0
    assert bool(stored_code) == runs


def claiming(path, digest):
    """The engine with another digest of its model in the manifest."""
    content = bytearray(path.read_bytes())
    (offset,) = struct.unpack_from("<Q", content, 16)
    manifest = json.loads(content[offset:])
    manifest["model"]["sha256"] = digest
    content[offset:] = text = json.dumps(manifest).encode()
    struct.pack_into("<QI", content, 24, len(text), zlib.crc32(text))
    return content


def test_the_cache_does_not_believe_the_digest_in_a_manifest(tmp_path, built):
    other, _ = build(tmp_path, parse("(float[N, 32] x) => (float y) { y = MatMul(x, w) }", w=-W))
    for path, w in [(other, -W), (built, W)]:
        (tmp_path / "given.onnx").write_bytes(claiming(path, "0" * 64))
        assert_same(InferenceSession(tmp_path / "given.onnx").run(None, {"x": X}), [X @ w])
