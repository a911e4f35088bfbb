"""Host memory with the alignment that generated code likes."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.program.abi import ALIGNMENT

# The word after an object's header, at the position of the object's own first word.
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def aligned_bytes(count: int) -> Array:
    raw = np.empty(count + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + count]


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def aligned_pieces(sizes: Sequence[int]) -> list[Array]:
    """Arrays of these padded sizes in one block, since only a large one gets huge pages."""
    return np.split(aligned_bytes(sum(sizes)), list(itertools.accumulate(sizes[:-1])))


def address_of(array: Array) -> int:
    """An array's address, read from its C structure, since `array.ctypes` is slow."""
    assert isinstance(array, np.ndarray)
    address: int = _FIRST_FIELDS[id(array) >> 3]
    return address


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self._owner = interface, owner


def array_at(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: tuple[int, ...] | None = None,
    owner: Any = None,
) -> Array:
    """An array over memory that exists already, which keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    # The interface has no names for narrow floats.
    layout = {"shape": shape, "strides": strides, "typestr": np.dtype(f"u{dtype.itemsize}").str}
    return np.asarray(_Memory({"version": 3, "data": (address, False), **layout}, owner)).view(
        dtype
    )
