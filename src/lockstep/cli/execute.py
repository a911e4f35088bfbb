"""The commands `exec` and `native`, which put lockstep in the place of onnxruntime."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lockstep.cli.operators import OperatorFile
from lockstep.cli.terminal import say
from lockstep.errors import Fail

# Everything after the program's name belongs to the program.
SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}
_HELP = "A script, -m MODULE or a command, followed by its own arguments."


def execute(
    words: Annotated[list[str], Argument(metavar="PROGRAM", help=_HELP)],
    operators: OperatorFile = None,
) -> None:
    """Run any program with lockstep in the place of onnxruntime."""
    from lockstep.native.launching import launch

    launch(words)


def native(
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
) -> None:
    """Write a libonnxruntime.so that runs on this lockstep."""
    from lockstep.native import installation
    from lockstep.native.library import write_stand_in

    if installation.is_supported() and not (libpython := installation.libpython()).exists():
        raise Fail(f"The library needs {str(libpython)!r}. {installation.LIBPYTHON_ADVICE}")
    stand_in = write_stand_in(output)
    say(
        f"Wrote {stand_in.library}, which uses {sys.executable}.",
        f"Put it in the place of onnxruntime's, or set LD_AUDIT={stand_in.redirect}",
    )
