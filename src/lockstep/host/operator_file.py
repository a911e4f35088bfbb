"""The Python file of a user's operators, with the modules that it imports from beside it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import NoSuchFile, OperatorError
from lockstep.host.definitions import (
    USER_ERRORS,
    LiveDefinition,
    Operators,
    describe_error,
    make_live,
)
from lockstep.text import harmless

# Names the file. Child processes and workers inherit it.
FILE_VARIABLE = "LOCKSTEP_OPERATORS"

# Undoes what the last file that ran has added to Python's search path and modules.
_imports = contextlib.ExitStack()


@dataclass(frozen=True)
class OperatorFile:
    """What running the file gave. `digest` is of its text, and of that of its own modules."""

    operators: Operators
    digest: str


def file_in_effect() -> OperatorFile | None:
    name = os.environ.get(FILE_VARIABLE)
    return read_file(Path(name)) if name else None


def definitions_in_effect(added: Operators | None) -> dict[tuple[str, str], LiveDefinition]:
    """The definitions in the file that `FILE_VARIABLE` names, and those that were `added`."""
    definitions = file.operators.definitions if (file := file_in_effect()) else {}
    definitions = definitions | (added.definitions if added else {})
    return {key: make_live(definition) for key, definition in definitions.items()}


def read_file(path: Path) -> OperatorFile:
    try:
        return _run_file(path.absolute(), path.read_bytes())
    except OSError as error:
        raise NoSuchFile(f"Cannot read the operators in {str(path)!r}: {error.strerror}.") from None


def forget_file() -> None:
    """Has the next model run the file again, whose modules or data may have changed."""
    _run_file.cache_clear()


@functools.lru_cache(maxsize=1)
def _run_file(path: Path, content: bytes) -> OperatorFile:
    """It runs again only once its `content` has changed."""
    _imports.close()
    # At the end, no file of the user's can hide a library.
    sys.path.append(str(path.parent))
    _imports.callback(_stop_searching, str(path.parent))
    importlib.invalidate_caches()
    before = set(sys.modules)
    _imports.callback(_forget_modules, path.parent, before)
    operators = _registered_by(path)
    sources = [_source_in(path.parent, x) for x in sorted(sys.modules.keys() - before)]
    texts = [content, *(source.read_bytes() for source in sources if source)]
    return OperatorFile(operators, hashlib.sha256(b"\0".join(texts)).hexdigest())


def _forget_modules(folder: Path, before: set[str]) -> None:
    """Also those that a function has imported since, and packages without an `__init__.py`."""
    added = sys.modules.keys() - before
    own = {x for x in added if _source_in(folder, x)}
    packages = {x for x in added if any(name.startswith(f"{x}.") for name in own)}
    for name in own | packages:
        del sys.modules[name]


def _stop_searching(folder: str) -> None:
    if folder in sys.path:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def _registered_by(path: Path) -> Operators:
    operators = Operators()
    try:
        # A command's own output may be JSON.
        with contextlib.redirect_stdout(sys.stderr):
            if (register := runpy.run_path(str(path)).get("register")) is not None:
                register(operators)
    except USER_ERRORS as error:
        problem = harmless(describe_error(error))
        raise OperatorError(f"{str(path)!r} raised {problem}. Correct that file.") from error
    if not operators.definitions:
        raise OperatorError(
            f"{str(path)!r} adds no operator. It needs a function `register(options)` that calls "
            "`options.add_operator` or `options.add_numpy_operator`."
        )
    return operators


def _source_in(folder: Path, module: str) -> Path | None:
    """A module's Python file, if it was imported from this folder."""
    file = Path(getattr(sys.modules[module], "__file__", None) or "").absolute()
    stem = folder.joinpath(*module.split("."))
    is_own = file in (stem.with_suffix(".py"), stem / "__init__.py")
    return file if is_own and not module.startswith("lockstep.") else None
