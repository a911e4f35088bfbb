"""Combines a target that has most of a bucket's updates, as padding does, without a sort.

Its additions follow each other, so their time is the kernel's. The warps therefore specialize. A
consumer only adds up tiles, while producers gather the next and put the other entries aside.
"""

from __future__ import annotations

import itertools
from typing import Protocol

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering.buckets import BATCH, Batch, Window
from lockstep.compiler.codegen.cuda.scattering.counting_sort import ENTRY_BYTES, number_in
from lockstep.compiler.codegen.cuda.scattering.hot_tiles import MOST_LINES, MOST_TILE_BYTES, HotTile
from lockstep.compiler.codegen.llvm.builder import I1, I32, I64, Value, Variable
from lockstep.compiler.schedule.kernels import ScatterKernel

# The entries of a whole tile fit, so each pass makes progress.
_MOST_PUT_ASIDE = MOST_LINES
_CANDIDATES, _PROPOSERS_APART, _LEAST_SHARE = 3, 2 * WARP + 1, 2 / 3
# The shared memory that it takes beside its table, and the most that it takes in that.
HOT_BYTES = 2 * WARP * I32.bits // 8
MOST_TABLE_BYTES = _MOST_PUT_ASIDE * ENTRY_BYTES + MOST_TILE_BYTES


class Elements(Protocol):
    """Where a kernel has the updates and the totals of its entries."""

    def own_update(self, entry: Value) -> Value:
        """The strip of columns that this thread gathers."""

    def load_total(self, entry: Value, column: Value) -> Value:
        """Any number, if the block has no such element."""

    def store_total(self, total: Value, entry: Value, column: Value) -> None:
        """Only if the block has such an element."""


class HotTarget:
    """Its `table` has room for the entries that are aside, and behind them for a tile."""

    def __init__(
        self, frame: Frame, kernel: ScatterKernel, elements: Elements, window: Window, table: Value
    ) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._elements, self._window, self._table = elements, window, table
        self._thread = frame.function.low_word(frame.thread)
        self._candidate = frame.shared(I64, 1)
        # The lines in the tile, the entries that are aside, and the rank at which the pass ended.
        self._lines, self._aside, self._end = (frame.shared(I32, 1) for _ in range(3))

    def next_batch(self, start: Variable, is_likely: Value) -> tuple[Batch, Value]:
        """The entries that are left for the caller, and whether it has used the table.

        It moves the `start` past them, and past all that it has combined.
        """
        function, first = self._function, start.get()
        batch = self._window.batch_from(self._frame, first)
        count, *entries = map(function.variable, (batch.count, *batch.entries))
        is_hot = function.variable(function.constant(I1, 0))
        start.set(first + BATCH)
        with function.when(is_likely & (batch.count > BATCH // 2), is_rare=True):
            self._search(batch, is_hot)
        with function.when(is_hot.get(), is_rare=True):
            self._combine(first)
            start.set(function.load(I32, self._end))
            count.set(function.load(I32, self._aside))
            for entry, place in zip(entries, batch.places, strict=True):
                entry.set(function.load(I64, self._table, place))
            self._frame.barrier()
        left = Batch(count=count.get(), places=batch.places, entries=[x.get() for x in entries])
        return left, is_hot.get()

    def _search(self, batch: Batch, is_found: Variable) -> None:
        """Tries the targets of a few entries on a sample, for which each thread gives one."""
        frame, function, entry = self._frame, self._function, batch.entries[0]
        proposer, each = function.variable(function.constant(I32, 0)), len(batch.entries)
        with function.forever() as done:
            with function.when(self._thread.equals(proposer.get())):
                function.store(entry, self._candidate)
            frame.barrier()
            is_hit = number_in(function, entry).equals(self._hot_number())
            hits = frame.count_threads(is_hit & (batch.places[0] < batch.count))
            is_found.set(hits * round(each / _LEAST_SHARE) > batch.count)
            proposer.set(proposer.get() + _PROPOSERS_APART)
            has_tried_all = proposer.get() >= _CANDIDATES * _PROPOSERS_APART
            function.leave_if(is_found.get() | has_tried_all, done)

    def _hot_number(self) -> Value:
        return number_in(self._function, self._function.load(I64, self._candidate))

    def _combine(self, first: Value) -> None:
        """From that rank on, until the window ends or too many entries are aside."""
        function = self._function
        tile = HotTile(
            self._frame, self._kernel, function.offset(self._table, I64, _MOST_PUT_ASIDE)
        )
        with function.when(tile.is_producer):
            self._produce(tile, first)
        with function.when(~tile.is_producer):
            self._consume(tile)
        self._frame.barrier()

    def _produce(self, tile: HotTile, first: Value) -> None:
        function, window, hot = self._function, self._window, self._hot_number()
        start, aside = function.variable(first), function.variable(function.constant(I32, 0))
        ahead = list(map(function.variable, window.entries_at(first, tile.lines, tile.stretch)))
        with function.forever() as done:
            entries, left = [entry.get() for entry in ahead], window.length - start.get()
            updates = list(map(self._elements.own_update, entries))
            following = window.entries_at(start.get() + tile.height, tile.lines, tile.stretch)
            hits, others = self._classify(tile, entries, hot, left)
            places, end = self._places_aside(tile.frame, others, aside.get())
            terms = tile.terms(updates, hits)
            count = function.select(end <= _MOST_PUT_ASIDE, function.minimum(left, tile.height), 0)
            self._hand_over(tile, terms, count)
            function.leave_if(count.equals(0), done)
            for entry, is_other, place in zip(entries, others, places, strict=True):
                with function.when(is_other):
                    function.store(entry, self._table, place)
            start.set(start.get() + count)
            aside.set(end)
            for variable, entry in zip(ahead, following, strict=True):
                variable.set(entry)
        with function.when(self._thread.equals(0)):
            function.store(start.get(), self._end)
            function.store(aside.get(), self._aside)

    def _classify(
        self, tile: HotTile, entries: list[Value], hot: Value, count: Value
    ) -> tuple[list[Value], list[Value]]:
        """Which of the first `count` lines are hot, and which this thread puts aside."""
        hits, others = [], []
        for line, entry in zip(tile.lines, entries, strict=True):
            exists, is_hot = line < count, number_in(self._function, entry).equals(hot)
            hits.append(exists & is_hot)
            others.append(exists & ~is_hot & tile.own_strip.equals(0))
        return hits, others

    def _places_aside(
        self, frame: Frame, flags: list[Value], first: Value
    ) -> tuple[list[Value], Value]:
        """Those of this thread's flagged entries, and the end of all. It has the first barrier."""
        counts = [self._function.convert("zext", flag, I32) for flag in flags]
        before, total = frame.block_prefix_sum(sum(counts[1:], counts[0]))
        return list(itertools.accumulate(counts[:-1], initial=first + before)), first + total

    def _hand_over(self, tile: HotTile, terms: list[Value], count: Value) -> None:
        tile.store(terms)
        with self._function.when(self._thread.equals(0)):
            self._function.store(count, self._lines)
        tile.frame.barrier()

    def _consume(self, tile: HotTile) -> None:
        """The spare warps only keep in step."""
        function, entry = self._function, self._function.load(I64, self._candidate)
        total = function.variable(self._elements.load_total(entry, tile.own_column))
        with function.forever() as done:
            # The producers store the tile between these two.
            tile.frame.barrier()
            tile.frame.barrier()
            function.leave_if((count := function.load(I32, self._lines)).equals(0), done)
            with function.when(tile.is_consumer):
                tile.fold(count, total)
        with function.when(tile.is_consumer):
            self._elements.store_total(total.get(), entry, tile.own_column)
