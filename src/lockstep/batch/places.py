"""A file or a folder, on a disk or in an object store that `pyarrow.fs` reaches."""

from __future__ import annotations

import abc
import contextlib
import io
import posixpath
import re
import shutil
import stat
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import pyarrow as pa

from lockstep import system
from lockstep.errors import InvalidArgument

_REQUESTS_AT_ONCE = 16
# From this size on, waiting for the disk costs less than taking new memory for the page cache.
_SMALLEST_UNCACHED_BYTES = 8 << 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Status:
    kind: Literal["file", "folder", "absent", "special"]
    size: int = 0
    modified_ns: int = 0


class Place(abc.ABC):
    """A path in some file system. Failures are OSErrors. As text, it holds no credentials."""

    @abc.abstractmethod
    def __truediv__(self, relative: str) -> Place: ...

    @abc.abstractmethod
    def split(self) -> tuple[Place, str]:
        """The folder around it, and its name."""

    @abc.abstractmethod
    def identity(self) -> str:
        """A text that is equal for all ways to reach it."""

    @abc.abstractmethod
    def status(self) -> Status: ...

    @abc.abstractmethod
    def entries(self) -> dict[str, Status]: ...

    @abc.abstractmethod
    def open(self) -> IO[bytes]: ...

    @abc.abstractmethod
    def writing(self, staging: Place) -> contextlib.AbstractContextManager[IO[bytes]]:
        """The file appears whole, or not at all. On a disk, it grows in the folder `staging`."""

    @abc.abstractmethod
    def remove_folder(self) -> None: ...

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def map(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
        """Does work on many of the files here, in their order."""
        return map(work, items)


@dataclass(frozen=True)
class DiskPlace(Place):
    """A local path. Python opens it, as Arrow takes only UTF-8 paths, and hides broken links."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, relative: str) -> Place:
        return DiskPlace(self.path / relative)

    def split(self) -> tuple[Place, str]:
        return DiskPlace(self.path.parent), self.path.name

    def identity(self) -> str:
        return str(self.path.resolve())

    def status(self) -> Status:
        try:
            found = self.path.stat()
        except OSError:
            return Status("absent")
        if stat.S_ISREG(found.st_mode):
            return Status("file", found.st_size, found.st_mtime_ns)
        return Status("folder" if stat.S_ISDIR(found.st_mode) else "special")

    def entries(self) -> dict[str, Status]:
        return {x.name: DiskPlace(x).status() for x in self.path.iterdir()}

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    @contextlib.contextmanager
    def writing(self, staging: Place) -> Iterator[IO[bytes]]:
        assert isinstance(staging, DiskPlace)
        for folder in (staging.path, self.path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with (partial := staging.path / f"{uuid.uuid4().hex}.partial").open("wb") as file:
            yield file
            if file.tell() >= _SMALLEST_UNCACHED_BYTES:
                file.flush()
                system.release_page_cache(file.fileno())
        partial.replace(self.path)

    def remove_folder(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


@dataclass(frozen=True)
class StorePlace(Place):
    store: Any
    scheme: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, relative: str) -> Place:
        return StorePlace(self.store, self.scheme, posixpath.join(self.key, relative).rstrip("/"))

    def split(self) -> tuple[Place, str]:
        folder, name = posixpath.split(self.key)
        return StorePlace(self.store, self.scheme, folder), name

    def identity(self) -> str:
        return str(self)

    def status(self) -> Status:
        return _status_of(self.store.get_file_info(self.key))

    def entries(self) -> dict[str, Status]:
        from pyarrow.fs import FileSelector

        entries: dict[str, Status] = {}
        for found in self.store.get_file_info(FileSelector(self.key, allow_not_found=True)):
            status, other = _status_of(found), entries.get(found.base_name)
            # Hadoop and others mark a folder with an empty object of its name.
            if other is not None and (status.size or other.size):
                raise OSError(f"{found.base_name!r} in it is both an object and a folder")
            if other is None or status.kind == "folder":
                entries[found.base_name] = status
        return entries

    def open(self) -> IO[bytes]:
        file: IO[bytes] = self.store.open_input_file(self.key)
        return file

    @contextlib.contextmanager
    def writing(self, staging: Place) -> Iterator[IO[bytes]]:
        # Closing the store's own stream after a failure would publish a part of the file.
        yield (content := io.BytesIO())
        with self.store.open_output_stream(self.key, compression=None) as file:
            file.write(content.getbuffer())

    def remove_folder(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.store.delete_dir(self.key)

    def map(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
        """Several requests at once hide each other's latency."""
        step = _REQUESTS_AT_ONCE**2
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            for start in range(0, len(items), step):
                yield from threads.map(work, items[start : start + step])


def _status_of(info: Any) -> Status:
    if info.is_file:
        return Status("file", info.size, info.mtime_ns or 0)
    return Status("folder" if info.type.name == "Directory" else "absent")


def place_of(text: str) -> Place:
    """The place of a path, or of a URI such as `s3://bucket/folder`."""
    if not (found := re.match(r"([a-z][a-z0-9]*)://", text)):
        return DiskPlace(Path(text).absolute())
    if (scheme := found[1]) == "file":
        return DiskPlace(Path(urllib.request.url2pathname(urllib.parse.urlsplit(text).path)))
    from pyarrow.fs import FileSystem

    # Arrow's messages quote the URI, which may hold a key.
    shown = re.sub(r"(?<=://).*@|\?.*", "", text)
    if scheme not in ("s3", "gs", "gcs", "abfs", "abfss"):
        raise InvalidArgument(f"{shown!r} is in no object store. Use s3://, gs:// or abfs://.")
    try:
        store, key = FileSystem.from_uri(text)
    except (pa.ArrowException, OSError) as error:
        raise InvalidArgument(f"Cannot open {shown!r}: {str(error).replace(text, shown)}") from None
    return StorePlace(store, scheme, key.rstrip("/"))
