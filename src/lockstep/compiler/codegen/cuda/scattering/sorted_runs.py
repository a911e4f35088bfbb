"""Scatters that combine many updates in order, by sorting them into a run for each target.

The rows that share their indices are columns here, and are partitioned once for all. A block takes
a bucket and a group of columns. It sorts each batch, and all its threads gather a tile of the
sorted updates into shared memory, however long the runs are. Then a thread combines each run.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.buckets import BATCH, Batch, Window, each_window
from lockstep.compiler.codegen.cuda.scattering.counting_sort import ENTRY_BYTES, table_entries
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
    TILE_BYTES,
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
_DIGITS = 256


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
    return [partition.build(chosen), _Combination(request, kernel, layout).build(chosen)]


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
    def __init__(self, request: Request, kernel: ScatterKernel, layout: Layout) -> None:
        self._frame = frame = Frame(request, THREADS, is_pass=True)
        self._function, self._kernel, self._layout = frame.function, kernel, layout
        frame.function.allow_registers(REGISTERS)
        # The sort's table then has a batch of entries and a tile.
        entries = max(table_entries(THREADS, _DIGITS), BATCH + TILE_BYTES // ENTRY_BYTES)
        self._table = frame.held(frame.shared(I64, entries))
        last = frame.function.low_word(frame.scope.size(_targets(kernel) - 1))
        self._highest = layout.dealing(frame).highest_number(last)

    def build(self, chosen: Size) -> Built:
        frame, grid = self._frame, (self._layout.buckets, Columns(self._kernel).groups)
        with frame.pieces(sizes.product(grid)) as piece:
            bucket, group = map(self._function.low_word, unflatten(frame.scope, piece, grid))
            with each_window(frame, self._layout, bucket) as window:
                self._combine(window, bucket, group)
        return frame.built(sizes.if_nonempty(sizes.product(grid), _targets(self._kernel)) * chosen)

    def _combine(self, window: Window, bucket: Value, number: Value) -> None:
        """A batch that the hot target does not take waits for the entries that it has put aside."""
        function, zero = self._function, self._function.constant(I32, 0)
        start, aside = function.variable(zero), function.variable(zero)
        with function.forever() as done:
            function.leave_if((start.get() >= window.length) & aside.get().equals(0), done)
            frame = self._frame.within(start.get())
            group = Group(frame, self._kernel, self._layout, bucket, number)
            tile = Tile(group, function.offset(self._table, I64, BATCH))
            batch = window.batch_from(frame, start.get())
            count, *entries = map(function.variable, (batch.count, *batch.entries))
            start.set(start.get() + BATCH)
            hot = HotTarget(group, self._table, tile, aside)
            taken = function.variable(zero)
            with function.when(self._is_lopsided(window), is_rare=True):
                taken.set(hot.take(batch))
                is_taken = taken.get() > 0
                count.set(function.select(is_taken, 0, batch.count))
                with function.when(~is_taken & (aside.get() > 0)):
                    earlier = hot.give_back(batch.places)
                    count.set(earlier.count)
                    for entry, value in zip(entries, earlier.entries, strict=True):
                        entry.set(value)
                    start.set(start.get() - BATCH)
            with function.when(count.get() > 0):
                chosen = [entry.get() for entry in entries]
                self._sort_and_combine(
                    group, tile, replace(batch, count=count.get(), entries=chosen)
                )
            with function.when(taken.get() > 0, is_rare=True):
                hot.combine(taken.get())

    def _is_lopsided(self, window: Window) -> Value:
        """Whether it is long, and has twice its share of the entries or a single target."""
        layout = self._layout
        share = sizes.minimum(volume(layout.axes), THREADS * layout.chunk) // layout.buckets
        has_more = window.length > 2 * self._function.low_word(self._frame.scope.size(share))
        return (window.length > BATCH // 2) & (has_more | self._highest.equals(0))

    def _sort_and_combine(self, group: Group, tile: Tile, batch: Batch) -> None:
        runs = Runs(group.frame, self._table, count=BATCH, digits=_DIGITS)
        exist = [place < batch.count for place in batch.places]
        runs.sort(batch.entries, exist, highest=self._highest, tile=tile.height)
        with self._function.loop(0, batch.count, tile.height) as first:
            _SortedTile(group, runs, tile).combine(first, batch.count)


class _SortedTile:
    def __init__(self, group: Group, runs: Runs, tile: Tile) -> None:
        self._frame, self._function = group.frame, group.frame.function
        self._group, self._runs, self._tile = group, runs, tile

    def combine(self, first: Value, count: Value) -> None:
        """That from this rank on. A run that goes on in the next continues from the output."""
        frame, function, order, tile = self._frame, self._function, self._runs, self._tile
        ranks = [function.minimum(first + line, count - 1) for line in tile.lines]
        updates = [self._group.own_update(order.entry_at(rank)) for rank in ranks]
        lowest, stop = order.before(first), order.before(first + tile.height)
        runs = [self._run(lowest + line, stop) for line in tile.lines]
        tile.store(updates)
        frame.barrier()
        # The first of them is the likeliest to be long, and needs the most registers.
        for run in reversed(runs):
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
