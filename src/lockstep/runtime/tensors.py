"""A tensor in a GPU's memory, as callers pass it and get it back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lockstep.dtypes import Array, DType


@dataclass(frozen=True, slots=True, eq=False)
class GpuTensor:
    """A strided tensor on the card `gpu`. `strides` are in bytes, and `owner` keeps it alive.

    Its contents are ready once the work that is queued on the default stream has run.
    """

    gpu: int
    address: int
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    owner: Any = None
    is_writable: bool = True

    @classmethod
    def dense(
        cls, gpu: int, address: int, shape: tuple[int, ...], dtype: DType, owner: Any = None
    ) -> GpuTensor:
        return cls(gpu, address, shape, dtype, dense_strides(shape, dtype), owner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape, self.dtype)
        return (
            self.strides == wanted
            or 0 in self.shape
            or all(
                n == 1 or x == y for n, x, y in zip(self.shape, self.strides, wanted, strict=True)
            )
        )


Tensor: TypeAlias = Array | GpuTensor


def dense_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    strides, stride = [], dtype.itemsize
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return tuple(reversed(strides))


def gpu_of(tensor: Tensor) -> int | None:
    return tensor.gpu if isinstance(tensor, GpuTensor) else None


def dtype_of(tensor: Tensor) -> DType:
    return tensor.dtype if isinstance(tensor, GpuTensor) else DType.of(tensor.dtype)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_dense if isinstance(tensor, GpuTensor) else tensor.flags.c_contiguous


def bounds_of(tensor: Tensor) -> tuple[int, int]:
    """The address of the first byte, and that after the last. Hosts and GPUs share one space."""
    if 0 in tensor.shape:
        return 0, 0
    if not isinstance(tensor, GpuTensor):
        return np.lib.array_utils.byte_bounds(tensor)
    reaches = [(n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return (
        tensor.address + sum([reach for reach in reaches if reach < 0]),
        tensor.address + sum([reach for reach in reaches if reach > 0]) + tensor.dtype.itemsize,
    )


def overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return first[0] < second[1] and second[0] < first[1]
