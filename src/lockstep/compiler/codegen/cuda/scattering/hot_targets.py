"""Combines a target that has a large part of a bucket's updates, as padding does, without a sort.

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
from lockstep.compiler.codegen.cuda.scattering.tiles import STRIP_BYTES, Columns
from lockstep.compiler.codegen.llvm.builder import I1, I8, I32, I64, Value, Variable, type_of
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.schedule.kernels import ScatterKernel

# Wide rows need more producers, to be gathered as fast as they are added.
_PRODUCERS, _PRODUCERS_OF_STRIPS, _LINES_OF_A_THREAD = 256, 384, 4
# The entries of a whole tile fit, so each pass makes progress.
_MOST_PUT_ASIDE = BATCH * 3 // 4
_CANDIDATES, _LEAST_SHARE = 3, 2 / 3
# Between the columns of a tile, so that neighbouring threads use different banks.
_PADDING = 8
# The shared memory that it takes beside its table, and the most that it takes in that.
HOT_BYTES = 2 * WARP * I32.bits // 8
MOST_TABLE_BYTES = (
    _MOST_PUT_ASIDE * ENTRY_BYTES
    + (_PRODUCERS_OF_STRIPS + _PADDING) * _LINES_OF_A_THREAD * STRIP_BYTES
)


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
        producers = _PRODUCERS if Columns(kernel).width == 1 else _PRODUCERS_OF_STRIPS
        self._producers = frame.by_scheduler().with_barrier(1, producers)
        self._both = frame.with_barrier(2, producers + WARP)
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
            proposer.set(proposer.get() + 2 * WARP + 1)
            function.leave_if(is_found.get() | (proposer.get() > _CANDIDATES * 2 * WARP), done)

    def _hot_number(self) -> Value:
        return number_in(self._function, self._function.load(I64, self._candidate))

    def _combine(self, first: Value) -> None:
        """From that rank on, until the window ends or too many entries are aside."""
        function, producers = self._function, self._producers.threads
        tile = _Tile(
            self._producers, self._kernel, function.offset(self._table, I64, _MOST_PUT_ASIDE)
        )
        warp = function.low_word(self._producers.thread) // WARP
        with function.when(warp < producers // WARP):
            self._produce(tile, first)
        # It has a scheduler to itself, as another warp's instructions would delay each addition.
        with function.when(warp.equals(self._frame.threads // WARP - 1)):
            self._consume(tile)
        self._frame.barrier()

    def _produce(self, tile: _Tile, first: Value) -> None:
        function, window, hot = self._function, self._window, self._hot_number()
        start, aside = function.variable(first), function.variable(function.constant(I32, 0))
        ahead = list(map(function.variable, window.entries_at(first, tile.lines, tile.stretch)))
        with function.forever() as done:
            entries, left = [entry.get() for entry in ahead], window.length - start.get()
            updates = list(map(self._elements.own_update, entries))
            following = window.entries_at(start.get() + tile.height, tile.lines, tile.stretch)
            lines = [
                (x < left, number_in(function, y).equals(hot))
                for x, y in zip(tile.lines, entries, strict=True)
            ]
            others = [exists & ~is_hit & tile.own_strip.equals(0) for exists, is_hit in lines]
            fits = self._put_aside(entries, others, aside)
            count = function.select(fits, function.minimum(left, tile.height), 0)
            self._hand_over(tile, tile.terms(updates, [x & y for x, y in lines]), count)
            function.leave_if(count.equals(0), done)
            start.set(start.get() + count)
            for entry, value in zip(ahead, following, strict=True):
                entry.set(value)
        with function.when(self._thread.equals(0)):
            function.store(start.get(), self._end)
            function.store(aside.get(), self._aside)

    def _put_aside(self, entries: list[Value], flags: list[Value], aside: Variable) -> Value:
        """All that are flagged, if they fit. Returns whether they did."""
        function = self._function
        counts = [function.convert("zext", flag, I32) for flag in flags]
        before, count = self._producers.block_prefix_sum(sum(counts[1:], counts[0]))
        places = itertools.accumulate(counts[:-1], initial=aside.get() + before)
        fits = aside.get() + count <= _MOST_PUT_ASIDE
        for entry, flag, place in zip(entries, flags, list(places), strict=True):
            with function.when(flag & fits):
                function.store(entry, self._table, place)
        aside.set(aside.get() + function.select(fits, count, 0))
        return fits

    def _hand_over(self, tile: _Tile, terms: list[Value], count: Value) -> None:
        self._both.barrier()
        tile.store(terms)
        with self._function.when(self._thread.equals(0)):
            self._function.store(count, self._lines)
        self._both.barrier()

    def _consume(self, tile: _Tile) -> None:
        """A lane adds up each column."""
        function, lane = self._function, self._thread % WARP
        entry, column = function.load(I64, self._candidate), tile.own_column
        total = function.variable(self._elements.load_total(entry, column))
        with function.forever() as done:
            # The producers store the tile between these two.
            self._both.barrier()
            self._both.barrier()
            function.leave_if((count := function.load(I32, self._lines)).equals(0), done)
            with function.when(lane < tile.columns):
                tile.fold(count, total)
        with function.when(lane < tile.columns):
            self._elements.store_total(total.get(), entry, column)


class _Tile:
    """It has `height` lines, column by column. A producer has some `lines` of its `own_strip`."""

    def __init__(self, frame: Frame, kernel: ScatterKernel, address: Value) -> None:
        assert kernel.operation is not None
        function, columns = frame.function, Columns(kernel)
        self._frame, self._function, self._address = frame, function, address
        self._operation, self._dtype = kernel.operation, columns.dtype
        self._bits, self.own_strip = columns.strip_bits_in(frame), columns.own_strip(frame)
        self._type = type_of(columns.dtype)
        self._stored = (I8 if self._type == I1 else self._type).times(_LINES_OF_A_THREAD)
        self.columns = function.constant(I32, columns.width) << self._bits
        self._own_place = (function.low_word(frame.thread) >> self._bits) % columns.width
        self.own_column = self.own_strip * columns.width + self._own_place
        # The lines of one warp.
        self.stretch = function.constant(I32, WARP * _LINES_OF_A_THREAD) >> self._bits
        self.height = self.stretch * (frame.threads // WARP)
        first = (function.low_word(frame.thread) >> self._bits) * _LINES_OF_A_THREAD
        self.lines = [first + line for line in range(_LINES_OF_A_THREAD)]

    def terms(self, updates: list[Value], are_hits: list[Value]) -> list[Value]:
        """A vector for each column. Other lines get neutral terms, which spares a compaction."""
        function, operation = self._function, self._operation
        # Only a negative zero leaves every sum as it is.
        number = -0.0 if operation == "add" else neutral_element(operation, self._dtype)
        neutral = function.constant(updates[0].type, number)
        strips = [function.select(x, y, neutral) for x, y in zip(are_hits, updates, strict=True)]
        columns = zip(*map(function.scalars, strips), strict=True)
        return [function.convert("zext", function.joined(x), self._stored) for x in columns]

    def store(self, terms: list[Value]) -> None:
        for place, vector in enumerate(terms):
            column = self._column(self._function.constant(I32, place))
            self._function.store(vector, column, self.lines[0], aligned=_LINES_OF_A_THREAD)

    def fold(self, count: Value, total: Variable) -> None:
        function, scope = self._function, self._frame.scope
        terms = self._column(self._own_place)
        # A loop's first load holds up its additions, so its body is as long as the lowest tile.
        with function.loop(0, count, at_once := self._frame.threads) as line:
            self._frame.forbid_unrolling()
            first = function.offset(terms, self._stored, line)
            for place in range(0, at_once, _LINES_OF_A_THREAD):
                vector = function.load(self._stored, first, place, aligned=_LINES_OF_A_THREAD)
                for term in function.scalars(function.convert("trunc", vector, self._type)):
                    total.set(scope.combine(self._operation, total.get(), term, self._dtype))

    def _column(self, place: Value) -> Value:
        """That at a place in this thread's strip."""
        start = ((place << self._bits) + self.own_strip) * (self.height + _PADDING)
        start += place % 2 * _LINES_OF_A_THREAD
        return self._function.offset(self._address, self._stored, start)
