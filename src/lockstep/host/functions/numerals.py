"""Casts between numbers and strings."""

from __future__ import annotations

import contextlib
import functools
import itertools

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.host.calling import host_function

_FEWEST_FOR_A_TABLE = 512
# Four digits fill a word.
_GROUP = 10_000


def _format_floats(numbers: Array) -> Array:
    """With eight significant digits, as onnxruntime writes them."""
    texts = np.fromiter(map(float.__format__, numbers.data, itertools.repeat(".8g")), object)
    for special, text in ((np.isnan, "NaN"), (np.isposinf, "INF"), (np.isneginf, "-INF")):
        texts[special(numbers)] = text
    return texts


@functools.cache
def _digit_groups() -> Array:
    """The word of each group of digits, and then of each without its leading zeros."""
    groups = [f"{number:04}" for number in range(_GROUP)]
    return np.array(groups + [x.lstrip("0") for x in groups], "S4").view(np.uint32)


def _format_integers(numbers: Array) -> Array:
    """Many are written as rows of one table, whose zero bytes are then dropped."""
    if len(numbers) < _FEWEST_FOR_A_TABLE:
        return np.fromiter(map(repr, numbers.data), object)
    lowest, highest = int(numbers.min()), int(numbers.max())
    if lowest >= 0 and 2 * highest < len(numbers):
        return _format_integers(np.arange(highest + 1)).take(numbers.astype(np.intp))
    rest = np.abs(numbers.astype(np.int64)).view(np.uint64) if lowest < 0 else numbers
    starts = np.array([" ", " -", " 0"], "S4").view(np.uint32)
    rest, columns = rest.astype(np.uint64, copy=False), []
    while rest.any():
        higher = rest // _GROUP
        group = (rest - higher * _GROUP).view(np.int64)
        columns.append(_digit_groups().take(group + _GROUP * (higher == 0)))
        rest = higher
    table = np.column_stack([starts.take((numbers < 0) + 2 * (numbers == 0)), *columns[::-1]])
    return np.fromiter(table.tobytes().translate(None, b"\0").decode().split(), object, len(table))


@host_function
def format_numbers(values: Array) -> Array:
    dtype = DType.of(values.dtype)
    numbers = values.astype(np.uint8 if dtype is DType.BOOL else dtype.computed.numpy).ravel()
    return (_format_floats if dtype.is_float else _format_integers)(numbers).reshape(values.shape)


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
