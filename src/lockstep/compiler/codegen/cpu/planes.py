"""Depthwise convolution and pooling with the channels first, where the lanes run along a line.

What a band of output lines reads is first copied to scratch memory with its padding, and split into
the phases of the stride. Every tap is then a plain load, which the lines of the band share.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.shuffles import picked
from lockstep.compiler.codegen.cpu.sliding import (
    BlockFold,
    Slide,
    Window,
    slide_along,
    store_block,
    window_moving_with,
)
from lockstep.compiler.codegen.cpu.vectors import FEWEST_LANES, for_each_vector, lanes_for
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Operand, Value
from lockstep.compiler.codegen.llvm.folds import at_position, loop_nest
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import loads_in, postorder, substitute
from lockstep.compiler.schedule.kernels import LoopKernel, volume
from lockstep.dtypes import DType

# The lines and the columns of a task's outputs.
_BANDS, _SPAN = (8, 4, 2), 128
# With a long stride, a high last band that is partly idle would stage many lines in vain.
_LONG_STRIDE, _FEWEST_COLUMNS = 4, 2
_LONGEST_STRIDE, _LONGEST_REACH, _MOST_STAGED_LINES = 8, 256, 512
_END = sizes.extent_symbol("end of the line")


@dataclass(frozen=True)
class PlanarWindow:
    """A window that slides `across` the last of a kernel's rows, and `down` the one before."""

    window: Window
    across: Slide
    down: Slide
    band: int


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
    # Without an overlap or a border, plain shuffles part two phases at less cost.
    if across.stride == across.reach(1) == 2 and window.pixel.guard is ex.TRUE:
        return None
    if (
        across.stride > _LONGEST_STRIDE
        or sizes.stride_along(window.pixel.at[0], column) != across.stride
    ):
        return None
    others = tuple(x for x in window.fold.over if x is not across.tap)
    down = slide_along(window, line, others) or Slide(line, Index("tap", 1), stride=1, dilation=1)
    planes = math.prod(sizes.high(x.extent) for x in others if x is not down.tap)
    bands = _BANDS if down.stride < _LONG_STRIDE else _BANDS[-1:]
    band = next((x for x in bands if planes * down.reach(x) <= _MOST_STAGED_LINES), None)
    return None if band is None else PlanarWindow(window, across, down, band)


def _line_of_pixels(planar: PlanarWindow, distance: Index) -> tuple[Expr, Expr]:
    """Whether a line is in the image, and then what lies so far behind a window's first tap."""
    across, pixel = planar.across, planar.window.pixel
    moved = across.position if across.stride == 1 else across.tap
    shifted: dict[Leaf, Size] = {moved: moved + distance}
    tests = [x for x in postorder([pixel.guard]) if isinstance(x, ex.Apply) and x.name != "and"]
    inside = ex.all_of(substitute(x, shifted) for x in tests if moved in x.indices)
    inside &= ex.less(distance, _END)
    load = ex.load(pixel.tensor, (sizes.substitute(pixel.at[0], shifted),), inside)
    has_line = ex.all_of(x for x in tests if moved not in x.indices)
    return has_line, ex.select(inside, load, planar.window.padding)


class PlanarKernel:
    """A channels-first window, by bands. Scratch is `[other taps][line][phase][column]`."""

    def __init__(self, frame: Frame, kernel: LoopKernel, planar: PlanarWindow) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._window, self._across, self._down = planar.window, planar.across, planar.down
        *self._outer, self._line, self._column = kernel.rows
        taps = planar.across.tap, planar.down.tap
        self._others = tuple(x for x in planar.window.fold.over if x not in taps)
        self._band = min(planar.band, max(sizes.high(self._line.extent), 1))
        self._lanes = max(lanes_for(self._column, frame.lanes, []), FEWEST_LANES)
        self._vector = llvm.type_of(planar.window.pixel.dtype).times(self._lanes)
        self._halo = (planar.across.reach(1) - 1) // planar.across.stride
        columns = min(_SPAN, sizes.high(self._column.extent))
        self._pitch = sizes.high(
            sizes.round_up(columns, self._lanes) + sizes.round_up(self._halo, self._lanes)
        )
        self._line_length = planar.across.stride * self._pitch
        plane = planar.down.reach(self._band) * self._line_length
        self._plane_start = plane * sizes.flatten_index(
            self._others, [x.extent for x in self._others]
        )
        self._scratch_bytes = volume(self._others) * plane * planar.window.pixel.dtype.itemsize
        self._distance = Index("distance", self._line_length)
        self._has_line, self._padded = _line_of_pixels(planar, self._distance)

    def emit(self) -> Size:
        """Returns the bytes of scratch memory that it needs."""
        frame, line, column = self._frame, self._line, self._column
        grid = sizes.ceil_divide(line.extent, self._band), sizes.ceil_divide(column.extent, _SPAN)
        # Filters that read the same pixels follow each other, and share what is staged.
        filters = [x for x in self._outer if x not in self._window.pixel.indices]
        planes, count = [x for x in self._outer if x not in filters], volume(tuple(filters))
        with frame.tasks_over(planes, *grid, count) as (plane, [band, span, number]):
            lines, columns = frame.span(band, self._band, line), frame.span(span, _SPAN, column)
            with frame.when_new(number, count):
                self._stage(plane, lines, columns)
            scope = at_position(plane, filters, number)

            def emit_vector(lanes: Renderer, first: Value) -> None:
                results = self._fold_band(lanes, lines, first - columns[0])
                store_block(lanes, self._kernel, line, lines, results)

            for_each_vector(scope, column, self._lanes, emit_vector, columns)
        return self._scratch_bytes

    def _stage(
        self, scope: Renderer, lines: tuple[Value, Value], columns: tuple[Value, Value]
    ) -> None:
        """Columns are the outer loop, so that each mask is computed once for all lines."""
        function, across, lanes = self._function, self._across, self._lanes
        scope = scope.at([(self._column, columns[0]), (across.tap, 0)])
        scope.define(_END, (columns[1] - columns[0] - 1) * across.stride + across.reach(1))
        width = ((columns[1] - columns[0] + (lanes - 1)) & -lanes) + self._halo
        with loop_nest(scope, self._others) as plane, function.loop(0, width, lanes) as first:
            starts = [first * across.stride + x * lanes for x in range(across.stride)]
            vectors = [plane.across(Lanes(self._distance, start, lanes)) for start in starts]
            # A load that all lines share must still wait for the test that its line exists.
            for vector in (x for x in vectors if not x.binds(self._padded)):
                vector.hoist(self._padded)
            start = plane.size(self._plane_start) + first
            self._stage_column(
                vectors, lines, function.offset(self._frame.scratch, self._vector, start)
            )

    def _stage_column(
        self, vectors: list[Renderer], lines: tuple[Value, Value], top: Value
    ) -> None:
        """There is one vector for each phase. Past its end, a band repeats its last line."""
        function, down, stride = self._function, self._down, self._across.stride
        last_line = (lines[1] - lines[0] - 1) * down.stride + (down.reach(1) - 1)
        padding = vectors[0].vector(self._window.padding)
        with function.loop(0, down.reach(self._band)) as number:
            distance = function.minimum(number, last_line)
            at: list[tuple[Index, Operand]] = [(self._line, lines[0]), (down.tap, distance)]
            if down.stride == 1:
                at = [(self._line, lines[0] + distance), (down.tap, 0)]
            sources, phases = (
                [x.at(at) for x in vectors],
                [function.variable(padding) for _ in vectors],
            )
            with function.when(sources[0].value(self._has_line)):
                pixels = [source.vector(self._padded) for source in sources]
                for phase, source in enumerate(sources):
                    picks = range(phase, self._lanes * stride, stride)
                    phases[phase].set(picked(function, pixels, picks))
                    self._prefetch_next_band(source)
            for phase, values in enumerate(phases):
                function.store(values.get(), top, number * self._line_length + phase * self._pitch)

    def _prefetch_next_band(self, vector: Renderer) -> None:
        assert vector.lanes is not None
        ahead = vector.at([(self._line, vector.size(self._line) + self._band)])
        prefetch_runs(
            ahead, loads_in(self._padded), self._distance, vector.lanes.first, self._lanes
        )

    def _fold_band(self, scope: Renderer, lines: tuple[Value, Value], first: Value) -> list[Value]:
        function, across, down = self._function, self._across, self._down
        uses: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(self._band), range(sizes.high(down.tap.extent))):
            uses.setdefault(output * down.stride + tap * down.dilation, []).append((output, tap))
        staged, axes = sorted(uses), (self._line, down.tap)
        fold = BlockFold(scope, self._window, axes, [uses[x] for x in staged], self._lanes)
        outputs = [function.minimum(lines[0] + x, lines[1] - 1) for x in range(self._band)]
        shift = across.tap * across.dilation
        start = self._plane_start + shift % across.stride * self._pitch + shift // across.stride
        with loop_nest(scope, (*self._others, across.tap)) as column:
            top = function.offset(self._frame.scratch, self._vector, column.size(start) + first)

            def read(number: int) -> Value:
                return function.load(self._vector, top, staged[number] * self._line_length)

            fold.include(column, outputs, read)
        return fold.results()
