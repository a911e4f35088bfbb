"""Linked code and device memory, in processes where they are hard to keep."""

import sys

import pytest
from support.mock_driver import use_driver
from support.processes import run_script
from support.sessions import LAYERS

from lockstep.runtime.cuda.card import Card
from lockstep.runtime.cuda.memory import Budget, BufferPool


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux places mappings")
def test_code_links_when_free_pages_lie_gigabytes_apart(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(LAYERS)
    script = """
        import ctypes, mmap, sys, numpy, lockstep
        feed = {"x": numpy.ones((2, 64), numpy.float32)}
        first = lockstep.InferenceSession(sys.argv[1])
        expected = first.run(None, feed)

        libc, word, page, gap = ctypes.CDLL(None), ctypes.c_long, mmap.PAGESIZE, 3 << 30
        libc.mmap.restype = word

        def reserve(nbytes):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            return libc.mmap(word(0), word(nbytes), 0, flags, -1, word(0))

        start = reserve(64 * gap)
        while reserve(page) > start:
            pass
        for number in range(1, 64):
            libc.munmap(word(start + number * gap), word(page))
        actual = lockstep.InferenceSession(sys.argv[1]).run(None, feed)
        print(numpy.array_equal(actual, expected))
    """
    assert run_script(script, path).stdout == "True\n"


def test_the_end_of_a_lease_runs_no_python_that_could_swallow_ctrl_c(monkeypatch, tmp_path):
    use_driver(monkeypatch, tmp_path)
    (card := Card(0)).enter()
    pool = BufferPool(Budget(card, None), lambda: None)
    kept, dropped, events = pool.lease(100), pool.lease(100), []
    address = dropped.address
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del dropped
    sys.setprofile(None)
    assert "call" not in events
    assert pool.lease(100).address == address != kept.address


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unloaded_code_leaves_nothing_behind(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(LAYERS)
    script = """
        import mmap, sys, lockstep
        from lockstep.runtime.native import Library
        program = lockstep.InferenceSession(sys.argv[1])._runner.variants.recent[0].program

        def resident_after(count):
            for _ in range(count):
                Library(program.objects, program.host_functions())
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

        before = resident_after(100)
        print(resident_after(400) - before)
    """
    assert int(run_script(script, path).stdout) < 1 << 20
