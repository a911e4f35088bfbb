"""Scatters that combine many updates in order, by sorting them into a run for each target.

The rows that share their indices are columns here, and are partitioned once for all. A block takes
a bucket and a group of columns. It sorts each batch, and all its threads gather a tile of the
sorted updates into shared memory, however long the runs are. Then a thread combines each run.
"""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.buckets import BATCH, Batch, Window, each_window
from lockstep.compiler.codegen.cuda.scattering.counting_sort import ENTRY_BYTES
from lockstep.compiler.codegen.cuda.scattering.hot_targets import HotTarget
from lockstep.compiler.codegen.cuda.scattering.partitioning import (
    BLOCKS_AT_ONCE,
    REGISTERS,
    THREADS,
    Layout,
    Partition,
    Updates,
    buckets_for,
    most_buckets,
)
from lockstep.compiler.codegen.cuda.scattering.runs import Runs, Terms, fold
from lockstep.compiler.codegen.cuda.scattering.targets import in_memory_order
from lockstep.compiler.codegen.cuda.scattering.tiles import (
    PADDING_BYTES,
    Columns,
    Group,
    Row,
    Tile,
    first_target,
)
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.folds import unflatten
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume

# Shared indices are few, and short chunks spread them over more blocks.
_CHUNK, _SHARED_CHUNK = 4096, 2048
# Targets that share sectors are dealt in runs, if each bucket still gets many of those.
_RUN_BITS, _MOST_COLUMNS_IN_RUNS, _FEWEST_TARGETS_IN_RUNS = 4, 7, 512
# The sort's table then has a batch of entries and a tile. A hot target's is larger where it can be.
_DIGITS, _TILE_BYTES, _ROOM_FOR_LARGER_TILES = 256, 16 << 10, 128 << 10


def build_sorted_runs(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    blocks, groups = BLOCKS_AT_ONCE * request.target.multiprocessors, Columns(kernel).groups
    buckets = buckets_for(blocks // sizes.maximum(groups, 1), request.target)
    layout = Layout(
        axes=in_memory_order(kernel, kernel.owners, kernel.steps),
        chunk=_SHARED_CHUNK if kernel.sharers else _CHUNK,
        buckets=sizes.clamp(_targets(kernel), 1, buckets),
        most_buckets=most_buckets(request.target),
        run_bits=_RUN_BITS * _suits_runs(kernel, buckets),
    )
    target = ex.scalar(first_target(kernel)) + kernel.slot
    partition = Partition(request, layout, Updates(is_applied=kernel.target.guard, target=target))
    chosen = sizes.if_nonempty(chosen, volume(kernel.rows))
    frame, grid = Frame(request, THREADS, is_pass=True), (layout.buckets, groups)
    frame.function.allow_registers(REGISTERS)
    with frame.pieces(sizes.product(grid)) as piece:
        bucket, number = unflatten(frame.scope, piece, grid)
        bucket = frame.function.low_word(bucket)
        combination = _Combination(request, Group(frame, kernel, layout, bucket, number), layout)
        with each_window(frame, layout, bucket) as window:
            combination.combine(window)
    pieces = sizes.if_nonempty(sizes.product(grid), _targets(kernel))
    return [partition.build(chosen), frame.built(pieces * chosen)]


def _suits_runs(kernel: ScatterKernel, buckets: Size) -> Size:
    """1 or 0."""
    return none_is_positive(
        volume(kernel.sharers) - _MOST_COLUMNS_IN_RUNS,
        _FEWEST_TARGETS_IN_RUNS * buckets - _targets(kernel),
    )


def _targets(kernel: ScatterKernel) -> Size:
    return volume(kernel.owners) * kernel.slots.extent


@dataclass(frozen=True, kw_only=True)
class _Run:
    """A strip of the run with this `number`, if it `exists`, and the `total` of its target."""

    number: Value
    exists: Value
    rows: list[Row]
    total: Value


class _Combination:
    def __init__(self, request: Request, group: Group, layout: Layout) -> None:
        frame, function = group.frame, group.frame.function
        self._frame, self._function, self._group, self._layout = frame, function, group, layout
        hot_bytes = _TILE_BYTES * (1 + (request.target.shared_memory >= _ROOM_FOR_LARGER_TILES))
        table = frame.held(frame.shared(I64, BATCH + (hot_bytes + PADDING_BYTES) // ENTRY_BYTES))
        behind = function.offset(table, I64, BATCH)
        self._runs = Runs(frame, table, count=BATCH, digits=_DIGITS)
        self._tile = Tile(group, behind, _TILE_BYTES)
        self._hot = HotTarget(group, table, Tile(group, behind, hot_bytes))
        last = function.low_word(frame.scope.size(_targets(group.kernel) - 1))
        self._highest = layout.dealing(frame).highest_number(last)

    def combine(self, window: Window) -> None:
        """A batch that the hot target does not take waits for the entries that it has put aside."""
        function, hot = self._function, self._hot
        start, may_be_hot = function.variable(function.constant(I32, 0)), self._is_lopsided(window)
        with function.forever() as done:
            function.leave_if((start.get() >= window.length) & hot.aside.get().equals(0), done)
            batch = window.batch_from(start.get())
            count, *entries = map(function.variable, (batch.count, *batch.entries))
            step = function.variable(function.constant(I32, BATCH))
            with function.when(may_be_hot, is_rare=True):
                is_taken = hot.take(batch)
                count.set(function.select(is_taken, 0, batch.count))
                with function.when(~is_taken & (hot.aside.get() > 0)):
                    earlier = hot.give_back(batch.places)
                    values = function.constant(I32, 0), earlier.count, *earlier.entries
                    for variable, value in zip((step, count, *entries), values, strict=True):
                        variable.set(value)
            start.set(start.get() + step.get())
            with function.when(count.get() > 0):
                chosen = [entry.get() for entry in entries]
                self._combine_batch(Batch(count=count.get(), places=batch.places, entries=chosen))

    def _is_lopsided(self, window: Window) -> Value:
        """Whether it is long, and has twice its share of the entries or a single target."""
        layout = self._layout
        share = sizes.minimum(volume(layout.axes), THREADS * layout.chunk) // layout.buckets
        has_more = window.length > 2 * self._function.low_word(self._frame.scope.size(share))
        return (window.length > BATCH // 2) & (has_more | self._highest.equals(0))

    def _combine_batch(self, batch: Batch) -> None:
        exist, height = [place < batch.count for place in batch.places], self._tile.height
        self._runs.sort(batch.entries, exist, highest=self._highest, tile=height)
        with self._function.loop(0, batch.count, height) as first:
            self._combine_tile(first, batch.count)

    def _combine_tile(self, first: Value, count: Value) -> None:
        """That from this rank on. A run that goes on in the next continues from the output."""
        frame, function, order, tile = self._frame, self._function, self._runs, self._tile
        ranks = [function.minimum(first + line, count - 1) for line in tile.lines]
        updates = [self._group.own_update(order.entry_at(rank)) for rank in ranks]
        lowest, stop = order.before(first), order.before(first + tile.height)
        runs = [self._run(lowest + line, stop) for line in tile.lines]
        tile.store(updates)
        frame.barrier()
        for run in runs:
            with function.when(run.exists):
                self._combine_run(run, first)
        frame.barrier()

    def _run(self, number: Value, stop: Value) -> _Run:
        function, group = self._function, self._group
        start = self._runs.start_of(function.minimum(number, stop - 1))
        rows = group.own_rows(self._runs.entry_at(start))
        exists = (number < stop) & rows[0].exists
        total = function.variable(function.constant(self._tile.type, 0))
        with function.when(exists):
            total.set(group.joined([row.scope.at([]).load(group.place) for row in rows]))
        return _Run(number=number, exists=exists, rows=rows, total=total.get())

    def _combine_run(self, run: _Run, first: Value) -> None:
        function, group, kernel = self._function, self._group, self._group.kernel
        assert kernel.operation is not None
        start, stop = (self._runs.start_of(run.number + x) for x in range(2))
        terms = Terms(first=self._tile.cell(group.own_strip, start - first), count=stop - start)
        total = fold(self._frame, kernel.operation, kernel.value.dtype, run.total, terms)
        parts = [total] if len(run.rows) == 1 else function.scalars(total)
        for row, part in zip(run.rows, parts, strict=True):
            with function.when(row.exists):
                row.scope.at([]).store(group.place, part)
