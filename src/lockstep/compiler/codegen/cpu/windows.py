"""Depthwise convolution and pooling with the channels last, several pixels at a time.

Neighbouring pixels share most of their windows, and their sums are independent chains. What a block
of pixels reads is listed once in a table of pointers, where padding points to a row of its value.
So the loop over the channels has no test and no mask.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for, store_in_turns
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import POINTER, Value
from lockstep.compiler.codegen.llvm.folds import Running, loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder, replace, substitute
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import LoopKernel, volume
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_BLOCK = 8
_USUAL_STRIDES = (1, 2)
# The last axis of the window is unrolled for each pixel of a block, and the table is on the stack.
_WIDEST_WINDOW, _MOST_TAPS, _COSTLIEST_TERM = 15, 512, 8


@dataclass(frozen=True)
class Window:
    """A fold whose `term` has an accumulator in the place of its one load of a `pixel`.

    Where that load's guard fails, the accumulator is `padding`.
    """

    fold: ex.Fold
    pixel: ex.Load
    padding: Expr
    term: Expr


def window_of(kernel: LoopKernel) -> Window | None:
    """If the kernel slides one small window along its last row but one."""
    if len(kernel.folds) != 1 or len(kernel.rows) < 2 or kernel.inner or not kernel.across_rows:
        return None
    (fold,), (position, channel) = kernel.folds, kernel.rows[-2:]
    taps, moving = volume(fold.over), [x for x in loads_in(fold.body) if position in x.indices]
    if not isinstance(taps, int) or not 0 < taps <= _MOST_TAPS or len(moving) != 1:
        return None
    (pixel,), width = moving, sizes.high(fold.over[-1].extent)
    is_contiguous = sizes.stride_along(pixel.at[0], channel) == 1
    has_data = any(isinstance(x, ex.Checked) or x.computed for x in postorder([fold.body]))
    if width > _WIDEST_WINDOW or not is_contiguous or channel in pixel.guard.indices or has_data:
        return None
    window = _with_padding(fold, pixel)
    return window if cost_of(window.term) <= _COSTLIEST_TERM else None


def _with_padding(fold: ex.Fold, pixel: ex.Load) -> Window:
    element = ex.Accumulator(pixel.dtype)
    match fold.body:
        case ex.Apply(name="select", operands=(inside, chosen, ex.Const() as padding)) if (
            inside is pixel.guard and chosen is pixel
        ):
            return Window(fold, pixel, padding, element)
    return Window(fold, pixel, ex.const(0, pixel.dtype), replace(fold.body, {pixel: element}))


class WindowKernel:
    """A task is one block of pixels. Scratch memory holds the row of padding."""

    def __init__(self, frame: Frame, kernel: LoopKernel, window: Window, target: CpuTarget) -> None:
        self._frame, self._function = frame, frame.function
        self._kernel, self._window, self._target = kernel, window, target
        *self._outer, self._position, self._channel = kernel.rows
        *self._lines, self._tap = window.fold.over
        self._block = min(_BLOCK, max(sizes.high(self._position.extent), 1))
        self._lanes = lanes_for(self._channel, lanes_of(target, DType.FLOAT32), [])
        self._uses = self._uses_of_pixels()
        extents = [axis.extent for axis in self._lines]
        self._first_entry = sizes.flatten_index(self._lines, extents) * len(self._uses)
        entries = math.prod(map(sizes.high, extents)) * len(self._uses)
        self._table = frame.function.stack(POINTER, entries)
        self._result = llvm.type_of(window.fold.dtype).times(self._lanes)
        self._results = frame.function.stack(self._result, self._block)
        self.scratch_bytes = self._channel.extent * window.pixel.tensor.dtype.itemsize

    def _uses_of_pixels(self) -> dict[Expr, list[tuple[int, int]]]:
        """For each load in one line of a block's windows, the outputs and taps that use it."""
        uses: dict[Expr, list[tuple[int, int]]] = {}
        for output in range(self._block):
            for tap in range(sizes.high(self._tap.extent)):
                moved = {self._position: self._position + output, self._tap: tap}
                load = substitute(self._window.pixel, dict(moved.items()))
                uses.setdefault(load, []).append((output, tap))
        return uses

    def emit(self) -> Size:
        """Returns the number of tasks."""
        frame, position = self._frame, self._position
        self._fill_padding()
        extents = [
            *(x.extent for x in self._outer),
            sizes.ceil_divide(position.extent, self._block),
        ]
        with frame.tasks(extents) as (*indices, block):
            scope = frame.scope.at(zip(self._outer, indices, strict=True))
            start, stop = frame.span(block, self._block, position)
            self._list_pixels(scope.at([(position, start), (self._channel, 0)]))

            def emit_vector(lanes: Renderer, first: Value) -> None:
                self._prefetch_next_block(scope, stop, first)
                self._fold_block(lanes, start, first)
                self._finish_block(lanes, start, stop)

            for_each_vector(scope, self._target, self._channel, self._lanes, emit_vector)
        return sizes.product(extents)

    def _fill_padding(self) -> None:
        scope, dtype = self._frame.scope.at([]), self._window.pixel.tensor.dtype

        def emit_vector(lanes: Renderer, first: Value) -> None:
            address = self._function.offset(self._frame.scratch, memory.stored_type(dtype), first)
            value, mask = lanes.vector(self._window.padding), lanes.tail
            memory.write(self._function, dtype, address, value, mask)

        for_each_vector(scope, self._target, self._channel, self._lanes, emit_vector)

    def _list_pixels(self, scope: Renderer) -> None:
        """The last block may overhang, and what only its spare outputs would read is padding."""
        function, position = self._function, self._position
        with loop_nest(scope, self._lines) as line:
            entries = function.offset(self._table, POINTER, line.size(self._first_entry))
            for number, (load, uses) in enumerate(self._uses.items()):
                pointer = self._frame.scratch
                if isinstance(load, ex.Load):
                    exists = load.guard & ex.less(position + uses[0][0], position.extent)
                    pointer = function.select(line.value(exists), line.address(load), pointer)
                function.store(pointer, entries, number)

    def _prefetch_next_block(self, scope: Renderer, start: Value, first_channel: Value) -> None:
        """Its outputs, and the last line of its windows, which no earlier block has read.

        Both are dense, and each vector of channels fetches its share of them.
        """
        channels = self._channel.extent
        last_line = [(axis, sizes.high(axis.extent) - 1) for axis in self._lines]
        block = scope.at([(self._position, start), (self._tap, 0), *last_line])
        for access in (self._window.pixel, self._kernel.target):
            stride = sizes.stride_along(access.at[0], self._position)
            for step in (x for x in _USUAL_STRIDES if stride == x * channels):
                first = first_channel * (step * self._block)
                length = self._lanes * step * self._block
                prefetch_runs(block, [access], self._channel, first, length)

    def _fold_block(self, scope: Renderer, start: Value, first_channel: Value) -> None:
        function, window, fold = self._function, self._window, self._window.fold
        dtype, mask = window.pixel.tensor.dtype, scope.tail
        totals = [
            Running(scope, fold.operation, fold.dtype, volume(fold.over), self._lanes)
            for _ in range(self._block)
        ]
        with loop_nest(scope, self._lines) as line:
            entries = function.offset(self._table, POINTER, line.size(self._first_entry))
            taps = [line.at([(self._tap, tap)]) for tap in range(sizes.high(self._tap.extent))]
            for tap_scope in taps:
                tap_scope.hoist(window.term)
            for number, uses in enumerate(self._uses.values()):
                row = function.load(POINTER, entries, number)
                address = function.offset(row, memory.stored_type(dtype), first_channel)
                pixel = memory.read(function, dtype, address, self._lanes, mask)
                for output, tap in uses:
                    term = taps[tap].at([(self._position, start + output)])
                    totals[output].include(term.given(pixel, window.pixel.dtype), window.term)
        for output, total in enumerate(totals):
            function.store(total.result(), self._results, output * self._lanes)

    def _finish_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        function, kernel, fold = self._function, self._kernel, self._window.fold
        value = replace(kernel.value, {fold: ex.Accumulator(fold.dtype)})
        scope.hoist(value)

        def output_at(number: Value) -> Renderer:
            result = function.load(self._result, self._results, number * self._lanes)
            position = start + number
            return scope.at([(self._position, position)]).given(result, fold.dtype)

        registers = 1 if scope.tail is None else None
        store_in_turns(function, kernel.target, value, stop - start, output_at, registers)
