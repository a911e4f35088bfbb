"""Gives values from a table or from JSON the element type of a model's input."""

from __future__ import annotations

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument


def convert(name: str, values: Array, dtype: DType) -> Array:
    """Floats are rounded to the type. Any other change of a value is an error."""
    if dtype is DType.STRING:
        texts = values.astype(object)
        if not all(isinstance(text, str | bytes) for text in texts.flat):
            raise InvalidArgument(f"Input {name!r} must hold strings only.")
        return texts
    if values.dtype == dtype.numpy:
        return values
    if values.size and values.dtype.kind not in "biuf":
        raise InvalidArgument(f"Input {name!r} must hold numbers of the type {dtype} only.")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype.numpy)
        if not values.size:
            return converted
        changed = np.isfinite(values) & ~np.isfinite(converted)
        if not dtype.is_float:
            changed = converted != values
    if changed.any():
        raise InvalidArgument(
            f"Input {name!r} has the type {dtype}, which cannot hold {values[changed][0]}."
        )
    return converted
