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
from lockstep.compiler.codegen.llvm.builder import Value, Variable
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.codegen.llvm.scans import CELLS, CHUNK, Prefix, running_scan, scan_row
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import ScanKernel, bounded, is_at_most, volume

# The rows of one task. Their sums stay in the first-level cache.
_STRIP = 1024
_WIDEST_SUM = 8


def scan_ways(kernel: ScanKernel) -> Iterator[Way]:
    """Rows of one chunk need only one of their sums."""
    short = bounded(kernel, (kernel.step,), CHUNK)
    yield is_at_most(kernel.step, CHUNK), functools.partial(_build, kernel=short)
    yield 1, functools.partial(_build, kernel=kernel)


def _build(frame: Frame, kernel: ScanKernel) -> Built:
    elements, has_steps = volume(kernel.axes), sizes.minimum(kernel.step.extent, 1)
    if kernel.has_adjacent_rows and sizes.high(kernel.rows[-1].extent) >= FEWEST_LANES:
        _scan_strips(frame, kernel)
        return frame.built(elements, scratch=CELLS * _STRIP * _WIDEST_SUM, chosen=has_steps)
    with frame.tasks_over(kernel.rows) as (row, _):
        scan_row(row, kernel)
    return frame.built(2 * elements, chosen=has_steps)


def _scan_strips(frame: Frame, kernel: ScanKernel) -> None:
    """Each step goes across the whole strip, so that memory is read in order."""
    function, (*outer, last) = frame.function, kernel.rows
    lanes = lanes_for(last, frame.lanes, kernel.expressions())

    def across(scope: Renderer, act: Callable[[Renderer, Prefix], None]) -> None:
        def emit_vector(vector: Renderer, first: Value) -> None:
            running = running_scan(vector, kernel, vector.width())
            type = running.neutral.type
            own = function.offset(frame.scratch, type, first - span[0])
            places = [own + cell * _STRIP * _WIDEST_SUM for cell in range(CELLS)]
            act(vector, Prefix(kernel, running, [Variable(function, type, x) for x in places]))

        if has_slow_masks(frame.target) and isinstance(last.extent, int) and last.extent <= _STRIP:
            for_each_whole_vector(scope, last, lanes, emit_vector)
        else:
            for_each_vector(scope, last, lanes, emit_vector, span, streams=True)

    def include(vector: Renderer, prefix: Prefix) -> None:
        if vector.lanes is not None:
            step, last_step = vector.size(kernel.step), vector.size(kernel.step.extent - 1)
            following = vector.at([(kernel.step, function.minimum(step + 1, last_step))])
            accesses = [*kernel.reads(), kernel.target]
            prefetch_runs(following, accesses, last, vector.lanes.first, lanes)
        vector.store(kernel.target, prefix.include(vector.vector(kernel.value)))

    with frame.tasks_over(outer, sizes.ceil_divide(last.extent, _STRIP)) as (scope, [strip]):
        span, length = frame.span(strip, _STRIP, last), scope.size(kernel.step.extent)
        across(scope, lambda _, prefix: prefix.start())
        with function.loop(0, length, CHUNK) as start:
            with function.loop(start, function.minimum(start + CHUNK, length)) as step:
                across(scope.at([(kernel.step, step)]), include)
            with function.when(start + CHUNK < length):
                across(scope, lambda _, prefix: prefix.end_chunk(start + CHUNK))
