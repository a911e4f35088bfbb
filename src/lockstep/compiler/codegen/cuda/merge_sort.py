"""A merge sort of each row's entries, in passes over scratch memory.

A block sorts each tile with a bitonic network. Each later pass merges eight runs into one: a thread
finds the rank of its entry by binary searches in the other runs. No run keeps more entries than are
wanted, so selecting a few costs little more than the first pass.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, grid_for
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.primitives import MOST_SORTED
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.schedule.kernels import Axes, volume

_TILE, _THREADS = 1024, 256
_FAN_IN_BITS = 3
_FAN_IN = 1 << _FAN_IN_BITS


@dataclass(frozen=True)
class Runs:
    """One row's half of the scratch memory. A run starts where its first tile would."""

    entries: Value
    lengths: Value


@dataclass(frozen=True)
class MergeSort:
    """Sorts the points of `steps` by `key`, for each of the `rows`, where that is `chosen`.

    Only the points at which `takes_part` holds have an entry. The first `wanted` ones stay in
    scratch memory as the `result`, unless they go to `deliver(row, rank, position)`.
    """

    request: Request
    rows: Axes
    steps: Axes
    key: Expr
    wanted: Size
    chosen: Size
    takes_part: Expr = ex.TRUE
    deliver: Callable[[Renderer, Value, Value], None] | None = None

    @property
    def _tiles(self) -> Size:
        return sizes.ceil_divide(volume(self.steps), _TILE)

    @property
    def _kept_of_a_tile(self) -> Size:
        return sizes.minimum(self.wanted, _TILE)

    @property
    def _row_bytes(self) -> Size:
        """A length takes as much room as an entry, which keeps all of them aligned."""
        return self._tiles * (self._kept_of_a_tile + 1) * (2 * self.key.dtype.itemsize)

    @property
    def nbytes(self) -> Size:
        return 2 * volume(self.rows) * self._row_bytes

    def passes(self) -> list[Built]:
        frame = Frame(self.request, _THREADS, is_pass=True)
        pieces = self._sort_tiles(frame)
        built = [frame.built(pieces * self.chosen, scratch=self.nbytes * self.chosen)]
        most_tiles = min(sizes.high(self._tiles), -(-MOST_SORTED // _TILE))
        if most_tiles > 1:
            frame = Frame(self.request, _THREADS, is_pass=True)
            self._merge_runs(frame)
            merge = frame.built(0)
            for number in range(-(-(most_tiles - 1).bit_length() // _FAN_IN_BITS)):
                span = _FAN_IN**number
                pieces = sizes.product(self._pieces_of_merge(span))
                blocks = grid_for(pieces) * exceeds(self._tiles, span) * self.chosen
                built.append(dataclasses.replace(merge, count=blocks, pass_number=number))
        return built

    def result(self, frame: Frame, row: Value) -> tuple[Value, Value]:
        """The address of a row's sorted entries, and their number, for a pass after these."""
        runs = self._runs(frame, row, frame.function.constant(I64, 0))
        return runs.entries, frame.function.load(I64, runs.lengths)

    def _runs(self, frame: Frame, row: Value, merges_left: Value) -> Runs:
        """The halves take turns, so that the last pass writes the first."""
        size, entries = frame.scope.size, Entries(frame.function, self.key.dtype)
        start = frame.scratch + (2 * row + merges_left % 2) * size(self._row_bytes)
        return Runs(entries=start + size(self._tiles) * entries.itemsize, lengths=start)

    def _merges(self, frame: Frame) -> Value:
        bits = _bit_length(frame.function, frame.scope.size(self._tiles) - 1)
        return (bits + (_FAN_IN_BITS - 1)) // _FAN_IN_BITS

    def _put(
        self, frame: Frame, row: Value, merges_left: Value, tile: Value, rank: Value, entry: Value
    ) -> None:
        """Into the run that starts at this tile."""
        function = frame.function
        is_delivered = merges_left.equals(0) & int(self.deliver is not None)
        with function.when(~is_delivered):
            at = tile * frame.scope.size(self._kept_of_a_tile) + rank
            function.store(entry, self._runs(frame, row, merges_left).entries, at)
        if self.deliver is not None:
            with function.when(is_delivered):
                position = Entries(function, self.key.dtype).position(entry)
                self.deliver(at_position(frame.scope, self.rows, row), rank, position)

    # The first pass

    def _sort_tiles(self, frame: Frame) -> Size:
        function, entries = frame.function, Entries(frame.function, self.key.dtype)
        pieces, shared = volume(self.rows) * self._tiles, frame.shared(entries.type, _TILE)
        with frame.pieces(pieces) as piece:
            tiles, merges = frame.scope.size(self._tiles), self._merges(frame)
            row, tile = piece // tiles, piece % tiles
            count = self._gather(frame, at_position(frame.scope, self.rows, row), tile, shared)
            _bitonic_sort(frame, entries, shared, count)
            kept = function.minimum(count, frame.scope.size(self.wanted))
            with function.loop(frame.thread, kept, _THREADS) as rank:
                self._put(frame, row, merges, tile, rank, function.load(entries.type, shared, rank))
            with function.when(frame.thread.equals(0)):
                function.store(kept, self._runs(frame, row, merges).lengths, tile)
            frame.barrier()
        return pieces

    def _gather(self, frame: Frame, row: Renderer, tile: Value, shared: Value) -> Value:
        """Puts a tile's entries into shared memory in any order, and returns their number."""
        function, entries, first = (
            frame.function,
            Entries(frame.function, self.key.dtype),
            tile * _TILE,
        )
        count = function.minimum(row.size(volume(self.steps)) - first, _TILE)
        if self.takes_part is ex.TRUE:
            with function.loop(frame.thread, count, _THREADS) as offset:
                key = at_position(row, self.steps, first + offset).value(self.key)
                function.store(entries.of(key, first + offset), shared, offset)
            return count
        counter = frame.shared(I32, 1)
        with function.when(frame.thread.equals(0)):
            function.store(llvm.constant(I32, 0), counter)
        frame.barrier()
        with function.loop(frame.thread, count, _THREADS) as offset:
            point = at_position(row, self.steps, first + offset)
            takes_part = point.value(self.takes_part)
            with function.when(takes_part):
                place = atomic(function, "add", counter, llvm.constant(I32, 1))
                function.store(entries.of(point.value(self.key), first + offset), shared, place)
        frame.barrier()
        return function.convert("zext", function.load(I32, counter), I64)

    # The later passes

    def _pieces_of_merge(self, span: Size) -> Shape:
        """The rows, their runs of `span` tiles, and the blocks that the longest run needs."""
        longest = sizes.minimum(self.wanted, span * _TILE)
        runs = sizes.ceil_divide(self._tiles, span)
        return volume(self.rows), runs, sizes.ceil_divide(longest, _THREADS)

    def _merge_runs(self, frame: Frame) -> None:
        span = frame.function.constant(I64, 1) << frame.pass_number * _FAN_IN_BITS
        frame.scope.define(symbol := sizes.Symbol("span", 1, MOST_SORTED), span)
        extents = self._pieces_of_merge(symbol)
        with frame.pieces(sizes.product(extents)) as piece:
            row, run, block = unflatten(frame.scope, piece, extents)
            self._merge_entry(frame, row, run, block * _THREADS + frame.thread, span)

    def _merge_entry(self, frame: Frame, row: Value, run: Value, place: Value, span: Value) -> None:
        function, size = frame.function, frame.scope.size
        type, merges_left = (
            Entries(function, self.key.dtype).type,
            self._merges(frame) - frame.pass_number,
        )
        source, own, wanted = self._runs(frame, row, merges_left), run * span, size(self.wanted)
        leader = (run - run % _FAN_IN) * span
        has_entry = place < function.load(I64, source.lengths, own)
        notes_length = place.equals(0) & own.equals(leader)
        with function.when(has_entry | notes_length):
            others = [(run ^ distance) * span for distance in range(1, _FAN_IN)]
            tiles = [function.select(tile < size(self._tiles), tile, own) for tile in others]
            lengths = [
                function.select(tile.equals(own), 0, function.load(I64, source.lengths, tile))
                for tile in tiles
            ]
            with function.when(notes_length):
                total = functools.reduce(
                    operator.add, lengths, function.load(I64, source.lengths, own)
                )
                target = self._runs(frame, row, merges_left - 1)
                function.store(function.minimum(total, wanted), target.lengths, leader)
            with function.when(has_entry):
                start, *starts = [
                    function.offset(source.entries, type, tile * size(self._kept_of_a_tile))
                    for tile in (own, *tiles)
                ]
                entry = function.load(type, start, place)
                rank = place + _count_less(function, entry, starts, lengths)
                with function.when(rank < wanted):
                    self._put(frame, row, merges_left - 1, leader, rank, entry)


def _bit_length(function: Function, value: Value) -> Value:
    return value.type.bits - function.intrinsic("ctlz", value, llvm.constant(llvm.I1, 0))


def _bitonic_sort(frame: Frame, entries: Entries, shared: Value, count: Value) -> None:
    """Of `count` entries, which it pads to a power of two. It starts and ends with a barrier."""
    function = frame.function
    thread, count = (function.convert("trunc", x, I32) for x in (frame.thread, count))
    levels, one = _bit_length(function, function.maximum(count - 1, 0)), function.constant(I32, 1)
    with function.loop(count + thread, one << levels, frame.threads) as place:
        function.store(entries.last, shared, place)
    frame.barrier()
    with function.loop(0, levels) as level, function.loop(0, level + 1) as halvings:
        distance = one << level - halvings
        with function.loop(thread, (one << levels) >> 1, frame.threads) as pair:
            lower = 2 * pair - (pair & distance - 1)
            first, second = (
                function.load(entries.type, shared, x) for x in (lower, lower + distance)
            )
            descends = (lower & one << level + 1).differs_from(0)
            with function.when((second < first) ^ descends):
                function.store(second, shared, lower)
                function.store(first, shared, lower + distance)
        frame.barrier()


def _count_less(function: Function, entry: Value, runs: list[Value], lengths: list[Value]) -> Value:
    """The binary searches go in step, so that their loads are in flight together."""
    lengths = [function.convert("trunc", length, I32) for length in lengths]
    counts = [function.variable(llvm.constant(I32, 0)) for _ in runs]
    levels = _bit_length(function, functools.reduce(operator.or_, lengths))
    with function.loop(0, levels) as level:
        stride = function.constant(I32, 1) << levels - 1 - level
        for run, length, count in zip(runs, lengths, counts, strict=True):
            tried = count.get() + stride
            probe = function.load(entry.type, run, function.select(tried <= length, tried - 1, 0))
            count.set(function.select((tried <= length) & (probe < entry), tried, count.get()))
    total = functools.reduce(operator.add, [count.get() for count in counts])
    return function.convert("zext", total, I64)
