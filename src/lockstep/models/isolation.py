"""Calls a function that compiles in a process of its own, since LLVM may abort the process."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep.children.process import Child, ChildFailed, this_python
from lockstep.errors import CompilerError, LockstepError
from lockstep.program.target import Progress
from lockstep.system import without_sigpipe

if TYPE_CHECKING:
    from lockstep.children.serving import Report

Result = TypeVar("Result")

_log = logging.getLogger("lockstep")


def call_isolated(function: Callable[[Progress], Result], progress: Progress | None) -> Result:
    """Calls a pickled function in a child. Its progress, log and exceptions arrive here."""
    work = None

    def listen(report: dict[str, Any]) -> None:
        nonlocal work
        work = report.get("work", work)
        if "progress" in report and progress is not None:
            progress(*report["progress"])
        if "log" in report:
            _log.log(report["level"], "%s", report["log"])

    try:
        with without_sigpipe(), Child(this_python(_variables()), __file__, listen) as child:
            outcome: Result = pickle.loads(child.call(None, "run", job=pickle.dumps(function)))
    except ChildFailed as failure:
        when = f"while compiling {work}" if work else "while no kernel was being compiled"
        is_killed = "signal 9 " in str(failure)
        advice = "The system may have run out of memory" if is_killed else "Please report this"
        raise CompilerError(f"The build failed {when}: {failure}. {advice}.") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _variables() -> dict[str, str]:
    """The child's environment, without the variables that an embedded Python ignores."""
    is_heeded = not sys.flags.ignore_environment
    return {name: x for name, x in os.environ.items() if is_heeded or not name.startswith("PYTHON")}


def run(report: Report, job: bytes) -> bytes:
    """The child's side."""
    from lockstep.compiler.codegen.toolchain import witness

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            report({"level": record.levelno, "log": record.getMessage()})

    _log.addHandler(Forwarder())
    _log.setLevel(logging.DEBUG)
    witness.set(lambda work: report({"work": work}))
    try:
        return pickle.dumps(pickle.loads(job)(lambda *counts: report({"progress": counts})))
    except Exception as error:
        if not isinstance(error, LockstepError | OSError | MemoryError):
            error = CompilerError(f"The build failed with {error!r}. Please report this.")
        error.add_note(traceback.format_exc())
        return pickle.dumps(error)
