"""Cuts the input of a job into pieces that workers take one at a time."""

from __future__ import annotations

import functools
import posixpath
from dataclasses import dataclass

from lockstep.batch.finding import Feed, Inventory, stamp_of
from lockstep.batch.frames import has_keys_in_a_range, range_column
from lockstep.batch.places import Place
from lockstep.batch.tables import opened
from lockstep.errors import InvalidArgument

# Enough for an even load and a moving bar; the cap bounds the memory that a piece's outputs take.
_WANTED_PIECES, _MOST_BATCHES = 64, 32


@dataclass(frozen=True)
class Rows:
    """Rows from `start` on in a row group, whose own first row is `group_start` in the file.

    The group is cut every `step` rows. `stamp` is the file's as it was cut. Range indices of
    pandas become the `index_columns`, and this file's is the `range_column`.
    """

    number: int
    file: str
    group: int
    group_start: int
    start: int
    count: int
    step: int
    stamp: str | None
    index_columns: tuple[str, ...]
    range_column: str | None

    @property
    def result(self) -> str:
        """Folders are kept, since the name of one may hold a column, as in year=2024."""
        return posixpath.join(posixpath.dirname(self.file), f"part-{self.number:08}.parquet")


@dataclass(frozen=True)
class Feeds:
    number: int
    feeds: tuple[Feed, ...]

    @property
    def count(self) -> int:
        return len(self.feeds)


Piece = Rows | Feeds


@dataclass(frozen=True)
class Footer:
    """The names of a Parquet file's columns, and the number of rows in each of its row groups."""

    columns: tuple[str, ...]
    groups: list[int]
    stamp: str | None
    range_column: str | None
    has_keys_in_a_range: bool


def read_footers(found: Inventory) -> dict[str, Footer]:
    """Each table's footer. A table whose footer is damaged goes to the failures instead."""
    footers, read = {}, found.root.map(functools.partial(_read_footer, found.root), found.tables)
    for path, footer in zip(found.tables, read, strict=True):
        if isinstance(footer, Footer):
            footers[path] = footer
        else:
            found.fail(path, f"It cannot be read as Parquet: {footer}")
    return footers


def _read_footer(root: Place, path: str) -> Footer | Exception:
    try:
        stamp = stamp_of(root / path)
        with opened(root / path) as file:
            metadata, schema = file.metadata, file.schema_arrow
            groups = [metadata.row_group(x).num_rows for x in range(metadata.num_row_groups)]
    except Exception as error:  # Arrow's errors for damaged files have no common base.
        return error
    if sum(groups) != metadata.num_rows or min(groups, default=0) < 0:
        return InvalidArgument(f"its row groups do not add up to its {metadata.num_rows} rows.")
    return Footer(
        columns=tuple(schema.names),
        groups=groups,
        stamp=stamp,
        range_column=range_column(schema, metadata.num_rows),
        has_keys_in_a_range=has_keys_in_a_range(schema),
    )


def cut(footers: dict[str, Footer], feeds: list[Feed], batch_size: int) -> list[Piece]:
    """The pieces depend on nothing but the arguments, so a resumed job gets the same ones."""
    batches = sum(sum(x.groups) for x in footers.values()) // (_WANTED_PIECES * batch_size)
    step = min(max(batches, 1), _MOST_BATCHES) * batch_size
    pieces: list[Piece] = []
    # All parts of a folder need the same columns.
    keyed = {x.range_column for x in footers.values() if x.has_keys_in_a_range}
    index_columns = tuple(sorted(x for x in keyed if x is not None))
    for file, footer in footers.items():
        first = 0
        for group, rows in enumerate(footer.groups):
            for start in range(0, rows, step):
                count = min(step, rows - start)
                pieces.append(
                    Rows(
                        number=len(pieces),
                        file=file,
                        group=group,
                        group_start=first,
                        start=start,
                        count=count,
                        step=step,
                        stamp=footer.stamp,
                        index_columns=index_columns,
                        range_column=footer.range_column,
                    )
                )
            first += rows
    for start in range(0, len(feeds), batch_size):
        pieces.append(Feeds(len(pieces), tuple(feeds[start : start + batch_size])))
    return pieces
