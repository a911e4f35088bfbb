"""The bytes that a model is loaded from. Once they are kept, no change to a file reaches them."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import json
import os
import posixpath
import weakref
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import Fail, InvalidGraph, LockstepError, NoSuchFile, unreadable
from lockstep.host.definitions import Operators
from lockstep.host.operator_file import definitions_in_effect
from lockstep.program.program import Weight
from lockstep.store.copies import copy_of
from lockstep.store.engine import EngineFile, is_engine
from lockstep.store.folder import is_cache_off, recall, remember
from lockstep.store.reading import Extent, File, FileChanged, digest_of

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
# The location of the .onnx file itself. No file has this name.
OWN_BYTES = "\0the model itself"
_MOST_KEPT_IN_MEMORY_BYTES = 32 << 20


@dataclass(frozen=True)
class Initializer:
    """A tensor that replaces a stored one. If it `is_external`, that must be external data."""

    dtype: DType
    shape: tuple[int, ...]
    content: bytes
    is_external: bool


@dataclass(frozen=True)
class Overrides:
    """Weights from elsewhere: external data in another `folder` or in memory, and tensors."""

    folder: Path | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    initializers: Mapping[str, Initializer] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.folder or self.files or self.initializers)


class Source:
    """An .onnx file and its external data, or an engine that holds them.

    It is loaded in two steps: the external data is found, by parsing or by `recall_data`, and then
    `keep` takes it over. An engine's native code may run if its suffix or `is_trusted` says so.
    """

    def __init__(
        self,
        given: Path | bytes,
        overrides: Overrides | None = None,
        *,
        is_trusted: bool = False,
        operators: Operators | None = None,
    ) -> None:
        self.path = given if isinstance(given, Path) else None
        self.subject = repr(str(given)) if self.path else "The model given as bytes"
        self.overrides = overrides = overrides or Overrides()
        # What a program passes in memory may be secret, so nothing of it goes to the disk.
        self.is_secret = bool(self.path is None or overrides.files or overrides.initializers)
        suffix = self.path.suffix.lower() if self.path else ""
        self.may_run_code = is_trusted or suffix in ENGINE_SUFFIXES
        self.is_kept = False
        self.operators = definitions_in_effect(operators)
        # The packed weights that its variants have in memory, by digest.
        self.weights: MutableMapping[str, Weight] = weakref.WeakValueDictionary()
        self._spares: dict[str, Extent] = {}
        self._folder = overrides.folder or (self.path.absolute().parent if self.path else None)
        opened = _open(given) if isinstance(given, Path) else given
        self.engine, self._parts = _parts_of(opened)
        if self.engine is not None and (overrides.folder or overrides.files):
            self._parts = {OWN_BYTES: self._parts[OWN_BYTES]}
        elif self.engine is not None:
            self._folder = None
        self._sections = set(self._parts) if self.engine else set()

    @staticmethod
    def of(given: Source | Path | bytes) -> Source:
        return given if isinstance(given, Source) else Source(given)

    @property
    def size(self) -> int:
        """The length of the .onnx file."""
        return self._parts[OWN_BYTES].size

    def head(self, count: int) -> bytes:
        part = self._parts[OWN_BYTES]
        return bytes(part.file.read(0, count) if isinstance(part, Extent) else part[:count])

    def read(self, location: str = OWN_BYTES, owner: str = "A tensor") -> Array:
        """The .onnx file, or the external data that `owner` is stored in."""
        if location not in self._parts:
            # Without a folder nothing was looked for, and `_find` explains that.
            assert not self.is_kept or self._folder is None
            self._parts[location] = self._find(location, owner)
        part = self._parts[location]
        content = self._read_extent(location, part) if isinstance(part, Extent) else part
        if self.engine is not None and location in self._sections:
            self.engine.check_portable(None if location == OWN_BYTES else location, content)
        content.flags.writeable = False
        return content

    def _read_extent(self, location: str, extent: Extent) -> Array:
        if location in self._spares:
            with contextlib.suppress(FileChanged, OSError):
                return self._spares[location].read()
        try:
            return extent.read()
        except OSError as error:
            raise unreadable(extent.file.path, error) from None

    @property
    def data_locations(self) -> list[str]:
        """Those of the external data that has been found."""
        return [x for x in self._parts if x != OWN_BYTES]

    def place_of(self, location: str) -> str:
        """Where a file of external data is, for messages."""
        return str(self._folder / location) if self._folder else location

    def _find(self, location: str, owner: str) -> Extent | Array:
        if self.overrides.files:
            files = {posixpath.normpath(name): x for name, x in self.overrides.files.items()}
            if (content := files.get(posixpath.normpath(location))) is None:
                raise Fail(
                    f"{owner} is stored in {location!r}, which is not among the files that were "
                    f"added from memory: {list(files)}. Add it too."
                )
            return np.frombuffer(content, np.uint8)
        try:
            file = File(self._locate(location, owner))
        except NoSuchFile:
            raise
        except OSError as error:
            place = f"{owner} is stored in {self.place_of(location)!r}"
            raise NoSuchFile(f"{place}, which cannot be read: {error.strerror}.") from None
        # A model may have more files than a process may have open.
        file.release()
        return Extent(file, 0, file.size)

    def _locate(self, location: str, owner: str) -> Path:
        if self._folder is None:
            raise InvalidGraph(
                f"{owner} is stored in the file {location!r}, which cannot be found from a model "
                "given as bytes. Pass the model's path instead, or set the entry "
                "session.model_external_initializers_file_folder_path."
            )
        if not location or "\0" in location:
            raise InvalidGraph(f"{owner} is stored in {location!r}, which is no file name.")
        # Merely looking at a network path makes Windows sign in to the host that it names.
        is_on_same_drive = (named := self._folder / location).drive == self._folder.drive
        real = Path(os.path.realpath(named)) if is_on_same_drive else None
        if real is None or not any(map(real.is_relative_to, self._data_folders)):
            raise InvalidGraph(
                f"{owner} is stored in {location!r}, outside the model's folder. "
                "Move the data beside the model."
            )
        if not os.path.isfile(real):
            where = "in that folder" if self.overrides.folder else "beside the model"
            raise NoSuchFile(
                f"{owner} is stored in {self.place_of(location)!r}, which is missing. "
                f"Put that file {where}."
            )
        return real

    @functools.cached_property
    def _data_folders(self) -> list[Path]:
        """Where the data may lie once links are followed. Anywhere else, it could be any file.

        A Hugging Face cache keeps the real files in the `blobs` of the repository or of the cache.
        """
        assert self._folder is not None
        folders = [self._folder.resolve()]
        for snapshots in folders[0].parents:
            if snapshots.name == "snapshots" and "--" in snapshots.parent.name:
                folders += [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
        return folders + ([self.path.resolve().parent] if self.path else [])

    def recall_data(self) -> bool:
        """Finds the external data without parsing the model, if an earlier load has listed it."""
        if self.is_kept or (self._folder is None and not self.overrides):
            return True
        # A file that is too large for protobuf is refused unread.
        if self.is_secret or self.size >= 1 << 31:
            return False
        # Parsing explains what is wrong.
        with contextlib.suppress(LockstepError, TypeError, ValueError):
            locations = json.loads(recall(("locations", self.file_digest)) or "")
            self._parts |= {x: self._find(x, "") for x in locations}
            return True
        return False

    def remember_data(self) -> None:
        """Notes a parsed model's files of external data, for `recall_data`."""
        if not self.is_secret:
            remember(("locations", self.file_digest), json.dumps(self.data_locations))

    @property
    def may_be_stored(self) -> bool:
        """Whether the model, or code that is compiled from it, may be written to a cache."""
        return not self.is_secret and not is_cache_off()

    @functools.cached_property
    def file_digest(self) -> str:
        """The digest of the .onnx file alone."""
        return _digest(self._parts[OWN_BYTES])

    @functools.cached_property
    def digest(self) -> str:
        """A digest of all that decides the model's answers, once its external data is found."""
        data = {x: _digest(part) for x, part in self._parts.items() if x != OWN_BYTES}
        tensors = {
            name: (x.dtype.value, x.shape, hashlib.sha256(x.content).hexdigest())
            for name, x in self.overrides.initializers.items()
        }
        everything = self.file_digest, data, tensors, self.engine and self.engine.digest
        return hashlib.sha256(json.dumps(everything, sort_keys=True).encode()).hexdigest()

    def keep(self) -> None:
        """Copies what lies in files: into memory, or if that would take much, into the cache."""
        if self.is_kept:
            return
        extents = {x: part for x, part in sorted(self._parts.items()) if isinstance(part, Extent)}
        is_large = sum(x.size for x in extents.values()) > _MOST_KEPT_IN_MEMORY_BYTES
        try:
            if is_large and self.may_be_stored:
                with contextlib.suppress(OSError):
                    copies = copy_of(list(extents.values()), self.digest[:32])
                    self._spares = dict(zip(extents, copies, strict=True))
            if not self._spares:
                self._parts |= {location: x.read() for location, x in extents.items()}
        except OSError as error:
            raise unreadable(error.filename or self.path, error) from None
        for extent in extents.values():
            extent.file.release()
        self.is_kept = True

    def detached(self) -> Source:
        """A copy of a kept one that holds no file, and so can be pickled."""
        other = copy.copy(self)
        other.digest, other.weights = self.digest, {}
        other._parts = {location: self.read(location) for location in self._parts}
        other.engine, other._spares = None, {}
        return other


def _parts_of(opened: File | bytes) -> tuple[EngineFile | None, dict[str, Extent | Array]]:
    """The engine, if it is one, and the known parts by location.

    Only an engine's external data is known before the model is parsed.
    """

    def part(offset: int, size: int) -> Extent | Array:
        if isinstance(opened, File):
            return Extent(opened, offset, size)
        return np.frombuffer(opened, np.uint8)[offset : offset + size]

    if not is_engine(opened):
        return None, {OWN_BYTES: part(0, opened.size if isinstance(opened, File) else len(opened))}
    engine = EngineFile(opened)
    ranges = engine.portable_ranges()
    return engine, {OWN_BYTES if x is None else x: part(*ranges[x]) for x in ranges}


def _digest(part: Extent | Array) -> str:
    return part.digest if isinstance(part, Extent) else digest_of(part)


def _open(path: Path) -> File:
    try:
        return File(path)
    except NoSuchFile:
        raise
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
