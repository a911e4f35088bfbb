"""Element types as the C API has them: its own numbers, and packed below eight bits."""

from __future__ import annotations

import math

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import UnsupportedModel

_ABSENT = (DType.OBJECT, DType.FLOAT6_E2M3FN, DType.FLOAT6_E3M2FN)
# All others have ONNX's number.
_RENUMBERED = {DType.UINT2: 24, DType.INT2: 25, DType.FLOAT8_E8M0FNU: 26}
_NUMBERS = {dtype: dtype.value for dtype in DType if dtype not in _ABSENT} | _RENUMBERED
_DTYPES = {number: dtype for dtype, number in _NUMBERS.items()}


def number_of(dtype: DType) -> int:
    if dtype not in _NUMBERS:
        raise UnsupportedModel(
            f"onnxruntime's C API has no type {dtype}. Cast that input or output in the model."
        )
    return _NUMBERS[dtype]


def dtype_numbered(number: int) -> DType:
    if number not in _DTYPES:
        raise UnsupportedModel("lockstep has no complex numbers. Use a tensor of real ones.")
    return _DTYPES[number]


def is_packed(dtype: DType) -> bool:
    """The first element is in a byte's lowest bits."""
    return 1 < dtype.bits < 8


def packed_size(shape: tuple[int, ...], dtype: DType) -> int:
    return -(-math.prod(shape) * dtype.bits // 8)


def _shifts(dtype: DType) -> Array:
    return np.arange(0, 8, dtype.bits, dtype=np.uint8)


def unpack(packed: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    codes: Array = (packed[:, None] >> _shifts(dtype)) & ((1 << dtype.bits) - 1)
    return codes.ravel()[: math.prod(shape)].view(dtype.numpy).reshape(shape)


def pack(array: Array, dtype: DType) -> Array:
    shifts, codes = _shifts(dtype), array.ravel().view(np.uint8) & ((1 << dtype.bits) - 1)
    groups = np.pad(codes, (0, -codes.size % shifts.size)).reshape(-1, shifts.size)
    packed: Array = np.bitwise_or.reduce(groups << shifts, axis=1)
    return packed
