"""A 3x3 convolution of bytes as sixteen small products of words for each tile of four outputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.blocks import (
    ROWS_FOR_A_PANEL,
    fill_padding,
    panel_address,
    panels_of,
)
from lockstep.compiler.codegen.cpu.contraction import microkernel_for
from lockstep.compiler.codegen.cpu.direct_microkernel import DirectMicrokernel, direct_source
from lockstep.compiler.codegen.cpu.epilogues import Row, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame, positions
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I32, POINTER, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.cpu.integer_winograd import (
    CHANNELS_IN_A_VECTOR,
    PATCH,
    SCALE_BITS,
    TILE,
)
from lockstep.compiler.schedule.kernels import IntegerWinogradKernel

_I16, _WORD_BYTES, _SUM_BYTES = llvm.Type("i16"), 2, 4
_POINTS, _TILES_IN_A_BLOCK = PATCH * PATCH, 24


def _points_of(pixels: Sequence[Value]) -> list[Value]:
    first, second, third, fourth = pixels
    return [first - third, second + third, third - second, second - fourth]


def _outputs_of(points: Sequence[Value]) -> list[Value]:
    first, second, third, fourth = points
    return [first + second + third, second - third - fourth]


def _on_both_axes(
    line: Callable[[Sequence[Value]], list[Value]], square: list[Value]
) -> list[Value]:
    """Row-major, as the square is."""
    rows = [line(square[start : start + PATCH]) for start in range(0, _POINTS, PATCH)]
    columns = map(line, zip(*rows, strict=True))
    return list(itertools.chain(*zip(*columns, strict=True)))


class IntegerWinograd:
    """Winograd's F(2x2, 3x3) in integers. A task is one panel of columns for a block of tiles.

    Scratch memory holds the patches `[point][tile][channel]`, the products `[point][tile][column]`,
    and the pixel that padding reads. A line between the points keeps them out of each other's sets.
    """

    def __init__(self, frame: Frame, kernel: IntegerWinogradKernel) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._micro, self._channels = (
            microkernel_for(kernel, frame.target),
            sizes.high(kernel.depth.extent),
        )
        self._patch_bytes, self._product_bytes = (
            _WORD_BYTES * self._channels,
            _SUM_BYTES * kernel.panel,
        )
        steps = self._channels // self._micro.product.group
        self._source = direct_source(DirectMicrokernel(self._micro, (), steps, self._patch_bytes))
        *samples, height, width = (axis.extent for axis in kernel.rows)
        self._grid = [*samples, sizes.ceil_divide(height, TILE), sizes.ceil_divide(width, TILE)]
        self._room = room = sizes.high(sizes.round_up(_TILES_IN_A_BLOCK, self._micro.rows))
        self._patch_plane = room * self._patch_bytes + CACHE_LINE
        self._product_plane = room * self._product_bytes + CACHE_LINE
        self._padding_at = _POINTS * (self._patch_plane + self._product_plane)
        self._products = frame.scratch + _POINTS * self._patch_plane

    def build(self) -> Built:
        frame, kernel, micro = self._frame, self._kernel, self._micro
        tiles, panels = sizes.product(self._grid), panels_of(kernel)
        blocks = sizes.ceil_divide(tiles, self._room)
        fill_padding(frame, kernel, frame.scratch + self._padding_at)
        with frame.tasks([blocks, panels]) as (block, panel):
            start, stop = frame.share(block, blocks, tiles, micro.rows)
            with frame.when_new(panel, panels):
                self._each_tile(start, stop, self._transform_patch)
            first_column = panel * kernel.panel
            self._multiply(stop - start, first_column)
            self._each_tile(start, stop, functools.partial(self._finish, first_column))
        cycles_in_a_tile = _POINTS * self._channels * micro.vectors // 4
        work = (tiles + ROWS_FOR_A_PANEL) * panels * cycles_in_a_tile
        return frame.built(work, self._padding_at + self._channels, self._source)

    def _each_tile(
        self, start: Value, stop: Value, emit: Callable[[Renderer, Value], None]
    ) -> None:
        """It is told a scope at the tile's first output, and the tile's number in the block."""
        number = self._function.variable(0)
        with positions(self._frame.scope, self._grid, start, stop) as (*samples, down, across):
            corner = *samples, down * TILE, across * TILE
            emit(self._frame.scope.at(zip(self._kernel.rows, corner, strict=True)), number.get())
            number.set(number.get() + 1)

    def _transform_patch(self, corner: Renderer, number: Value) -> None:
        function, kernel, left = self._function, self._kernel, self._kernel.left.load
        pixels, padding = function.stack(POINTER, _POINTS), self._frame.scratch + self._padding_at
        with loop_nest(corner.at([(kernel.depth, 0)]), kernel.taps) as tap:
            address = function.select(tap.value(left.guard), tap.address(left), padding)
            function.store(
                address, pixels, tap.size(sizes.flatten_index(kernel.taps, (PATCH, PATCH)))
            )
        patch, codes = (
            self._frame.scratch + number * self._patch_bytes,
            I8.times(CHANNELS_IN_A_VECTOR),
        )
        with function.loop(0, self._channels, CHANNELS_IN_A_VECTOR) as channel:
            starts = [function.load(POINTER, pixels, x) for x in range(_POINTS)]
            words = [
                function.convert("zext", function.load(codes, x, channel), _I16) for x in starts
            ]
            for point, value in enumerate(_on_both_axes(_points_of, words)):
                function.store(value, patch + point * self._patch_plane, channel)

    def _multiply(self, count: Value, first_column: Value) -> None:
        """Spare rows multiply what happens to be there, and nothing reads their sums."""
        function, kernel = self._function, self._kernel
        panel = panel_address(self._frame.scope, kernel, kernel.right.load, first_column)
        with function.loop(0, _POINTS) as point, function.loop(0, count, self._micro.rows) as tile:
            patches = self._frame.scratch + (point * self._patch_plane + tile * self._patch_bytes)
            sums = self._products + (point * self._product_plane + tile * self._product_bytes)
            filters = panel + point * (self._patch_bytes * kernel.panel)
            function.call(llvm.VOID, self._source.name, patches, filters, sums, kernel.panel)

    def _finish(self, first_column: Value, corner: Renderer, number: Value) -> None:
        function, kernel, lanes = self._function, self._kernel, self._micro.lanes
        sums = function.stack(I32, TILE * TILE * kernel.panel)
        products = self._products + number * self._product_bytes
        with function.loop(0, kernel.panel, lanes) as column:
            planes = [products + point * self._product_plane for point in range(_POINTS)]
            points = [function.load(I32.times(lanes), plane, column) for plane in planes]
            for output, scaled in enumerate(_on_both_axes(_outputs_of, points)):
                total = function.binary("ashr", scaled, SCALE_BITS)
                function.store(total, sums, column + output * kernel.panel)
        down, across = kernel.rows[-2:]
        lines, length = (function.minimum(corner.size(x.extent - x), TILE) for x in (down, across))
        with function.loop(0, lines) as line:

            def row_at(columns: Renderer, step: Value) -> Row:
                scope = columns.at(
                    [(down, corner.size(down) + line), (across, corner.size(across) + step)]
                )
                return Row(scope, function.offset(sums, I32, (line * TILE + step) * kernel.panel))

            outside = self._frame.scope.at((x, corner.size(x)) for x in kernel.rows[:-2])
            store_tile(outside, kernel, kernel.panel, first_column, length, row_at)
