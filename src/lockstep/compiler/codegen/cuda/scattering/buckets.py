"""Reads the entries of one bucket of a partition, in order and in batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering.counting_sort import ENTRY_BYTES
from lockstep.compiler.codegen.cuda.scattering.partitioning import (
    LENGTH_BITS,
    THREADS,
    Layout,
)
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import volume

BATCH = 2048
# The shared memory that reading takes.
WINDOW_BYTES = (2 * THREADS + WARP) * I32.bits // 8


@dataclass(frozen=True, kw_only=True)
class Batch:
    """So many entries as `count`. This thread has those at its `places` below that."""

    count: Value
    places: list[Value]
    entries: list[Value]


@contextlib.contextmanager
def each_pair(frame: Frame, grid: tuple[Size, Size]) -> Iterator[tuple[Value, Value]]:
    """Loops over this block's buckets, each of which has several parts."""
    with frame.pieces(frame.planned(sizes.product(grid))) as piece:
        number, parts = frame.function.low_word(piece), frame.word(grid[1])
        yield number // parts, number % parts


@contextlib.contextmanager
def each_window(
    frame: Frame, layout: Layout, bucket: Value, sweep: Value | None = None
) -> Iterator[Window]:
    """It leaves out the chunks that have nothing for a `sweep`."""
    function = frame.function
    with function.loop(0, frame.word(layout.chunks), THREADS) as first:
        yield Window(frame, layout, first, _record(frame, layout, first, bucket, sweep))


def _record(
    frame: Frame, layout: Layout, first: Value, bucket: Value, sweep: Value | None
) -> Value:
    """That of this thread's chunk, or an empty one."""
    function = frame.function
    chunk, record = (
        first + function.low_word(frame.thread),
        function.variable(function.constant(I32, 0)),
    )
    with function.when(chunk < frame.word(layout.chunks)):
        record.set(function.load(I32, layout.records_of(frame, chunk), bucket))
        if sweep is not None:
            with function.when(frame.word(layout.sweeps) > 1):
                has_any = function.load(I32, layout.flags_of(frame, chunk), sweep) > 0
                record.set(function.select(has_any, record.get(), 0))
    return record.get()


class Window:
    """The bucket's segments of a chunk for each thread, as if they lay end to end.

    For each segment it has the rank at which that ends, and the distance to its entries in memory.
    """

    def __init__(self, frame: Frame, layout: Layout, first: Value, record: Value) -> None:
        self._frame, self._function, self._layout = frame, frame.function, layout
        function, thread = frame.function, frame.function.low_word(frame.thread)
        self._entries, self._lane = layout.entries_of(frame, first), thread % WARP
        self._ends, self._shifts = (frame.held(frame.shared(I32, THREADS)) for _ in range(2))
        length, start = record % (1 << LENGTH_BITS), record >> LENGTH_BITS
        before, self.length = frame.block_prefix_sum(length)
        function.store(before + length, self._ends, thread)
        shift = thread * (layout.chunk_bytes // ENTRY_BYTES) + start - before
        function.store(shift, self._shifts, thread)
        frame.barrier()
        last_of_group = function.minimum(self._lane * WARP + (WARP - 1), THREADS - 1)
        self._end_of_group = function.load(I32, self._ends, last_of_group)

    def exceeds_its_share(self) -> Value:
        layout = self._layout
        share = sizes.minimum(volume(layout.axes), THREADS * layout.chunk) // layout.buckets
        return self.length > self._frame.word(share + share // 4 + BATCH // 2)

    def batch_from(self, frame: Frame, start: Value) -> Batch:
        places, count = (
            frame.places_by_warp(BATCH),
            self._function.minimum(self.length - start, BATCH),
        )
        return Batch(
            count=count, places=places, entries=self.entries_at(start, places, len(places) * WARP)
        )

    def entries_at(self, start: Value, places: list[Value], stretch: Value | int) -> list[Value]:
        """Each warp has a power of two of the `places`. One past the end gives the last entry."""
        function, first = self._function, places[0] & 0 - stretch
        lowest, highest, *ranks = (
            function.minimum(start + place, self.length - 1)
            for place in (first, first + stretch - 1, *places)
        )
        segments = self._segments_of(ranks, self._segment_of(lowest), self._segment_of(highest))
        shifts = [function.load(I32, self._shifts, segment) for segment in segments]
        return [
            function.load(I64, self._entries, x + y) for x, y in zip(ranks, shifts, strict=True)
        ]

    def _segment_of(self, rank: Value) -> Value:
        """A warp searches for one rank together: among groups of segments, and then within one."""
        function = self._function

        def count_passed(ends: Value) -> Value:
            return function.intrinsic("ctpop", self._frame.ballot(ends <= rank))

        first = count_passed(self._end_of_group) * WARP
        return first + count_passed(function.load(I32, self._ends, first + self._lane))

    def _segments_of(self, ranks: list[Value], first: Value, last: Value) -> list[Value]:
        """Binary searches between bounds that a warp shares."""
        function = self._function
        found, left = [function.variable(first) for _ in ranks], function.variable(last - first + 1)
        with function.forever() as done:
            function.leave_if(left.get() <= 1, done)
            half = left.get() >> 1
            for rank, segment in zip(ranks, found, strict=True):
                end = function.load(I32, self._ends, segment.get() + half - 1)
                segment.set(function.select(end <= rank, segment.get() + half, segment.get()))
            left.set(left.get() - half)
        return [segment.get() for segment in found]
