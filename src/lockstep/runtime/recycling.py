"""Large arrays whose memory is used again once nobody holds them.

The system takes a page fault for every page of a new one, which can cost more than filling it.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.program.memory import aligned_bytes

_SMALLEST_BYTES = 1 << 17
_LARGEST_BYTES, _MOST_KEPT_BLOCKS = 128 << 20, 512
# A decoder's outputs are the next run's inputs, so two runs' are alive at once, in rounded sizes.
_KEPT_RUNS = 2.5


@functools.cache
def _holder_type(nbytes: int) -> type[ctypes.Array[ctypes.c_char]]:
    """A holder lends a block to NumPy, and lives as long as any view of that block does."""
    return ctypes.c_char * nbytes


def size_class(nbytes: int, smallest_step: int = 1) -> int:
    """A size rounded up to one of four in each power of two, which bounds waste and variety."""
    return nbytes + -nbytes % max(1 << max(nbytes.bit_length() - 3, 0), smallest_step)


class Recycler:
    """An allocator that reuses the blocks that it gave out last, for one thread at a time."""

    def __init__(self) -> None:
        self._blocks: list[tuple[Array, weakref.ref[Any]]] = []
        self._kept_bytes, self._room = 0, _LARGEST_BYTES

    def expect(self, nbytes: int) -> None:
        """Makes room for runs whose arrays have so many bytes together."""
        self._room = max(self._room, int(_KEPT_RUNS * nbytes))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if not _SMALLEST_BYTES <= nbytes <= _LARGEST_BYTES:
            return np.empty(shape, dtype)
        block = self._take(size_class(nbytes))
        holder: Any = _holder_type(block.size).from_buffer(block.data)
        self._blocks.append((block, weakref.ref(holder)))
        while self._kept_bytes > self._room or len(self._blocks) > _MOST_KEPT_BLOCKS:
            self._kept_bytes -= self._blocks.pop(0)[0].size
        return np.ndarray(shape, dtype, holder)

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
        """Like `empty` at each call, with no Python in between for a small array."""
        is_small = math.prod(shape) * dtype.itemsize < _SMALLEST_BYTES
        return functools.partial(np.empty if is_small else self.empty, shape, dtype)

    def clear(self) -> None:
        self._blocks, self._kept_bytes, self._room = [], 0, _LARGEST_BYTES

    def _take(self, nbytes: int) -> Array:
        for position, (block, holder) in enumerate(self._blocks):
            if block.size == nbytes and holder() is None:
                return self._blocks.pop(position)[0]
        self._kept_bytes += nbytes
        # NumPy aligns to 16 bytes, where each vector that a kernel stores would straddle two lines.
        return aligned_bytes(nbytes)
