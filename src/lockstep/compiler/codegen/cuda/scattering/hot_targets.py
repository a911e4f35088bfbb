"""Combines a target that has nearly all updates of a batch, as padding does, without a sort.

Its additions follow each other, so their time is the kernel's. The next tile is on its way from
memory meanwhile, and the bucket's other entries are put aside until they are many.
"""

from __future__ import annotations

import itertools

from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering.buckets import BATCH, Batch
from lockstep.compiler.codegen.cuda.scattering.counting_sort import entry_of, number_in
from lockstep.compiler.codegen.cuda.scattering.runs import Terms, fold
from lockstep.compiler.codegen.cuda.scattering.tiles import Group, Tile
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value, Variable

_MOST_PUT_ASIDE, _MOST_OTHERS = BATCH // 2, BATCH // 4


class HotTarget:
    """The `table` has the entries that are `aside`, and the positions of the target's own."""

    def __init__(self, group: Group, table: Value, tile: Tile, aside: Variable) -> None:
        frame, function = group.frame, group.frame.function
        self._group, self._frame, self._function = group, frame, function
        self._table, self._tile, self._thread = table, tile, function.low_word(frame.thread)
        self._positions = function.offset(table, I64, _MOST_PUT_ASIDE)
        self._number, self._aside = frame.shared(I32, 1), aside

    def take(self, batch: Batch) -> Value:
        """Returns how many updates, or 0. The target is the first entry's, unless any are aside."""
        frame, function, aside = self._frame, self._function, self._aside.get()
        with function.when(aside.equals(0) & self._thread.equals(0)):
            function.store(number_in(function, batch.entries[0]), self._number)
        frame.barrier()
        number = function.load(I32, self._number)
        are_others = [
            (place < batch.count) & number_in(function, entry).differs_from(number)
            for place, entry in zip(batch.places, batch.entries, strict=True)
        ]
        ranks, others = self._ranks(are_others)
        suits = (others < batch.count) & (others <= _MOST_OTHERS)
        with function.when(takes := suits & (aside + others <= _MOST_PUT_ASIDE)):
            for place, entry, is_other, rank in zip(
                batch.places, batch.entries, are_others, ranks, strict=True
            ):
                with function.when(is_other):
                    function.store(entry, self._table, aside + rank)
                with function.when(~is_other):
                    function.store(function.low_word(entry), self._positions, place - rank)
            self._aside.set(aside + others)
            frame.barrier()
        return function.select(takes, batch.count - others, 0)

    def give_back(self, places: list[Value]) -> Batch:
        """The entries that are aside. It ends with a barrier."""
        entries = [self._function.load(I64, self._table, place) for place in places]
        batch = Batch(count=self._aside.get(), places=places, entries=entries)
        self._aside.set(self._function.constant(I32, 0))
        self._frame.barrier()
        return batch

    def _ranks(self, flags: list[Value]) -> tuple[list[Value], Value]:
        """The set flags before each of this thread's places, and those of the whole block."""
        frame, function, lane = self._frame, self._function, self._thread % WARP
        votes, earlier = list(map(frame.ballot, flags)), (function.constant(I32, 1) << lane) - 1
        counts = [function.intrinsic("ctpop", vote) for vote in votes]
        in_warp = function.select(lane.equals(WARP - 1), sum(counts[1:], counts[0]), 0)
        before, total = frame.block_prefix_sum(in_warp)
        starts = itertools.accumulate(counts[:-1], initial=before)
        own = [function.intrinsic("ctpop", vote & earlier) for vote in votes]
        return [start + rank for start, rank in zip(starts, own, strict=True)], total

    def combine(self, count: Value) -> None:
        """The updates that it has taken. A thread adds up each column."""
        frame, function, group, tile = self._frame, self._function, self._group, self._tile
        number = function.load(I32, self._number)
        updates = list(
            map(function.variable, self._gather(number, function.constant(I32, 0), count))
        )
        row = group.row_at(group.point_of(self._entry(number, 0)), self._thread)
        adds = row.exists & (self._thread // group.columns.width >> group.strip_bits).equals(0)
        total = function.variable(function.constant(tile.type.times(1), 0))
        with function.when(adds):
            total.set(row.scope.at([]).load(group.place))
        with function.loop(0, count, tile.height) as first:
            tile.store([update.get() for update in updates])
            frame.barrier()
            following = self._gather(number, first + tile.height, count)
            for update, value in zip(updates, following, strict=True):
                update.set(value)
            with function.when(adds):
                total.set(self._folded(total.get(), function.minimum(count - first, tile.height)))
            frame.barrier()
        with function.when(adds):
            row.scope.at([]).store(group.place, total.get())

    def _entry(self, number: Value, rank: Value | int) -> Value:
        return entry_of(self._function, number, self._function.load(I32, self._positions, rank))

    def _gather(self, number: Value, first: Value, count: Value) -> list[Value]:
        ranks = [self._function.minimum(first + line, count - 1) for line in self._tile.lines]
        return [self._group.own_update(self._entry(number, rank)) for rank in ranks]

    def _folded(self, total: Value, count: Value) -> Value:
        kernel, width = self._group.kernel, self._group.columns.width
        strip = self._tile.cell(self._thread // width, 0)
        first = self._function.offset(strip, total.type, self._thread % width)
        terms = Terms(first=first, count=count, spacing=width, are_many=True)
        assert kernel.operation is not None
        return fold(self._frame, kernel.operation, kernel.value.dtype, total, terms)
