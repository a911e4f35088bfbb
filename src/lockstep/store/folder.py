"""The cache's folder: atomic writes, eviction, and notes that spare reading a file twice."""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lockstep import system
from lockstep.errors import NoSuchFile

MOST_BYTES = 16 << 30
_MOST_NOTES = 4096
# The folder may hold a user's files too, which are never touched.
_OWN_NAME = re.compile(r"[0-9a-f]{32}[-.0-9a-z]*\.(program|model|engine|so|digest|partial)")
# A file this young could change again without its times showing it.
_SETTLING_SECONDS = 2
# A partial file that has not grown for so long was left by a process that was killed.
_ABANDONED_SECONDS = 3600


def cache_folder() -> Path:
    """The cache's folder. Raises an OSError if there is none."""
    if chosen := os.environ.get("LOCKSTEP_CACHE_DIR"):
        folder = Path(os.path.expanduser(chosen))
    else:
        import platformdirs

        try:
            folder = platformdirs.user_cache_path("lockstep")
        except RuntimeError:
            folder = Path("~")
    if str(folder).startswith("~"):
        raise NoSuchFile("There is no home folder for the cache. Set LOCKSTEP_CACHE_DIR.")
    return folder


def is_cache_off() -> bool:
    return os.environ.get("LOCKSTEP_NO_CACHE", "") not in ("", "0")


def usable_folder() -> Path:
    """The cache's folder for a load. Raises an OSError if the cache is switched off, too."""
    if is_cache_off():
        raise NoSuchFile("The cache is switched off.")
    return cache_folder()


def short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def replacing(path: Path, *, is_private: bool) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete."""
    if is_private:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    stem = path.name[:48]
    remove_abandoned(path.parent, glob.escape(stem))
    partial = path.with_name(f"{stem}.{os.urandom(8).hex()}.partial")
    opener = (lambda *_: system.create_private(partial)) if is_private else None
    try:
        with open(partial, "xb", opener=opener) as file:
            if is_private and not system.is_trusted(file.fileno()):
                raise PermissionError(errno.EPERM, "its file system cannot keep other users out")
            yield file
            if not is_private:
                # A power cut must not cost the old file too. What is in the cache can be made anew.
                file.flush()
                os.fsync(file.fileno())
        system.replace_file(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def remove_abandoned(folder: Path, pattern: str) -> None:
    """Deletes what killed processes left of the files whose names were to match `pattern`."""
    for path in folder.glob(f"{pattern}.{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def is_settled(changed: float) -> bool:
    """Whether a file that last changed at this time would show any further change in its times."""
    return time.time() - changed > _SETTLING_SECONDS


def recall(subject: object) -> str | None:
    with contextlib.suppress(OSError, UnicodeError), _note_on(subject).open("rb") as file:
        if system.is_trusted(file.fileno()):
            return file.read().decode()
    return None


def remember(subject: object, text: str) -> None:
    with contextlib.suppress(OSError), replacing(_note_on(subject), is_private=True) as file:
        file.write(text.encode())


def _note_on(subject: object) -> Path:
    return usable_folder() / f"{short_digest(subject)}.digest"


def cached_files() -> dict[Path, os.stat_result]:
    """The cache's own files, the most recently used first."""
    found = {}
    with contextlib.suppress(OSError):
        for path in cache_folder().iterdir():
            if _OWN_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda x: -max(x[1].st_atime_ns, x[1].st_mtime_ns)))


def note_use(path: Path) -> None:
    """Sets a file's time of access, which many file systems do not keep by themselves."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def evict(newest: Path) -> None:
    """Trims the cache, the least recently used entries first. Those of `newest`'s model stay."""
    remove_abandoned(newest.parent, "[0-9a-f]" * 32 + "*")
    kept = notes = 0
    for path, status in cached_files().items():
        if path.suffix == ".digest":
            notes += 1
            is_surplus = notes > _MOST_NOTES
        elif path.suffix == ".partial":
            continue
        else:
            kept += status.st_size
            is_surplus = kept > MOST_BYTES and path.name[:32] != newest.name[:32]
        if is_surplus:
            with contextlib.suppress(OSError):
                path.unlink()
