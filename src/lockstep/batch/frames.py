"""Carries over what pandas and GeoParquet note about a table's columns in its schema.

Other writers' notes, such as Spark's, list all columns, and would hide the new ones.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

# What pyarrow calls the column of an index that has no name, or whose name is taken.
_UNNAMED = "__index_level_0__"


def _range_of(schema: Any) -> tuple[Any, range] | None:
    """The name and the keys of an evenly spaced index, which is stored in the notes alone."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        (index,) = schema.pandas_metadata["index_columns"]
        return index["name"], range(index["start"], index["stop"], index["step"])
    return None


def range_column(schema: Any, rows: int) -> str | None:
    """The column for a file's range index. Arrow leaves a stale one when it filters a table."""
    if (index := _range_of(schema)) is None or len(index[1]) != rows:
        return None
    name = index[0]
    return name if isinstance(name, str) and name not in schema.names else _UNNAMED


def has_keys_in_a_range(schema: Any) -> bool:
    """Whether there is a range index that says more than a row's position."""
    index = _range_of(schema)
    return index is not None and (index[0], index[1].start, index[1].step) != (None, 0, 1)


def with_index_columns(
    table: Any, first_row: int, columns: Collection[str], own: str | None, added: Collection[str]
) -> Any:
    """Rows from `first_row` of a file on, with its range index stored as any other index is.

    Those of the job's index `columns` that are not the file's `own` are null.
    """
    fields = {x: _UNNAMED if x in added else x for x in columns}
    for field in sorted(set(fields.values())):
        if field == fields.get(own or "") and (index := _range_of(table.schema)):
            (name, keys), notes = index, table.schema.pandas_metadata
            values = keys.start + keys.step * (first_row + np.arange(len(table), dtype=np.int64))
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            notes["columns"].append({"name": name, "field_name": field} | types)
            notes["index_columns"] = [field]
            metadata = table.schema.metadata | {b"pandas": json.dumps(notes)}
            table = table.append_column(field, pa.array(values)).replace_schema_metadata(metadata)
        elif field not in table.column_names:
            table = table.append_column(field, pa.nulls(len(table), pa.int64()))
    return table


def notes_on(schema: Any, kept: Collection[str]) -> dict[bytes, Any]:
    """The schema's metadata for a table in which these columns are all that is left of it."""
    metadata = {}
    with contextlib.suppress(ValueError, LookupError, TypeError):
        notes = schema.pandas_metadata
        notes["columns"] = [x for x in notes["columns"] if x["field_name"] in kept]
        notes["index_columns"] = [x for x in notes["index_columns"] if x in kept]
        # The new columns have plain names, whatever the others' were made from.
        metadata[b"pandas"] = json.dumps(notes | {"column_indexes": []})
    if b"geo" in (schema.metadata or {}):
        metadata[b"geo"] = schema.metadata[b"geo"]
    return metadata
