"""`lockstep exec` and `lockstep native`, with hosts that need no header of onnxruntime's."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support.models import parse, random
from support.processes import python

from lockstep.cli import main
from lockstep.native import installation
from lockstep.native.library import build_probe, cached_stand_in
from lockstep.tools.doctor.environment import Environment, Processor
from lockstep.tools.doctor.findings import diagnose
from lockstep.tools.doctor.native_probing import probe_native

pytestmark = pytest.mark.skipif(
    not installation.is_supported() or installation.find_compiler() is None,
    reason="needs Linux and a C compiler",
)

EXEC = ("-m", "lockstep", "exec")
COMPLAINT = "no model ran on lockstep"

# Prints the error of loading a model through a library at a path where there is none.
LOAD = """
import ctypes, signal, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_void_p as pointer
library = ctypes.CDLL("/nowhere/libonnxruntime.so.1.20.0")
library.OrtGetApiBase.restype = POINTER(CFUNCTYPE(POINTER(pointer), ctypes.c_int))
api, env, session = library.OrtGetApiBase()[0](20), pointer(), pointer()
CFUNCTYPE(pointer, ctypes.c_int, c_char_p, pointer)(api[3])(2, b"", byref(env))
create = CFUNCTYPE(pointer, pointer, c_char_p, pointer, pointer)(api[7])
status = create(env, sys.argv[1].encode(), None, byref(session))
print(CFUNCTYPE(c_char_p, pointer)(api[2])(status).decode())
"""

ABORT_ON_IMPORT = """
import os, sys
class Finder:
    def find_spec(name, *rest):
        if name == {!r}:
            os.abort()
sys.meta_path.insert(0, Finder)
"""


@pytest.fixture
def model(tmp_path):
    onnx.save(parse("(float[2] x) => (float y) { y = Relu(x) }"), path := tmp_path / "relu.onnx")
    return path


def test_a_library_opened_by_its_path_is_redirected(model, tmp_path):
    log = tmp_path / "log"
    variables = {"LOCKSTEP_SESSION_LOG": str(log), "LOCKSTEP_PRECISION": "bf16"}
    process = python(*EXEC, "-c", LOAD, model, LOCKSTEP_DEVICE="cpu", **variables)
    assert (process.returncode, process.stdout) == (0, "\n") and COMPLAINT not in process.stderr
    assert json.loads(log.read_text()) == {
        "model": str(model),
        "device": "cpu",
        "precision": "bf16",
    }


def test_a_wrong_device_is_an_error_of_the_load(model):
    process = python(*EXEC, "-c", LOAD, model, LOCKSTEP_DEVICE="gpu")
    assert "LOCKSTEP_DEVICE must be cpu, cuda or cuda:N, not 'gpu'" in process.stdout
    assert COMPLAINT in process.stderr


@pytest.mark.parametrize("module", ["lockstep.compiler.pipeline", "child.serving"])
def test_a_crash_of_the_compiler_is_a_status(module, tmp_path):
    """In the second case the child is gone while the model is still being sent to it."""
    large = parse("(float[2] x) => (float y) { y = Mul(x, w) }", w=random(100_000, 2))
    onnx.save(large, model := tmp_path / "large.onnx")
    (tmp_path / "sitecustomize.py").write_text(ABORT_ON_IMPORT.format(module))
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    process = python(*EXEC, "-c", LOAD, model, PYTHONPATH=search_path)
    assert process.returncode == 0 and "ends with signal 6" in process.stdout, process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_signals_reach_the_program_and_its_end_shows(number):
    paths = [str(Path(installation.__file__).parents[2]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, *EXEC, "sh", "-c", "echo ready; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.communicate(timeout=30)[0] == b"" and process.returncode == -number


def test_a_program_starts_with_no_signal_ignored_or_blocked_for_it():
    process = python(*EXEC, "grep", "^Sig[BI]", "/proc/self/status")
    masks = [int(line.split()[1], 16) for line in process.stdout.splitlines()]
    assert masks[0] == 0 and not masks[1] >> signal.SIGPIPE - 1 & 1


def test_the_launcher_imports_neither_the_engine_nor_the_other_commands():
    process = python("-X", "importtime", *EXEC, "true")
    imported = {line.rpartition(" ")[2] for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "lockstep.native.launching" in imported
    assert not {"numpy", "llvmlite", "typer"} & imported


@pytest.mark.parametrize(
    ("words", "printed"),
    [("--help", "PROGRAM"), ("-- echo --help!", "--help!"), ("echo a --help", "a --help")],
)
def test_only_options_before_the_program_are_the_launchers(words, printed):
    process = python(*EXEC, *words.split())
    assert process.returncode == 0 and printed in process.stdout


def test_without_a_working_compiler_the_program_runs_after_a_warning():
    process = python(*EXEC, "echo", "ran", CC="false")
    assert (process.returncode, process.stdout) == (0, "ran\n")
    assert "only programs in Python are redirected" in process.stderr


def test_a_written_library_starts_whatever_the_environment(tmp_path, capsys):
    folder = tmp_path / 'it\'s "100%s" größer\\'
    assert main(["native", "--output", str(folder)]) == 0
    environment = {"PYTHONHOME": "/nowhere", "LD_AUDIT": str(folder / "lockstep-redirect.so")}
    assert environment["LD_AUDIT"] in capsys.readouterr().out
    probe = build_probe(tmp_path)
    process = subprocess.run([probe, "libonnxruntime.so"], env=environment, capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")


def test_the_library_is_built_once(tmp_path, monkeypatch):
    first = cached_stand_in(tmp_path)
    monkeypatch.setattr(installation, "find_compiler", lambda: None)
    assert cached_stand_in(tmp_path) == first and tmp_path not in first.library.parents


def test_the_doctor_names_what_is_missing(monkeypatch, tmp_path, capsys):
    def advice():
        processor = Processor("any", [], ["avx2"], 1)
        found = diagnose(Environment(processor, native=probe_native(60)))
        return {x.code: x.fix for x in found if x.code != "no-gpu"}

    assert not advice()
    monkeypatch.setattr(installation, "libpython", lambda: tmp_path / "libpython.so")
    monkeypatch.setattr(installation, "find_compiler", lambda: None)
    fixes = advice()
    assert "[native]" in fixes["compiler-missing"] and "libpython3" in fixes["libpython-missing"]
    assert main(["native", "--output", str(tmp_path)]) and "libpython3" in capsys.readouterr().err
