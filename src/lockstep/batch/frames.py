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


def _range_of(schema: Any) -> dict[str, Any] | None:
    """An index of evenly spaced integers is stored in the notes alone."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        match schema.pandas_metadata["index_columns"]:
            case [{"name": _, "start": int(), "step": int()} as index]:
                return dict(index)
    return None


def has_keys_in_a_range(schema: Any) -> bool:
    """Whether there is a range index that says more than a row's position."""
    index = _range_of(schema)
    return index is not None and (index["name"], index["start"], index["step"]) != (None, 0, 1)


def with_index_column(table: Any, first_row: int) -> Any:
    """Rows from `first_row` of a file on, with its range index stored as any other index is."""
    if (index := _range_of(table.schema)) is None:
        return table
    name, notes = index["name"], table.schema.pandas_metadata
    field = name if isinstance(name, str) and name not in table.column_names else _UNNAMED
    keys = index["start"] + index["step"] * (first_row + np.arange(len(table), dtype=np.int64))
    types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    notes["columns"].append({"name": name, "field_name": field} | types)
    notes["index_columns"] = [field]
    metadata = table.schema.metadata | {b"pandas": json.dumps(notes)}
    return table.append_column(field, pa.array(keys)).replace_schema_metadata(metadata)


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
