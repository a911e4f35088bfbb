"""Reads files into the process's own memory, and digests what it reads.

Nothing is mapped: a mapping shows later writes to its file, and a truncation makes it a SIGBUS.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from lockstep import system
from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument, NoSuchFile
from lockstep.program.memory import aligned_bytes
from lockstep.store.folder import is_settled, recall, remember
from lockstep.threads import Threads

# Threads share the work on a large file in pieces of this size.
_PIECE_BYTES = 4 << 20
_MOST_THREADS = 8
# What only passes through is read in these, as malloc keeps each thread's largest block for ever.
_CHUNK_BYTES = 256 << 10

_Result = TypeVar("_Result")


class FileChanged(InvalidArgument):
    """A file no longer has the bytes that were first seen in it."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{str(path)!r} has changed while it was in use. Load the model again.")


def for_pieces(work: Callable[[int, int], _Result], size: int, step: int = 0) -> list[_Result]:
    """Calls `work` with the start and the end of each piece of a range, in several threads."""
    starts = range(0, size, step := step or _PIECE_BYTES)
    ends = [min(start + step, size) for start in starts]
    if len(starts) <= 1:
        return list(map(work, starts, ends))
    with Threads(_MOST_THREADS, "lockstep-files") as threads:
        return list(threads.map(work, starts, ends))


class _Descriptor:
    number = -1

    def __init__(self, path: Path) -> None:
        self.number = system.open_for_reading(path)

    def identity(self) -> tuple[int, ...]:
        """What changes whenever the content does. The last is the time of any change at all."""
        status, changed = os.fstat(self.number), system.last_change_ns(self.number)
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class File:
    """A regular file, open until `release`. After that, each read opens its path again."""

    def __init__(self, path: Path) -> None:
        self.path, opened = path, _Descriptor(path)
        self._held: _Descriptor | None = opened
        self.status = os.fstat(opened.number)
        if not stat.S_ISREG(self.status.st_mode):
            raise NoSuchFile(_describe_special(path))
        self.identity = opened.identity()
        self.size, self.last_change = self.identity[2], self.identity[-1] / 1e9
        self._was_settled = is_settled(max(self.status.st_mtime, self.last_change))

    def release(self) -> None:
        self._held = None

    def is_trusted(self) -> bool:
        """Whether no other user can have written it."""
        opened = self._held or _Descriptor(self.path)
        return system.is_trusted(opened.number)

    def is_unchanged(self) -> bool:
        """Whether its times prove that nothing has written to it since it was opened."""
        return self._was_settled and self.present_identity() == self.identity

    def present_identity(self) -> tuple[int, ...]:
        return (self._held or _Descriptor(self.path)).identity()

    def read(self, offset: int, size: int) -> Array:
        opened, content = self._held or _Descriptor(self.path), aligned_bytes(size)

        def read_piece(start: int, end: int) -> None:
            while start < end:
                count = system.read_at(opened.number, content[start:end].data, offset + start)
                if not count:
                    raise FileChanged(self.path)
                start += count

        for_pieces(read_piece, size)
        return content


def _describe_special(path: Path) -> str:
    if not path.is_dir():
        return f"{str(path)!r} is a pipe or a device. Pass its contents as bytes, or save them."
    models = sorted(str(x.relative_to(path)) for y in ("*", "*/*") for x in path.glob(f"{y}.onnx"))
    advice = f"Choose a model in it: {models[:10]}" if models else "It has no .onnx file"
    return f"{str(path)!r} is a folder. {advice}."


def digest_of(content: Array) -> str:
    return _digest(lambda start, end: [content[start:end]], content.size)


def _digest(chunks: Callable[[int, int], Iterable[Array]], size: int) -> str:
    """SHA-256 of the pieces' SHA-256s, which threads can share."""

    def digest_piece(start: int, end: int) -> bytes:
        digest = hashlib.sha256()
        for chunk in chunks(start, end):
            digest.update(chunk.data)
        return digest.digest()

    return hashlib.sha256(b"".join(for_pieces(digest_piece, size))).hexdigest()


class Extent:
    """A range of a file's bytes, as they were first seen. Reading other ones raises `FileChanged`.

    `digest` is that of the bytes which are expected there, if they were seen elsewhere.
    """

    def __init__(self, file: File, offset: int, size: int, digest: str | None = None) -> None:
        self.file, self._offset, self.size = file, offset, size
        self._digest, self._is_from_this_file = digest, digest is None
        # What was read before there was a digest to hold later reads to.
        self._first_read: Array | None = None

    @property
    def digest(self) -> str:
        """The content's digest. A large one is noted by the file's identity, and then not read."""
        if self._digest is None:
            subject = self.file.identity, self._offset, self.size
            can_be_noted = self.size > _PIECE_BYTES and self.file.is_unchanged()
            digest = (recall(subject) or "") if can_be_noted else ""
            if len(digest) != 64:
                read = self._first_read
                digest = _digest(self._chunks, self.size) if read is None else digest_of(read)
                if can_be_noted and self.file.is_unchanged():
                    remember(subject, digest)
            self._digest, self._first_read = digest, None
        return self._digest

    def read(self) -> Array:
        if self._first_read is not None:
            return self._first_read
        content = self.file.read(self._offset, self.size)
        if self._digest is None:
            self._first_read = content
        elif not self._is_proven() and digest_of(content) != self._digest:
            raise FileChanged(self.file.path)
        return content

    def copy_to(self, descriptor: int, offset: int) -> None:
        """Copies the bytes to a descriptor, with only a few chunks in memory at a time."""

        def copied(start: int, end: int) -> Iterator[Array]:
            for chunk in self._chunks(start, end):
                done = 0
                while done < chunk.size:
                    done += system.write_at(descriptor, chunk[done:].data, offset + start + done)
                start += done
                yield chunk

        expected = self.digest
        if self._is_proven():
            for_pieces(lambda *ends: sum(map(len, copied(*ends))), self.size)
        if not self._is_proven() and _digest(copied, self.size) != expected:
            raise FileChanged(self.file.path)

    def _is_proven(self) -> bool:
        return self._is_from_this_file and self.file.is_unchanged()

    def _chunks(self, start: int, end: int) -> Iterator[Array]:
        for first in range(start, end, _CHUNK_BYTES):
            yield self.file.read(self._offset + first, min(_CHUNK_BYTES, end - first))
