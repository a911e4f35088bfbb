"""Cuts the input of a job into pieces that workers take one at a time."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import InvalidArgument
from lockstep.ray.finding import Inventory
from lockstep.ray.tables import opened

# Enough for an even load and a moving bar; the cap bounds the memory that a piece's outputs take.
_WANTED_PIECES, _MOST_BATCHES = 64, 32


@dataclass(frozen=True)
class Rows:
    """Rows from `start` on in a row group, whose own first row is `group_start` in the file."""

    file: Path
    group: int
    group_start: int
    start: int
    count: int
    output: Path


@dataclass(frozen=True)
class Feeds:
    """Pairs of an .npz file and the file for its results."""

    files: tuple[tuple[Path, Path], ...]

    @property
    def count(self) -> int:
        return len(self.files)


Piece = Rows | Feeds


@dataclass(frozen=True)
class Footer:
    """The names of a Parquet file's columns, and the number of rows in each of its row groups."""

    columns: list[str]
    groups: list[int]


def read_footers(found: Inventory) -> dict[Path, Footer]:
    """A table whose footer is damaged is added to the failures instead."""
    footers = {}
    for path in found.tables:
        try:
            footers[path] = _read_footer(path)
        except Exception as error:  # Arrow's errors for damaged files have no common base.
            found.fail(path, f"It cannot be read as Parquet: {error}")
    return footers


def _read_footer(path: Path) -> Footer:
    with opened(path) as file:
        metadata = file.metadata
        groups = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        if sum(groups) != metadata.num_rows or min(groups, default=0) < 0:
            raise InvalidArgument(f"its row groups do not add up to its {metadata.num_rows} rows.")
        return Footer(columns=file.schema_arrow.names, groups=groups)


def cut(
    footers: dict[Path, Footer], feeds: list[Path], source: Path, output: Path, batch_size: int
) -> list[Piece]:
    root = source if source.is_dir() else source.parent
    batches = sum(sum(x.groups) for x in footers.values()) // (_WANTED_PIECES * batch_size)
    size = min(max(batches, 1), _MOST_BATCHES) * batch_size
    pieces: list[Piece] = []
    for file, footer in footers.items():
        # Folders are kept, since the name of one may hold a column, as in year=2024.
        folder, first = output / file.parent.relative_to(root), 0
        for group, count in enumerate(footer.groups):
            for start in range(0, count, size):
                part = folder / f"part-{len(pieces):08}.parquet"
                pieces.append(Rows(file, group, first, start, min(size, count - start), part))
            first += count
    pairs = tuple((file, output / file.relative_to(root)) for file in feeds)
    return pieces + [Feeds(pairs[i : i + batch_size]) for i in range(0, len(pairs), batch_size)]
