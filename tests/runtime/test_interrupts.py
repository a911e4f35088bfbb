"""Ctrl-C or an alarm may strike at any line of a run. The runs after it must be right."""

import contextlib
import functools
import gc
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from support import mock_driver
from support.engines import skip_unless_present
from support.mock_driver import PASCAL, use_driver
from support.models import parse, random
from support.sessions import PROVIDERS, session_on

import lockstep
from lockstep import OrtValue

PACKAGE = str(Path(lockstep.__file__).parent)
TABLE = random(4, 8)
HEAD = "g = Gather(table, i)  a = CumSum(g, one)  b = CumSum(a, one)"
BODIES = {
    "replayed": """c = If(flag) <then_branch = first() => (float r) { r = Neg(b) },
        else_branch = second() => (float s) { s = Abs(b) }>""",
    "stepped": """n = Loop(three, , b) <body = step (int64 k, bool go, float[N, 8] v)
        => (bool on, float w) { w = Neg(v)  on = Identity(go) }>
        list = SequenceConstruct(n)  c = ConcatFromSequence<axis = 0>(list)""",
}


@pytest.fixture(autouse=True)
def finalizers_may_be_interrupted(monkeypatch):
    """Python only prints an exception that strikes in one, and pytest would keep its frames."""
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)


def model_of(kind):
    body = f"{HEAD}  {BODIES[kind]}  y = CumSum(c, one)"
    graph = f"(int64[N] i, bool flag) => (float y) {{ {body} }}"
    return parse(graph, table=TABLE, one=np.array(1), three=np.array(3))


class Caller:
    """Runs with new indices each time, through `run` or through a binding on `place`."""

    def __init__(self, session, place):
        self._session, self._place, self._rows = session, place, None
        self._binding, self._seeds = session.io_binding(), itertools.count()

    def call(self, rows):
        """A function that runs, and one that tells whether its result is right."""
        indices = (np.arange(rows) + next(self._seeds)) % len(TABLE)
        expected = -TABLE[indices].cumsum(1).cumsum(1).cumsum(1)
        is_close = functools.partial(np.allclose, expected, atol=1e-4)
        if self._place is None:
            feed = {"i": indices, "flag": np.array(True)}
            return lambda: self._session.run(None, feed), lambda outputs: is_close(outputs[0])
        binding = self._binding
        if rows != self._rows:
            self._rows, self._value = rows, OrtValue.ortvalue_from_numpy(indices, self._place)
            binding.bind_ortvalue_input("i", self._value)
            binding.bind_cpu_input("flag", np.array(True))
            binding.bind_output("y", self._place)
        self._value.update_inplace(indices)
        run = functools.partial(self._session.run_with_iobinding, binding)
        return run, lambda _: is_close(binding.copy_outputs_to_cpu()[0])


def is_part_of_the_run(frame):
    """The emulated driver uses lockstep too, where a real one runs no Python."""
    if not frame.f_code.co_filename.startswith(PACKAGE):
        return False
    while frame.f_code.co_filename not in (__file__, mock_driver.__file__):
        frame = frame.f_back
    return frame.f_code.co_filename == __file__


@contextlib.contextmanager
def at_each_line(action):
    def trace(frame, event, argument):
        if event == "call" and not is_part_of_the_run(frame):
            return None
        if event == "line":
            action((frame.f_code.co_filename, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def after_each_interrupt(session, place, sizes):
    """Yields a line and a caller whose last run, of the last of `sizes`, was stopped there."""

    def run_last_with(action):
        session._choice.device.idle.clear()
        caller = Caller(session, place)
        for rows in sizes[:-1]:
            caller.call(rows)[0]()
        run, _ = caller.call(sizes[-1])
        with contextlib.suppress(KeyboardInterrupt), at_each_line(action):
            run()
        return caller

    def interrupt(wanted, line):
        if line == wanted:
            raise KeyboardInterrupt

    lines = []
    run_last_with(lines.append)
    assert len(set(lines)) > 30
    for line in dict.fromkeys(lines):
        yield line, run_last_with(functools.partial(interrupt, line))


@pytest.mark.parametrize("place", PROVIDERS)
@pytest.mark.parametrize("is_bound", [False, True], ids=["run", "bound"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("replayed", [2]),
        ("replayed", [2, 40]),
        ("replayed", [40, 40]),
        ("replayed", [2, 2, 2]),
        ("stepped", [2, 40]),
    ],
    ids=["first", "growing", "recording", "replaying", "stepping"],
)
def test_runs_after_an_interrupt_at_any_line_are_right(place, is_bound, kind, sizes):
    skip_unless_present(place)
    session = session_on(place, model_of(kind))
    for line, caller in after_each_interrupt(session, place if is_bound else None, sizes):
        for rows in (sizes[-1], sizes[-1], 3):
            run, is_right = caller.call(rows)
            assert is_right(run()), line


def test_an_interrupt_leaves_the_callers_context_and_no_memory_behind(monkeypatch, tmp_path):
    driver = use_driver(monkeypatch, tmp_path, cards=[PASCAL, PASCAL])
    model = parse("(int64[N] i, bool flag) => (int64 y) { y = CumSum(i, zero) }", zero=np.array(0))
    driver.thread.gpu = 1
    session = session_on("cuda", model)
    for line, _ in after_each_interrupt(session, None, [2, 400]):
        assert driver.thread.gpu == 1, line
    gc.collect()
    # Only an interrupt in the few lines that allocate or free a block loses that block.
    assert len(driver.allocated) < 20
