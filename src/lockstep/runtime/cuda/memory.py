"""Device memory for tensors outside the arena."""

from __future__ import annotations

import ctypes
import heapq
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.errors import OutOfMemory
from lockstep.program.abi import ALIGNMENT
from lockstep.runtime.capacity import Capacity, describe_bytes
from lockstep.runtime.cuda.card import Card, Owned
from lockstep.runtime.recycling import size_class


class Budget:
    """The device memory of one session: its weights, arenas and buffers, up to `limit` bytes."""

    def __init__(self, card: Card, limit: int | None) -> None:
        self.capacity = (
            Capacity(card.memory, f"the {card.name} has")
            if limit is None or limit >= card.memory
            else Capacity(limit, "gpu_mem_limit allows")
        )
        self._card, self._counting = card, threading.RLock()
        # An entry goes with its memory, and no interrupt can come between the two.
        self._sizes: dict[weakref.ref[Owned], int] = {}

    def allocate(self, nbytes: int) -> Owned:
        with self._counting:
            if (used := sum(self._sizes.values())) + nbytes > self.capacity.nbytes:
                raise self.capacity.refusal(
                    f"The session holds {describe_bytes(used)} on the GPU and needs another "
                    f"{describe_bytes(nbytes)}"
                )
            memory = self._card.allocate(nbytes)
            self._sizes[weakref.ref(memory, self._sizes.pop)] = nbytes
        return memory


@dataclass(slots=True)
class _Loan:
    """`free` is the heap that the memory goes back to."""

    memory: Owned | None
    free: list[tuple[int, Owned]]


class Lease:
    """Memory that returns to its pool when this object goes."""

    __slots__ = ("__weakref__", "_memory", "address", "loan")

    def __init__(self, memory: Owned, free: list[tuple[int, Owned]]) -> None:
        self.address, self._memory, self.loan = memory.handle, memory, _Loan(memory, free)

    def retire(self) -> None:
        """Another library's streams may use the memory last. Freeing it waits for them."""
        self.loan.memory, self.loan.free = None, []


class BufferPool:
    """All work is on one stream, so memory can be reused while kernels still read it.

    The lowest free address is taken first: equal runs get equal addresses, and replay one graph.
    `wait` returns when the stream is idle.
    """

    def __init__(self, budget: Budget, wait: Callable[[], None]) -> None:
        self._budget, self._wait = budget, wait
        self._free: dict[int, list[tuple[int, Owned]]] = defaultdict(list)
        self._loans: dict[weakref.ref[Lease], _Loan] = {}
        # The end of a lease runs no Python code, in which a Ctrl-C would be lost.
        self._ended: list[weakref.ref[Lease]] = []

    def lease(self, nbytes: int) -> Lease:
        nbytes = size_class(nbytes, ALIGNMENT)
        self._take_back()
        free = self._free[nbytes]
        lease = Lease(heapq.heappop(free)[1] if free else self.allocate(nbytes), free)
        self._loans[weakref.ref(lease, self._ended.append)] = lease.loan
        return lease

    def _take_back(self) -> None:
        while self._ended:
            loan = self._loans.pop(self._ended.pop())
            if loan.memory is not None:
                heapq.heappush(loan.free, (loan.memory.handle, loan.memory))

    def allocate(self, nbytes: int) -> Owned:
        """Memory outside the pool. If room is short, the pool gives up what is not leased."""
        try:
            return self._budget.allocate(nbytes)
        except OutOfMemory:
            self._wait()
            self.clear()
        return self._budget.allocate(nbytes)

    def clear(self) -> None:
        """Frees what is not leased now, and the rest when its lease ends."""
        self._loans.clear()
        self._ended.clear()
        for free in self._free.values():
            free.clear()


def words_at(memory: Owned, count: int) -> ctypes.Array[ctypes.c_int64]:
    """Pinned memory as zeroed words, which keep it alive."""
    record = (ctypes.c_int64 * count).from_address(memory.handle)
    ctypes.memset(record, 0, ctypes.sizeof(record))
    vars(record)["memory"] = memory
    return record
