"""Scatters that combine about one float32 update with each element, by indices of their own.

After a partition, a block keeps a bucket's elements in shared memory, and applies its updates in
rounds. The more elements a batch of updates spreads over, the fewer rounds it takes.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering import rounds
from lockstep.compiler.codegen.cuda.scattering.buckets import (
    BATCH,
    WINDOW_BYTES,
    Batch,
    Window,
    each_pair,
    each_window,
)
from lockstep.compiler.codegen.cuda.scattering.counting_sort import number_in
from lockstep.compiler.codegen.cuda.scattering.hot_runs import sample_runs
from lockstep.compiler.codegen.cuda.scattering.hot_targets import HOT_BYTES, HotTarget
from lockstep.compiler.codegen.cuda.scattering.partitioning import (
    BLOCKS_AT_ONCE,
    LAP_FLAGS,
    MOST_SWEEPS,
    REGISTERS,
    THREADS,
    Layout,
    Partition,
    Updates,
    buckets_for,
    most_buckets,
    repays_runs,
)
from lockstep.compiler.codegen.cuda.scattering.targets import in_memory_order
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, Function, Value
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType
from lockstep.program.abi import RESERVED_SHARED_BYTES
from lockstep.program.target import CudaTarget

_CHUNK = 4096
# Elements are dealt to the buckets by the cache line.
_RUN = 32
# Sparser updates do not repay a copy of the elements. Crowded ones would be sorted anyway, unless
# there are so many elements that a batch spreads thinly.
_MOST_ELEMENTS_FOR_AN_UPDATE, _MOST_UPDATES_FOR_AN_ELEMENT = 4, 8
# A bucket with more elements than a block keeps takes several sweeps. So many may read one chunk.
_MOST_SWEEPS_OF_A_SLAB = 3
_LOADS_AT_ONCE = 8
# Any card gives a block so much shared memory.
_FEWEST_BYTES = 48 << 10


def _cells_and_room(target: CudaTarget) -> tuple[int, int]:
    """The cells for a block's bids, and the elements that it can keep beside them."""
    nbytes = max((target.shared_memory - RESERVED_SHARED_BYTES) // BLOCKS_AT_ONCE, _FEWEST_BYTES)
    cells = 4 * BATCH if nbytes > 2 * rounds.shared_bytes(4 * BATCH) else 2 * BATCH
    left = nbytes - rounds.shared_bytes(cells) - WINDOW_BYTES - HOT_BYTES
    return cells, left // DType.FLOAT32.itemsize // THREADS * THREADS


def suits_resident_buckets(request: Request, kernel: ScatterKernel) -> Size:
    """1 or 0."""
    if kernel.output.dtype is not DType.FLOAT32 or kernel.sharers:
        return 0
    updates, elements = volume(kernel.axes), kernel.elements.extent
    at_once = sizes.minimum(updates, BATCH * BLOCKS_AT_ONCE * request.target.multiprocessors)
    buckets = buckets_for(most_buckets(request.target), request.target)
    room = buckets * _cells_and_room(request.target)[1]
    sweeps = sizes.minimum(_MOST_SWEEPS_OF_A_SLAB * _slabs(kernel), MOST_SWEEPS)
    return none_is_positive(
        elements - _MOST_ELEMENTS_FOR_AN_UPDATE * updates,
        at_once - _MOST_UPDATES_FOR_AN_ELEMENT * elements,
        elements - sweeps * room,
    )


def build_resident_buckets(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    layout = _layout(request.target, kernel)
    updates = Updates(
        is_applied=kernel.target.guard, target=ex.scalar(kernel.target.at[0]), value=kernel.value
    )
    passes = Partition(request, layout, updates), _Application(request, kernel, layout)
    return [*sample_runs(request, layout, updates, chosen), *[x.build(chosen) for x in passes]]


def _slabs(kernel: ScatterKernel) -> Size:
    """A batch spreads over all rows that lie apart, if each has some chunks of updates."""
    axes = in_memory_order(kernel, kernel.rows, kernel.steps)
    outer = len(kernel.rows) - kernel.has_adjacent_rows
    return sizes.maximum(exceeds(volume(axes[outer:]), 2 * _CHUNK) * volume(axes[:outer]), 1)


def _numbers(kernel: ScatterKernel, buckets: Size) -> Size:
    """The elements of the largest bucket."""
    return sizes.ceil_divide(kernel.elements.extent, buckets * _RUN) * _RUN


def _layout(target: CudaTarget, kernel: ScatterKernel) -> Layout:
    """The buckets fill whole waves of blocks, as a part of one takes as long."""
    wave, (_, room) = BLOCKS_AT_ONCE * target.multiprocessors, _cells_and_room(target)
    buckets = buckets_for(
        sizes.ceil_divide(kernel.elements.extent, room * (wave - 1)) * wave, target
    )
    return Layout(
        axes=in_memory_order(kernel, kernel.rows, kernel.steps),
        chunk=_CHUNK,
        buckets=buckets,
        most_buckets=most_buckets(target),
        run_bits=(_RUN.bit_length() - 1) * repays_runs(kernel.elements.extent, buckets),
        slabs=_slabs(kernel),
        sweeps=sizes.ceil_divide(_numbers(kernel, buckets), room),
        swept=room,
    )


@dataclass(frozen=True)
class _Sweep:
    """The `totals` that a block keeps: as many as its `room` holds, from the `lowest` number on."""

    function: Function
    totals: Value
    lowest: Value
    room: int

    def entries_of(self, batch: Batch) -> list[rounds.Entry]:
        return [
            rounds.Entry(
                waits=(place < batch.count) & self._keeps(entry),
                target=self._target(entry),
                place=place,
                value=self.own_update(entry),
            )
            for place, entry in zip(batch.places, batch.entries, strict=True)
        ]

    def own_update(self, entry: Value) -> Value:
        return self.function.reinterpret(self.function.low_word(entry), FLOAT)

    def load_total(self, entry: Value, column: Value) -> Value:
        target = self.function.select(self._keeps(entry), self._target(entry), 0)
        return self.function.load(FLOAT, self.totals, target)

    def store_total(self, total: Value, entry: Value, column: Value) -> None:
        with self.function.when(self._keeps(entry)):
            self.function.store(total, self.totals, self._target(entry))

    def _target(self, entry: Value) -> Value:
        return number_in(self.function, entry) - self.lowest

    def _keeps(self, entry: Value) -> Value:
        return self.function.compare("ult", self._target(entry), self.room)


class _Application:
    def __init__(self, request: Request, kernel: ScatterKernel, layout: Layout) -> None:
        self._frame = frame = Frame(request, THREADS, is_pass=True)
        self._function, self._layout, self._dealing = frame.function, layout, layout.dealing(frame)
        frame.function.allow_registers(REGISTERS)
        self._kernel, self._output = kernel, frame.scope.buffers[kernel.output]
        self._elements = frame.word(kernel.elements.extent)
        cells, self._room = _cells_and_room(request.target)
        self._numbers = self._dealing.highest_number(self._elements - 1) + 1
        self._totals = frame.held(frame.shared(FLOAT, self._room))
        assert kernel.operation is not None
        self._rounds = rounds.Rounds(
            frame, kernel.operation, self._totals, count=BATCH, cells=cells, targets=self._numbers
        )

    def build(self, chosen: Size) -> Built:
        frame, layout = self._frame, self._layout
        grid = layout.buckets, layout.sweeps
        with each_pair(frame, grid) as (bucket, sweep):
            lowest = sweep * self._room
            self._load_totals(bucket, lowest)
            with each_window(frame, layout, bucket, sweep) as window:
                self._apply(window, _Sweep(frame.function, self._totals, lowest, self._room))
            self._store_totals(bucket, lowest)
        return frame.built(sizes.if_nonempty(sizes.product(grid), layout.chunks) * chosen)

    def _apply(self, window: Window, sweep: _Sweep) -> None:
        function, may_be_hot = self._function, window.exceeds_its_share()
        start = function.variable(function.constant(I32, 0))
        with function.forever() as done:
            function.leave_if(start.get() >= window.length, done)
            frame = self._frame.within(start.get())
            hot = HotTarget(frame, self._kernel, sweep, window, self._rounds.table)
            batch, has_used_the_table = hot.next_batch(start, may_be_hot)
            with function.when(has_used_the_table):
                self._rounds.forget_the_bids()
            self._rounds.apply(sweep.entries_of(batch))

    def _own_totals(self, lowest: Value, step: int) -> AbstractContextManager[Value]:
        """Each thread stores the totals whose places it will load next, so needs no barrier."""
        function = self._function
        stop = function.minimum(self._numbers - lowest, self._room)
        return function.loop(function.low_word(self._frame.thread), stop, step)

    def _load_totals(self, bucket: Value, lowest: Value) -> None:
        """One past the end repeats the last, so that no branch separates the loads."""
        function = self._function
        with self._own_totals(lowest, _LOADS_AT_ONCE * THREADS) as first:
            places = [first + x * THREADS for x in range(_LOADS_AT_ONCE)]
            # These places lie in laps with the same flag.
            assert THREADS % (_RUN * LAP_FLAGS) == 0
            start = self._dealing.target(bucket, lowest + first)
            offsets = [start + (place - first) * self._dealing.buckets for place in places]
            existing = [function.minimum(offset, self._elements - 1) for offset in offsets]
            totals = [function.load(FLOAT, self._output, offset) for offset in existing]
            for place, total in zip(places, totals, strict=True):
                with function.when(place < self._room):
                    function.store(total, self._totals, place)

    def _store_totals(self, bucket: Value, lowest: Value) -> None:
        function = self._function
        with self._own_totals(lowest, THREADS) as place:
            offset = self._dealing.target(bucket, lowest + place)
            with function.when(offset < self._elements):
                function.store(function.load(FLOAT, self._totals, place), self._output, offset)
