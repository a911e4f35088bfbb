"""Element types, shared by the compiler and the runtime."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(enum.Enum):
    """An ONNX element type. The value is its number in `TensorProto.DataType`.

    Types below eight bits take one byte for each element, as they do in NumPy. A string, sequence,
    map or optional is stored as a 64-bit handle into the run's table of host objects.
    """

    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    BFLOAT16 = 16
    FLOAT8_E4M3FN = 17
    FLOAT8_E4M3FNUZ = 18
    FLOAT8_E5M2 = 19
    FLOAT8_E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4_E2M1FN = 23
    FLOAT8_E8M0FNU = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6_E2M3FN = 27
    FLOAT6_E3M2FN = 28
    OBJECT = -1

    def __init__(self, number: int) -> None:
        self.label = self.name.lower()
        self.is_float = "FLOAT" in self.name
        self.is_integer = "INT" in self.name
        self.is_signed = self.name.startswith("INT")
        self.is_handle = self.name in ("STRING", "OBJECT")
        digits = "".join(filter(str.isdigit, self.name.partition("_")[0]))
        self.bits = 64 if self.is_handle else int(digits or 1)
        self.itemsize = max(self.bits // 8, 1)

    def __str__(self) -> str:
        return self.label

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of a stored element."""
        if self.is_handle:
            return np.dtype(np.int64)
        if hasattr(np, self.label):
            return np.dtype(self.label)
        import ml_dtypes  # Slow to import, and few models need it.

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.label))
        return narrow

    @property
    def computed(self) -> DType:
        """The type in which arithmetic on this type is done."""
        if self.is_handle:
            return DType.INT64
        if self.is_float and self.bits < 32:
            return DType.FLOAT32
        if self.is_integer and self.bits < 8:
            return DType.INT8 if self.is_signed else DType.UINT8
        return self

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and the largest value of an integer or boolean type."""
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(dtype: np.dtype[Any]) -> DType:
        """The element type that a NumPy type holds."""
        return DType.STRING if dtype.kind in "OSU" else DType[dtype.name.upper()]


def integer_type(bits: int, *, signed: bool) -> DType:
    return DType[f"INT{bits}" if signed else f"UINT{bits}"]
