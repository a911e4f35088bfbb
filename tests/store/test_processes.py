"""Loading works beside a fork, after the main thread, and for a user without a home."""

import onnx
import pytest
from support.building import PRODUCT
from support.processes import run_script
from support.stored import store
from support.systems import needs_posix

from lockstep import InferenceSession
from lockstep.compiler.rewrite import driver

START = """
import os, signal, sys, threading, time, lockstep
def run(axis=0):
    session = lockstep.InferenceSession(open(sys.argv[1], "rb").read())
    return session.run(None, {"x": [[1] * 32], "axes": [axis]})[0].shape
"""


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "model", "inline")


@needs_posix("fork")
def test_a_child_forked_during_another_threads_compile_can_run_and_compile(path):
    """The first fork comes while the other thread imports the compiler."""
    script = """
stop = threading.Event()
def load():
    while not stop.is_set():
        run()
        sys.modules["lockstep.compiler.codegen.llvm.machine"].compile_object.cache_clear()
(thread := threading.Thread(target=load)).start()
while "onnx" not in sys.modules:
    time.sleep(0.001)
children = []
for pause in (0.01, 0.03, 0.05, 0):
    if not (child := os.fork()):
        signal.alarm(100)
        os._exit(run(1) != (1,))
    children.append(child)
    time.sleep(pause)
stop.set()
print([os.waitpid(child, 0)[1] for child in children])
"""
    process = run_script(START + script, path)
    assert process.stdout == "[0, 0, 0, 0]\n" and "Traceback" not in process.stderr


@needs_posix("password file")
def test_a_thread_that_outlives_the_main_one_compiles_without_a_home(path, tmp_path):
    script = """
import pwd
def unknown(user):
    raise KeyError(user)
pwd.getpwuid = unknown
for name in ("HOME", "LOCKSTEP_CACHE_DIR", "XDG_CACHE_HOME"):
    os.environ.pop(name, None)
os.chdir(os.path.dirname(sys.argv[1]))
def work():
    threading.main_thread().join()
    session, feed = lockstep.InferenceSession(sys.argv[1]), {"x": [[1] * 32], "axes": [0]}
    session.run_async(None, feed, lambda y, _, error: print(y[0].shape, error), None)
threading.Thread(target=work).start()
"""
    process = run_script(START + script, path)
    assert process.stdout.strip() == "(32,)"
    assert process.stderr.count("no home folder") == 1 and "Traceback" not in process.stderr
    assert list(path.parent.iterdir()) == [path]


def test_an_undone_optimization_is_reported_at_each_load(
    tmp_path, monkeypatch, caplog, undoes_an_optimization
):
    onnx.save(PRODUCT, path := tmp_path / "model.onnx")
    with monkeypatch.context() as patch:
        patch.setitem(driver.RULES, "planted", lambda *_: 1 // 0)
        InferenceSession(path)
    InferenceSession(path)
    assert ["'planted' was undone" in text for text in caplog.messages] == [True, True]
