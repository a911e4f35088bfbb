"""Shows and clears the cache. Files that lockstep did not put there are left alone."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from lockstep.store import folder as storage


@dataclass(frozen=True)
class CacheContents:
    """What the cache holds. `releases` are those of onnxruntime, which its limit leaves out."""

    folder: str
    entries: int
    entry_bytes: int
    most_bytes: int
    releases: list[str]
    release_bytes: int


def describe_cache() -> CacheContents:
    files, releases = storage.cached_files(), _releases()
    return CacheContents(
        str(storage.cache_folder()),
        sum(path.suffix in (".program", ".engine") for path in files),
        sum(status.st_size for status in files.values()),
        storage.MOST_BYTES,
        [folder.name for folder in releases],
        sum(x.lstat().st_size for folder in releases for x in folder.rglob("*") if x.is_file()),
    )


def clear_cache() -> int:
    """Deletes lockstep's files, and returns their bytes. Open entries last until closed."""
    before = describe_cache()
    for path in storage.cached_files():
        path.unlink(missing_ok=True)
    for folder in _releases():
        shutil.rmtree(folder)
    return before.entry_bytes + before.release_bytes


def _releases() -> list[Path]:
    notes = (storage.cache_folder() / "onnxruntime").glob("*/python.txt")
    return sorted(x.parent for x in notes if re.fullmatch(r"[0-9.]+", x.parent.name))
