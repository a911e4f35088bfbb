"""Scatters that combine many updates in order, by sorting them into a run for each target.

The rows that share their indices are columns here, and are partitioned once for all. A block takes
a bucket and a group of columns. It sorts each batch, and all its threads gather a tile of the
sorted updates into shared memory, however long the runs are. Then a thread combines each run.
"""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.buckets import (
    BATCH,
    Batch,
    Window,
    each_pair,
    each_window,
)
from lockstep.compiler.codegen.cuda.scattering.counting_sort import ENTRY_BYTES, table_entries
from lockstep.compiler.codegen.cuda.scattering.hot_runs import sample_runs
from lockstep.compiler.codegen.cuda.scattering.hot_targets import MOST_TABLE_BYTES, HotTarget
from lockstep.compiler.codegen.cuda.scattering.partitioning import (
    BLOCKS_AT_ONCE,
    REGISTERS,
    THREADS,
    Layout,
    Partition,
    Updates,
    buckets_for,
    most_buckets,
    repays_runs,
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
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume

# Shared indices are few, and short chunks spread them over more blocks.
_CHUNK, _SHARED_CHUNK = 4096, 2048
# Targets that share sectors are dealt in runs, if their updates repay the sample.
_RUN_BITS, _MOST_COLUMNS_IN_RUNS, _FEWEST_UPDATES_IN_RUNS = 4, 7, 1 << 17
# A sort by more digits takes fewer passes, where blocks have so much shared memory for it.
_DIGITS, _MOST_DIGITS, _BYTES_FOR_MOST_DIGITS = 256, 512, 80 << 10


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
    updates = Updates(is_applied=kernel.target.guard, target=target)
    chosen = sizes.if_nonempty(chosen, volume(kernel.rows))
    return [
        *sample_runs(request, layout, updates, chosen),
        Partition(request, layout, updates).build(chosen),
        _Combination(request, kernel, layout).build(chosen),
    ]


def _suits_runs(kernel: ScatterKernel, buckets: Size) -> Size:
    """1 or 0."""
    is_narrow = 1 - exceeds(volume(kernel.sharers), _MOST_COLUMNS_IN_RUNS)
    are_many = exceeds(volume(kernel.owners) * volume(kernel.steps), _FEWEST_UPDATES_IN_RUNS)
    return is_narrow * are_many * repays_runs(_targets(kernel), buckets)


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
        has_room = request.target.shared_memory >= BLOCKS_AT_ONCE * _BYTES_FOR_MOST_DIGITS
        self._digits = _MOST_DIGITS if has_room else _DIGITS
        # The sort's table then has a batch of entries and a tile.
        entries = max(
            table_entries(THREADS, self._digits),
            BATCH + TILE_BYTES // ENTRY_BYTES,
            MOST_TABLE_BYTES // ENTRY_BYTES,
        )
        self._table = frame.held(frame.shared(I64, entries))
        self._dealing = layout.dealing(frame)
        self._highest = self._dealing.highest_number(frame.word(_targets(kernel) - 1))

    def build(self, chosen: Size) -> Built:
        frame, grid = self._frame, (self._layout.buckets, Columns(self._kernel).groups)
        with (
            each_pair(frame, grid) as (bucket, group),
            each_window(frame, self._layout, bucket) as window,
        ):
            self._combine(window, bucket, group)
        return frame.built(sizes.if_nonempty(sizes.product(grid), _targets(self._kernel)) * chosen)

    def _combine(self, window: Window, bucket: Value, number: Value) -> None:
        function, kernel = self._function, self._kernel
        start = function.variable(function.constant(I32, 0))
        may_be_hot = window.exceeds_its_share() | self._highest.equals(0)
        with function.forever() as done:
            function.leave_if(start.get() >= window.length, done)
            frame = self._frame.within(start.get())
            group = Group(frame, kernel, self._dealing, bucket, number)
            hot = HotTarget(frame, kernel, group, window, self._table)
            batch, _ = hot.next_batch(start, may_be_hot)
            with function.when(batch.count > 0):
                self._sort_and_combine(group, batch)

    def _sort_and_combine(self, group: Group, batch: Batch) -> None:
        function, frame = self._function, group.frame
        tile = Tile(group, function.offset(self._table, I64, BATCH))
        runs = Runs(frame, self._table, count=BATCH, digits=self._digits)
        exist = [place < batch.count for place in batch.places]
        runs.sort(batch.entries, exist, highest=self._highest, tile=tile.height)
        with function.loop(0, batch.count, tile.height) as first:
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
