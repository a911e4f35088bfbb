"""A stable radix partition of a scatter's updates into buckets of targets.

A block sorts a chunk of updates by bucket in shared memory, and so scatters no access to global
memory. A bucket is then a segment of each chunk, and a later pass has a block for each bucket.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds
from lockstep.compiler.codegen.cuda.request import LINE_BYTES, Request
from lockstep.compiler.codegen.cuda.scattering.counting_sort import (
    ENTRY_BYTES,
    CountingSort,
    Item,
    entry_of,
    number_in,
    table_entries,
)
from lockstep.compiler.codegen.cuda.scattering.positions import Positions
from lockstep.compiler.codegen.cuda.spreading import load_ahead
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import Axes, volume
from lockstep.program.target import CudaTarget

# Two blocks share a multiprocessor, and fill each other's waits.
THREADS, REGISTERS, BLOCKS_AT_ONCE = 512, 64, 2
_RECORD_BYTES = 4
# A record has the start of a bucket's segment in its chunk, above the segment's length.
LENGTH_BITS = 16
_MOST_EVEN_BUCKETS = 8
MOST_SWEEPS = 8
HEADER_BYTES = LINE_BYTES
# Laps share their flags by their remainder.
LAP_FLAGS = 16
_FEWEST_TARGETS_IN_RUNS = 512


def most_buckets(target: CudaTarget) -> int:
    fits = table_entries(THREADS, THREADS) * ENTRY_BYTES < target.shared_memory
    return THREADS if fits else THREADS // 2


def buckets_for(wanted: Size, target: CudaTarget) -> Size:
    """Many are an odd number, so that targets a power of two apart spread over them all."""
    count = sizes.clamp(wanted, 1, most_buckets(target))
    return count - exceeds(count, _MOST_EVEN_BUCKETS) * ((count + 1) % 2)


def repays_runs(targets: Size, buckets: Size) -> Size:
    """1 or 0. Runs spare memory traffic, but each bucket needs many for an even load."""
    return exceeds(targets - _FEWEST_TARGETS_IN_RUNS * buckets, 0)


@dataclass(frozen=True)
class Dealing:
    """Deals targets to so many `buckets` in runs of `1 << run_bits`, and numbers a bucket's.

    A lap gives each bucket one run. In the `hot_laps` it gives each as many single targets.
    """

    buckets: Value
    run_bits: Value
    hot_laps: Value

    def bucket_and_number(self, target: Value, bits: Value) -> tuple[Value, Value]:
        """With the `bits` of its lap."""
        run = target >> bits
        return run % self.buckets, _moved(target, run // self.buckets, bits)

    def target(self, bucket: Value, number: Value) -> Value:
        bits = self._bits_in(number >> self.run_bits)
        return _moved(number, (number >> bits) * self.buckets + bucket, bits)

    def highest_number(self, last_target: Value) -> Value:
        """At most, in any bucket."""
        return (self._lap_of(last_target) + 1 << self.run_bits) - 1

    def bits_at(self, target: Value) -> Value:
        return self._bits_in(self._lap_of(target))

    def flag_of_the_lap(self, target: Value) -> Value:
        return 1 << self._lap_of(target) % LAP_FLAGS

    def _lap_of(self, target: Value) -> Value:
        return (target >> self.run_bits) // self.buckets

    def _bits_in(self, lap: Value) -> Value:
        return self.run_bits & (self.hot_laps >> lap % LAP_FLAGS) % 2 - 1


def _moved(place: Value, run: Value, bits: Value) -> Value:
    """The same place in another run."""
    return place ^ ((place >> bits) ^ run) << bits


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Scratch memory has each chunk's entries, and behind them a record for each bucket.

    If there are `run_bits`, a header has the flags of the hot laps.

    The updates count along the `axes`. Their equal `slabs` share no target, and the chunks take
    from them in turn.

    A bucket may take several `sweeps`, each over so many numbers as `swept`. Behind its records, a
    chunk then tells for each sweep whether it has any of those.
    """

    axes: Axes
    chunk: int
    buckets: Size
    most_buckets: int
    run_bits: Size
    slabs: Size = 1
    sweeps: Size = 1
    swept: int = 0

    @property
    def slab(self) -> Size:
        return volume(self.axes) // sizes.maximum(self.slabs, 1)

    @property
    def chunks(self) -> Size:
        return self.slabs * sizes.ceil_divide(self.slab, self.chunk)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk * ENTRY_BYTES + (self.most_buckets + MOST_SWEEPS) * _RECORD_BYTES

    def entries_of(self, frame: Frame, chunk: Value) -> Value:
        offset = frame.function.convert("zext", chunk, I64) * self.chunk_bytes
        return frame.scratch + HEADER_BYTES + offset

    def records_of(self, frame: Frame, chunk: Value) -> Value:
        return self.entries_of(frame, chunk) + self.chunk * ENTRY_BYTES

    def flags_of(self, frame: Frame, chunk: Value) -> Value:
        return self.records_of(frame, chunk) + self.most_buckets * _RECORD_BYTES

    def dealing(self, frame: Frame) -> Dealing:
        function, bits = frame.function, frame.word(self.run_bits)
        hot_laps = function.select(bits > 0, function.load(I32, frame.scratch), 0)
        return Dealing(frame.word(self.buckets), bits, hot_laps)


@dataclass(frozen=True, kw_only=True)
class Updates:
    """What an entry is made of. Without a float32 `value`, its payload is the update's position."""

    is_applied: Expr
    target: Expr
    value: Expr | None = None

    @property
    def roots(self) -> list[Expr]:
        return [self.target] if self.value is None else [self.target, self.value]

    def flattened(self, positions: Positions) -> Updates:
        return Updates(
            is_applied=positions.flattened(self.is_applied),
            target=positions.flattened(self.target),
            value=None if self.value is None else positions.flattened(self.value),
        )


class Partition:
    def __init__(self, request: Request, layout: Layout, updates: Updates) -> None:
        # Where the next pass starts beside this one, some of its blocks wait for a second wave.
        self._frame = frame = Frame(request, THREADS, is_pass=True, runs_alone=True)
        self._function, self._layout = frame.function, layout
        self._positions = Positions(layout.axes)
        self._updates = updates.flattened(self._positions)
        self._dealing = layout.dealing(frame)
        frame.function.allow_registers(REGISTERS)

    def build(self, chosen: Size) -> Built:
        frame, function, layout = self._frame, self._function, self._layout
        thread, buckets = function.low_word(frame.thread), self._dealing.buckets
        table = frame.held(frame.shared(I64, table_entries(THREADS, layout.most_buckets)))
        with frame.pieces(frame.planned(layout.chunks)) as piece:
            chunk = function.low_word(piece)
            items = self._load(chunk)
            if layout.sweeps != 1:
                with function.when(frame.word(layout.sweeps) > 1):
                    self._flag_sweeps(chunk, items)
            counts = CountingSort(frame, table, layout.most_buckets).sort(items, buckets)
            with function.when(thread < buckets):
                record = counts.start << LENGTH_BITS | counts.length
                function.store(record, layout.records_of(frame, chunk), thread)
            for place in (thread + first for first in range(0, layout.chunk, THREADS)):
                function.store(
                    function.load(I64, table, place), layout.entries_of(frame, chunk), place
                )
            frame.barrier()
        scratch = HEADER_BYTES + layout.chunks * layout.chunk_bytes
        return frame.built(layout.chunks * chosen, scratch=scratch * chosen)

    def _flag_sweeps(self, chunk: Value, items: list[Item]) -> None:
        frame, function, layout = self._frame, self._function, self._layout
        with function.loop(0, frame.word(layout.sweeps)) as sweep:
            numbers = (number_in(function, item.entry) - sweep * layout.swept for item in items)
            lowest = functools.reduce(functools.partial(function.intrinsic, "umin"), numbers)
            count = frame.count_threads(function.compare("ult", lowest, layout.swept))
            with function.when(frame.thread.equals(0)):
                function.store(count, layout.flags_of(frame, chunk), sweep)

    def _load(self, chunk: Value) -> list[Item]:
        """One past the end repeats the last, so that no branch keeps loads from overlapping."""
        function, layout, scope = self._function, self._layout, self._frame.scope
        slabs, slab = map(self._frame.word, (layout.slabs, layout.slab))
        before = chunk // slabs * layout.chunk
        first, last = chunk % slabs * slab + before, slab - before - 1
        places = self._frame.places_by_warp(layout.chunk)
        positions = [first + function.minimum(place, last) for place in places]
        points = [self._positions.point_at(scope, position) for position in positions]
        load_ahead(points, *self._updates.roots)
        targets = [function.low_word(point.value(self._updates.target)) for point in points]
        exist = [place <= last for place in places]
        return list(map(self._item, points, positions, exist, self._deal(targets)))

    def _deal(self, targets: list[Value]) -> list[tuple[Value, Value]]:
        """Hot laps are rare, and take a second division."""
        function, dealing = self._function, self._dealing
        dealt = [
            tuple(map(function.variable, dealing.bucket_and_number(target, dealing.run_bits)))
            for target in targets
        ]
        with function.when(dealing.hot_laps > 0, is_rare=True):
            for target, variables in zip(targets, dealt, strict=True):
                values = dealing.bucket_and_number(target, dealing.bits_at(target))
                for variable, value in zip(variables, values, strict=True):
                    variable.set(value)
        return [(bucket.get(), number.get()) for bucket, number in dealt]

    def _item(
        self, point: Renderer, position: Value, exists: Value, dealt: tuple[Value, Value]
    ) -> Item:
        function, updates, (bucket, number) = self._function, self._updates, dealt
        payload = position if updates.value is None else point.value(updates.value)
        return Item(
            exists=point.value(updates.is_applied) & exists,
            bin=bucket,
            entry=entry_of(function, number, payload),
        )
