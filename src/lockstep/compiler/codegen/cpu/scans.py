"""Scans: a row at a time, or where rows are neighbours in memory, a strip of them in vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.masks import has_slow_masks
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import (
    FEWEST_LANES,
    for_each_vector,
    for_each_whole_vector,
    lanes_for,
)
from lockstep.compiler.codegen.cpu.ways import Way
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Value, Variable
from lockstep.compiler.codegen.llvm.folds import Running
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.codegen.llvm.scans import CELLS, CHUNK, GROUP, Prefix, running_scan, scan_row
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import ScanKernel, bounded, is_at_most, volume
from lockstep.dtypes import DType

# A strip has up to twice so many rows, unless there are fewer. Its sums stay in the cache.
_STRIP = 1024
_WIDEST_SUM = 8
# For so many steps, a vector's sums stay in registers.
_STEPS = CHUNK // 2
# A load waits for any store that is a multiple of 4 KiB away, so the cells are staggered.
_CELL_BYTES = 2 * _STRIP * _WIDEST_SUM + 576

_Span = tuple[Value, Value]


class _SumOnMultipliers(Running):
    """Adds as `left * 1 + right`, since on AMD's cores the adders also do the conversions.

    LLVM must not know the value of `one`.
    """

    def __init__(self, scope: Renderer, dtype: DType, one: Value) -> None:
        super().__init__(scope, "add", dtype, sizes.INT64_MAX, scope.width())
        self._one = scope.function.splat(one, scope.width())

    def merge(self, left: Value, right: Value) -> Value:
        return self._scope.function.multiply_add(left, self._one, right)


def scan_ways(kernel: ScanKernel) -> Iterator[Way]:
    """Short rows need fewer sums, which matters most where a strip keeps those in memory."""
    for longest in (CHUNK, GROUP) if kernel.has_adjacent_rows else (CHUNK,):
        short = bounded(kernel, (kernel.step,), longest)
        yield is_at_most(kernel.step, longest), functools.partial(_build, kernel=short)
    yield 1, functools.partial(_build, kernel=kernel)


def _build(frame: Frame, kernel: ScanKernel) -> Built:
    elements, has_steps = volume(kernel.axes), sizes.minimum(kernel.step.extent, 1)
    if kernel.has_adjacent_rows and sizes.high(kernel.rows[-1].extent) >= FEWEST_LANES:
        _Strips(frame, kernel).emit()
        return frame.built(elements, scratch=CELLS * _CELL_BYTES, chosen=has_steps)
    with frame.tasks_over(kernel.rows) as (row, _):
        scan_row(row, kernel)
    return frame.built(2 * elements, chosen=has_steps)


class _Strips:
    """A few steps at a time go across a whole strip, so that memory is read in order."""

    def __init__(self, frame: Frame, kernel: ScanKernel) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._column, self._length = kernel.rows[-1], frame.scope.size(kernel.step.extent)
        self._lanes = lanes_for(self._column, frame.lanes, kernel.expressions(), registers=2)
        width = self._column.extent
        self._strips = sizes.maximum(width // _STRIP, sizes.minimum(width, 1))
        converts = kernel.value.dtype is DType.FLOAT32 and kernel.operation == "add"
        self._one: Value | None = None
        if converts and not frame.target.is_arm:
            self._one = frame.function.pinned(llvm.constant(llvm.DOUBLE, 1))

    def emit(self) -> None:
        """A lone strip has a second task for its last third, which first adds up all before it.

        Threads that shared its lines instead would take each other's cache lines.
        """
        frame, function, outer = self._frame, self._function, self._kernel.rows[:-1]
        width, strips = self._column.extent, self._strips
        head = self._kernel.step.extent * 2 // (3 * CHUNK) * CHUNK
        parts = 1 + sizes.clamp(sizes.minimum(2 - volume(outer) * strips, head), 0, 1)
        with frame.tasks_over(outer, strips, parts) as (scope, [strip, part]):
            span, first = frame.share(strip, strips, width, self._lanes), part * scope.size(head)
            end = function.select(part + 1 < scope.size(parts), scope.size(head), self._length)
            resumes = (part > 0) & frame.has_done_task(0)
            with function.when(~resumes):
                self._across(scope, span, lambda _, prefix: prefix.start())
            with function.loop(function.select(resumes, first, 0), end, CHUNK) as start:
                self._emit_chunk(scope, span, start, stores=start >= first)

    def _emit_chunk(self, scope: Renderer, span: _Span, start: Value, stores: Value) -> None:
        function, end = self._function, start + CHUNK
        with function.loop(start, function.minimum(end, self._length), _STEPS) as first:
            self._across(scope, span, functools.partial(self._include, first, stores))
        with function.when(end < self._length):
            self._across(scope, span, lambda _, prefix: prefix.end_chunk(end))

    def _include(self, first: Value, stores: Value, vector: Renderer, prefix: Prefix) -> None:
        function, kernel = self._function, self._kernel
        steps = first, function.minimum(first + _STEPS, self._length)
        with prefix.in_registers() as local, function.loop(*steps) as step:
            line = vector.at([(kernel.step, step)])
            result = local.include(line.vector(kernel.value))
            with function.when(stores):
                line.store(kernel.target, result)
            self._prefetch(vector, function.minimum(step + _STEPS, self._length - 1))

    def _prefetch(self, vector: Renderer, step: Value) -> None:
        """A lone strip has no gaps, so the processor foresees it."""
        kernel, lanes = self._kernel, vector.lanes
        if lanes is not None:
            with self._function.when(vector.size(self._strips) > 1):
                ahead, accesses = vector.at([(kernel.step, step)]), [*kernel.reads(), kernel.target]
                prefetch_runs(ahead, accesses, self._column, lanes.first, lanes.count)

    def _across(
        self, scope: Renderer, span: _Span, act: Callable[[Renderer, Prefix], None]
    ) -> None:
        function, kernel, column = self._function, self._kernel, self._column

        def emit_vector(vector: Renderer, first: Value) -> None:
            running = self._running(vector)
            type = running.neutral.type
            own = function.offset(self._frame.scratch, type, first - span[0])
            cells = [Variable(function, type, own + x * _CELL_BYTES) for x in range(CELLS)]
            act(vector, Prefix(kernel, running, cells))

        if (
            has_slow_masks(self._frame.target)
            and isinstance(column.extent, int)
            and self._strips == 1
        ):
            for_each_whole_vector(scope, column, self._lanes, emit_vector)
        else:
            for_each_vector(scope, column, self._lanes, emit_vector, span, streams=True)

    def _running(self, vector: Renderer) -> Running:
        if self._one is None:
            return running_scan(vector, self._kernel, vector.width())
        return _SumOnMultipliers(vector, self._kernel.value.dtype, self._one)
