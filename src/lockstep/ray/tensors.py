"""The elements of a tensor in the Open Inference Protocol: as JSON, and as raw bytes."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.ray.conversion import convert

DATATYPES = {
    DType.BOOL: "BOOL",
    DType.STRING: "BYTES",
    DType.BFLOAT16: "BF16",
    **{DType[f"FLOAT{bits}"]: f"FP{bits}" for bits in (16, 32, 64)},
    **{DType[name]: name for bits in (8, 16, 32, 64) for name in (f"INT{bits}", f"UINT{bits}")},
}

# JSON has no such numbers. These are the strings that .NET, Java and JavaScript read as them.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LENGTH = struct.Struct("<I")


def from_json(name: str, data: list[Any], dtype: DType) -> Array:
    """The elements in one axis. `data` is flat or nested."""
    while (kinds := set(map(type, data))) == {list}:
        if len(set(map(len, data))) > 1:
            raise InvalidArgument(f"The lists in the data of input {name!r} differ in length.")
        data = [item for inner in data for item in inner]
    if dtype.is_float and str in kinds:
        data = [_NOT_FINITE.get(x, x) if isinstance(x, str) else x for x in data]
        kinds = set(map(type, data))
    allowed = {DType.STRING: (str,), DType.BOOL: (bool, int)}.get(dtype, (int, float))
    if not kinds.issubset(allowed):
        wrong = next(x for x in data if type(x) not in allowed)
        raise InvalidArgument(f"Input {name!r} is {DATATYPES[dtype]}, but holds {wrong!r:.40}.")
    if dtype is DType.STRING:
        return np.array([_text(name, x.encode(errors="surrogatepass")) for x in data], object)
    if not dtype.is_float:
        # In Python, as NumPy would take large integers through floats.
        low, high = dtype.limits
        if unfit := [x for x in data if not (low <= x <= high and x == int(x))]:
            raise InvalidArgument(
                f"Input {name!r} is {DATATYPES[dtype]}, which cannot hold {unfit[0]!r:.40}."
            )
        return np.array(list(map(int, data)), dtype.numpy)
    try:
        return convert(name, np.array(data, np.float64), dtype)
    except OverflowError:
        raise InvalidArgument(f"Input {name!r} holds a number too large for any float.") from None


def to_json(array: Array) -> list[Any]:
    dtype = DType.of(array.dtype)
    if dtype is DType.STRING:
        return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
    numbers = array.astype(dtype.computed.numpy, copy=False).ravel()
    values: list[Any] = numbers.tolist()
    for position in np.flatnonzero(~np.isfinite(numbers)):
        values[position] = next(
            k for k, x in _NOT_FINITE.items() if str(x) == str(values[position])
        )
    return values


def from_bytes(name: str, raw: memoryview, dtype: DType) -> Array:
    """The elements in one axis. Numbers are little-endian, and each string follows its length."""
    if dtype is DType.STRING:
        return np.array(_split_strings(name, raw), object)
    if len(raw) % dtype.itemsize:
        raise InvalidArgument(
            f"Input {name!r} has {len(raw)} bytes, but each element takes {dtype.itemsize}."
        )
    if dtype is DType.BOOL:
        return np.asarray(np.frombuffer(raw, np.uint8) != 0)
    return np.frombuffer(raw, dtype.numpy)


def to_bytes(array: Array) -> bytes:
    if DType.of(array.dtype) is not DType.STRING:
        return array.tobytes()
    texts = [x if isinstance(x, bytes) else x.encode(errors="surrogateescape") for x in array.flat]
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def _split_strings(name: str, raw: memoryview) -> list[str]:
    texts, position = [], 0
    while position < len(raw):
        start = position + _LENGTH.size
        position = start + int.from_bytes(raw[position:start], "little")
        if position > len(raw):
            raise InvalidArgument(f"The bytes of input {name!r} end in the middle of a string.")
        texts.append(_text(name, bytes(raw[start:position])))
    return texts


def _text(name: str, encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"Input {name!r} holds a string that is not UTF-8.") from None
