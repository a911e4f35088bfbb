"""Checks the file that a command is to write, before the work rather than after it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lockstep.errors import InvalidArgument
from lockstep.store.source import Source
from lockstep.tools.inputs.reading import is_test_input


def writable(output: Path, model: Path, inputs: Iterable[object] = ()) -> Path:
    """The real path of an output, which can be replaced, and is none of the command's inputs."""
    real = Path(os.path.realpath(output))
    spare(output, model, inputs)
    if real.exists() and not real.is_file():
        problem = "is not a regular file"
    elif not real.parent.is_dir():
        problem = "is in a folder that does not exist"
    elif not os.access(real.parent, os.W_OK):
        problem = "is in a folder that cannot be written"
    else:
        return real
    raise InvalidArgument(f"The output {str(output)!r} {problem}. Choose another path.")


def spare(output: Path | None, model: Path, inputs: Iterable[object] = ()) -> None:
    """Refuses an output that is the model, its data, or a file in those `inputs` that are paths."""
    if output is None or not output.is_file():
        return
    if model.exists() and output.samefile(model):
        raise InvalidArgument(
            f"The output {str(output)!r} is the model itself. Choose another path."
        )
    paths = [x for x in inputs if isinstance(x, Path)]
    files = [file for x in paths for file in _files_read(x)]
    for file in (*files, *_data_files(model)):
        if file.exists() and output.samefile(file):
            raise InvalidArgument(
                f"Writing {str(output)!r} would overwrite the input {str(file)!r}. Choose another "
                "path."
            )


def _files_read(path: Path) -> list[Path]:
    """Other files may lie beside ONNX's test data, such as the output of the last run."""
    if not path.is_dir():
        return [path]
    files = [*path.iterdir(), *path.glob("test_data_set*/*")]
    return [x for x in files if is_test_input(x.name)] or files


def _data_files(model: Path) -> Iterator[Path]:
    if (source := Source(model)).engine is None:
        if not source.recall_data():
            from lockstep.compiler.frontend.load import load_model

            load_model(source)
        yield from map(Path, map(source.place_of, source.data_locations))
