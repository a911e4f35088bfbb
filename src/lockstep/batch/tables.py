"""Reads Parquet files a few rows at a time, without changing a value."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as parquet

from lockstep.batch.places import Place
from lockstep.errors import InvalidArgument

_BUFFER_BYTES = 1 << 20


@contextlib.contextmanager
def opened(place: Place, int96_unit: str = "us") -> Iterator[Any]:
    """Opens a Parquet file. Arrow's default INT96 unit silently wraps outside 1677 to 2262."""
    with place.open() as file:
        yield parquet.ParquetFile(
            file,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )


def read_group(place: Place, group: int, size: int) -> Generator[Any, None, None]:
    """Tables of `size` rows. INT96 timestamps are in microseconds, unless they are finer."""
    with opened(place) as file, opened(place, "ns") as fine_file:
        pairs = enumerate(zip(file.schema_arrow, fine_file.schema_arrow, strict=True))
        times = {position: fine for position, (coarse, fine) in pairs if coarse.type != fine.type}
        fine_tables = _tables(fine_file, group, size, [field.name for field in times.values()])
        for table in _tables(file, group, size, None):
            fine = next(fine_tables) if times else {}
            for position, field in times.items():
                column = _exact_times(field.name, table.column(position), fine[field.name])
                table = table.set_column(position, field.with_type(column.type), column)
            yield table


def _tables(file: Any, group: int, size: int, columns: list[str] | None) -> Iterator[Any]:
    """Arrow may end a batch early, as where a column would pass 2 GB."""
    promised, batches = file.metadata.row_group(group).num_rows, list[Any]()
    stream = file.iter_batches(size, [group], columns, use_threads=False)
    for start in range(0, promised, size):
        wanted = min(size, promised - start)
        while (held := sum(map(len, batches))) < wanted:
            if (batch := next(stream, None)) is None:
                raise InvalidArgument(f"it has {start + held} rows, and should have {promised}.")
            batches.append(batch)
        table = pa.Table.from_batches(batches)
        batches = table.slice(wanted).to_batches() if held > wanted else []
        if start + wanted == promised and (batches or next(stream, None) is not None):
            raise InvalidArgument(f"it has more than the {promised} rows that it should have.")
        yield table.slice(0, wanted)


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
