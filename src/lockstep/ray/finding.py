"""Sorts everything under a job's input by its content, so that no file is passed over unsaid."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from lockstep.errors import NoSuchFile

_PARQUET_MAGIC, _ZIP_MAGIC = b"PAR1", b"PK\x03\x04"
# These hold the footers of a folder's Parquet files, and no rows.
_PARQUET_SUMMARIES = ("_metadata", "_common_metadata")


@dataclass(frozen=True)
class Failure:
    """`row` counts from 0 within the file. It is None if the whole file failed."""

    file: str
    row: int | None
    error: str


@dataclass
class Inventory:
    """`hidden` are the files and folders in which writers of data keep their own records."""

    tables: list[Path] = field(default_factory=list)
    feeds: list[Path] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def fail(self, path: Path, cause: str) -> None:
        self.failures.append(Failure(file=str(path), row=None, error=cause))


def take_inventory(source: Path) -> Inventory:
    if not source.exists():
        raise NoSuchFile(f"{str(source)!r} does not exist. Give a Parquet file or a folder.")
    found = Inventory()
    _visit(source, found, ())
    return found


def _visit(path: Path, found: Inventory, ancestors: tuple[Path, ...]) -> None:
    """Links are followed. The `ancestors` are the folders around `path`, with links resolved."""
    is_hidden = bool(ancestors) and _is_hidden(path.name)
    try:
        if not path.is_dir():
            _sort_file(path, found, is_hidden=is_hidden)
        elif is_hidden:
            found.hidden.append(path)
        elif (folder := path.resolve()) in ancestors:
            found.fail(path, "It links to a folder that it is in. Remove the link.")
        else:
            for entry in sorted(path.iterdir()):
                _visit(entry, found, (*ancestors, folder))
    except OSError as error:
        found.fail(path, f"It cannot be read: {error.strerror}.")


def _sort_file(path: Path, found: Inventory, *, is_hidden: bool) -> None:
    magic = b""
    # Opening a pipe would wait for a writer.
    if path.is_file():
        with path.open("rb") as file:
            magic = file.read(len(_PARQUET_MAGIC))
    has_data = magic in (_PARQUET_MAGIC, _ZIP_MAGIC) and path.name not in _PARQUET_SUMMARIES
    if is_hidden and has_data:
        found.fail(path, "It holds data, but its name marks it as hidden. Rename or remove it.")
    elif is_hidden:
        found.hidden.append(path)
    elif magic == _PARQUET_MAGIC:
        found.tables.append(path)
    elif magic == _ZIP_MAGIC:
        found.feeds.append(path)
    elif not path.is_file():
        found.fail(path, "It is a broken link, or no regular file.")
    else:
        start = f"starts with {magic!r}" if magic else "is empty"
        found.fail(path, f"It cannot be read as Parquet, and is not an .npz file: it {start}.")


def _is_hidden(name: str) -> bool:
    """By the convention of Hadoop, Spark and Arrow, which has no bearing on feeds."""
    return name.startswith(".") or (name.startswith("_") and not name.lower().endswith(".npz"))
