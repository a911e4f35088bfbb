"""Casts between numbers and strings."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.host.calling import host_function


@host_function
def format_floats(values: Array) -> Array:
    """With eight significant digits, as onnxruntime writes them."""
    numbers = values.astype(DType.of(values.dtype).computed.numpy).ravel()
    texts = np.fromiter(map(float.__format__, numbers.data, itertools.repeat(".8g")), object)
    for special, text in ((np.isnan, "NaN"), (np.isposinf, "INF"), (np.isneginf, "-INF")):
        texts[special(numbers)] = text
    return texts.reshape(values.shape)


@host_function
def format_integers(values: Array) -> Array:
    """A Program has native code in the place of this."""
    numbers = values.astype(np.uint64 if values.dtype == np.uint64 else np.int64).ravel()
    return np.fromiter(map(repr, numbers.data), object).reshape(values.shape)


def _parse_integer(text: str) -> int:
    """Modulo 2**64, so that signed and unsigned values both keep every digit."""
    try:
        number = int(text)
    except ValueError:
        number = int(float(text))
    if not -(1 << 63) <= number < 1 << 64:
        raise OverflowError
    return number % (1 << 64)


@host_function
def parse_numbers(texts: Array, *, whole: bool) -> Array:
    # The usual spellings need no Python code for each.
    with contextlib.suppress(ValueError, OverflowError):
        return texts.astype(np.int64 if whole else np.float64)
    parse = _parse_integer if whole else float
    numbers = []
    for text in texts.ravel():
        try:
            numbers.append(parse(text))
        except (ValueError, OverflowError):
            kind = "an integer of at most 64 bits" if whole else "a number"
            raise ValueError(f"{text!r} is not {kind}.") from None
    values = np.array(numbers, np.uint64).view(np.int64) if whole else np.array(numbers, np.float64)
    return values.reshape(texts.shape)
