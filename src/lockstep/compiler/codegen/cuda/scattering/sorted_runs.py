"""Scatters that combine many updates in order, by sorting them into a run for each target.

The rows that share their indices are columns here, and are partitioned once for all. A block takes
a bucket and a group of columns. It sorts each batch, and all its threads gather a tile of the
sorted updates into shared memory, however long the runs are. Then a thread combines each run.
"""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, none_is_positive, power_of_two_above
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.buckets import BATCH, each_batch
from lockstep.compiler.codegen.cuda.scattering.counting_sort import (
    ENTRY_BYTES,
    number_in,
    table_entries,
)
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
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value, type_of
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

# Shared indices are few, and short chunks spread them over more blocks.
_CHUNK, _SHARED_CHUNK = 4096, 2048
# A thread takes so many bytes of neighbouring columns, and so many threads share an update.
_STRIP_BYTES, _MOST_STRIPS = 16, 4
_DIGITS = 256
# Targets that share sectors are dealt in runs, if each bucket still gets many of those.
_RUN_BITS, _MOST_COLUMNS_IN_RUNS, _FEWEST_TARGETS_IN_RUNS = 4, 7, 512
_TILE_BYTES = 16 << 10
# Between the strips of a tile, so that neighbouring threads store into different banks.
_PADDING = 2


def build_sorted_runs(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    columns, most = _Columns(kernel), most_buckets(request.target)
    blocks = BLOCKS_AT_ONCE * request.target.multiprocessors
    buckets = buckets_for(blocks // sizes.maximum(columns.groups, 1), request.target)
    layout = Layout(
        axes=in_memory_order(kernel, kernel.owners, kernel.steps),
        chunk=_SHARED_CHUNK if kernel.sharers else _CHUNK,
        buckets=sizes.clamp(_targets(kernel), 1, buckets),
        most_buckets=most,
        run_bits=_RUN_BITS * _suits_runs(kernel, buckets),
    )
    target = ex.scalar(_first_target(kernel)) + kernel.slot
    updates = Updates(is_applied=kernel.target.guard, target=target)
    chosen = sizes.if_nonempty(chosen, volume(kernel.rows))
    passes = Partition(request, layout, updates), _Combination(request, kernel, layout, columns)
    return [x.build(chosen) for x in passes]


def _suits_runs(kernel: ScatterKernel, buckets: Size) -> Size:
    """1 or 0."""
    return none_is_positive(
        volume(kernel.sharers) - _MOST_COLUMNS_IN_RUNS,
        _FEWEST_TARGETS_IN_RUNS * buckets - _targets(kernel),
    )


def _targets(kernel: ScatterKernel) -> Size:
    return volume(kernel.owners) * kernel.slots.extent


def _first_target(kernel: ScatterKernel) -> Size:
    """That of a row that owns indices."""
    extents = [axis.extent for axis in kernel.owners]
    return sizes.flatten_index(kernel.owners, extents) * kernel.slots.extent


class _Columns:
    """They come in `groups` of a power of two of strips. A thread takes a strip of some `width`."""

    def __init__(self, kernel: ScatterKernel) -> None:
        self._sharers, self._count = kernel.sharers, volume(kernel.sharers)
        dtype = kernel.value.dtype
        widest = 1 if dtype is DType.BOOL else _STRIP_BYTES // _register_bytes(dtype)
        self.width = min(widest, power_of_two_above(sizes.high(self._count)))
        self._lanes = self.width if self.width > 1 and _has_whole_vectors(kernel, self.width) else 1
        strips = sizes.ceil_divide(self._count, self.width)
        doublings = range(_MOST_STRIPS.bit_length() - 1)
        self.strip_bits = sizes.total([exceeds(strips, 1 << bit) for bit in doublings])
        self.groups = sizes.ceil_divide(strips, _MOST_STRIPS)

    def rows_of(self, point: Renderer, strip: Value) -> list[tuple[Renderer, Value]]:
        """One vector if they are plain neighbours, or else each by itself, and whether it exists.

        One past the end repeats the last, so that no branch keeps loads from overlapping.
        """
        count, lanes, sharers, rows = point.size(self._count), self._lanes, self._sharers, []
        for column in (strip * self.width + x for x in range(0, self.width, lanes)):
            row = at_position(point, sharers, point.function.minimum(column, count - lanes))
            if lanes > 1:
                row = row.across(Lanes(sharers[-1], row.size(sharers[-1]), lanes))
            rows.append((row, column < count))
        return rows


def _register_bytes(dtype: DType) -> int:
    return max(dtype.itemsize, DType.FLOAT32.itemsize)


def _has_whole_vectors(kernel: ScatterKernel, width: int) -> bool:
    if kernel.value.may_fault or not kernel.value.dtype.is_float:
        return False
    last, accesses = kernel.sharers[-1], [kernel.target, *loads_in(kernel.value)]
    return sizes.modulo(last.extent, width) == 0 and all(
        sizes.stride_along(x.at[0], last) == 1 and x.tensor.dtype.is_float for x in accesses
    )


@dataclass(frozen=True, kw_only=True)
class _Piece:
    """A block's work."""

    bucket: Value
    group: Value


@dataclass(frozen=True, kw_only=True)
class _Run:
    """A strip of the run with this `number`, if it `exists`, and the `total` of its target."""

    number: Value
    exists: Value
    rows: list[tuple[Renderer, Value]]
    total: Value


class _Combination:
    def __init__(
        self, request: Request, kernel: ScatterKernel, layout: Layout, columns: _Columns
    ) -> None:
        self._frame = frame = Frame(request, THREADS, is_pass=True)
        self._function, self._kernel, self._layout = frame.function, kernel, layout
        frame.function.allow_registers(REGISTERS)
        self._columns, self._dealing = columns, layout.dealing(frame)
        self._thread = frame.function.low_word(frame.thread)
        self._strip_bits = frame.function.low_word(frame.scope.size(columns.strip_bits))
        self._type = type_of(kernel.value.dtype).times(columns.width)
        strip_bytes = columns.width * _register_bytes(kernel.value.dtype)
        self._cells = min(BATCH, _TILE_BYTES // strip_bytes)
        self._height = frame.function.constant(I32, self._cells) >> self._strip_bits
        # The sort's table has the sorted entries, and behind them room for a tile.
        padding = _MOST_STRIPS * _PADDING * _STRIP_BYTES // ENTRY_BYTES
        table = frame.held(frame.shared(I64, table_entries(THREADS, _DIGITS) + padding))
        self._runs = Runs(frame, table, count=BATCH, digits=_DIGITS)
        self._tile = frame.function.offset(table, I64, BATCH)
        # Only updates that apply have an entry, so their guard need not be tested again.
        self._place = ex.Load(kernel.output, kernel.target.at, ex.TRUE)

    def build(self, chosen: Size) -> Built:
        frame, function, layout = self._frame, self._function, self._layout
        grid = layout.buckets, self._columns.groups
        last = function.low_word(frame.scope.size(_targets(self._kernel) - 1))
        bits = function.low_word(frame.scope.size(layout.run_bits))
        highest = self._dealing.bucket_and_number(last | (function.constant(I32, 1) << bits) - 1)[1]
        with frame.pieces(sizes.product(grid)) as number:
            bucket, group = unflatten(frame.scope, number, grid)
            piece = _Piece(bucket=function.low_word(bucket), group=group)
            with each_batch(frame, layout, piece.bucket) as batch:
                exist = [place < batch.count for place in batch.places]
                self._runs.sort(batch.entries, exist, highest=highest, tile=self._height)
                with function.loop(0, batch.count, self._height) as first:
                    self._combine(piece, first, batch.count)
        return frame.built(sizes.if_nonempty(sizes.product(grid), _targets(self._kernel)) * chosen)

    def _own_strip(self) -> Value:
        return self._thread - (self._thread >> self._strip_bits << self._strip_bits)

    def _combine(self, piece: _Piece, first: Value, count: Value) -> None:
        """The tile from this rank on. A run that goes on in the next continues from the output."""
        frame, function, order = self._frame, self._function, self._runs
        lines = [self._thread + x >> self._strip_bits for x in range(0, self._cells, THREADS)]
        values = [self._value(piece, function.minimum(first + x, count - 1)) for x in lines]
        lowest, stop = order.before(first), order.before(first + self._height)
        runs = [self._run(piece, lowest + line, stop) for line in lines]
        for line, value in zip(lines, values, strict=True):
            function.store(value, self._cell_of(line), aligned=self._columns.width)
        frame.barrier()
        # A tile in which threads have several runs has few long ones. Those need all registers.
        for run in reversed(runs):
            with function.when(run.exists):
                self._combine_run(run, first, may_be_long=run is runs[0])
        frame.barrier()

    def _cell_of(self, line: Value) -> Value:
        """That of this thread's strip in the tile."""
        cell = self._own_strip() * (self._height + _PADDING) + line
        return self._function.offset(self._tile, self._type, cell * self._columns.width)

    def _rows_at(self, piece: _Piece, rank: Value) -> list[tuple[Renderer, Value]]:
        """They know their slot, which then need not be loaded and checked again."""
        function, kernel = self._function, self._kernel
        entry = self._runs.entry_at(rank)
        point = at_position(self._frame.scope, self._layout.axes, function.low_word(entry))
        target = self._dealing.target(piece.bucket, number_in(function, entry))
        slot = function.convert("zext", target, I64) - point.size(_first_target(kernel))
        point.define(kernel.slot, slot)
        strip = piece.group * _MOST_STRIPS + function.convert("zext", self._own_strip(), I64)
        return self._columns.rows_of(point, strip)

    def _value(self, piece: _Piece, rank: Value) -> Value:
        rows = self._rows_at(piece, rank)
        return self._joined([row.vector(self._kernel.value) for row, _ in rows])

    def _run(self, piece: _Piece, number: Value, stop: Value) -> _Run:
        function = self._function
        start = self._runs.start_of(function.minimum(number, stop - 1))
        rows = self._rows_at(piece, start)
        exists = (number < stop) & rows[0][1]
        total = function.variable(function.constant(self._type, 0))
        with function.when(exists):
            total.set(self._joined([row.at([]).load(self._place) for row, _ in rows]))
        return _Run(number=number, exists=exists, rows=rows, total=total.get())

    def _joined(self, parts: list[Value]) -> Value:
        return parts[0] if len(parts) == 1 else self._function.joined(parts)

    def _combine_run(self, run: _Run, first: Value, *, may_be_long: bool) -> None:
        function, operation = self._function, self._kernel.operation
        assert operation is not None
        start, stop = (self._runs.start_of(run.number + x) for x in range(2))
        terms = Terms(
            first=self._cell_of(start - first), count=stop - start, may_be_many=may_be_long
        )
        total = fold(self._frame, operation, self._kernel.value.dtype, run.total, terms)
        parts = [total] if len(run.rows) == 1 else function.scalars(total)
        for (row, exists), part in zip(run.rows, parts, strict=True):
            with function.when(exists):
                row.at([]).store(self._place, part)
