"""Reads Parquet files without changing a value.

Files are opened by Python, since Arrow takes only paths that are UTF-8.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as parquet

from lockstep.errors import InvalidArgument


@contextlib.contextmanager
def opened(path: Path, int96_unit: str = "us") -> Iterator[Any]:
    """Arrow's default unit for INT96 timestamps silently wraps outside the years 1677 to 2262."""
    with path.open("rb") as file:
        yield parquet.ParquetFile(
            file, coerce_int96_timestamp_unit=int96_unit, page_checksum_verification=True
        )


def read_group(path: Path, group: int) -> Any:
    """A column of INT96 timestamps comes in microseconds, unless it has finer digits."""
    with opened(path) as file:
        table, promised = file.read_row_group(group), file.metadata.row_group(group).num_rows
    if len(table) != promised:
        raise InvalidArgument(f"it has {len(table)} rows, and should have {promised}.")
    with opened(path, "ns") as file:
        for position, field in enumerate(file.schema_arrow):
            if field.type != table.field(position).type:
                fine = file.read_row_group(group, [field.name])[field.name]
                column = _exact_times(field.name, table.column(position), fine)
                table = table.set_column(position, field.with_type(column.type), column)
    return table


def _exact_times(name: str, coarse: Any, fine: Any) -> Any:
    """`coarse` has lost the nanoseconds, and `fine` wraps around, just as an unsafe cast does."""
    if coarse.cast(fine.type, safe=False).equals(fine):
        return coarse
    try:
        coarse.cast(fine.type)
    except pa.ArrowInvalid:
        raise InvalidArgument(
            f"column {name!r} has both nanoseconds and dates outside the years 1677 to 2262, "
            "which no Arrow timestamp can hold. Write it in microseconds, or as text."
        ) from None
    return fine
