"""Between tensors and dictionaries."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function
from lockstep.host.objects import as_strings

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "int64": int,
    "string": lambda value: str(value) if isinstance(value, str) else f"{value:f}",
}


@host_function
def zip_map(scores: Array, *, keys: Sequence[int | str]) -> list[dict[int | str, float]]:
    if len(scores) == 1:
        return [dict(zip(keys, scores.tolist()[0]))]  # noqa: B905  (a check of the Program's)
    # No Python code runs for each row, and no list is made that the collector would have to visit.
    rows = zip(*scores.T.tolist(), strict=True)
    return list(map(dict, map(zip, itertools.repeat(keys), rows)))


@host_function
def map_values(mapping: Mapping[Any, Any], *, keys: Sequence[int | str], absent: Any) -> Array:
    """One row with the value for each key."""
    values = [mapping.get(key, absent) for key in keys]
    return as_strings([values]) if isinstance(absent, str) else np.array([values])


@host_function
def cast_map(mapping: Mapping[int, Any], *, kind: str, width: int | None) -> Array:
    """One row of values in the order of their keys, which are positions if there is a `width`."""
    if width is not None and min(mapping, default=0) < 0:
        raise ValueError(f"the key {min(mapping)} is negative, so it is no position.")
    keys, convert = sorted(mapping) if width is None else range(width), _CONVERSIONS[kind]
    absent = "0.f" if kind == "string" else 0  # What onnxruntime pads with.
    return np.array([[convert(mapping.get(key, absent)) for key in keys]], object)
