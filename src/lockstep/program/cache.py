"""The disk cache of compiled Programs. Any trouble with it costs a compile, never a run."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import hashlib
import logging
import os
import re
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lockstep.errors import InvalidArgument, NoSuchFile
from lockstep.program.container import Container, ContainerWriter, DamagedFile
from lockstep.program.file import read_program, write_program
from lockstep.program.program import Program
from lockstep.program.storage import cache_folder as cache_folder
from lockstep.program.storage import (
    identity_of,
    recall,
    remember,
    remove_abandoned,
    replacing,
    short_digest,
)
from lockstep.program.target import Options, Target
from lockstep.program.versions import compiler_digest

MOST_BYTES = 16 << 30
# In the place of hints, this stands for the variant that tuning has found.
TUNED: Mapping[str, int] = {"tuned": 1}
_MOST_NOTES = 4096
_MAGIC = b"LOCKSTEP PROGRAM"
_WRITTEN_AT_ONCE_BYTES = 16 << 20
_WRITER = "lockstep-cache"
# The folder may hold a user's files too, which are never touched.
_OWN_NAME = re.compile(r"[0-9a-f]{32}[-.0-9a-z]*\.(program|engine|digest|partial)")

_log = logging.getLogger("lockstep")


def file_digest(path: Path) -> str:
    """Remembered by size, inode and times, so that a large file is not read at every start."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise NoSuchFile(_describe_special(path))
        if len(known := recall(identity_of(status)) or "") == 64:
            return known
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except NoSuchFile:
        raise
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise NoSuchFile(f"Cannot read {str(path)!r}: {reason}. Check the path.") from None
    remember(identity_of(status), digest, max(status.st_mtime, status.st_ctime))
    return digest


def _describe_special(path: Path) -> str:
    if not path.is_dir():
        return f"{str(path)!r} is a pipe or a device. Pass its contents as bytes, or save them."
    models = sorted(str(x.relative_to(path)) for y in ("*", "*/*") for x in path.glob(f"{y}.onnx"))
    advice = f"Choose a model in it: {models[:10]}" if models else "It has no .onnx file"
    return f"{str(path)!r} is a folder. {advice}."


def source_digest(source: Path | bytes) -> str:
    return file_digest(source) if isinstance(source, Path) else hashlib.sha256(source).hexdigest()


def cached_files() -> dict[Path, os.stat_result]:
    """The most recently used come first."""
    found = {}
    with contextlib.suppress(OSError):
        for path in cache_folder().iterdir():
            if _OWN_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda x: -max(x[1].st_atime_ns, x[1].st_mtime_ns)))


def note_use(path: Path) -> None:
    """In the time of access, which many file systems do not keep by themselves."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def evict() -> None:
    """The least recently used entries go first, and the newest always stays."""
    remove_abandoned(cache_folder(), "[0-9a-f]" * 32 + "*")
    kept = notes = 0
    for path, status in cached_files().items():
        if path.suffix == ".digest":
            notes += 1
            is_surplus = notes > _MOST_NOTES
        elif path.suffix == ".partial":
            continue
        else:
            is_surplus = kept > 0 and kept + status.st_size > MOST_BYTES
            kept += status.st_size
        if is_surplus:
            with contextlib.suppress(OSError):
                path.unlink()


def wait_for_writes() -> None:
    """Large entries are written in the background."""
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join()


class CachedVariants:
    """The stored variants of one model, for one target and one set of options."""

    def __init__(self, source: Path | bytes, target: Target, options: Options) -> None:
        wait_for_writes()
        self._folder = cache_folder()
        self._model_folder = source.absolute().parent if isinstance(source, Path) else Path()
        model_digest = source_digest(source)
        self._subject = model_digest, target, compiler_digest()
        self._key = short_digest(self._subject, options)
        # The digest of each file when it was first seen. All variants must come from those.
        self._seen = {source: model_digest} if isinstance(source, Path) else {}
        self._has_warned = False

    def with_options(self, options: Options) -> CachedVariants:
        other = copy.copy(self)
        other._key = short_digest(self._subject, options)
        return other

    def require_unchanged(self) -> None:
        for path, digest in self._seen.items():
            if file_digest(path) != digest:
                raise InvalidArgument(
                    f"{str(path)!r} has changed since it was loaded. Load the model again."
                )

    def _first_digest(self, name: str) -> str:
        """`name` is relative to the model's folder."""
        if (path := self._model_folder / name) not in self._seen:
            self._seen[path] = file_digest(path)
        return self._seen[path]

    def _path(self, hints: Mapping[str, int]) -> Path:
        return self._folder / f"{self._key}-{short_digest(sorted(hints.items()))}.program"

    def find(self, hints: Mapping[str, int]) -> Program | None:
        """With no hints, the variant that loading the model gives."""
        return self._read(self._path(hints))

    def others(self) -> Iterator[Program]:
        stored = set(self._folder.glob(f"{self._key}-*.program"))
        paths = sorted(stored - {self._path({}), self._path(TUNED)})
        return filter(None, map(self._read, paths))

    def store(
        self, program: Program, hints: Mapping[str, int], external_files: Iterable[str]
    ) -> None:
        """Large weights are written beside the first run. The process waits for that to end."""
        names = [os.path.relpath(file, self._model_folder) for file in external_files]
        job = self._path(hints), program, {name: self._first_digest(name) for name in names}
        if program.weights.size < _WRITTEN_AT_ONCE_BYTES:
            self._write(*job)
        else:
            run = contextvars.copy_context().run
            threading.Thread(
                target=run, args=(self._write, *job), name=_WRITER, daemon=False
            ).start()

    def _write(self, path: Path, program: Program, data: Mapping[str, str]) -> None:
        try:
            with replacing(path, is_private=True) as file:
                writer = ContainerWriter(file, _MAGIC)
                writer.finish({"program": write_program(writer, program), "data": data})
            evict()
        except OSError as error:
            if self._has_warned:
                return
            self._has_warned = True
            _log.warning(
                "The compiled model could not be cached in %r (%s), so the next start compiles it "
                "again. Set LOCKSTEP_CACHE_DIR to a folder that can be written.",
                str(self._folder),
                error.strerror,
            )

    def _read(self, path: Path) -> Program | None:
        try:
            container = Container(path, _MAGIC, is_private=True)
            data = container.manifest["data"]
            if any(self._first_digest(name) != data[name] for name in data):
                return None
            program = read_program(container, container.manifest["program"])
        except (OSError, DamagedFile):
            return None
        note_use(path)
        return program
