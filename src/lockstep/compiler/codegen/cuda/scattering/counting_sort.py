"""A stable counting sort of a block's 64-bit entries, in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Value
from lockstep.compiler.codegen.llvm.memory import atomic

ENTRY_BYTES = 8
# The lanes of a warp that may share their bin with a neighbour before they count as grouped.
_MOST_ALIKE = 20


def entry_of(function: Function, number: Value, payload: Value) -> Value:
    """An entry has the number of a target above a word of payload."""
    return function.reinterpret(function.joined([function.reinterpret(payload, I32), number]), I64)


def number_in(function: Function, entry: Value) -> Value:
    return function.low_word(entry >> I32.bits)


@dataclass(frozen=True, kw_only=True)
class Item:
    """An `entry` for one of the bins. It is left out unless it `exists`."""

    exists: Value
    bin: Value
    entry: Value


@dataclass(frozen=True, kw_only=True)
class Counts:
    """The `start` and `length` of the bin with this thread's number, and the block's `total`."""

    start: Value
    length: Value
    total: Value


def table_entries(threads: int, most_bins: int) -> int:
    return threads // WARP * most_bins


class CountingSort:
    """The items are at their `places_by_warp`, and each warp counts its own in a cell for each bin.

    A cell has that count, or later their first place. Another has a bit for each lane that joins
    it. The sorted entries then take the room of both in the `table`.

    One that `tests_neighbours` is faster for items that come in groups, and takes more registers.
    """

    def __init__(
        self, frame: Frame, table: Value, most_bins: int, *, tests_neighbours: bool = True
    ) -> None:
        assert most_bins <= frame.threads
        self._tests_neighbours = tests_neighbours
        self._frame, self._function, self._table = frame, frame.function, table
        self._most_bins, self._thread = most_bins, frame.function.low_word(frame.thread)

    def sort(self, items: Sequence[Item], bins: Value) -> Counts:
        """No thread may still use the table. It ends with a barrier."""
        frame, function, warp = self._frame, self._function, self._thread // WARP
        with function.loop(self._thread % WARP, bins, WARP) as bin:
            self._set(self._cell(warp, bin), function.constant(I32, 0))
        frame.warp_barrier()
        cells = [self._cell(warp, item.bin) for item in items]
        ranks = self._ranks(items, cells)
        frame.barrier()
        counts = self._turn_counts_into_places(bins)
        frame.barrier()
        places = [function.load(I32, x) + rank for x, rank in zip(cells, ranks, strict=True)]
        frame.barrier()
        for item, place in zip(items, places, strict=True):
            with function.when(item.exists):
                function.store(item.entry, self._table, place)
        frame.barrier()
        return counts

    def _cell(self, warp: Value | int, bin: Value) -> Value:
        return self._function.offset(self._table, I32, warp * self._most_bins + bin)

    def _lanes_of(self, cell: Value) -> Value:
        return self._function.offset(cell, I32, table_entries(self._frame.threads, self._most_bins))

    def _set(self, cell: Value, count: Value) -> None:
        self._function.store(count, cell)
        self._function.store(self._function.constant(I32, 0), self._lanes_of(cell))

    def _ranks(self, items: Sequence[Item], cells: list[Value]) -> list[Value]:
        """Where neighbours share their bins, as sorted indices do, atomics would queue up."""
        frame, function, first = self._frame, self._function, items[0].bin
        if not (frame.can_match and self._tests_neighbours):
            return [self._rank(x, y, self._peers) for x, y in zip(items, cells, strict=True)]
        alike = function.intrinsic("ctpop", frame.ballot(first.equals(frame.exchange(first, 1))))
        ranks = [function.variable(first) for _ in items]
        for suits, peers in (
            (alike > _MOST_ALIKE, self._matches),
            (alike <= _MOST_ALIKE, self._peers),
        ):
            with function.when(suits):
                for rank, item, cell in zip(ranks, items, cells, strict=True):
                    rank.set(self._rank(item, cell, peers))
        return [rank.get() for rank in ranks]

    def _rank(self, item: Item, cell: Value, peers_of: Callable[[Item, Value], Value]) -> Value:
        """The number of this warp's earlier items in its bin."""
        function, frame, own = self._function, self._frame, 1 << self._thread % WARP
        peers, count = peers_of(item, cell), function.load(I32, cell)
        frame.warp_barrier()
        rank = count + function.intrinsic("ctpop", peers & own - 1)
        with function.when(item.exists & function.compare("ule", peers, own | own - 1)):
            self._set(cell, rank + 1)
        frame.warp_barrier()
        return rank

    def _peers(self, item: Item, cell: Value) -> Value:
        """A bit for each lane whose item exists and has the same bin."""
        function, own = self._function, 1 << self._thread % WARP
        atomic(function, "or", self._lanes_of(cell), function.select(item.exists, own, 0))
        self._frame.warp_barrier()
        return function.load(I32, self._lanes_of(cell))

    def _matches(self, item: Item, cell: Value) -> Value:
        """The same, in a time that grows with the number of different bins."""
        return self._frame.match(item.bin) & self._frame.ballot(item.exists)

    def _turn_counts_into_places(self, bins: Value) -> Counts:
        """A thread takes a bin."""
        function, zero = self._function, self._function.constant(I32, 0)
        cells = [self._cell(warp, self._thread) for warp in range(self._frame.threads // WARP)]
        has_bin, length = self._thread < bins, function.variable(zero)
        with function.when(has_bin):
            length.set(sum((function.load(I32, cell) for cell in cells), zero))
        start, total = self._frame.block_prefix_sum(length.get())
        with function.when(has_bin):
            counts = [function.load(I32, cell) for cell in cells[:-1]]
            for cell, place in zip(cells, itertools.accumulate(counts, initial=start), strict=True):
                function.store(place, cell)
        return Counts(start=start, length=length.get(), total=total)
