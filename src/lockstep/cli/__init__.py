"""The `lockstep` command. It parses and prints; `lockstep.tools` does the work."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if _is_plain_exec(words):
            # Importing the other commands and their parser would double a program's warm start.
            from lockstep.native.launching import launch

            launch(words[1:])
        from lockstep.cli.dispatch import dispatch

        return dispatch(words)
    except Exception as error:
        from lockstep.cli.failures import TRACEBACK_VARIABLE, explain
        from lockstep.cli.terminal import complain

        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        message, status = explain(error)
        complain(message)
        return status


def _is_plain_exec(words: list[str]) -> bool:
    """Whether it is `exec` with a program, and with none of its own options, which are long."""
    options = itertools.takewhile(lambda word: word.startswith("-"), words[1:])
    return len(words) > 1 and words[0] == "exec" and not any(x.startswith("--") for x in options)
