"""Collects a Program's constants into one block of memory."""

from __future__ import annotations

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.program.abi import ALIGNMENT
from lockstep.program.memory import aligned_bytes
from lockstep.threads import Threads

# One thread is bound by page faults and strided reads. A few fill the memory's bandwidth.
_COPYING_THREADS = 4


class Weights:
    """Arrays are kept as views until `finish`, so that each is copied just once."""

    def __init__(self) -> None:
        self._entries: dict[object, tuple[int, Array, DType]] = {}
        self._size = 0

    def add(self, values: Array, dtype: DType) -> int:
        """The offset at which `values` will lie, row-major, converted to `dtype`."""
        key = (values.ctypes.data, values.shape, values.strides, values.dtype, dtype)
        if key not in self._entries:
            self._entries[key] = (self._size, values, dtype)
            self._size += -(-values.size * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return self._entries[key][0]

    def finish(self) -> Array:
        block = aligned_bytes(self._size)

        def copy(entry: tuple[int, Array, DType]) -> None:
            offset, values, dtype = entry
            end = offset + values.size * dtype.itemsize
            with np.errstate(all="ignore"):
                np.copyto(
                    block[offset:end].view(dtype.numpy).reshape(values.shape), values, "unsafe"
                )
            block[end : end + -end % ALIGNMENT] = 0

        with Threads(_COPYING_THREADS, "lockstep-weights") as pool:
            list(pool.map(copy, self._entries.values()))
        return block
