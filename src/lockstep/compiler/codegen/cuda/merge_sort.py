"""A merge sort of each row's entries, in passes over scratch memory.

A block sorts each tile with a bitonic network. Each later pass merges eight runs into one: a thread
finds the rank of its entry by binary searches in the other runs. No run keeps more entries than are
wanted, so selecting a few costs little more than the first pass.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.bitonic import bitonic_sort
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import busy_grid, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.primitives import MOST_SORTED
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.schedule.kernels import Axes, volume

_TILE, _MERGING_THREADS = 1024, 256
# Runs are shared among blocks until there are about so many of these.
_MERGING_BLOCKS = 2048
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

    The first `wanted` entries stay in scratch memory as the `result`, unless they go to
    `deliver(row, rank, position)`. Only the points that pass a `sieve` have an entry. With a
    `shortlist`, the entries are those of which it gives the address and the number for a row.
    """

    request: Request
    rows: Axes
    steps: Axes
    key: Expr
    wanted: Size
    chosen: Size
    sieve: Callable[[Renderer], Value] | None = None
    shortlist: Callable[[Frame, Value], tuple[Value, Value]] | None = None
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
        frame = Frame(self.request, _TILE, is_pass=True)
        sort = self._sort_sieved_tiles if self.sieve else self._sort_tiles
        pieces = self._sort_listed_tiles(frame) if self.shortlist else sort(frame)
        blocks = busy_grid(self.request, pieces, _TILE) * self.chosen
        built = [frame.built(blocks, scratch=self.nbytes * self.chosen)]
        most_tiles = min(sizes.high(self._tiles), -(-MOST_SORTED // _TILE))
        if most_tiles > 1:
            frame = Frame(self.request, _MERGING_THREADS, is_pass=True)
            self._merge_runs(frame)
            merge = frame.built(0)
            for number in range(-(-(most_tiles - 1).bit_length() // _FAN_IN_BITS)):
                span = _FAN_IN**number
                pieces = sizes.product(self._pieces_of_merge(span))
                blocks = sizes.minimum(pieces, _MERGING_BLOCKS) * exceeds(self._tiles, span)
                built.append(replace(merge, count=blocks * self.chosen, pass_number=number))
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
        """Short rows share a block. Each takes as many threads as the next power of two."""
        function, size, length = frame.function, frame.scope.size, volume(self.steps)
        entries, tiles = Entries(function, self.key.dtype), volume(self.rows) * self._tiles
        shared = frame.shared(entries.type, _TILE)
        levels = _bit_length(function, function.minimum(size(length), _TILE) - 1)
        doublings = (1 << bit for bit in range(_TILE.bit_length() - 1))
        width = 1 + sizes.total(x * exceeds(length, x) for x in doublings)
        pieces = sizes.ceil_divide(tiles * width, _TILE)
        with frame.pieces(pieces) as piece:
            number = (piece * _TILE + frame.thread) >> levels
            place = frame.thread & size(width) - 1
            row, tile = self._row_and_tile(frame, function.minimum(number, size(tiles) - 1))
            count = function.minimum(size(length) - tile * _TILE, _TILE)
            position = tile * _TILE + function.minimum(place, count - 1)
            own = entries.of(self._point(frame, row, position).value(self.key), position)
            own = function.select(place < count, own, entries.last)
            own = bitonic_sort(frame, own, place, levels, shared)
            with function.when(number < size(tiles)):
                self._finish_tile(frame, row, tile, count, place, own)
        return pieces

    def _sort_sieved_tiles(self, frame: Frame) -> Size:
        """The entries gather at the start of the block, so a few of them take a small network."""
        function, thread, length = (
            frame.function,
            frame.thread,
            frame.scope.size(volume(self.steps)),
        )
        entries, pieces = Entries(function, self.key.dtype), volume(self.rows) * self._tiles
        shared, counter = frame.shared(entries.type, _TILE), frame.shared(I32, 1)
        assert self.sieve is not None
        with frame.pieces(pieces) as piece:
            row, tile = self._row_and_tile(frame, piece)
            position = tile * _TILE + thread
            point = self._point(frame, row, function.minimum(position, length - 1))
            passes = self.sieve(point) & (position < length)
            with function.when(thread.equals(0)):
                function.store(llvm.constant(I32, 0), counter)
            function.store(entries.last, shared, thread)
            frame.barrier()
            with function.when(passes):
                place = atomic(function, "add", counter, llvm.constant(I32, 1))
                function.store(entries.of(point.value(self.key), position), shared, place)
            frame.barrier()
            count = function.convert("zext", function.load(I32, counter), I64)
            own = function.load(entries.type, shared, thread)
            frame.barrier()
            levels = _bit_length(function, function.maximum(count - 1, 0))
            own = bitonic_sort(frame, own, thread, levels, shared)
            self._finish_tile(frame, row, tile, count, thread, own)
        return pieces

    def _sort_listed_tiles(self, frame: Frame) -> Size:
        """Most are empty. All rows' first tiles come first, which spreads them over the blocks."""
        function, extents = frame.function, [self._tiles, volume(self.rows)]
        entries = Entries(function, self.key.dtype)
        shared = frame.shared(entries.type, _TILE)
        assert self.shortlist is not None
        with frame.pieces(sizes.product(extents)) as piece:
            tile, row = unflatten(frame.scope, piece, extents)
            listed, length = self.shortlist(frame, row)
            count = function.maximum(function.minimum(length - tile * _TILE, _TILE), 0)
            own = function.variable(entries.last)
            with function.when(frame.thread < count):
                own.set(function.load(entries.type, listed, tile * _TILE + frame.thread))
            levels = _bit_length(function, function.maximum(count - 1, 0))
            entry = bitonic_sort(frame, own.get(), frame.thread, levels, shared)
            self._finish_tile(frame, row, tile, count, frame.thread, entry)
        return sizes.product(extents)

    def _row_and_tile(self, frame: Frame, number: Value) -> list[Value]:
        return unflatten(frame.scope, number, [volume(self.rows), self._tiles])

    def _point(self, frame: Frame, row: Value, position: Value) -> Renderer:
        return at_position(at_position(frame.scope, self.rows, row), self.steps, position)

    def _finish_tile(
        self, frame: Frame, row: Value, tile: Value, count: Value, rank: Value, entry: Value
    ) -> None:
        function, merges = frame.function, self._merges(frame)
        kept = function.minimum(count, frame.scope.size(self.wanted))
        with function.when(rank < kept):
            self._put(frame, row, merges, tile, rank, entry)
        with function.when(rank.equals(0)):
            function.store(kept, self._runs(frame, row, merges).lengths, tile)

    # The later passes

    def _pieces_of_merge(self, span: Size) -> Shape:
        """The rows, their runs of `span` tiles, and the blocks that share a run."""
        rows, runs = volume(self.rows), sizes.ceil_divide(self._tiles, span)
        most = sizes.ceil_divide(sizes.minimum(self.wanted, span * _TILE), _MERGING_THREADS)
        return rows, runs, sizes.clamp(_MERGING_BLOCKS // (rows * runs), 1, most)

    def _merge_runs(self, frame: Frame) -> None:
        function, size = frame.function, frame.scope.size
        type = Entries(function, self.key.dtype).type
        span = function.constant(I64, 1) << frame.pass_number * _FAN_IN_BITS
        frame.scope.define(symbol := sizes.Symbol("span", 1, MOST_SORTED), span)
        extents, merges_left = (
            self._pieces_of_merge(symbol),
            self._merges(frame) - frame.pass_number,
        )
        with frame.pieces(sizes.product(extents)) as piece:
            row, run, block = unflatten(frame.scope, piece, extents)
            source, first = (
                self._runs(frame, row, merges_left),
                block * frame.threads + frame.thread,
            )
            tiles, lengths = self._group_of(frame, source, run, span)
            leader, kept = (run - run % _FAN_IN) * span, size(self._kept_of_a_tile)
            with function.when(first.equals(0) & tiles[0].equals(leader)):
                total = function.minimum(functools.reduce(operator.add, lengths), size(self.wanted))
                function.store(total, self._runs(frame, row, merges_left - 1).lengths, leader)
            with function.loop(first, lengths[0], size(extents[-1]) * frame.threads) as place:
                own, *others = [function.offset(source.entries, type, x * kept) for x in tiles]
                entry = function.load(type, own, place)
                rank = place + _count_less(function, entry, others, lengths[1:])
                with function.when(rank < size(self.wanted)):
                    self._put(frame, row, merges_left - 1, leader, rank, entry)

    def _group_of(
        self, frame: Frame, source: Runs, run: Value, span: Value
    ) -> tuple[list[Value], list[Value]]:
        """The first tiles and the lengths of a run, and then of those that it is merged with."""
        function, tiles, lengths = frame.function, [], []
        for tile in [(run ^ distance) * span for distance in range(_FAN_IN)]:
            exists = tile < frame.scope.size(self._tiles)
            tiles.append(function.select(exists, tile, 0))
            lengths.append(
                function.select(exists, function.load(I64, source.lengths, tiles[-1]), 0)
            )
        return tiles, lengths


def _bit_length(function: Function, value: Value) -> Value:
    return value.type.bits - function.intrinsic("ctlz", value, llvm.constant(llvm.I1, 0))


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
