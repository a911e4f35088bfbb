"""Maps whose lines all pick the same irregular columns, as a resized image or a short tiling does.

A vector goes down a run of lines, which share its divisions. Where its columns lie within a
vector's width, it loads that stretch and permutes it.
"""

from __future__ import annotations

from lockstep.compiler.codegen.cpu.accesses import lane_pattern
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, tail_mask
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Operation, Size
from lockstep.compiler.schedule.kernels import LoopKernel

_LINES_IN_A_RUN, _FEWEST_LINES = 32, 8
# A period of more vectors leaves most of them contiguous.
_LONGEST_PERIOD = 4


def irregular_load(kernel: LoopKernel, lanes: int) -> ex.Load | None:
    *outer, last = kernel.rows
    if not outer or sizes.high(outer[-1].extent) < _FEWEST_LINES or sizes.high(last.extent) < lanes:
        return None
    for load in (x for x in kernel.reads() if not x.computed and x.guard is ex.TRUE):
        column = _column_of(load, last)
        if sizes.indices_of(column) == {last} and _is_irregular(column, last, lanes):
            return load
    return None


def _is_irregular(column: Size, last: Index, lanes: int) -> bool:
    operations = [x for x in sizes.atoms_of(column) if isinstance(x, Operation)]
    repeats = any(x.name == "%" and sizes.high(x) < _LONGEST_PERIOD * lanes for x in operations)
    divides = repeats or any(x.name == "//" for x in operations)
    return divides and lane_pattern(column, last, lanes) is None


def _column_of(load: ex.Load, last: Index) -> Size:
    terms = sizes.terms_of(load.at[0])
    return sizes.from_terms(x for x in terms if any(last in atom.indices for atom in x[0]))


def emit_columns(frame: Frame, kernel: LoopKernel, load: ex.Load) -> None:
    function, (*outer, line, last) = frame.function, kernel.rows
    runs = Index("run", sizes.ceil_divide(line.extent, _LINES_IN_A_RUN))
    column = _column_of(load, last)

    def store(vector: Renderer) -> None:
        assert vector.lanes is not None
        ahead = vector.at([(line, vector.size(line) + _LINES_IN_A_RUN)])
        prefetch_runs(ahead, [kernel.target], last, vector.lanes.first, frame.lanes)
        vector.store(kernel.target, vector.value(kernel.value))

    def emit_vector(lanes: Renderer, first: Value) -> None:
        lanes.hoist(kernel.value)
        columns = lanes.size(column)
        if lanes.tail is not None:
            columns = function.select(
                lanes.tail, columns, function.splat(function.lane(columns, 0), frame.lanes)
            )
        lowest, highest = (
            function.reduce_lanes(columns, x) for x in (function.minimum, function.maximum)
        )
        picks = function.convert("trunc", columns - function.splat(lowest, frame.lanes), I32)
        needed = tail_mask(lanes, lowest, highest + 1, frame.lanes)
        are_near = highest - lowest < frame.lanes
        with function.when(are_near), function.loop(*run) as number:
            vector = lanes.at([(line, number)])
            address = vector.address(load, vector.size(load.at[0] - column) + lowest)
            stretch = memory.read(function, load.tensor.dtype, address, frame.lanes, needed)
            vector.define(
                load, function.joined([function.lane(stretch, x) for x in function.scalars(picks)])
            )
            store(vector)
        with function.when(~are_near), function.loop(*run) as number:
            vector = lanes.at([(line, number)])
            store(vector)

    with frame.tasks_over((*outer, runs)) as (scope, _):
        run = frame.span(scope.size(runs), _LINES_IN_A_RUN, line)
        for_each_vector(scope, last, frame.lanes, emit_vector)
