"""The lines of an image that a window reads, copied with their padding and split into phases.

A pool with a stride folds down its columns as it copies them, which leaves fewer lines to split.
"""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.cpu.accesses import staging
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.masks import has_slow_masks
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.shuffles import picked
from lockstep.compiler.codegen.cpu.sliding import Slide, Window
from lockstep.compiler.codegen.cpu.vectors import FEWEST_LANES, lanes_for
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Operand, Value
from lockstep.compiler.codegen.llvm.folds import Running, loop_nest
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import loads_in, postorder, substitute
from lockstep.compiler.schedule.kernels import flat_position, volume

# The columns of a task's outputs.
SPAN = 128
# Bands that overlap much are staged together, as far as that stays in the cache.
_BANDS_IN_A_TASK, _MOST_SHARED_BYTES = (4, 2), 32 << 10
_END = sizes.extent_symbol("end of the line")

Span = tuple[Value, Value]


@dataclass(frozen=True)
class PlanarWindow:
    """A window that slides `across` the last of a kernel's rows, and `down` the one before."""

    window: Window
    across: Slide
    down: Slide
    band: int


def line_by_line(line: Index) -> Slide:
    return Slide(line, Index("tap", 1), stride=1, dilation=1)


def _is_a_strided_pool(planar: PlanarWindow) -> bool:
    is_plain = planar.window.term is ex.Accumulator(planar.window.pixel.dtype)
    return is_plain and planar.down.stride > 1


def _line_of_pixels(planar: PlanarWindow, distance: Index) -> tuple[Expr, Expr, Size]:
    """Whether a line is in the image, whether a pixel so far behind a first tap is, and where."""
    across, pixel = planar.across, planar.window.pixel
    moved = across.position if across.stride == 1 else across.tap
    shifted: dict[Leaf, Size] = {moved: moved + distance}
    tests = [x for x in postorder([pixel.guard]) if isinstance(x, ex.Apply) and x.name != "and"]
    inside = ex.all_of(substitute(x, shifted) for x in tests if moved in x.indices)
    has_line = ex.all_of(x for x in tests if moved not in x.indices)
    return has_line, inside & ex.less(distance, _END), sizes.substitute(pixel.at[0], shifted)


class StagedLines:
    """Scratch memory as `[other taps][line][phase][column]`, for `height` lines of outputs.

    The window slides `down` these lines.
    """

    def __init__(self, frame: Frame, planar: PlanarWindow) -> None:
        self._frame, self._function, self._planar = frame, frame.function, planar
        across, pixel, line = planar.across, planar.window.pixel, planar.down.position
        self.down = line_by_line(line) if _is_a_strided_pool(planar) else planar.down
        self.other_taps = tuple(
            x for x in planar.window.fold.over if x not in (across.tap, planar.down.tap)
        )
        self.band = min(planar.band, max(sizes.high(line.extent), 1))
        lanes = max(lanes_for(across.position, frame.lanes, []), FEWEST_LANES)
        self.vector = llvm.type_of(pixel.dtype).times(lanes)
        self._halo = (across.reach(1) - 1) // across.stride
        columns = min(SPAN, sizes.high(across.position.extent))
        self._pitch = sizes.high(sizes.round_up(columns, lanes) + sizes.round_up(self._halo, lanes))
        self.line_length = across.stride * self._pitch
        line_bytes = sizes.high(volume(self.other_taps)) * self.line_length * pixel.dtype.itemsize
        self.height = self._lines_in_a_task(_MOST_SHARED_BYTES // line_bytes)
        self.nbytes = self.down.reach(self.height) * line_bytes
        plane = flat_position(self.other_taps)
        self._plane_start = plane * self.down.reach(self.height) * self.line_length
        self._distance = Index("distance", self.line_length)
        self._has_line, self._inside, offset = _line_of_pixels(planar, self._distance)
        guarded = ex.load(pixel.tensor, (offset,), self._inside)
        self._padded = ex.select(self._inside, guarded, planar.window.padding)
        self._plain = ex.load(pixel.tensor, (offset,))
        self._has_more_planes = bool(
            pixel.indices - {line, across.position, *planar.window.fold.over}
        )

    def _lines_in_a_task(self, most_staged: int) -> int:
        band, reach = self.band, self.down.reach
        if 2 * reach(band) < 3 * band * self.down.stride:
            return band
        return next((x * band for x in _BANDS_IN_A_TASK if reach(x * band) <= most_staged), band)

    def under_a_tap(self, tap: Renderer, first: Value) -> Value:
        """Where the top line's vector lies, for the outputs that are `first` elements on."""
        across = self._planar.across
        shift = across.tap * across.dilation
        start = self._plane_start + shift % across.stride * self._pitch + shift // across.stride
        return self._function.offset(self._frame.scratch, self.vector, tap.size(start) + first)

    def fill(self, scope: Renderer, lines: Span, columns: Span) -> None:
        """Columns are the outer loop, so that each mask is computed once for all lines."""
        function, across, lanes = self._function, self._planar.across, self.vector.lanes
        scope = staging(scope).at([(across.position, columns[0]), (across.tap, 0)])
        scope.define(_END, (columns[1] - columns[0] - 1) * across.stride + across.reach(1))
        width = ((columns[1] - columns[0] + (lanes - 1)) & -lanes) + self._halo
        with loop_nest(scope, self.other_taps) as plane, function.loop(0, width, lanes) as first:
            starts = [first * across.stride + x * lanes for x in range(across.stride)]
            vectors = [plane.across(Lanes(self._distance, start, lanes)) for start in starts]
            top = self.under_a_tap(plane, first)
            if has_slow_masks(self._frame.target) and vectors[0].binds(self._inside):
                self._fill_by_kind(vectors, lines, top)
            else:
                self._fill_column(vectors, self._padded, lines, top)

    def _fill_by_kind(self, vectors: list[Renderer], lines: Span, top: Value) -> None:
        """A column that lies wholly inside the image needs no mask."""
        function, ends = self._function, (vectors[0], vectors[-1])
        front, back = (x.vector(self._inside) for x in ends)
        meets_border = function.any_lane(~(front & back))
        with function.when(meets_border):
            self._fill_column([x.at([]) for x in vectors], self._padded, lines, top)
        with function.when(~meets_border):
            self._fill_column([x.at([]) for x in vectors], self._plain, lines, top)

    def _fill_column(self, vectors: list[Renderer], pixel: Expr, lines: Span, top: Value) -> None:
        """There is one vector for each phase. Past its end, a band repeats its last line."""
        function, down, stride = self._function, self.down, self._planar.across.stride
        # A load that all lines share must still wait for the test that its line exists.
        for vector in (x for x in vectors if not x.binds(pixel)):
            vector.hoist(pixel)
        count = lines[1] - lines[0]
        last_line, last_spare = (
            (x - 1) * down.stride + (down.reach(1) - 1)
            for x in (count, function.ceil_divide(count, self.band) * self.band)
        )
        with function.loop(0, last_spare + 1) as number:
            distance = function.minimum(number, last_line)
            if down is not self._planar.down:
                pixels = self._folded_lines(vectors, pixel, lines[0] + distance)
            elif down.stride == 1:
                pixels = self._line(vectors, pixel, lines[0] + distance, 0)
            else:
                pixels = self._line(vectors, pixel, lines[0], distance)
            for phase in range(stride):
                values = picked(function, pixels, range(phase, self.vector.lanes * stride, stride))
                function.store(values, top, number * self.line_length + phase * self._pitch)

    def _line(self, vectors: list[Renderer], pixel: Expr, line: Value, tap: Operand) -> list[Value]:
        function, down = self._function, self._planar.down
        sources = [x.at([(down.position, line), (down.tap, tap)]) for x in vectors]
        padding = vectors[0].vector(self._planar.window.padding)
        pixels = [function.variable(padding) for _ in vectors]
        with function.when(sources[0].value(self._has_line)):
            for values, source in zip(pixels, sources, strict=True):
                values.set(source.vector(pixel))
                self._prefetch_next_task(source)
        return [values.get() for values in pixels]

    def _folded_lines(self, vectors: list[Renderer], pixel: Expr, line: Value) -> list[Value]:
        fold, taps = self._planar.window.fold, sizes.high(self._planar.down.tap.extent)
        totals = [Running(x, fold.operation, fold.dtype, taps, self.vector.lanes) for x in vectors]
        for total, first in zip(totals, self._line(vectors, pixel, line, 0), strict=True):
            total.total.set(first)
        with self._function.loop(1, taps) as tap:
            for total, other in zip(totals, self._line(vectors, pixel, line, tap), strict=True):
                total.total.set(total.merge(other, total.total.get()))
        return [total.result() for total in totals]

    def _prefetch_next_task(self, vector: Renderer) -> None:
        line, lanes = self._planar.down.position, vector.lanes
        assert lanes is not None
        following = vector.size(line) + self.height
        if not self._has_more_planes:
            following = self._function.minimum(following, vector.size(line.extent - 1))
        ahead = vector.at([(line, following)])
        prefetch_runs(ahead, loads_in(self._plain), self._distance, lanes.first, lanes.count)
