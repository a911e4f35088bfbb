"""A convolution as one small matrix product for each point of a transformed patch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.blocks import (
    ROWS_FOR_A_PANEL,
    as_load,
    last_panel_address,
    panel_address,
    panels_of,
)
from lockstep.compiler.codegen.cpu.contraction import Contraction, microkernel_for
from lockstep.compiler.codegen.cpu.epilogues import Row, prefetch_epilogue, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame, positions
from lockstep.compiler.codegen.cpu.microkernel import source_of
from lockstep.compiler.codegen.cpu.patch_ranges import PatchRange
from lockstep.compiler.codegen.cpu.prefetching import Lookahead
from lockstep.compiler.codegen.cpu.transforms import transform
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, POINTER, Operand, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import WinogradKernel, volume
from lockstep.compiler.schedule.parameters import Template
from lockstep.program.target import CpuTarget

_TILES_IN_A_BLOCK, _PRODUCTS_IN_A_CYCLE = 24, 32
# Keeps the planes of the points from falling into the same sets of the cache.
_PLANE_GAP = 16


def build_winograd(
    template: Template, kernel: WinogradKernel, target: CpuTarget
) -> tuple[Built, ...]:
    """Outputs too short for their tiles are convolved directly."""
    suits = kernel.method.suits(tuple(axis.extent for axis in kernel.sliding))
    tiled = _Winograd(Frame(template, target), kernel).build()
    if suits == 1:
        return (tiled,)
    ways = (tiled, suits), (Contraction(Frame(template, target), kernel).build(), 1 - suits)
    return tuple(dataclasses.replace(way, count=way.count * chosen) for way, chosen in ways)


class _Winograd:
    """Winograd's convolution. A task is one panel of columns for one block of tiles.

    Scratch memory holds the patches `[point][tile][channel]`, the products `[point][tile][column]`,
    the zeros that padding points to, and a word for each tile that says if its patch is uneven.
    """

    def __init__(self, frame: Frame, kernel: WinogradKernel) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._micro = micro = microkernel_for(kernel, frame.target)
        self._vector = FLOAT.times(micro.lanes)
        self._tilings, self._points = kernel.method.tilings, kernel.method.points
        self._channels, self._taps = (
            sizes.high(kernel.depth.extent),
            sizes.high(volume(kernel.taps)),
        )
        tilings = dict(zip(kernel.sliding, self._tilings, strict=True))
        self._grid = [
            tilings[x].tiles_in(x.extent) if x in tilings else x.extent for x in kernel.rows
        ]
        self._blocks = sizes.ceil_divide(sizes.product(self._grid), _TILES_IN_A_BLOCK)

        room = _TILES_IN_A_BLOCK + micro.rows
        self._patch_plane = room * self._channels + _PLANE_GAP
        self._product_plane = room * micro.width + _PLANE_GAP
        products_at = self._points * self._patch_plane
        zeros_at = products_at + self._points * self._product_plane
        uneven_at = zeros_at + self._channels
        self._scratch_floats = uneven_at + room
        self._patches, self._products, self._zeros, self._uneven = (
            frame.function.offset(frame.scratch, FLOAT, at)
            for at in (0, products_at, zeros_at, uneven_at)
        )
        self._pointers = frame.function.stack(POINTER, max(self._taps * micro.rows, self._points))
        outputs = math.prod(tiling.tile for tiling in self._tilings)
        # The microkernel writes whole tiles of its own, also at the end of the last line.
        self._sums = frame.function.stack(FLOAT, (outputs + micro.rows) * micro.width)
        importance = frame.scope.at([(kernel.depth, 0)]).address(as_load(kernel.importance))
        self._range = PatchRange(
            frame.function, self._tilings, self._channels, micro.lanes, importance
        )

    def build(self) -> Built:
        frame, function, kernel = self._frame, self._function, self._kernel
        with function.loop(0, self._channels, self._micro.lanes) as channel:
            function.store(llvm.constant(self._vector, 0), self._zeros, channel)
        panels = panels_of(kernel)
        tiles = sizes.product(self._grid)
        with frame.tasks([self._blocks, panels]) as (block, panel):
            # Blocks are whole tiles of the microkernel, spread evenly.
            start, stop = frame.share(block, self._blocks, tiles, self._micro.rows)
            with frame.when_new(panel, panels):
                self._transform_patches(start, stop)
            first_column = panel * kernel.panel
            self._multiply(stop - start, first_column)
            self._finish_tiles(start, stop, first_column)
        cycles_in_a_tile = self._points * self._channels * kernel.panel // _PRODUCTS_IN_A_CYCLE
        work = (tiles + ROWS_FOR_A_PANEL) * panels * cycles_in_a_tile
        return frame.built(work, 4 * self._scratch_floats, source_of(self._micro))

    def _corner(self, indices: list[Value]) -> tuple[Renderer, list[Value]]:
        """A scope with the axes that are not tiled, and a tile's first output on the others."""
        at = dict(zip(self._kernel.rows, indices, strict=True))
        corner = []
        for axis, tiling in zip(self._kernel.sliding, self._tilings, strict=True):
            number = at.pop(axis)
            # As many tiles as the dilation are woven into each other.
            passed = number // tiling.dilation * tiling.dilation
            corner.append(number + passed * (tiling.tile - 1))
        return self._frame.scope.at(at.items()), corner

    def _moved(self, start: Sequence[Value], steps: Sequence[Value]) -> list[Value]:
        return [
            first + step * tiling.dilation
            for first, step, tiling in zip(start, steps, self._tilings, strict=True)
        ]

    def _along(self, first: Sequence[Value], number: Value) -> list[Value]:
        """The position of an output in the line that starts at `first`."""
        return [*first[:-1], first[-1] + number * self._tilings[-1].dilation]

    def _list_pixels(
        self,
        scope: Renderer,
        start: Sequence[Value],
        extents: Sequence[int],
        table: Value,
        stride: int,
    ) -> None:
        """Points to the channels of each pixel in a part of the padded image."""
        function, kernel, patch = self._function, self._kernel, as_load(self._kernel.patch)
        steps = [Index(f"step{axis}", extent) for axis, extent in enumerate(extents)]
        with loop_nest(scope, steps) as inner:
            position = self._moved(start, list(map(inner.size, steps)))
            pixel = inner.at([*zip(kernel.padded, position, strict=True), (kernel.depth, 0)])
            pointer = function.select(pixel.value(patch.guard), pixel.address(patch), self._zeros)
            entry = inner.size(sizes.flatten_index(steps, extents) * stride)
            function.store(pointer, table, entry)

    def _outputs_of(self, scope: Renderer, corner: Sequence[Value]) -> tuple[Operand, Value]:
        """How many lines of a tile lie in the image, and how many outputs of each."""
        function = self._function
        *lines, length = (
            function.minimum(
                function.ceil_divide(
                    function.maximum(scope.size(axis.extent) - first, 0), x.dilation
                ),
                x.tile,
            )
            for axis, first, x in zip(self._kernel.sliding, corner, self._tilings, strict=True)
        )
        return lines[0] if lines else 1, length

    def _transform_patches(self, start: Value, stop: Value) -> None:
        function, number = self._function, self._function.variable(0)
        with positions(self._frame.scope, self._grid, start, stop) as indices:
            scope, corner = self._corner(indices)
            self._list_pixels(scope, corner, [x.side for x in self._tilings], self._pointers, 1)
            self._range.measure(self._pointers)
            self._transform_patch(
                function.offset(self._patches, FLOAT, number.get() * self._channels)
            )
            is_uneven = self._range.is_uneven(*self._outputs_of(scope, corner))
            function.store(function.convert("zext", is_uneven, I32), self._uneven, number.get())
            number.set(number.get() + 1)

    def _transform_patch(self, row: Value) -> None:
        function, matrices = self._function, [tiling.transforms.patch for tiling in self._tilings]
        with function.loop(0, self._channels, self._micro.lanes) as channel:
            place = function.offset(row, FLOAT, channel)

            def load(pixel: Value) -> Value:
                channels = function.load(POINTER, self._pointers, pixel)
                return function.load(self._vector, channels, channel)

            def store(point: Value, value: Value) -> None:
                function.store(value, place, point * self._patch_plane)

            transform(function, self._vector, matrices, load, store)

    def _multiply(self, count: Value, first_column: Value) -> None:
        function, kernel, micro = self._function, self._kernel, self._micro
        first_point = self._frame.scope.at([(kernel.point, 0)])
        first_panel = panel_address(first_point, kernel, kernel.filters, first_column)
        panel_floats, advance = self._channels * micro.width, micro.prefetch_step(function, count)
        last_panel = last_panel_address(first_point, kernel, kernel.filters)
        end = function.offset(last_panel, FLOAT, self._points * panel_floats)
        with function.loop(0, self._points) as point:
            panel = function.offset(first_panel, FLOAT, point * panel_floats)
            ahead = Lookahead(function, function.offset(panel, FLOAT, panel_floats), end)
            patches = function.offset(self._patches, FLOAT, point * self._patch_plane)
            products = function.offset(self._products, FLOAT, point * self._product_plane)
            with function.loop(0, count, micro.rows) as first:
                for row in range(micro.rows):
                    tile = function.minimum(first + row, count - 1)
                    function.store(
                        function.offset(patches, FLOAT, tile * self._channels),
                        self._pointers,
                        row,
                    )
                sums = function.offset(products, FLOAT, first * micro.width)
                height, prefetch = count - first, (ahead.take(advance * self._channels), advance)
                micro.call(
                    function, height, self._pointers, 1, self._channels, panel, sums, prefetch
                )

    def _finish_tiles(self, start: Value, stop: Value, first_column: Value) -> None:
        function, width, number = self._function, self._micro.width, self._function.variable(0)
        with positions(self._frame.scope, self._grid, start, stop) as indices:
            scope, corner = self._corner(indices)
            products = function.offset(self._products, FLOAT, number.get() * width)
            is_spoiled = self._transform_products(products)
            is_spoiled |= function.load(I32, self._uneven, number.get()).differs_from(0)
            number.set(number.get() + 1)
            lines, length = self._outputs_of(scope, corner)
            with function.loop(0, lines) as line:
                first = self._moved(corner, [line] * (len(corner) - 1) + [scope.size(0)])
                sums = function.offset(self._sums, FLOAT, line * (self._tilings[-1].tile * width))
                with function.when(is_spoiled):
                    self._convolve_directly(scope, first, length, sums, first_column)
                self._finish_line(scope, first, length, sums, first_column)

    def _finish_line(
        self,
        scope: Renderer,
        first: Sequence[Value],
        length: Value,
        sums: Value,
        first_column: Value,
    ) -> None:
        """Stores the outputs of a tile that lie along its last axis."""
        function, kernel, tiling = self._function, self._kernel, self._tilings[-1]

        def row_at(outer: Renderer, number: Value) -> Row:
            return Row(
                outer.at(zip(kernel.sliding, self._along(first, number), strict=True)),
                function.offset(sums, FLOAT, number * self._micro.width),
            )

        with function.loop(tiling.tile, 2 * tiling.tile) as of_next_tile:
            prefetch_epilogue(row_at(scope, of_next_tile).scope, kernel, first_column)
        store_tile(scope, kernel, kernel.panel, first_column, length, row_at)

    def _transform_products(self, products: Value) -> Value:
        """Fills in a tile's sums, and tells whether any of them is not finite."""
        function, micro, zero = self._function, self._micro, llvm.constant(self._vector, 0)
        spoilage = function.variable(zero)
        with function.loop(0, micro.width, micro.lanes) as column:
            source, result = (function.offset(x, FLOAT, column) for x in (products, self._sums))

            def load(point: Value) -> Value:
                return function.load(self._vector, source, point * self._product_plane)

            def store(output: Value, total: Value) -> None:
                function.store(total, result, output * micro.width)
                spoilage.set(function.multiply_add(total, zero, spoilage.get()))

            matrices = [tiling.transforms.result for tiling in self._tilings]
            transform(function, self._vector, matrices, load, store)
        return function.any_lane(function.compare("uno", spoilage.get(), zero))

    def _convolve_directly(
        self, scope: Renderer, first: Sequence[Value], length: Value, sums: Value, column: Value
    ) -> None:
        """The true sums of a line whose patch is uneven, or has an infinity that became NaN."""
        function, kernel, micro = self._function, self._kernel, self._micro
        windows = [x.window for x in self._tilings]
        panel = panel_address(scope, kernel, kernel.right.load, column)
        with function.loop(0, length, micro.rows) as start:
            with function.loop(0, micro.rows) as row:
                position = self._along(first, function.minimum(start + row, length - 1))
                table = function.offset(self._pointers, POINTER, row)
                self._list_pixels(scope, position, windows, table, micro.rows)
            results = function.offset(sums, FLOAT, start * micro.width)
            micro.call(
                function, length - start, self._pointers, self._taps, self._channels, panel, results
            )
