"""A second copy of a large model's files, from which later variants are compiled.

In memory it would double what a session takes. So it lies in the cache, is written once, and is
held open, which outlasts deleting or replacing it.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from lockstep.store.folder import (
    evict,
    note_use,
    recall,
    remember,
    replacing,
    usable_folder,
)
from lockstep.store.reading import Extent, File, FileChanged

# Sessions of one model share a descriptor.
_open: weakref.WeakValueDictionary[object, File] = weakref.WeakValueDictionary()


def copy_of(extents: Sequence[Extent], name: str) -> list[Extent]:
    """The same bytes in a file named for them. Raises an OSError if no folder can take one."""
    try:
        file = _cached(extents, usable_folder() / f"{name}.model")
    except OSError:
        import tempfile

        with tempfile.NamedTemporaryFile(prefix="lockstep-") as temporary:
            _write(extents, temporary)
            file = File(Path(temporary.name))
    file = _open.setdefault(_subject(file), file)
    return [Extent(file, at, x.size, x.digest) for x, at in _placed(extents)]


def _cached(extents: Sequence[Extent], path: Path) -> File:
    with contextlib.suppress(OSError, FileChanged):
        note_use(path)
        if _holds(file := File(path), extents):
            return file
    with replacing(path, is_private=True) as partial:
        _write(extents, partial)
        file = File(Path(partial.name))
    remember(_subject(file), "whole")
    evict(path)
    return file


def _holds(file: File, extents: Sequence[Extent]) -> bool:
    if not file.is_trusted():
        return False
    if recall(_subject(file)) != "whole":
        if any(Extent(file, at, x.size).digest != x.digest for x, at in _placed(extents)):
            return False
        remember(_subject(file), "whole")
    return True


def _subject(file: File) -> object:
    """What identifies a copy: all but its time of change, which noting a use moves too."""
    return file.identity[:-1]


def _write(extents: Sequence[Extent], file: IO[bytes]) -> None:
    for extent, offset in _placed(extents):
        extent.copy_to(file.fileno(), offset)


def _placed(extents: Sequence[Extent]) -> list[tuple[Extent, int]]:
    offsets = itertools.accumulate((x.size for x in extents), initial=0)
    return list(zip(extents, offsets, strict=False))
