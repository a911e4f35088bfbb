"""Depthwise convolution and pooling with the channels last, several pixels at a time.

Neighbouring pixels share most of their windows, and their sums are independent chains. What a block
of pixels reads is listed once in a table of pointers, where padding points to a row of its value.
So the loop over the channels has no test and no mask.
"""

from __future__ import annotations

import math

from lockstep.compiler.codegen.cpu.accesses import lane_pattern, read_pattern
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.sliding import (
    WIDEST_WINDOW,
    BlockFold,
    Window,
    slide_along,
    store_block,
    window_moving_with,
)
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import POINTER, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import substitute
from lockstep.compiler.schedule.kernels import LoopKernel

_BLOCK = 8
_USUAL_STRIDES = (1, 2)


def window_of(kernel: LoopKernel, native: int) -> Window | None:
    """A kernel's window, if it slides along the last row but one, and the last is channels."""
    if len(kernel.rows) < 2 or not kernel.across_rows:
        return None
    position, channel = kernel.rows[-2:]
    window = window_moving_with(kernel, position)
    if window is None or channel in window.pixel.guard.indices:
        return None
    if sizes.high(_taps_in_order(window, position)[-1].extent) > WIDEST_WINDOW:
        return None
    if _is_a_plain_reduction(window, position):
        return None
    shift, lanes = _channel_shift(window, channel), lanes_for(channel, native, [])
    if shift == channel:
        return window
    # The filters of a group read the same channel of the image.
    pattern = lane_pattern(shift, channel, lanes) if sizes.indices_of(shift) == {channel} else None
    is_grouped = pattern is not None and pattern[1:2] == (0,) and sizes.low(shift) == 0
    return window if is_grouped and isinstance(channel.extent, int) else None


def _is_a_plain_reduction(window: Window, position: Index) -> bool:
    """Its outputs share no loads, so a block of them would only read more streams at once."""
    tap, *others = window.fold.over
    slide = slide_along(window, position, [tap])
    overlaps = slide is not None and slide.stride < slide.reach(1)
    is_bare = window.fold.body is window.pixel and window.pixel.guard is ex.TRUE
    return is_bare and not (others or overlaps)


def _taps_in_order(window: Window, position: Index) -> list[Index]:
    """The last is the one along which neighbouring pixels share their loads."""
    slide = slide_along(window, position, window.fold.over)
    return sorted(window.fold.over, key=lambda tap: slide is not None and tap is slide.tap)


def _channel_shift(window: Window, channel: Index) -> Size:
    (offset,) = window.pixel.at
    return offset - sizes.substitute(offset, {channel: 0})


class WindowKernel:
    """A channels-last window. A task is a block of pixels. Scratch holds the row of padding."""

    def __init__(self, frame: Frame, kernel: LoopKernel, window: Window) -> None:
        self._frame, self._function = frame, frame.function
        self._kernel, self._window = kernel, window
        *self._outer, self._position, self._channel = kernel.rows
        *self._lines, self._tap = _taps_in_order(window, self._position)
        self._block = min(_BLOCK, max(sizes.high(self._position.extent), 1))
        self._lanes = lanes_for(self._channel, frame.lanes, [])
        self._uses = self._uses_of_pixels()
        extents = [axis.extent for axis in self._lines]
        self._first_entry = sizes.flatten_index(self._lines, extents) * len(self._uses)
        entries = math.prod(map(sizes.high, extents)) * len(self._uses)
        self._table = frame.function.stack(POINTER, entries)
        self._shift = _channel_shift(window, self._channel)
        is_dense = self._shift == self._channel
        self._padding = self._channel if is_dense else Index("padding", sizes.high(self._shift) + 1)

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
        """Returns the bytes of scratch memory that it needs."""
        frame, position = self._frame, self._position
        self._fill_padding()
        blocks = sizes.ceil_divide(position.extent, self._block)
        with frame.tasks_over(self._outer, blocks) as (scope, [block]):
            start, stop = frame.span(block, self._block, position)
            self._list_pixels(scope.at([(position, start), (self._channel, 0)]))

            def emit_vector(lanes: Renderer, first: Value) -> None:
                self._prefetch_next_block(scope, stop, first)
                results = self._fold_block(lanes, start, first)
                store_block(lanes, self._kernel, position, (start, stop), results)

            for_each_vector(scope, self._channel, self._lanes, emit_vector)
        return self._padding.extent * self._window.pixel.tensor.dtype.itemsize

    def _fill_padding(self) -> None:
        scope, dtype = self._frame.scope.at([]), self._window.pixel.tensor.dtype

        def emit_vector(lanes: Renderer, first: Value) -> None:
            address = self._function.offset(self._frame.scratch, memory.stored_type(dtype), first)
            value, mask = lanes.vector(self._window.padding), lanes.tail
            memory.write(self._function, dtype, address, value, mask)

        for_each_vector(scope, self._padding, self._lanes, emit_vector)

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

    def _fold_block(self, scope: Renderer, start: Value, first_channel: Value) -> list[Value]:
        function, uses = self._function, list(self._uses.values())
        shift = self._frame.scope.at([(self._channel, first_channel)]).size(self._shift)
        fold = BlockFold(scope, self._window, (self._position, self._tap), uses, self._lanes)
        positions = [start + output for output in range(self._block)]
        with loop_nest(scope, self._lines) as line:
            entries = function.offset(self._table, POINTER, line.size(self._first_entry))

            def read(number: int) -> Value:
                return self._read(scope, function.load(POINTER, entries, number), shift)

            fold.include(line, positions, read)
        return fold.results()

    def _read(self, scope: Renderer, row: Value, shift: Value) -> Value:
        function, dtype = self._function, self._window.pixel.tensor.dtype
        address = function.offset(row, memory.stored_type(dtype), shift)
        if self._shift == self._channel:
            return memory.read(function, dtype, address, self._lanes, scope.tail)
        pattern = lane_pattern(self._shift, self._channel, self._lanes)
        assert pattern is not None
        return read_pattern(function, dtype, address, pattern, scope.tail)
