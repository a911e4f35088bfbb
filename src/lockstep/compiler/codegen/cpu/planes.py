"""Depthwise convolution and pooling with the channels first, where the lanes run along a line.

Every tap is a plain load from staged lines, which a band of output lines shares.
"""

from __future__ import annotations

import itertools
import math

from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.sliding import (
    BlockFold,
    slide_along,
    store_block,
    window_moving_with,
)
from lockstep.compiler.codegen.cpu.staged_lines import (
    SPAN,
    PlanarWindow,
    Span,
    StagedLines,
    line_by_line,
)
from lockstep.compiler.codegen.cpu.vectors import for_each_vector
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.folds import at_position, loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import LoopKernel, volume
from lockstep.dtypes import DType

# The lines whose folds are in registers at once.
_BANDS = 8, 4, 2
# With a long stride, a high last band that is partly idle would stage many lines in vain.
_LONG_STRIDE, _FEWEST_COLUMNS = 4, 2
_LONGEST_STRIDE, _LONGEST_REACH, _MOST_STAGED_LINES = 8, 256, 512


def planar_window_of(kernel: LoopKernel) -> PlanarWindow | None:
    """A kernel's window, if its neighbours overlap or touch along the image's contiguous axis."""
    if len(kernel.rows) < 2 or sizes.high(kernel.rows[-1].extent) < _FEWEST_COLUMNS:
        return None
    line, column = kernel.rows[-2:]
    window = window_moving_with(kernel, column)
    if window is None or column in window.term.indices or window.pixel.dtype is DType.BOOL:
        return None
    across = slide_along(window, column, window.fold.over)
    if across is None or not 1 < across.reach(1) <= _LONGEST_REACH:
        return None
    # Such windows share no pixel, as in a reduction over a middle axis.
    if across.dilation >= sizes.high(column.extent) and window.pixel.guard is ex.TRUE:
        return None
    # Without an overlap or a border, plain shuffles part two phases at less cost.
    if across.stride == across.reach(1) == 2 and window.pixel.guard is ex.TRUE:
        return None
    if (
        across.stride > _LONGEST_STRIDE
        or sizes.stride_along(window.pixel.at[0], column) != across.stride
    ):
        return None
    others = tuple(x for x in window.fold.over if x is not across.tap)
    down = slide_along(window, line, others) or line_by_line(line)
    planes = math.prod(sizes.high(x.extent) for x in others if x is not down.tap)
    bands = _BANDS if down.stride < _LONG_STRIDE else _BANDS[-1:]
    band = next((x for x in bands if planes * down.reach(x) <= _MOST_STAGED_LINES), None)
    return None if band is None else PlanarWindow(window, across, down, band)


class PlanarKernel:
    """A channels-first window, by bands."""

    def __init__(self, frame: Frame, kernel: LoopKernel, planar: PlanarWindow) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._window, self._across = planar.window, planar.across
        *self._outer, self._line, self._column = kernel.rows
        self._staged = StagedLines(frame, planar)

    def emit(self) -> Size:
        """Returns the bytes of scratch memory that it needs."""
        frame, line, column, height = self._frame, self._line, self._column, self._staged.height
        grid = sizes.ceil_divide(line.extent, height), sizes.ceil_divide(column.extent, SPAN)
        # Filters that read the same pixels follow each other, and share what is staged.
        filters = [x for x in self._outer if x not in self._window.pixel.indices]
        planes, count = [x for x in self._outer if x not in filters], volume(tuple(filters))
        with frame.tasks_over(planes, *grid, count) as (plane, [down, across, number]):
            lines, columns = frame.span(down, height, line), frame.span(across, SPAN, column)
            with frame.when_new(number, count):
                self._staged.fill(plane, lines, columns)
            self._emit_bands(at_position(plane, filters, number), lines, columns)
        return self._staged.nbytes

    def _emit_bands(self, scope: Renderer, lines: Span, columns: Span) -> None:
        function, staged = self._function, self._staged
        with function.loop(*lines, staged.band) as top:
            band = top, function.minimum(top + staged.band, lines[1])
            origin = (top - lines[0]) * (staged.down.stride * staged.line_length) - columns[0]

            def emit_vector(lanes: Renderer, first: Value) -> None:
                results = self._fold_band(lanes, band, origin + first)
                store_block(lanes, self._kernel, self._line, band, results)

            for_each_vector(scope, self._column, staged.vector.lanes, emit_vector, columns)

    def _fold_band(self, scope: Renderer, lines: Span, first: Value) -> list[Value]:
        function, staged, down = self._function, self._staged, self._staged.down
        uses: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(
            range(staged.band), range(sizes.high(down.tap.extent))
        ):
            uses.setdefault(output * down.stride + tap * down.dilation, []).append((output, tap))
        numbers, axes = sorted(uses), (self._line, down.tap)
        fold = BlockFold(scope, self._window, axes, [uses[x] for x in numbers], staged.vector.lanes)
        outputs = [function.minimum(lines[0] + x, lines[1] - 1) for x in range(staged.band)]
        with loop_nest(scope, (*staged.other_taps, self._across.tap)) as column:
            top = staged.under_a_tap(column, first)

            def read(number: int) -> Value:
                return function.load(staged.vector, top, numbers[number] * staged.line_length)

            fold.include(column, outputs, read)
        return fold.results()
