"""Registers all commands, and runs the one that a command line names."""

from __future__ import annotations

import io
import sys

from lockstep.cli import batch, diagnosing, doctor, engines, execute, quantizing, serve, trtexec
from lockstep.cli.commands import app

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


def dispatch(words: list[str]) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return app(words or ["--help"], prog_name="lockstep", standalone_mode=False) or 0
