"""Maps whose lines all pick the same irregular columns, as a Resize or a short tiling does.

A vector goes down a run of lines, which share the arithmetic on its indices. Where its columns lie
within a vector's width, it loads that stretch and permutes it.
"""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.cpu.accesses import lane_pattern, read_masked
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

_LINES_IN_A_RUN, _FEWEST_LINES, _SPAN = 32, 8, 1024
# A period of more vectors leaves most of them contiguous.
_LONGEST_PERIOD = 4


def irregular_loads(kernel: LoopKernel, lanes: int) -> list[ex.Load]:
    *outer, last = kernel.rows
    if not outer or sizes.high(outer[-1].extent) < _FEWEST_LINES or sizes.high(last.extent) < lanes:
        return []
    columns = {x: _column_of(x, last) for x in kernel.reads() if x.guard is ex.TRUE}
    return [
        load
        for load, column in columns.items()
        if sizes.indices_of(column) == {last} and _is_irregular(column, last, lanes)
    ]


def _is_irregular(column: Size, last: Index, lanes: int) -> bool:
    if any(isinstance(x, sizes.Computed) for x in sizes.leaves_of(column)):
        return True
    operations = [x for x in sizes.atoms_of(column) if isinstance(x, Operation)]
    repeats = any(x.name == "%" and sizes.high(x) < _LONGEST_PERIOD * lanes for x in operations)
    return (repeats or _divides(column, last)) and lane_pattern(column, last, lanes) is None


def _divides(size: Size, axis: Index) -> bool:
    """Also under a clamp."""
    return any(
        x.name == "//" or (x.name != "%" and any(_divides(y, axis) for y in (x.left, x.right)))
        for x in sizes.atoms_of(size)
        if isinstance(x, Operation) and axis in x.indices
    )


def _column_of(load: ex.Load, last: Index) -> Size:
    terms = sizes.terms_of(load.at[0])
    return sizes.from_terms(x for x in terms if any(last in atom.indices for atom in x[0]))


class _Stretch:
    """Where a vector's `column` of one load lies in each line."""

    def __init__(self, lanes: Renderer, load: ex.Load, column: Size) -> None:
        function, width = lanes.function, lanes.width()
        columns, self._load, self._line = lanes.size(column), load, load.at[0] - column
        if lanes.tail is not None:
            first = function.splat(function.lane(columns, 0), width)
            columns = function.select(lanes.tail, columns, first)
        self._lowest, highest = (
            function.reduce_lanes(columns, x) for x in (function.minimum, function.maximum)
        )
        self._picks = function.convert("trunc", columns - function.splat(self._lowest, width), I32)
        self._needed = tail_mask(lanes, self._lowest, highest + 1, width)
        self._columns = function.scalars(columns)
        self.is_short = highest - self._lowest < width

    def permute(self, vector: Renderer) -> None:
        function, load = vector.function, self._load
        address = vector.address(load, vector.size(self._line) + self._lowest)
        stretch = read_masked(vector, load.tensor.dtype, address, self._needed)
        picked = [function.lane(stretch, x) for x in function.scalars(self._picks)]
        vector.define(load, function.joined(picked))

    def gather(self, vector: Renderer) -> None:
        function, load = vector.function, self._load
        line, stored = (
            vector.address(load, vector.size(self._line)),
            memory.stored_type(load.tensor.dtype),
        )
        elements = [function.load(stored, line, column) for column in self._columns]
        vector.define(load, memory.decoded(function, load.tensor.dtype, function.joined(elements)))


def emit_columns(frame: Frame, kernel: LoopKernel, loads: list[ex.Load]) -> None:
    function, (*outer, line, last) = frame.function, kernel.rows
    runs = Index("run", sizes.ceil_divide(line.extent, _LINES_IN_A_RUN))

    def emit_vector(lanes: Renderer, first: Value) -> None:
        lanes.hoist(kernel.value)
        stretches = [_Stretch(lanes, x, _column_of(x, last)) for x in loads]
        last_line = lanes.size(line.extent - 1)
        are_short = functools.reduce(Value.__and__, [x.is_short for x in stretches])
        for condition, read in ((are_short, _Stretch.permute), (~are_short, _Stretch.gather)):
            with function.when(condition), function.loop(*run) as number:
                vector = lanes.at([(line, number)])
                for stretch in stretches:
                    read(stretch, vector)
                below = function.minimum(number + _LINES_IN_A_RUN, last_line)
                ahead = vector.at([(line, below)])
                prefetch_runs(ahead, [kernel.target], last, first, frame.lanes)
                vector.store(kernel.target, vector.value(kernel.value))

    with frame.tasks_over((*outer, runs), sizes.ceil_divide(last.extent, _SPAN)) as (scope, [span]):
        run = frame.span(scope.size(runs), _LINES_IN_A_RUN, line)
        for_each_vector(scope, last, frame.lanes, emit_vector, frame.span(span, _SPAN, last))
