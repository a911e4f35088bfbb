"""Casts between numbers and strings."""

from __future__ import annotations

import math

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.host.calling import host_function


def _format_float(value: float) -> str:
    """With eight significant digits, as onnxruntime writes them."""
    if math.isnan(value):
        return "NaN"
    return f"{value:.8g}".replace("inf", "INF")


@host_function
def format_numbers(values: Array) -> Array:
    dtype = DType.of(values.dtype)
    numbers = values.astype(dtype.computed.numpy).ravel().tolist()
    texts = [_format_float(x) if dtype.is_float else str(int(x)) for x in numbers]
    return np.array(texts, object).reshape(values.shape)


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
