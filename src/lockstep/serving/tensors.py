"""The elements of a tensor in the Open Inference Protocol: as JSON, and as raw bytes."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.tools.inputs.conversion import NOT_FINITE, text_of

DATATYPES = {
    DType.BOOL: "BOOL",
    DType.STRING: "BYTES",
    DType.BFLOAT16: "BF16",
    **{DType[f"FLOAT{bits}"]: f"FP{bits}" for bits in (16, 32, 64)},
    **{DType[name]: name for bits in (8, 16, 32, 64) for name in (f"INT{bits}", f"UINT{bits}")},
}

_LENGTH = struct.Struct("<I")


def to_json(array: Array) -> list[Any]:
    dtype = DType.of(array.dtype)
    if dtype is DType.STRING:
        return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
    numbers = array.astype(dtype.computed.numpy, copy=False).ravel()
    values: list[Any] = numbers.tolist()
    for position in np.flatnonzero(~np.isfinite(numbers)):
        values[position] = next(k for k, x in NOT_FINITE.items() if str(x) == str(values[position]))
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
    if array.dtype.kind not in "OSU":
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
        texts.append(text_of(name, bytes(raw[start:position])))
    return texts
