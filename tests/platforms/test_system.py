"""What `lockstep.system` promises, on whichever system runs this."""

import os
import sys
import time

import numpy as np
import pytest
from support.processes import python

from lockstep import system
from lockstep.children.process import Child, ChildFailed, this_python
from lockstep.errors import NoSuchFile
from lockstep.store.folder import replacing
from lockstep.store.reading import File

NAME = "modèle 模型.onnx"


def content_of(file):
    return file.read(0, file.size).tobytes()


def test_an_open_file_outlives_being_replaced_and_deleted(tmp_path):
    (path := tmp_path / NAME).write_bytes(b"old\r\n\x1a")
    old = File(path)
    with replacing(path, is_private=False) as file:
        file.write(b"new\n")
    new = File(path)
    assert path.read_bytes() == b"new\n"
    path.unlink()
    assert (content_of(old), content_of(new)) == (b"old\r\n\x1a", b"new\n")
    del old, new
    assert not list(tmp_path.iterdir())


def test_positions_past_4_gib_are_kept_whole(tmp_path):
    offset, found = (1 << 32) + 5, np.zeros(8, np.uint8)
    with open(tmp_path / NAME, "w+b") as file:
        assert system.write_at(file.fileno(), memoryview(bytearray(b"end")), offset) == 3
        assert os.fstat(file.fileno()).st_size == offset + 3
        assert system.read_at(file.fileno(), found.data, offset - 1) == 4
        assert system.read_at(file.fileno(), found.data, offset + 3) == 0
    (tmp_path / NAME).unlink()
    assert found.tobytes() == b"\0end\0\0\0\0"


def test_a_change_shows_though_the_size_and_the_date_stay(tmp_path):
    (path := tmp_path / NAME).write_bytes(b"one")
    before = File(path)
    assert abs(before.last_change - time.time()) < 60
    time.sleep(0.05)
    path.write_bytes(b"two")
    os.utime(path, ns=(before.status.st_atime_ns, before.status.st_mtime_ns))
    assert File(path).identity != before.identity


def test_a_folder_and_a_missing_file_are_told_apart(tmp_path):
    with pytest.raises(NoSuchFile, match="is a folder"):
        File(tmp_path)
    with pytest.raises(FileNotFoundError, match="No such file"):
        File(tmp_path / NAME)


def test_a_child_that_crashes_is_described_and_takes_no_more_calls(tmp_path):
    (module := tmp_path / "crashing.py").write_text(
        "import faulthandler, os\n"
        "def echo(report, content): return content\n"
        "def crash(report): os.write(2, b'last words\\n'), faulthandler._read_null()\n"
    )
    how = "0xc0000005 .access violation." if sys.platform == "win32" else "signal 11"
    with Child(this_python(), module) as child:
        assert child.call(100, "echo", content=b"\r\n\x1a\n") == b"\r\n\x1a\n"
        with pytest.raises(ChildFailed, match=how):
            child.call(100, "crash")
        assert child.printed().startswith("last words\n")
        with pytest.raises(ChildFailed, match=how):
            child.call(100, "echo", content=bytes(1 << 20))


def test_a_command_takes_over_the_streams_and_the_exit_status():
    inner = "import os, sys; print(sys.argv[1], os.environ['GIVEN']); sys.exit(7)"
    outer = (
        "import os, sys; from lockstep import system\n"
        "system.become([sys.executable, '-c', *sys.argv[1:]], os.environ | {'GIVEN': 'too'})"
    )
    process = python("-c", outer, inner, 'two "words"')
    assert (process.returncode, process.stdout) == (7, 'two "words" too\n')


def test_the_machine_is_described():
    assert 1 <= system.allowed_cores() <= len(system.allowed_processors()) <= os.cpu_count()
    assert system.memory_bytes() > 1 << 28
    assert system.boot_identity()
