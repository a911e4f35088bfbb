"""Installs releases of onnxruntime into the cache, each with a Python and a NumPy that suit it."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lockstep.children.process import Python
from lockstep.errors import InvalidArgument
from lockstep.store.folder import cache_folder

RELEASE = r"[0-9]+\.[0-9]+\.[0-9]+"
_FIRST_FOR_NUMPY_2 = (1, 19)
_OLDEST_PYTHON = 7
_MOST_PIP_SECONDS = 900
# The file in a release's folder that names its interpreter.
_INTERPRETER = "python.txt"

_log = logging.getLogger("lockstep")


def numbers_of(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version or "")))


def python_for(release: str) -> Python:
    folder = cache_folder() / "onnxruntime" / release
    note = folder / _INTERPRETER
    if not note.is_file() or not Path(note.read_text("utf-8")).is_file():
        _install(release, folder)
    return Python([note.read_text("utf-8"), "-I", "-S"], [str(folder)])


def releases_between(span: str) -> list[str]:
    """The releases in a span that pip offers for a Python on this machine, the oldest first."""
    ends = re.fullmatch(rf"({RELEASE})\.\.({RELEASE})", span)
    if ends is None or numbers_of(ends[1]) >= numbers_of(ends[2]):
        raise InvalidArgument(f"Write the releases as OLD..NEW, like 1.16.3..1.32.0, not {span!r}.")
    known: set[str] = set()
    for version, _ in _pythons():
        known |= _offered(version)
        if known.issuperset(ends.groups()):
            low, high = map(numbers_of, ends.groups())
            return sorted((x for x in known if low <= numbers_of(x) <= high), key=numbers_of)
    raise _not_offered(next(x for x in ends.groups() if x not in known))


def _install(release: str, folder: Path) -> None:
    suitable = next(((x, path) for x, path in _pythons() if release in _offered(x)), None)
    if suitable is None:
        raise _not_offered(release)
    version, interpreter = suitable
    numpy = "numpy" if numbers_of(release) >= _FIRST_FOR_NUMPY_2 else "numpy<2"
    wanted = [f"onnxruntime=={release}", numpy]
    _log.warning("Installing %s for Python %s into %s.", " and ".join(wanted), version, folder)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, release)
        pip = _pip(version, "install", "--no-deps", "--no-compile", f"--target={partial}", *wanted)
        if pip.returncode:
            reason = pip.stderr.strip().rpartition("\n")[2]
            raise InvalidArgument(f"pip cannot install onnxruntime {release}: {reason}")
        (partial / _INTERPRETER).write_text(interpreter, "utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)


def _not_offered(release: str) -> InvalidArgument:
    versions = ", ".join(version for version, _ in _pythons())
    return InvalidArgument(
        f"pip finds no onnxruntime {release} for the Pythons on this machine ({versions}). Check "
        "the number and the network, or install a Python of that release's time, as with "
        "`uv python install 3.8` or `pyenv install 3.8`."
    )


def _offered(python_version: str) -> set[str]:
    listing = _pip(python_version, "index", "versions", "onnxruntime").stdout
    line = re.search("^Available versions:(.*)$", listing, re.MULTILINE)
    return {
        x for x in (line[1] if line else "").replace(",", " ").split() if re.fullmatch(RELEASE, x)
    }


def _pip(python_version: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs pip on wheels alone, so nothing is built, and any pip can fetch them for any Python."""
    own = importlib.util.find_spec("pip") is not None
    pip = [sys.executable, "-P", "-m", "pip"] if own else [shutil.which("pip3") or "pip"]
    options = ["--only-binary=:all:", f"--python-version={python_version}", "--no-input"]
    try:
        return subprocess.run(
            [*pip, *arguments, *options], capture_output=True, text=True, timeout=_MOST_PIP_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InvalidArgument(f"Releases are fetched with pip, which failed: {error}") from error


def _pythons() -> Iterator[tuple[str, str]]:
    """Versions and paths: this Python, then those on the PATH and of pyenv and uv, newest first."""
    yield f"3.{sys.version_info.minor}", os.path.realpath(sys.executable)
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python")).expanduser()
    # A shim stands for whichever Python the current folder selects.
    on_path = [Path(x) for x in os.get_exec_path() if os.path.isabs(x) and Path(x).name != "shims"]
    found: dict[int, str] = {}
    for folder in (*on_path, *pyenv.glob("3*/bin"), *uv.glob("cpython*/bin")):
        for path in folder.glob("python3.*"):
            if (minor := path.suffix[1:]).isdecimal() and os.access(path, os.X_OK):
                found.setdefault(int(minor), str(path))
    for number in sorted(found, reverse=True):
        if _OLDEST_PYTHON <= number != sys.version_info.minor:
            yield f"3.{number}", found[number]
