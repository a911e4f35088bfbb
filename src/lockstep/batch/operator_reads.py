"""Finds the files that a user's operators read, through Python's audit events.

Their data and the modules that they import late decide a job's results as much as the model does.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from lockstep.host import operator_file
from lockstep.host.functions import numpy_operators

# The position of the path among an event's arguments. An import has one only for native code.
_READING_EVENTS = {"open": 0, "ctypes.dlopen": 0, "import": 1}
_WRITING_EVENTS = {"os.rename": 1, "tempfile.mkdtemp": 0}
# O_RDWR is not among them, as `numpy.memmap` reads that way by default.
_WRITING_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

_PACKAGE = os.path.join(Path(__file__).parents[1], "")
_CALLERS_OF_USER_CODE = operator_file.__file__, numpy_operators.__file__


@dataclass(frozen=True)
class Reading:
    """One version of a file. A `name` that `is_beside` the operator file starts at its folder.

    So a copy of that folder is held to the same data.
    """

    name: str
    is_beside: bool
    digest: str | None


class Watcher:
    """Appends to `readings` each version of a file that operators read in this process.

    `folder` is the operator file's. Files that they write themselves, such as logs, are left out.
    """

    def __init__(self, folder: Path) -> None:
        self.readings = collections.deque[Reading]()
        self._folder, self._start = folder, Path.cwd()
        self._prefix, self._installation = os.path.join(folder, ""), _installation()
        self._versions: dict[Path, tuple[int, ...]] = {}
        self._written: set[Path] = set()
        _watchers().add(self)

    def path_of(self, reading: Reading) -> Path:
        return (self._folder if reading.is_beside else self._start) / reading.name

    def is_written(self, path: Path) -> bool:
        return not self._written.isdisjoint([path, *path.parents])

    def is_user_code(self, frame: FrameType | None) -> bool:
        """Whether the innermost frame that is no library's is the user's, or calls their code."""
        while frame is not None:
            file = frame.f_code.co_filename
            if file.startswith(_PACKAGE):
                return file in _CALLERS_OF_USER_CODE
            if file.startswith(self._prefix) and not file.startswith(self._installation):
                return True
            frame = frame.f_back
        return False

    def note_write(self, path: Path) -> None:
        # `tempfile` opens its files under the name of their folder, which may hold data too.
        if not path.is_dir():
            self._written.add(path.absolute())

    def note_read(self, given: Path) -> None:
        path = given.absolute()
        if str(path).startswith(self._installation) or self.is_written(path) or not path.is_file():
            return
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if self._versions.get(path) == version:
            return
        # A relative name stays so, since a job may be resumed from another working folder.
        name = given if Path.cwd() == self._start else path
        if is_beside := name.is_relative_to(self._folder):
            name = name.relative_to(self._folder)
        self.readings.append(Reading(str(name), is_beside, digest_of(path)))
        self._versions[path] = version


def digest_of(path: Path) -> str | None:
    """None if the file cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _installation() -> tuple[str, ...]:
    """The folders of Python's libraries and the kernel's state, which differ between machines."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(x, "") for x in (*libraries, _PACKAGE, "/proc", "/sys"))


@functools.cache
def _watchers() -> weakref.WeakSet[Watcher]:
    """They share one audit hook, as none can be removed."""
    watchers = weakref.WeakSet[Watcher]()
    sys.addaudithook(functools.partial(_hear, watchers))
    return watchers


def _hear(watchers: weakref.WeakSet[Watcher], event: str, arguments: tuple[Any, ...]) -> None:
    if (position := _READING_EVENTS.get(event, _WRITING_EVENTS.get(event))) is None:
        return
    is_write = event in _WRITING_EVENTS or (event == "open" and arguments[2] & _WRITING_FLAGS)
    caller = sys._getframe().f_back
    # An error here would fail the user's own call. A descriptor or None in a path's place is one.
    with contextlib.suppress(OSError, TypeError, ValueError):
        path = Path(os.fsdecode(arguments[position]))
        for watcher in [x for x in watchers if x.is_user_code(caller)]:
            if is_write:
                watcher.note_write(path)
            else:
                watcher.note_read(_source_of(path))


def _source_of(path: Path) -> Path:
    """An import opens only a module's cached bytecode, if that is up to date."""
    if path.suffix == ".pyc":
        with contextlib.suppress(ValueError):
            return Path(importlib.util.source_from_cache(str(path)))
    return path
