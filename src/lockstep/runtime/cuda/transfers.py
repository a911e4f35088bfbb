"""Copies between NumPy arrays and a GPU, on one stream."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

from lockstep.dtypes import Array
from lockstep.program.abi import ALIGNMENT
from lockstep.program.memory import address_of
from lockstep.runtime.cuda.card import Card, Owned
from lockstep.runtime.recycling import Recycler
from lockstep.runtime.values import Value

# The driver stages a larger array by itself, and sends one piece while it copies the next.
_LARGEST_STAGED = 2 << 20
_LEAST_PINNED, _MOST_PINNED = 1 << 20, 1 << 28


class Transfers:
    """Small arrays go through pinned memory, so that a copy does not wait for the stream."""

    def __init__(self, card: Card, stream: int, recycler: Recycler) -> None:
        self._card, self._call, self._stream = card, card.driver.call, stream
        self._recycler = recycler
        self._blocks: list[Owned] = []
        self._capacity = self._used = 0

    def upload(self, address: int, array: Array) -> None:
        if nbytes := array.nbytes:
            source = address_of(array)
            if staged := self._pinned(nbytes):
                source = ctypes.memmove(staged, source, nbytes)
            self._call("cuMemcpyHtoDAsync_v2", address, source, nbytes, self._stream)

    def download(self, values: Iterable[Value]) -> list[Array]:
        """New arrays with the values' contents. It waits for the stream, even without any."""
        arrays, staged_copies = [], []
        for value in values:
            arrays.append(array := self._recycler.empty(value.shape, value.dtype.numpy))
            if nbytes := array.nbytes:
                final, staged = address_of(array), self._pinned(nbytes)
                self._call(
                    "cuMemcpyDtoHAsync_v2", staged or final, value.address, nbytes, self._stream
                )
                if staged:
                    staged_copies.append((final, staged, nbytes))
        self._call("cuStreamSynchronize", self._stream)
        for copy in staged_copies:
            ctypes.memmove(*copy)
        self.reset()
        return arrays

    def reset(self) -> None:
        """For when the stream is idle. Until then, pinned memory is handed out front to back."""
        del self._blocks[:-1]
        self._used = 0

    def _pinned(self, nbytes: int) -> int | None:
        if nbytes > _LARGEST_STAGED:
            return None
        if self._used + nbytes > self._capacity:
            capacity = max(2 * self._capacity, nbytes, _LEAST_PINNED)
            if capacity > _MOST_PINNED:
                return None
            self._blocks.append(self._card.allocate_pinned(capacity))
            self._capacity, self._used = capacity, 0
        address = self._blocks[-1].handle + self._used
        self._used += nbytes + -nbytes % ALIGNMENT
        return address
