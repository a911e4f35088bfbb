"""The layout that engines and cache entries share: a header, sections, and a JSON manifest.

Engines of format 1 have this layout, so it cannot change. Every byte is under a checksum.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import time
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lockstep.dtypes import Array
from lockstep.program.memory import aligned_bytes
from lockstep.program.storage import identity_of, is_trusted, recall, remember
from lockstep.threads import Threads

MAGIC_BYTES = 16
_ALIGNMENT = 256
# The magic, and the manifest's offset, length and CRC-32. Zeros follow, up to the first section.
_HEADER = struct.Struct(f"<{MAGIC_BYTES}sQQI")
# A section has a CRC-32 for each piece of this size, so that threads can share the work.
_PIECE_BYTES = 16 << 20
_MOST_THREADS = 8
# Checking so much takes a few milliseconds.
_SMALL_BYTES = 4 << 20


class DamagedFile(Exception):
    """The file is cut off, changed, or of another kind. The message says which."""


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _checksums(content: Array) -> list[int]:
    pieces = [content[at : at + _PIECE_BYTES].data for at in range(0, content.size, _PIECE_BYTES)]
    if len(pieces) <= 1:
        return list(map(zlib.crc32, pieces))
    return list(Threads(_MOST_THREADS, "lockstep-checksums").map(zlib.crc32, pieces))


class ContainerWriter:
    def __init__(self, file: BinaryIO, magic: bytes) -> None:
        self._file, self._magic = file, magic
        self._sections: list[dict[str, Any]] = []
        self._contents: list[Array] = []
        file.write(bytes(_ALIGNMENT))

    def add(self, content: bytes | Array) -> int:
        """The section's number. Equal contents are stored once."""
        raw = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content
        checksums = _checksums(raw)
        for number, section in enumerate(self._sections):
            if section["crc32"] == checksums and np.array_equal(self._contents[number], raw):
                return number
        self._sections.append({"offset": self._file.tell(), "size": raw.size, "crc32": checksums})
        self._contents.append(raw)
        self._file.write(raw.data)
        self._file.write(bytes(-raw.size % _ALIGNMENT))
        return len(self._sections) - 1

    def finish(self, manifest: dict[str, Any]) -> None:
        text, offset = json.dumps(manifest | {"sections": self._sections}), self._file.tell()
        self._file.write(text.encode())
        self._file.seek(0)
        self._file.write(_HEADER.pack(self._magic, offset, len(text), zlib.crc32(text.encode())))


class Container:
    """A file that is mapped, not read. Each section is checked before it is handed out.

    A file that `is_private` is in the cache, where no other user may have written it.
    """

    def __init__(self, source: Path | bytes, magic: bytes, *, is_private: bool = False) -> None:
        self._identity: tuple[int, ...] | None = None
        self._changed = time.time()
        self._checked: set[int] = set()
        self._content = (
            _copied(source) if isinstance(source, bytes) else self._map(source, is_private)
        )
        self.size = self._content.size
        if self.size < _ALIGNMENT:
            raise DamagedFile(f"it is cut off at {self.size} bytes")
        found, offset, length, checksum = _HEADER.unpack_from(self._content.data)
        if found != magic or self._content[_HEADER.size : _ALIGNMENT].any():
            raise DamagedFile("its header has changed")
        if self.size != offset + length:
            raise DamagedFile(f"it has {self.size} bytes instead of {offset + length}")
        text = self._content[offset:].tobytes()
        if not text or zlib.crc32(text) != checksum:
            raise DamagedFile("its manifest does not match its checksum")
        self.manifest: dict[str, Any] = json.loads(text)

    def _map(self, path: Path, is_private: bool) -> Array:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if is_private and not is_trusted(status):
                raise DamagedFile("another user can have written it")
            # Noting that a cache entry was used changes its last time, but not its content.
            self._identity = identity_of(status)[: -1 if is_private else None]
            self._changed = max(status.st_mtime, 0 if is_private else status.st_ctime)
            if not status.st_size:
                return np.zeros(0, np.uint8)
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def section(self, number: int) -> Array:
        """Checked at every call, as the file may have been overwritten since it was opened."""
        entry, content = self.manifest["sections"][number], self._unchecked(number)
        start, size = entry["offset"], entry["size"]
        padding = self._content[start + size : start + _padded(size)]
        if _checksums(content) != entry["crc32"] or padding.any():
            raise DamagedFile(f"its bytes {start} to {start + size} do not match their checksum")
        self._checked.add(number)
        return content

    def weights(self, number: int) -> Array:
        """Like `section`, but a large one is checked only once while its file stays as it is."""
        content = self._unchecked(number)
        if number in self._checked:
            return content
        if self._identity is None or content.size <= _SMALL_BYTES:
            return self.section(number)
        subject = self._identity, self.manifest["sections"][number], _boot()
        if recall(subject) != "checked":
            self.section(number)
            remember(subject, "checked", self._changed)
        return content

    def check(self, *, large_too: bool) -> None:
        for number, entry in enumerate(self.manifest["sections"]):
            if large_too or entry["size"] <= _SMALL_BYTES:
                self.section(number)

    def _unchecked(self, number: int) -> Array:
        entry = self.manifest["sections"][number]
        return self._content[entry["offset"] : entry["offset"] + entry["size"]]


def _copied(content: bytes) -> Array:
    aligned = aligned_bytes(len(content))
    aligned[:] = np.frombuffer(content, np.uint8)
    return aligned


def _boot() -> str:
    """A restart has a file checked again, as what was in memory may not have reached the disk."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return ""
