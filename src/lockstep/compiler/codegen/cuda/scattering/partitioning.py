"""A stable radix partition of a scatter's updates into buckets of targets.

A block sorts a chunk of updates by bucket in shared memory, and so scatters no access to global
memory. A bucket is then a segment of each chunk, and a later pass has a block for each bucket.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import load_ahead
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import Axes, volume
from lockstep.program.target import CudaTarget

# Two blocks share a multiprocessor, and fill each other's waits.
THREADS, REGISTERS, BLOCKS_AT_ONCE = 512, 64, 2
_WARPS = THREADS // WARP
ENTRY_BYTES, _RECORD_BYTES = 8, 4
# A record has the start of a bucket's segment in its chunk, above the segment's length.
LENGTH_BITS = 16
# Fibonacci hashing.
_MULTIPLIER = 0x9E3779B1


def most_buckets(target: CudaTarget) -> int:
    """Each takes a cell of shared memory for each warp."""
    return THREADS if target.shared_memory > THREADS * _WARPS * ENTRY_BYTES else THREADS // 2


class Dealing:
    """Deals targets to so many `buckets` in runs, and numbers those of each bucket.

    Each round of the deal starts at another bucket, so that evenly spaced targets spread too.
    """

    def __init__(self, function: Function, buckets: Value, run: int) -> None:
        self._function, self.buckets, self._run = function, function.low_word(buckets), run

    def bucket_and_number(self, target: Value) -> tuple[Value, Value]:
        turn, seat = target // self._run // self.buckets, target // self._run % self.buckets
        return self._wrapped(seat + self._first_of(turn)), turn * self._run + target % self._run

    def target(self, bucket: Value, number: Value) -> Value:
        turn = number // self._run
        seat = self._wrapped(bucket + self.buckets - self._first_of(turn))
        return (turn * self.buckets + seat) * self._run + number % self._run

    def _first_of(self, turn: Value) -> Value:
        return (turn * _MULTIPLIER >> I32.bits // 2) * self.buckets >> I32.bits // 2

    def _wrapped(self, number: Value) -> Value:
        return self._function.intrinsic("umin", number, number - self.buckets)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Scratch memory has each chunk's entries, and behind them a record for each bucket.

    An entry is its target's number within the bucket, above a word of payload. The updates count
    along the `axes`. Their equal `slabs` share no target, and the chunks take from them in turn.
    """

    axes: Axes
    chunk: int
    buckets: Size
    most_buckets: int
    run: int = 1
    slabs: Size = 1

    @property
    def slab(self) -> Size:
        return volume(self.axes) // sizes.maximum(self.slabs, 1)

    @property
    def chunks(self) -> Size:
        return self.slabs * sizes.ceil_divide(self.slab, self.chunk)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk * ENTRY_BYTES + self.most_buckets * _RECORD_BYTES

    def entries_of(self, frame: Frame, chunk: Value) -> Value:
        return frame.scratch + frame.function.convert("zext", chunk, I64) * self.chunk_bytes

    def records_of(self, frame: Frame, chunk: Value) -> Value:
        return self.entries_of(frame, chunk) + self.chunk * ENTRY_BYTES

    def dealing(self, frame: Frame) -> Dealing:
        return Dealing(frame.function, frame.scope.size(self.buckets), self.run)


@dataclass(frozen=True, kw_only=True)
class Updates:
    """What an entry is made of. Without a float32 `value`, its payload is the update's position."""

    is_applied: Expr
    target: Expr
    value: Expr | None = None


@dataclass(frozen=True, kw_only=True)
class _Update:
    is_applied: Value
    # Its warp's cell for its bucket.
    cell: Value
    entry: Value


class Partition:
    """A warp takes successive updates, and counts them in a cell for each bucket.

    A cell has that count, or later the first place for them, and a bit for each lane that joins it.
    """

    def __init__(self, request: Request, layout: Layout, updates: Updates) -> None:
        self._frame = frame = Frame(request, THREADS, is_pass=True)
        self._function, self._layout, self._updates = frame.function, layout, updates
        frame.function.allow_registers(REGISTERS)
        self._thread, self._dealing = frame.function.low_word(frame.thread), layout.dealing(frame)
        # The sorted entries then take the cells' room.
        room = max(_WARPS * layout.most_buckets, layout.chunk)
        self._table = frame.held(frame.shared(I64, room))

    def build(self, chosen: Size) -> Built:
        frame, function, layout = self._frame, self._function, self._layout
        with frame.pieces(layout.chunks) as piece:
            chunk = function.low_word(piece)
            updates = self._load(chunk)
            self._clear_cells()
            ranks = list(map(self._rank, updates))
            frame.barrier()
            self._turn_counts_into_places(chunk)
            frame.barrier()
            places = [function.load(I32, x.cell) + y for x, y in zip(updates, ranks, strict=True)]
            frame.barrier()
            for update, place in zip(updates, places, strict=True):
                with function.when(update.is_applied):
                    function.store(update.entry, self._table, place)
            frame.barrier()
            for first in range(0, layout.chunk, THREADS):
                entry = function.load(I64, self._table, self._thread + first)
                function.store(entry, layout.entries_of(frame, chunk), self._thread + first)
            frame.barrier()
        scratch = layout.chunks * layout.chunk_bytes
        return frame.built(layout.chunks * chosen, scratch=scratch * chosen)

    def _load(self, chunk: Value) -> list[_Update]:
        """One past the end repeats the last, so that no branch keeps loads from overlapping."""
        function, layout, scope = self._function, self._layout, self._frame.scope
        slabs, slab = (function.low_word(scope.size(x)) for x in (layout.slabs, layout.slab))
        before = chunk // slabs * layout.chunk
        first, last = chunk % slabs * slab + before, slab - before - 1
        places = self._frame.places_by_warp(layout.chunk)
        positions = [first + function.minimum(place, last) for place in places]
        points = [at_position(scope, layout.axes, position) for position in positions]
        load_ahead(points, self._updates.target)
        if self._updates.value is not None:
            load_ahead(points, self._updates.value)
        return list(map(self._update, points, positions, [place <= last for place in places]))

    def _update(self, point: Renderer, position: Value, exists: Value) -> _Update:
        function, updates, payload = self._function, self._updates, position
        target = function.low_word(point.value(updates.target))
        bucket, number = self._dealing.bucket_and_number(target)
        if updates.value is not None:
            payload = function.convert("bitcast", point.value(updates.value), I32)
        return _Update(
            is_applied=point.value(updates.is_applied) & exists,
            cell=self._cell(self._thread // WARP, bucket),
            entry=function.reinterpret(function.joined([payload, number]), I64),
        )

    def _cell(self, warp: Value | int, bucket: Value) -> Value:
        return self._function.offset(self._table, I64, warp * self._layout.most_buckets + bucket)

    def _clear_cells(self) -> None:
        with self._function.loop(self._thread % WARP, self._dealing.buckets, WARP) as bucket:
            self._function.store(0, self._cell(self._thread // WARP, bucket))
        self._frame.warp_barrier()

    def _rank(self, update: _Update) -> Value:
        """The number of this warp's earlier updates in its bucket."""
        function, frame = self._function, self._frame
        own = function.constant(I32, 1) << self._thread % WARP
        atomic(
            function, "or", update.cell + I32.bits // 8, function.select(update.is_applied, own, 0)
        )
        frame.warp_barrier()
        cell = function.load(I64, update.cell)
        count, peers = function.low_word(cell), function.low_word(cell >> I32.bits)
        frame.warp_barrier()
        rank = count + function.intrinsic("ctpop", peers & own - 1)
        is_last = function.compare("ule", peers, own | own - 1) & update.is_applied
        with function.when(is_last):
            function.store(function.convert("zext", rank + 1, I64), update.cell)
        frame.warp_barrier()
        return rank

    def _turn_counts_into_places(self, chunk: Value) -> None:
        """A thread takes a bucket."""
        function, bucket, zero = self._function, self._thread, self._function.constant(I32, 0)
        cells = [self._cell(warp, bucket) for warp in range(_WARPS)]
        has_bucket, length = bucket < self._dealing.buckets, function.variable(zero)
        with function.when(has_bucket):
            length.set(sum((function.load(I32, cell) for cell in cells), zero))
        start, _ = self._frame.block_prefix_sum(length.get())
        with function.when(has_bucket):
            counts = [function.load(I32, cell) for cell in cells[:-1]]
            for cell, place in zip(cells, itertools.accumulate(counts, initial=start), strict=True):
                function.store(place, cell)
            records = self._layout.records_of(self._frame, chunk)
            function.store(start << LENGTH_BITS | length.get(), records, bucket)
