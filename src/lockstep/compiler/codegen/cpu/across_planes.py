"""Kernels over many small planes, which are transposed so that each lane takes a plane.

All lanes then share their indices and their tests of the border, so nothing is masked or gathered.
The few channels of a pixel count as a plane too, where they change places with the pixels.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.cpu.accesses import without_nan
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.shuffles import picked
from lockstep.compiler.codegen.cpu.sliding import window_moving_with
from lockstep.compiler.codegen.cpu.transposing import QUAD, transposed_quads
from lockstep.compiler.codegen.cpu.vectors import for_each_vector
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import FLOAT, Operand, Value
from lockstep.compiler.codegen.llvm.folds import fold_in_each_lane
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import transform
from lockstep.compiler.schedule.addressing import flat_buffer
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, map_expressions
from lockstep.dtypes import DType

# Two chains of sums hide each other's latency, and share the arithmetic on indices.
_REGISTERS = 2


@dataclass(frozen=True)
class Plane:
    """The `length` elements of a buffer from `start` on."""

    buffer: ex.Tensor
    start: Size
    length: Size


def accesses_along(kernel: LoopKernel, axis: Index) -> list[ex.Load]:
    return [x for x in (*kernel.reads(), kernel.target) if axis in x.indices]


def plane_of(access: ex.Load, axes: Axes) -> Plane:
    """Each step along the last of the axes is to the next plane."""
    (offset,) = access.at
    length = sizes.stride_along(offset, axes[-1])
    assert length is not None
    return Plane(access.tensor, offset - sizes.substitute(offset, dict.fromkeys(axes, 0)), length)


class AcrossPlanes:
    """The lanes lie along the last of the `axes`. What else moves with that is contiguous.

    Scratch memory has `[element][lane]` for each of the `planes`, none of which exceeds `longest`.
    """

    def __init__(
        self, frame: Frame, kernel: LoopKernel, axes: Axes, planes: Sequence[Plane], longest: int
    ) -> None:
        self._frame, self._function, self._lanes = frame, frame.function, _REGISTERS * frame.lanes
        self._axes, self._within = axes, [x for x in kernel.rows if x not in axes]
        self._staged = {x: flat_buffer(f"staged{i}", DType.FLOAT32) for i, x in enumerate(planes)}
        self._kernel = map_expressions(kernel, lambda root: transform(root, self._in_scratch))
        self._output, self._scope = kernel.output, frame.scope.at([])
        self.nbytes: Size = 0
        buffers = dict(frame.scope.buffers)
        for plane, staged in self._staged.items():
            buffers[staged] = frame.scratch + self._scope.size(self.nbytes)
            self.nbytes += (
                sizes.minimum(plane.length, longest) * self._lanes * staged.dtype.itemsize
            )
        self._scope.buffers, self._scope.fold = buffers, fold_in_each_lane

    def _in_scratch(self, node: ex.Expr) -> ex.Expr:
        if not isinstance(node, ex.Load) or self._axes[-1] not in node.indices:
            return node
        if (plane := plane_of(node, self._axes)) not in self._staged:
            return node
        offset = (node.at[0] - plane.start) * self._lanes + self._axes[-1] % self._lanes
        return ex.Load(self._staged[plane], (offset,), node.guard)

    def emit(self, vectors_in_a_task: int) -> None:
        """Where all is staged, the last vector needs no mask."""
        frame, (*outer, axis), span = self._frame, self._axes, vectors_in_a_task * self._lanes
        moving = accesses_along(self._kernel, axis)
        counts = [*(x.extent for x in outer), sizes.ceil_divide(axis.extent, span)]
        with frame.tasks(counts) as (*position, number):
            task, planes = (
                self._scope.at(zip(outer, position, strict=True)),
                frame.span(number, span, axis),
            )
            if {x.tensor for x in moving}.issubset(self._staged.values()):
                with self._function.loop(*planes, self._lanes) as first:
                    self._emit_vector(task.across(Lanes(axis, first, self._lanes)), axis.extent - 1)
            else:
                for_each_vector(
                    task, axis, self._lanes, self._emit_whole_or_tail, planes, streams=True
                )

    def _emit_whole_or_tail(self, vector: Renderer, first: Value) -> None:
        self._emit_vector(vector, None if vector.tail is None else self._axes[-1].extent - 1)

    def _emit_vector(self, vector: Renderer, last: Size | None) -> None:
        moves = [_Transposition(self._frame, vector, *x, last) for x in self._staged.items()]
        for move in (x for x in moves if x.buffer is not self._output):
            move.read()
        if (pooled := self._buffer_under_a_maximum()) is None:
            self._emit_loops(vector, self._within)
        else:
            has_nan = moves[list(self._staged.values()).index(pooled)].has_nan()
            with self._function.when(has_nan, is_rare=True):
                self._emit_loops(vector.at([]), self._within)
            with self._function.when(~has_nan):
                self._emit_loops(without_nan(vector), self._within)
        for move in (x for x in moves if x.buffer is self._output):
            move.write()

    def _buffer_under_a_maximum(self) -> ex.Tensor | None:
        """The staged image of a plain MaxPool."""
        window = window_moving_with(self._kernel, self._within[-1])
        if window is None or window.fold.operation != "max":
            return None
        is_plain = window.term is ex.Accumulator(DType.FLOAT32)
        is_padded_with_nan = isinstance(window.padding, ex.Const) and math.isnan(
            window.padding.value
        )
        is_staged = window.pixel.tensor in self._staged.values()
        return window.pixel.tensor if is_plain and is_staged and not is_padded_with_nan else None

    def _emit_loops(self, scope: Renderer, axes: list[Index]) -> None:
        if not axes:
            scope.store(self._kernel.target, scope.value(self._kernel.value))
            return
        scope.hoist(self._kernel.value)
        with self._function.loop(0, scope.size(axes[0].extent)) as position:
            self._emit_loops(scope.at([(axes[0], position)]), axes[1:])


class _Transposition:
    """Moves one vector's planes to or from their `staged` form, four elements of each at a time.

    The last four overlap those before. Lanes past the `last` plane stand for that one.
    """

    def __init__(
        self, frame: Frame, vector: Renderer, plane: Plane, staged: ex.Tensor, last: Size | None
    ) -> None:
        assert vector.lanes is not None
        self._function, self._native, self._lanes = frame.function, frame.lanes, vector.width()
        self.buffer, self._stored = plane.buffer, memory.stored_type(plane.buffer.dtype)
        self._staged, self._length = vector.buffers[staged], vector.size(plane.length)
        first = vector.lanes.first
        start = vector.size(sizes.substitute(plane.start, {vector.lanes.index: 0}))
        self._start = self._function.offset(
            vector.buffers[plane.buffer], self._stored, start + first * self._length
        )
        self._last_lane = None if last is None else vector.size(last) - first

    def read(self) -> None:
        function, dtype = self._function, self.buffer.dtype
        with self._quads(self._lanes) as (sources, staged):
            quads = [memory.read(function, dtype, x, QUAD, None) for x in sources]
            rows = [picked(function, quads[x::QUAD], range(self._native)) for x in range(QUAD)]
            for element, lanes in enumerate(transposed_quads(function, rows)):
                function.store(lanes, staged, element * self._lanes)
        with self._singles(self._lanes) as (source, staged):
            function.store(memory.read(function, dtype, source, 1, None), staged)

    def has_nan(self) -> Value:
        function, lanes = self._function, self._lanes
        found = function.variable(llvm.constant(llvm.I32.times(lanes), 0))
        with function.loop(0, self._length * lanes, lanes) as element:
            values = function.load(FLOAT.times(lanes), self._staged, element)
            is_nan = function.compare("uno", values, values)
            found.set(found.get() | function.convert("sext", is_nan, llvm.I32))
        return function.any_lane(found.get() < 0)

    def write(self) -> None:
        """Lanes go backwards, so the last plane's own comes after those that stand for it."""
        function, dtype, row = self._function, self.buffer.dtype, FLOAT.times(self._native)
        last = self._last_lane
        count = self._lanes if last is None else function.minimum(last + 1, self._lanes)
        with self._quads(count) as (targets, staged):
            elements = [function.load(row, staged, x * self._lanes) for x in range(QUAD)]
            rows = transposed_quads(function, elements)
            for lane in reversed(range(self._native)):
                first = lane // QUAD * QUAD
                quad = picked(function, [rows[lane % QUAD]], range(first, first + QUAD))
                memory.write(function, dtype, targets[lane], quad, None)
        with self._singles(count) as (target, staged):
            memory.write(function, dtype, target, function.load(FLOAT, staged), None)

    @contextlib.contextmanager
    def _quads(self, count: Operand) -> Iterator[tuple[list[Value], Value]]:
        """Yields a quad's address in each of a register's planes, and that of the staged form."""
        function, length = self._function, self._length
        with function.when(length >= QUAD), function.loop(0, count, self._native) as lane:
            starts = [self._start_of(lane + x) for x in range(self._native)]
            with function.loop(0, length, QUAD) as step:
                element = function.minimum(step, length - QUAD)
                places = [function.offset(x, self._stored, element) for x in starts]
                yield places, function.offset(self._staged, FLOAT, element * self._lanes + lane)

    @contextlib.contextmanager
    def _singles(self, count: Operand) -> Iterator[tuple[Value, Value]]:
        """Likewise each element of planes that are shorter than a quad."""
        function, length = self._function, self._length
        with (
            function.when(length < QUAD),
            function.loop(0, length) as element,
            function.loop(0, count) as lane,
        ):
            place = function.offset(self._start_of(lane), self._stored, element)
            yield place, function.offset(self._staged, FLOAT, element * self._lanes + lane)

    def _start_of(self, lane: Value) -> Value:
        if self._last_lane is not None:
            lane = self._function.minimum(lane, self._last_lane)
        return self._function.offset(self._start, self._stored, lane * self._length)
