"""The `lockstep` command. It parses and prints; `lockstep.tools` does the work."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from lockstep.cli import batch, diagnosing, doctor, engines, execute, quantizing, serve, trtexec
from lockstep.cli.commands import app
from lockstep.cli.failures import TRACEBACK_VARIABLE, explain
from lockstep.cli.terminal import complain

for _command in (diagnosing.compare, diagnosing.bisect, diagnosing.reduce):
    app.command()(_command)
app.command()(quantizing.quantize)
app.command()(engines.build)
app.command()(engines.cache)
app.command(context_settings=trtexec.SETTINGS)(trtexec.trtexec)
app.command()(doctor.doctor)
app.command()(batch.batch)
app.command()(serve.serve)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)
app.command()(execute.native)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return app(words or ["--help"], prog_name="lockstep", standalone_mode=False) or 0
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        message, status = explain(error)
        complain(message)
        return status
