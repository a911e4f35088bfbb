"""`--operators`, which every command that loads a model takes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from lockstep.host.operator_file import FILE_VARIABLE, read_file


def use_operators(context: Context, path: Path | None) -> None:
    """Names the file in the environment, where every model finds it, in child processes too."""
    if path is not None:
        read_file(path)
        os.environ[FILE_VARIABLE] = str(path.absolute())
        context.call_on_close(lambda: os.environ.pop(FILE_VARIABLE, None))


OperatorFile = Annotated[
    Path | None,
    Option(
        "--operators",
        metavar="FILE.py",
        callback=use_operators,
        help="A Python file that adds operators of your own.",
    ),
]
