"""Scans: a row at a time, or where rows are neighbours in memory, a strip of them in vectors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import FEWEST_LANES, for_each_vector, lanes_for
from lockstep.compiler.codegen.llvm.builder import Function, Type, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.codegen.llvm.scans import CELLS, CHUNK, Prefix, running_scan, scan_row
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import ScanKernel, volume
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# The rows of one task. Their sums stay in the first-level cache.
_STRIP = 1024
_WIDEST_SUM = 8


def build_scan(template: Template, kernel: ScanKernel, target: CpuTarget) -> Built:
    frame, elements = Frame(template, target), volume(kernel.axes)
    if kernel.has_adjacent_rows and sizes.high(kernel.rows[-1].extent) >= FEWEST_LANES:
        tasks = sizes.if_nonempty(_scan_strips(frame, kernel, target), kernel.step.extent)
        return Built(frame.source(), tasks, elements, scratch=CELLS * _STRIP * _WIDEST_SUM)
    with frame.tasks([axis.extent for axis in kernel.rows]) as indices:
        scan_row(frame.scope.at(zip(kernel.rows, indices, strict=True)), kernel)
    tasks = sizes.if_nonempty(volume(kernel.rows), kernel.step.extent)
    return Built(frame.source(), tasks, 2 * elements)


@dataclass(frozen=True)
class _StoredCell:
    function: Function
    type: Type
    address: Value

    def get(self) -> Value:
        return self.function.load(self.type, self.address)

    def set(self, value: Value) -> None:
        self.function.store(value, self.address)


def _scan_strips(frame: Frame, kernel: ScanKernel, target: CpuTarget) -> Size:
    """Each step goes across the whole strip, so that memory is read in order."""
    function, (*outer, last) = frame.function, kernel.rows
    lanes = lanes_for(last, lanes_of(target, DType.FLOAT32), kernel.expressions())
    extents = [*(axis.extent for axis in outer), sizes.ceil_divide(last.extent, _STRIP)]
    running = running_scan(frame.scope, kernel, lanes)
    type = running.neutral.type

    def across(scope: Renderer, act: Callable[[Renderer, Prefix], None]) -> None:
        def emit_vector(vector: Renderer, first: Value) -> None:
            own = function.offset(frame.scratch, type, first - span[0])
            places = [own + cell * _STRIP * _WIDEST_SUM for cell in range(CELLS)]
            act(vector, Prefix(kernel, running, [_StoredCell(function, type, x) for x in places]))

        for_each_vector(scope, target, last, lanes, emit_vector, span, streams=True)

    def include(vector: Renderer, prefix: Prefix) -> None:
        assert vector.lanes is not None
        following = vector.at([(kernel.step, vector.size(kernel.step) + 1)])
        prefetch_runs(following, [*kernel.reads(), kernel.target], last, vector.lanes.first, lanes)
        vector.store(kernel.target, prefix.include(vector.vector(kernel.value)))

    with frame.tasks(extents) as (*indices, strip):
        scope = frame.scope.at(zip(outer, indices, strict=True))
        span, length = frame.span(strip, _STRIP, last), scope.size(kernel.step.extent)
        across(scope, lambda _, prefix: prefix.start())
        with function.loop(0, length, CHUNK) as start:
            with function.loop(start, function.minimum(start + CHUNK, length)) as step:
                across(scope.at([(kernel.step, step)]), include)
            across(scope, lambda _, prefix: prefix.end_chunk(start + CHUNK))
    return sizes.product(extents)
