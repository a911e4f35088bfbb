"""Gives values from a file, a table or JSON the element type of a model's input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument

# JSON has no such numbers. These are the strings that .NET, Java and JavaScript read as them.
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
MOST_AXES = 32


def convert(name: str, values: Array, dtype: DType) -> Array:
    """Values in an input's type. They may be rounded to a float, and change in no other way."""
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


def from_json(name: str, value: Any, dtype: DType) -> Array:
    """An array from a number, a string, or nested lists of them."""
    data, shape = [value], list[int]()
    while (kinds := set(map(type, data))) == {list}:
        if len(set(map(len, data))) > 1:
            raise InvalidArgument(f"The lists in the data of input {name!r} differ in length.")
        if len(shape) == MOST_AXES:
            raise InvalidArgument(f"Input {name!r} has more than {MOST_AXES} axes.")
        shape.append(len(data[0]))
        data = data[0] if len(data) == 1 else [item for inner in data for item in inner]
    if dtype.is_float and str in kinds:
        data = [NOT_FINITE.get(x, x) if isinstance(x, str) else x for x in data]
        kinds = set(map(type, data))
    allowed = {DType.STRING: (str,), DType.BOOL: (bool, int)}.get(dtype, (int, float))
    if not kinds.issubset(allowed):
        wrong = next(x for x in data if type(x) not in allowed)
        raise InvalidArgument(f"Input {name!r} has the type {dtype}, but holds {wrong!r:.40}.")
    return _from_elements(name, data, dtype).reshape(shape)


def _from_elements(name: str, data: list[Any], dtype: DType) -> Array:
    if dtype is DType.STRING:
        return np.array([text_of(name, x.encode(errors="surrogatepass")) for x in data], object)
    if not dtype.is_float:
        # In Python, as NumPy would take large integers through floats.
        low, high = dtype.limits
        if unfit := [x for x in data if not (low <= x <= high and x == int(x))]:
            raise InvalidArgument(
                f"Input {name!r} has the type {dtype}, which cannot hold {unfit[0]!r:.40}."
            )
        return np.array(list(map(int, data)), dtype.numpy)
    try:
        return convert(name, np.array(data, np.float64), dtype)
    except OverflowError:
        raise InvalidArgument(f"Input {name!r} holds a number too large for any float.") from None


def text_of(name: str, encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"Input {name!r} holds a string that is not UTF-8.") from None
