"""Sorts everything under a job's input by its content, so that no file is passed over unsaid."""

from __future__ import annotations

import hashlib
import posixpath
from dataclasses import dataclass, field

from lockstep.batch.places import Place, Status
from lockstep.errors import NoSuchFile
from lockstep.tools.inputs.formats import HEAD_BYTES, TEST_DATA_FILE, Format, format_of
from lockstep.tools.inputs.images import NEEDS_SETTINGS
from lockstep.tools.inputs.reading import is_test_input

# These hold the footers of a folder's Parquet files, and no rows.
_PARQUET_SUMMARIES = ("_metadata", "_common_metadata")
_FEED_SUFFIXES = (".npz", ".npy", ".jpg", ".jpeg", ".png", ".gif", ".tif", ".tiff", ".webp", ".bmp")
# The end of a Parquet file has its statistics, and that of an .npz file its checksums.
_TAIL_BYTES = 16 << 10


@dataclass(frozen=True)
class Failure:
    """A failed `row`, counted from 0 within the file, or with None a whole failed file."""

    file: str
    row: int | None
    error: str


@dataclass(frozen=True)
class Feed:
    """One file, or a `test_data_set` folder with these `tensors`. `result` names its .npz file."""

    path: str
    result: str
    tensors: tuple[str, ...] = ()


@dataclass
class Inventory:
    """A job's input files, by paths relative to `root`. A stamp changes with a file's content.

    `hidden` are the files and folders in which writers of data keep their own records.
    """

    root: Place
    tables: list[str] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    stamps: dict[str, str] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def fail(self, path: str, cause: str) -> None:
        self.failures.append(Failure(file=str(self.root / path), row=None, error=cause))


def take_inventory(source: Place, output: Place, *, takes_images: bool = False) -> Inventory:
    """Lists the files in a `source`. The `output` may lie inside it, and is left out."""
    if (status := source.status()).kind == "absent":
        raise NoSuchFile(f"{str(source)!r} does not exist. Give a Parquet file or a folder.")
    is_searched = status.kind == "folder" and not any(map(is_test_input, source.entries()))
    root, name = (source, "") if is_searched else source.split()
    search = _Search(Inventory(root), output.identity(), name, takes_images)
    search.visit(name, status, ())
    search.sort_files()
    return search.found


def stamp_of(file: Place) -> str | None:
    """None if the file is gone. The inventory's may differ, as a listing has finer times."""
    status = file.status()
    return _head_and_stamp(file, status)[1] if status.kind == "file" else None


def _head_and_stamp(file: Place, status: Status) -> tuple[bytes, str]:
    with file.open() as opened:
        head = tail = opened.read(_TAIL_BYTES)
        if status.size > _TAIL_BYTES:
            opened.seek(status.size - _TAIL_BYTES)
            tail = opened.read(_TAIL_BYTES)
    digest = hashlib.sha256(head + tail).hexdigest()[:16]
    return head[:HEAD_BYTES], f"{status.size}-{status.modified_ns}-{digest}"


class _Search:
    def __init__(self, found: Inventory, output: str, given: str, takes_images: bool) -> None:
        self.found, self._output, self._given = found, output, given
        self._takes_images = takes_images
        self._files: list[tuple[str, Status]] = []
        self._tensors: set[str] = set()

    def visit(self, path: str, status: Status, ancestors: tuple[str, ...]) -> None:
        """Links are followed. The `ancestors` are the identities of the folders around `path`."""
        found, place = self.found, self.found.root / path
        if status.kind == "file":
            self._files.append((path, status))
        elif status.kind == "folder" and (identity := place.identity()) == self._output:
            return
        elif self._is_hidden(path):
            found.hidden.append(str(place))
        elif status.kind != "folder":
            found.fail(path, "It is a broken link, or no regular file.")
        elif identity in ancestors:
            found.fail(path, "It links to a folder that it is in. Remove the link.")
        else:
            self._visit_folder(path, (*ancestors, identity))

    def _visit_folder(self, path: str, ancestors: tuple[str, ...]) -> None:
        try:
            entries = (self.found.root / path).entries()
        except OSError as error:
            return self.found.fail(path, f"It cannot be read: {error.strerror or error}.")
        if tensors := tuple(sorted(filter(is_test_input, entries))):
            self.found.feeds.append(Feed(path, f"{path}.npz", tensors))
            self._tensors |= {posixpath.join(path, name) for name in tensors}
        for name in sorted(entries):
            if tensors and name not in tensors and TEST_DATA_FILE.fullmatch(name):
                self.found.hidden.append(str(self.found.root / path / name))
            else:
                self.visit(posixpath.join(path, name), entries[name], ancestors)
        return None

    def sort_files(self) -> None:
        found = self.found
        for (path, _), seen in zip(
            self._files, found.root.map(self._look, self._files), strict=True
        ):
            if isinstance(seen, OSError):
                found.fail(path, f"It cannot be read: {seen.strerror or seen}.")
            elif path in self._tensors or self._sort_file(path, seen[0]):
                found.stamps[path] = seen[1]
        results: dict[str, Feed] = {}
        for feed in found.feeds:
            if (first := results.setdefault(feed.result, feed)) is not feed:
                found.fail(feed.path, f"Its result would have the name of {first.path}'s.")
        found.feeds = list(results.values())

    def _look(self, file: tuple[str, Status]) -> tuple[bytes, str] | OSError:
        """The file's first bytes, and its stamp."""
        path, status = file
        try:
            return _head_and_stamp(self.found.root / path, status)
        except OSError as error:
            return error

    def _sort_file(self, path: str, head: bytes) -> bool:
        """Returns whether it is to be scored."""
        found, form = self.found, format_of(head)
        if self._is_hidden(path):
            if form in (None, Format.JSON) or posixpath.basename(path) in _PARQUET_SUMMARIES:
                found.hidden.append(str(found.root / path))
            else:
                found.fail(path, "It holds data, but its name marks it as hidden. Rename it.")
            return False
        if form is None:
            start = f"starts with {head[:4]!r}" if head else "is empty"
            found.fail(path, f"It cannot be read as Parquet, NumPy, JSON or an image: it {start}.")
            return False
        if form is Format.IMAGE and not self._takes_images:
            found.fail(path, NEEDS_SETTINGS)
            return False
        if form is Format.PARQUET:
            found.tables.append(path)
        else:
            found.feeds.append(Feed(path, path if form is Format.NPZ else f"{path}.npz"))
        return True

    def _is_hidden(self, path: str) -> bool:
        """By the convention of Hadoop, Spark and Arrow, which has no bearing on feeds."""
        name = "" if path == self._given else posixpath.basename(path).lower()
        return name.startswith(".") or (name.startswith("_") and not name.endswith(_FEED_SUFFIXES))
