"""Folds along short rows, which are transposed in square tiles so that each lane takes a row.

With vectors along such a row, merging their lanes would take longer than all the rest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lockstep.compiler.codegen.cpu.accesses import staging
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_streams
from lockstep.compiler.codegen.cpu.rows import with_kept_terms
from lockstep.compiler.codegen.cpu.transposing import transpose_in_place
from lockstep.compiler.codegen.cpu.vectors import for_each_vector
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest, running_fold
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import LoopKernel, map_axes, substitute_in
from lockstep.dtypes import DType

_ROWS_IN_A_TASK, _MOST_STAGED = 64, 4


def with_one_column(kernel: LoopKernel) -> tuple[LoopKernel, Index] | None:
    """The kernel with one variable for all loops within a row, if it suits the tiles."""
    loops = [x.over for x in kernel.folds] + [kernel.inner] * bool(kernel.inner)
    shapes = {tuple(axis.extent for axis in loop) for loop in loops}
    if kernel.across_rows or not (kernel.rows and kernel.folds) or [*map(len, shapes)] != [1]:
        return None
    (column,) = loops[0]
    others = {axis for (axis,) in loops}
    kernel = substitute_in(kernel, dict.fromkeys(others, column))
    kernel = map_axes(kernel, lambda axis: column if axis in others else axis)
    staged = _staged_loads(kernel, column)
    are_floats = all(x.dtype is DType.FLOAT32 for x in staged + [kernel.value] * len(kernel.inner))
    is_plain = not any(x.computed or x.may_fault for x in kernel.reads())
    return (kernel, column) if are_floats and is_plain and len(staged) <= _MOST_STAGED else None


def longest_short_row(kernel: LoopKernel, column: Index, lanes: int) -> int:
    """Each further fold saves another merge. A row of whole vectors loses less the usual way."""
    if sizes.modulo(column.extent, lanes) == 0:
        return lanes
    return 2 * lanes if len(kernel.folds) == 1 else 7 * lanes // 2


def _staged_loads(kernel: LoopKernel, column: Index) -> list[ex.Load]:
    return [x for x in kernel.reads() if x.indices >= {kernel.rows[-1], column}]


class ShortRows:
    """An array on the stack has a vector of rows for each `column`, whose extent is bounded."""

    def __init__(self, frame: Frame, kernel: LoopKernel) -> None:
        self._frame, self._function, self._side = frame, frame.function, frame.lanes
        self._kernel, self._keeper = with_kept_terms(kernel)
        self._row, (self._column,) = kernel.rows[-1], kernel.folds[0].over
        self._vector = FLOAT.times(frame.lanes)
        self._staged = {load: self._array() for load in _staged_loads(kernel, self._column)}
        self._results = self._array()

    def _array(self) -> Value:
        columns = sizes.round_up(sizes.high(self._column.extent), self._side)
        return self._function.stack(self._vector, sizes.high(columns))

    def emit(self) -> None:
        frame, row = self._frame, self._row
        frame.scope.fold = self._fold
        spans = sizes.ceil_divide(row.extent, _ROWS_IN_A_TASK)
        with frame.tasks_over(self._kernel.rows[:-1], spans) as (task, [number]):
            span = frame.span(number, _ROWS_IN_A_TASK, row)

            def emit_rows(rows: Renderer, top: Value) -> None:
                for load, array in self._staged.items():
                    self._stage(staging(task), top, load, array)
                self._compute(rows)
                if self._kernel.inner:
                    self._store(task, top)

            for_each_vector(task, row, self._side, emit_rows, span)

    @contextlib.contextmanager
    def _lines(self, columns: Renderer, top: Value) -> Iterator[tuple[Renderer, Value]]:
        """Loops over a tile's rows, each with its position in the tile."""
        height = self._function.minimum(columns.size(self._row.extent) - top, self._side)
        with self._function.loop(0, height) as number:
            yield columns.at([(self._row, top + number)]), number * self._side

    def _tile(self, array: Value, left: Value) -> Value:
        return self._function.offset(array, FLOAT, left * self._side)

    def _stage(self, task: Renderer, top: Value, load: ex.Load, array: Value) -> None:
        def stage_tile(columns: Renderer, left: Value) -> None:
            tile = self._tile(array, left)
            with self._lines(columns, top) as (line, position):
                self._function.store(line.vector(load), tile, position)
                prefetch_streams(line, [load])
            transpose_in_place(self._function, tile, self._vector)

        for_each_vector(task, self._column, self._side, stage_tile)

    def _store(self, task: Renderer, top: Value) -> None:
        def store_tile(columns: Renderer, left: Value) -> None:
            tile = self._tile(self._results, left)
            transpose_in_place(self._function, tile, self._vector)
            with self._lines(columns, top) as (line, position):
                line.store(self._kernel.target, self._function.load(self._vector, tile, position))
                prefetch_streams(line, [self._kernel.target])

        for_each_vector(task, self._column, self._side, store_tile)

    @contextlib.contextmanager
    def _columns(self, rows: Renderer) -> Iterator[tuple[Renderer, Value]]:
        """Loops over them, each with its position in the arrays."""
        with loop_nest(rows, [self._column]) as step:
            position = step.size(self._column * self._side)
            for load, array in self._staged.items():
                step.define(load, self._function.load(self._vector, array, position))
            yield step, position

    def _fold(self, rows: Renderer, node: ex.Fold) -> Value:
        running = running_fold(rows, node, rows.width_of(node))
        with self._columns(rows) as (step, position):
            if node is self._keeper:
                self._function.store(step.vector(node.body), self._results, position)
            running.include(step, node.body)
        return running.result()

    def _compute(self, rows: Renderer) -> None:
        function, kernel = self._function, self._kernel
        rows.hoist(kernel.value)
        if not kernel.inner:
            rows.store(kernel.target, rows.value(kernel.value))
            return
        with self._columns(rows) as (step, position):
            if self._keeper is not None:
                step.define(self._keeper.body, function.load(self._vector, self._results, position))
            function.store(step.vector(kernel.value), self._results, position)
