"""Starts a program with lockstep in the place of onnxruntime, in whichever language."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from lockstep import system
from lockstep.api import SESSION_LOG_VARIABLE
from lockstep.compat import child_environment
from lockstep.errors import Fail
from lockstep.native import installation
from lockstep.native.library import cached_stand_in

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_USUAL_CAUSE = "A program that has onnxruntime linked statically cannot be redirected."


def launch(words: list[str]) -> NoReturn:
    """This process becomes the program, or on Linux its supervisor.

    `words` start with a command, or else are Python's arguments.
    """
    is_for_python = words[0].startswith("-") or words[0].endswith(".py")
    program = None if is_for_python else shutil.which(words[0])
    command = [program, *words[1:]] if program else [sys.executable, *words]
    environment = child_environment(os.environ)
    if not installation.is_supported():
        system.become(command, environment)
    scratch, cause = tempfile.mkdtemp(prefix="lockstep-"), _USUAL_CAUSE
    try:
        environment["LD_AUDIT"] = _audit_modules(Path(scratch))
    except Fail as error:
        # Most programs in Python have no use for the library.
        if program:
            warning = f"warning: only programs in Python are redirected. {error}"
            print(warning, file=sys.stderr, flush=True)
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
