"""Products of a few rows with a matrix that is fed, which packing would only read twice more."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.accesses import staging
from lockstep.compiler.codegen.cpu.contraction import Contraction, contraction_ways
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.loop_ways import loop_ways
from lockstep.compiler.codegen.cpu.loops import build_loops
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.shallow_products import build_in_place, is_shallow_in_place
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for, tail_mask
from lockstep.compiler.codegen.cpu.ways import Way
from lockstep.compiler.codegen.llvm.builder import DOUBLE, Value, type_of
from lockstep.compiler.codegen.llvm.folds import at_position, loop_nest
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes, traversal
from lockstep.compiler.ir.sizes import Symbol
from lockstep.compiler.schedule.cpu.products import (
    DEEPEST_IN_A_TASK,
    is_packed_in_tasks,
    is_streamed,
)
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import (
    LoopKernel,
    MatVecKernel,
    is_at_most,
    substitute_in,
    volume,
)

# A task reads so many lines of the matrix at once, and so many columns of each.
_LINES, _SPAN, _SHORTEST_SPAN = 8, 1024, 256
_PANELS_AHEAD = 2


def matvec_ways(kernel: MatVecKernel, lanes: int) -> Iterator[Way]:
    column, reduction = kernel.column, _as_reduction(kernel)
    if isinstance(column.extent, Symbol):
        # The matrix may turn out to be a vector.
        vector = substitute_in(reduction, {column: 0, column.extent: 1})
        is_vector = is_at_most(column, 1) - is_at_most(column, 0)
        for suits, build in loop_ways(replace(vector, rows=(*kernel.batch, *kernel.rows)), lanes):
            yield is_vector * suits, build
    (offset,) = kernel.streamed.load.at
    is_few = is_streamed(kernel, offset)
    if sizes.stride_along(offset, kernel.depth) == 1:
        yield is_few, functools.partial(build_loops, kernel=reduction)
    else:
        yield is_few, lambda frame: _AcrossColumns(frame, kernel).build()
    in_tasks = is_packed_in_tasks(kernel, offset)
    yield (
        in_tasks * is_shallow_in_place(kernel, lanes),
        functools.partial(build_in_place, kernel=kernel),
    )
    yield in_tasks, lambda frame: _PackingContraction(frame, kernel).build()
    yield from contraction_ways(kernel, lanes)


def _as_reduction(kernel: MatVecKernel) -> LoopKernel:
    """Vectors lie along the depth, and the rows share each column in the cache."""
    sums = ex.fold("add", (kernel.depth,), kernel.left.element * kernel.streamed.element)
    return LoopKernel(
        place=kernel.place,
        value=traversal.replace(kernel.value, {ex.Accumulator(sums.dtype): sums}),
        rows=(*kernel.batch, kernel.column, *kernel.rows),
        across_rows=False,
    )


class _PackingContraction(Contraction):
    """Each task packs its own panel, which then stays in the cache."""

    def __init__(self, frame: Frame, kernel: MatVecKernel) -> None:
        super().__init__(frame, kernel)
        self._streamed, dtype = kernel.streamed, kernel.product.accumulator
        self._panel_lanes = lanes_of(frame.target, dtype)
        depth = sizes.minimum(kernel.depth.extent, DEEPEST_IN_A_TASK)
        self._panel = self.more_scratch(depth * kernel.panel * dtype.itemsize)

    def panels_at(self, scope: Renderer, first_column: Value) -> tuple[Value, Value]:
        function, kernel, lanes = self.function, self.kernel, self._panel_lanes
        columns = scope.size(kernel.column.extent)
        is_whole = first_column + kernel.panel <= columns
        firsts = [first_column + x for x in range(0, kernel.panel, lanes)]
        with function.when(is_whole):
            self._pack(scope, [Lanes(kernel.column, x, lanes) for x in firsts])
        with function.when(~is_whole):
            masks = [tail_mask(scope, x, columns, lanes) for x in firsts]
            vectors = [
                Lanes(kernel.column, x, lanes, y) for x, y in zip(firsts, masks, strict=True)
            ]
            self._pack(staging(scope), vectors)
        return self._panel, self._panel

    def _pack(self, scope: Renderer, vectors: list[Lanes]) -> None:
        kernel, ahead = self.kernel, vectors[0].first + _PANELS_AHEAD * self.kernel.panel
        with loop_nest(scope, [kernel.depth]) as line:
            start = line.size(kernel.depth * kernel.panel)
            for number, lanes in enumerate(vectors):
                values = line.across(lanes).vector(self._streamed.element)
                self.function.store(values, self._panel, start + number * lanes.count)
            prefetch_runs(line, self._streamed.planes, kernel.column, ahead, kernel.panel)


class _AcrossColumns:
    """A GEMV with vectors along the columns. The sums of a few lines go to float64 totals.

    The rows take turns on those lines, which stay in the cache.
    """

    def __init__(self, frame: Frame, kernel: MatVecKernel) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        native = lanes_of(frame.target, kernel.product.accumulator)
        self._lanes = lanes_for(kernel.column, native, kernel.expressions())
        self._totals = frame.function.stack(DOUBLE, kernel.few_rows * _SPAN)

    def build(self) -> Built:
        frame, function, kernel = self._frame, self._function, self._kernel
        columns = kernel.column.extent
        pieces = sizes.maximum(
            sizes.ceil_divide(columns, _SPAN), sizes.minimum(columns // _SHORTEST_SPAN, 2)
        )
        with frame.tasks_over(kernel.batch, pieces) as (task, [piece]):
            span = frame.share(piece, pieces, columns, self._lanes)
            depth = task.size(kernel.depth.extent)
            zeros = function.constant(DOUBLE.times(self._lanes), 0)
            with (
                self._rows(task) as (_, totals),
                function.loop(0, span[1] - span[0], self._lanes) as place,
            ):
                function.store(zeros, totals, place)
            whole = depth & -_LINES
            for start, stop, count in ((0, whole, _LINES), (whole, depth, 1)):
                with function.loop(start, stop, count) as line, self._rows(task) as (row, totals):
                    self._add_lines(row, totals, span, [line + x for x in range(count)])
            with self._rows(task) as (row, totals):
                self._store(row, totals, span)
        return frame.built(work=volume(kernel.axes) * kernel.depth.extent // 4)

    @contextlib.contextmanager
    def _rows(self, task: Renderer) -> Iterator[tuple[Renderer, Value]]:
        """Loops over them, each with its totals."""
        function, rows = self._function, self._kernel.rows
        with function.loop(0, task.size(volume(rows))) as number:
            yield (
                at_position(task, rows, number),
                function.offset(self._totals, DOUBLE, number * _SPAN),
            )

    def _add_lines(
        self, row: Renderer, totals: Value, span: tuple[Value, Value], lines: list[Value]
    ) -> None:
        function, kernel = self._function, self._kernel
        factors = [row.at([(kernel.depth, x)]).value(kernel.left.element) for x in lines]
        last = row.size(kernel.depth.extent - 1)

        def add(columns: Renderer, first: Value) -> None:
            lanes, place = columns.width(), first - span[0]
            sums = function.constant(factors[0].type.times(lanes), 0)
            for line, factor in zip(lines, factors, strict=True):
                weights = columns.at([(kernel.depth, line)]).vector(kernel.streamed.element)
                ahead = columns.at([(kernel.depth, function.minimum(line + _LINES, last))])
                prefetch_runs(ahead, kernel.streamed.planes, kernel.column, first, lanes)
                sums = function.multiply_add(function.splat(factor, lanes), weights, sums)
            total = function.load(DOUBLE.times(lanes), totals, place)
            function.store(total + function.convert("fpext", sums, DOUBLE), totals, place)

        for_each_vector(row, kernel.column, self._lanes, add, span, streams=True)

    def _store(self, row: Renderer, totals: Value, span: tuple[Value, Value]) -> None:
        function, kernel, dtype = self._function, self._kernel, self._kernel.product.accumulator

        def store(columns: Renderer, first: Value) -> None:
            total = function.load(DOUBLE.times(columns.width()), totals, first - span[0])
            result = columns.given(function.convert("fptrunc", total, type_of(dtype)), dtype)
            result.store(kernel.target, result.value(kernel.value))

        for_each_vector(row, kernel.column, self._lanes, store, span)
