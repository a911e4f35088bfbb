"""Packs a Program's constants, each large one into a piece of its own that variants can share."""

from __future__ import annotations

import hashlib

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.program.memory import aligned_pieces, padded
from lockstep.program.program import Weight
from lockstep.threads import Threads

# One thread is bound by page faults and strided reads. A few fill the memory's bandwidth.
_COPYING_THREADS = 4
# Smaller constants lie together in the first piece.
_FEWEST_BYTES_ALONE = 16 << 10


class Weights:
    """Collects a Program's constants. They stay views until `finish`, so each is copied once."""

    def __init__(self) -> None:
        self._entries: dict[object, tuple[tuple[int, int], Array, DType]] = {}
        self._sizes = [0]

    def add(self, values: Array, dtype: DType) -> tuple[int, int]:
        """The piece and the offset at which `values` will lie, row-major, converted to `dtype`."""
        key = (values.ctypes.data, values.shape, values.strides, values.dtype, dtype)
        if key not in self._entries:
            size, piece = padded(values.size * dtype.itemsize), 0
            if size >= _FEWEST_BYTES_ALONE:
                piece = len(self._sizes)
                self._sizes.append(0)
            self._entries[key] = (piece, self._sizes[piece]), values, dtype
            self._sizes[piece] += size
        return self._entries[key][0]

    def finish(self) -> tuple[Weight, ...]:
        pieces = aligned_pieces(self._sizes)

        def copy(entry: tuple[tuple[int, int], Array, DType]) -> None:
            (piece, offset), values, dtype = entry
            size, place = values.size * dtype.itemsize, pieces[piece][offset:]
            with np.errstate(all="ignore"):
                np.copyto(place[:size].view(dtype.numpy).reshape(values.shape), values, "unsafe")
            place[size : padded(size)] = 0

        with Threads(_COPYING_THREADS, "lockstep-weights") as pool:
            list(pool.map(copy, self._entries.values()))
            return tuple(pool.map(lambda x: Weight(hashlib.sha256(x.data).hexdigest(), x), pieces))
