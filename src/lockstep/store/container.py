"""The layout that engines and cache entries share: a header, sections, and a JSON manifest.

Engines of format 1 have this layout, so it cannot change. Every byte is under a checksum.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import struct
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from lockstep import system
from lockstep.dtypes import Array
from lockstep.program.memory import aligned_bytes
from lockstep.store.folder import is_settled, recall, remember
from lockstep.store.reading import File, FileChanged, for_pieces
from lockstep.threads import Threads

MAGIC_BYTES = 16
_ALIGNMENT = 256
# The magic, and the manifest's offset, length and CRC-32. Zeros follow, up to the first section.
_HEADER = struct.Struct(f"<{MAGIC_BYTES}sQQI")
# A section has a CRC-32 for each piece of this size, so that threads can share the work.
_PIECE_BYTES = 16 << 20
_CHECKING_THREADS = 4
# Checking so much takes a few milliseconds.
_SMALL_BYTES = 4 << 20


class DamagedFile(Exception):
    """The file is cut off, changed, or of another kind. The message says which."""


def _checksums(content: Array) -> list[int]:
    def checksum(start: int, end: int) -> int:
        return zlib.crc32(content[start:end].data)

    return for_pieces(checksum, content.size, _PIECE_BYTES)


class ContainerWriter:
    def __init__(self, file: BinaryIO, magic: bytes) -> None:
        self._file, self._magic = file, magic
        self._sections: list[dict[str, Any]] = []
        self._added: dict[tuple[int, ...], tuple[int, Array]] = {}
        file.write(bytes(_ALIGNMENT))

    def add(self, content: bytes | Array) -> int:
        """Writes a section, and returns its number. Equal contents are stored once."""
        raw = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content
        checksums = _checksums(raw)
        number, first = self._added.setdefault(tuple(checksums), (len(self._sections), raw))
        if number < len(self._sections) and np.array_equal(first, raw):
            return number
        self._sections.append({"offset": self._file.tell(), "size": raw.size, "crc32": checksums})
        self._file.write(raw.data)
        self._file.write(bytes(-raw.size % _ALIGNMENT))
        return len(self._sections) - 1

    def finish(self, manifest: dict[str, Any]) -> None:
        text, offset = json.dumps(manifest | {"sections": self._sections}), self._file.tell()
        self._file.write(text.encode())
        self._file.seek(0)
        self._file.write(_HEADER.pack(self._magic, offset, len(text), zlib.crc32(text.encode())))


class Container:
    """Reads a container's sections into memory, and checks each before it is handed out.

    A file that `is_private` is in the cache, where no other user may have written it.
    """

    def __init__(self, source: File | bytes, magic: bytes, *, is_private: bool = False) -> None:
        self._source, self._is_private = source, is_private
        self.size = source.size if isinstance(source, File) else len(source)
        if is_private and isinstance(source, File) and not source.is_trusted():
            raise DamagedFile("another user can have written it")
        if self.size < _ALIGNMENT:
            raise DamagedFile(f"it is cut off at {self.size} bytes")
        header = self._read(0, _ALIGNMENT)
        found, offset, length, checksum = _HEADER.unpack_from(header.data)
        if found != magic or header[_HEADER.size :].any():
            raise DamagedFile("its header has changed")
        if self.size != offset + length:
            raise DamagedFile(f"it has {self.size} bytes instead of {offset + length}")
        text = self._read(offset, length).tobytes()
        if not text or zlib.crc32(text) != checksum:
            raise DamagedFile("its manifest does not match its checksum")
        self.manifest: dict[str, Any] = json.loads(text)
        self.digest = hashlib.sha256(text).hexdigest()

    def range_of(self, number: int) -> tuple[int, int]:
        """A section's offset and size."""
        entry = self.manifest["sections"][number]
        if not 0 <= entry["offset"] <= entry["offset"] + entry["size"] <= self.size:
            raise DamagedFile("a section lies outside it")
        return entry["offset"], entry["size"]

    def section(self, number: int) -> Array:
        start, size = self.range_of(number)
        content = self._read(start, size + -size % _ALIGNMENT)
        self.check_content(number, content[:size], content[size:].any())
        return content[:size]

    def check_content(self, number: int, content: Array, is_padding_wrong: object = False) -> None:
        if is_padding_wrong or _checksums(content) != self.manifest["sections"][number]["crc32"]:
            start, size = self.range_of(number)
            raise DamagedFile(f"its bytes {start} to {start + size} do not match their checksum")

    def weights(self, numbers: Iterable[int]) -> dict[int, Array]:
        """Like `section`. Neighbours are read at once, into one block."""
        contents: dict[int, Array] = {}
        for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda x: x[1] - x[0]):
            contents |= self._read_run([number for _, number in run])
        return contents

    def _read_run(self, numbers: list[int]) -> dict[int, Array]:
        """Reads consecutive sections as one block, and gives them without their padding.

        A large block is checked only once while its file stays as it is.
        """
        file, ranges = self._source, dict(zip(numbers, map(self.range_of, numbers), strict=True))
        start = ranges[numbers[0]][0]
        block = self._read(start, sum(ranges[numbers[-1]]) - start)
        contents = {number: block[at - start :][:size] for number, (at, size) in ranges.items()}
        subject = None
        if isinstance(file, File) and block.size > _SMALL_BYTES:
            # Noting that a cache entry was used changes its last time, but not its content.
            compared = -1 if self._is_private else None
            changed = max(file.status.st_mtime, 0 if self._is_private else file.last_change)
            identity = file.identity[:compared]
            if is_settled(changed) and file.present_identity()[:compared] == identity:
                # After a restart, what was in memory may not have reached the disk.
                subject = identity, self.digest, numbers, system.boot_identity()
        if subject is None or recall(subject) != "checked":
            with Threads(_CHECKING_THREADS, "lockstep-checksums") as threads:
                list(threads.map(self.check_content, contents, contents.values()))
            if subject is not None:
                remember(subject, "checked")
        return contents

    def check(self, *, large_too: bool) -> None:
        """Checks every section. Without `large_too`, only in a file that is small as a whole."""
        if large_too or self.size <= _SMALL_BYTES:
            for number in range(len(self.manifest["sections"])):
                self.section(number)

    def _read(self, offset: int, size: int) -> Array:
        if isinstance(self._source, bytes):
            content = aligned_bytes(size)
            content[:] = np.frombuffer(self._source, np.uint8, size, offset)
            return content
        try:
            return self._source.read(offset, size)
        except FileChanged:
            raise DamagedFile("it was cut off while it was read") from None
