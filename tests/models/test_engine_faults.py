"""Damage, crashes, races and full disks lose nothing, and never give a wrong answer."""

import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from support.building import PRODUCT, W, X, build, flipped
from support.engines import assert_same
from support.processes import python
from support.systems import IS_WINDOWS, needs_posix

import lockstep
from lockstep import InferenceSession
from lockstep.compiler.codegen import assembly, toolchain
from lockstep.errors import CompilerError
from lockstep.store import container
from lockstep.store import folder as storage
from lockstep.tools.building import build_engine


@pytest.fixture
def model(tmp_path):
    onnx.save(PRODUCT, tmp_path / "cached.onnx")
    return tmp_path / "cached.onnx"


def assert_works(source):
    assert_same(InferenceSession(source).run(None, {"x": X}), [X @ W])


def in_children(tmp_path, monkeypatch, code):
    """Each later child process starts with this code."""
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)


def test_any_changed_byte_and_any_cut_is_refused(tmp_path):
    path, _ = build(tmp_path)
    content = path.read_bytes()
    positions = [*range(16, 40), *range(40, len(content), 97), len(content) - 1]
    damaged = [flipped(content, at) for at in positions]
    damaged += [content[:at] for at in (16, 255, 256, len(content) // 2, -1)] + [content + b"\0"]
    for wrong in damaged:
        path.write_bytes(wrong)
        with pytest.raises(
            lockstep.InvalidProtobuf, match=r"out\.trt' is damaged: .*build it again"
        ):
            InferenceSession(path)


@pytest.fixture
def checksums(monkeypatch):
    """Weights count as large, and files as settled. Gets the size of all that is checked."""
    monkeypatch.setattr(container, "_SMALL_BYTES", 0)
    monkeypatch.setattr(container, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(storage, "_SETTLING_SECONDS", -1)
    sizes, original = [], container._checksums
    monkeypatch.setattr(container, "_checksums", lambda x: sizes.append(x.size) or original(x))
    return sizes


def damage_weights(path):
    """Keeps the size and the inode."""
    file = container.Container(path.read_bytes(), path.read_bytes()[:16])
    (weights,) = [x for x in file.manifest["sections"] if x["size"] == W.nbytes]
    content, before = path.read_bytes(), path.stat()
    while path.stat().st_mtime_ns == before.st_mtime_ns:  # The clock of a file system is coarse.
        path.write_bytes(flipped(content, weights["offset"] + W.nbytes - 1))
    return before


def test_large_weights_are_checked_once_and_again_after_any_change(tmp_path, checksums):
    path, _ = build(tmp_path)
    del checksums[:]
    assert_works(path), assert_works(path)
    assert checksums.count(W.nbytes) == 1
    before = damage_weights(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(lockstep.InvalidProtobuf, match="do not match their checksum"):
        InferenceSession(path)


def test_a_cache_entry_with_damaged_weights_is_rebuilt(model, cache, checksums, compiles):
    assert_works(model)
    del checksums[:]
    assert_works(model), assert_works(model)
    assert checksums.count(W.nbytes) == 1 == len(compiles)
    damage_weights(*cache.glob("*.program"))
    assert_works(model), assert_works(model)
    assert len(compiles) == 2


@needs_posix("permission bits")
def test_the_cache_is_private(model, tmp_path, cache):
    assert_works(model)
    (entry,) = cache.glob("*.program")
    assert [stat.S_IMODE(x.stat().st_mode) for x in (cache, entry)] == [0o700, 0o600]
    # An engine is for others too, like any file of the user's.
    (tmp_path / "plain").touch()
    assert build(tmp_path)[0].stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_concurrent_writers_leave_one_whole_file(model, tmp_path, cache, monkeypatch):
    from lockstep.tools import building

    onnx.save(PRODUCT, tmp_path / "model.onnx")
    monkeypatch.setattr(building, "call_isolated", lambda function, _: function(None))
    meeting, finish = threading.Barrier(3, timeout=100), container.ContainerWriter.finish

    def finish_together(writer, manifest):
        meeting.wait()
        finish(writer, manifest)

    def work(_):
        build_engine(tmp_path / "model.onnx", tmp_path / "out.engine")
        assert_works(tmp_path / "out.engine"), assert_works(model)

    monkeypatch.setattr(container.ContainerWriter, "finish", finish_together)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert len(list(cache.glob("*.program"))) == 1 and not list(tmp_path.rglob("*.partial"))


KILL_IN_MID_WRITE = """
import os
from lockstep.store.container import ContainerWriter
ContainerWriter.finish = lambda writer, _: (writer._file.flush(), os.kill(os.getpid(), 9))
"""


def test_a_kill_in_mid_write_keeps_the_old_engine(tmp_path, monkeypatch):
    path, _ = build(tmp_path)
    content = path.read_bytes()
    in_children(tmp_path, monkeypatch, KILL_IN_MID_WRITE)
    how = "exit status 9" if IS_WINDOWS else "signal 9 .* out of memory"
    with pytest.raises(CompilerError, match=f"no kernel .* {how}"):
        build_engine(tmp_path / "model.onnx", path)
    assert path.read_bytes() == content
    (partial,) = tmp_path.glob("*.partial")
    os.utime(partial, (0, 0))
    assert_works(build(tmp_path)[0])
    assert not partial.exists()


def test_a_kill_in_mid_write_leaves_no_cache_entry(tmp_path, cache):
    onnx.save(PRODUCT, path := tmp_path / "model.onnx")
    script = f"{KILL_IN_MID_WRITE}import lockstep; lockstep.InferenceSession({str(path)!r})"
    assert python("-c", script).returncode == (9 if IS_WINDOWS else -9)
    assert list(cache.glob("*.partial")) and not list(cache.glob("*.program"))
    assert_works(path)


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_keeps_the_old_engine_and_the_session(model, tmp_path, monkeypatch, caplog):
    path, _ = build(tmp_path)
    content = path.read_bytes()
    monkeypatch.setattr(container.ContainerWriter, "finish", fail_with(errno.ENOSPC))
    with pytest.raises(lockstep.InvalidArgument, match=r"out\.trt': No space left.*unchanged"):
        build(tmp_path)
    assert_works(model)
    assert "No space left" in caplog.text
    assert path.read_bytes() == content and not list(tmp_path.rglob("*.partial"))


def test_a_read_only_cache_is_still_read(model, tmp_path, monkeypatch, checksums, compiles, caplog):
    path, _ = build(tmp_path)
    assert_works(model)
    del compiles[:]
    # Permissions would not stop root.
    with monkeypatch.context() as patch:
        for function in ("utime", "replace", "mkdir"):
            patch.setattr(os, function, fail_with(errno.EROFS))
        assert_works(model), assert_works(path)
    assert not compiles and not caplog.messages


ABORT_IN_LLVM = """
import os, sys
from lockstep.compiler.codegen import toolchain
def compile_object(text, target, compile_object=toolchain.compile_object):
    if "@matmul" in text:
        print("LLVM ERROR: Cannot select", file=sys.stderr, flush=True)
        os.abort()
    return compile_object(text, target)
toolchain.compile_object = compile_object
"""


def test_an_abort_in_the_compiler_names_the_nodes(tmp_path, monkeypatch, capsys):
    from lockstep.cli import main

    onnx.save(PRODUCT, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    in_children(tmp_path, monkeypatch, ABORT_IN_LLVM)
    assert main(["build", "model.onnx", "--output", "out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert (
        "(abort)" if IS_WINDOWS else "signal 6"
    ) in line and "compiling MatMul node 'product'" in line
    assert "Cannot select" in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("module", "function", "targets"),
    [(assembly, "build_cpu_kernel", []), (toolchain, "compile_generic", ["sm_61"])],
)
def test_an_exception_in_the_compiler_names_the_nodes(
    tmp_path, monkeypatch, module, function, targets
):
    monkeypatch.setattr(module, function, lambda *_: 1 // 0)
    with pytest.raises(CompilerError, match=r"MatMul node 'product' failed\. ZeroDivisionError"):
        build(tmp_path, targets=targets)


def test_errors_of_the_child_reach_the_caller(tmp_path):
    (tmp_path / "page").write_text("<html>")
    with pytest.raises(lockstep.InvalidProtobuf, match="a web page"):
        build_engine(tmp_path / "page", tmp_path / "out")
