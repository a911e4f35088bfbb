"""Starts a program with lockstep in the place of onnxruntime, in whichever language."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from lockstep import system
from lockstep.api.logs import SESSION_LOG_VARIABLE
from lockstep.compat import child_environment
from lockstep.errors import Fail
from lockstep.native import installation
from lockstep.native.library import cached_stand_in

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_USUAL_CAUSE = "A program that has onnxruntime linked statically cannot be redirected."

_log = logging.getLogger("lockstep")


def launch(command: list[str], *, is_python: bool) -> NoReturn:
    """This process becomes the program, or on Linux its supervisor."""
    environment = child_environment(os.environ)
    if not installation.is_supported():
        system.become(command, environment)
    scratch, cause = tempfile.mkdtemp(prefix="lockstep-"), _USUAL_CAUSE
    try:
        environment["LD_AUDIT"] = _audit_modules(Path(scratch))
    except Fail as error:
        # Most programs in Python have no use for the library.
        if not is_python:
            _log.warning("warning: only programs in Python are redirected. %s", error)
        cause = str(error)
    log = os.path.abspath(environment.get(SESSION_LOG_VARIABLE) or Path(scratch, "sessions"))
    environment[SESSION_LOG_VARIABLE] = log
    complaint = f"lockstep exec: no model ran on lockstep. {cause}"
    line = [sys.executable, "-I", "-S", str(_SUPERVISOR), scratch, log, complaint, *command]
    system.become(line, environment)


def _audit_modules(scratch: Path) -> str:
    redirect = str(cached_stand_in(scratch).redirect)
    if ":" in redirect:
        raise Fail(f"The loader takes no colon in {redirect!r}. Set another LOCKSTEP_CACHE_DIR.")
    others = [x for x in os.environ.get("LD_AUDIT", "").split(":") if x not in ("", redirect)]
    return ":".join([*others, redirect])
