"""A convolution as one small matrix product for each point of a transformed patch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.blocks import as_load, panel_address, panels_of
from lockstep.compiler.codegen.cpu.contraction import build_contraction, microkernel_for
from lockstep.compiler.codegen.cpu.epilogues import Row, prefetch_epilogue, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame, positions
from lockstep.compiler.codegen.cpu.microkernel import source_of
from lockstep.compiler.codegen.cpu.transforms import transform
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, I8, POINTER, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import WinogradKernel, volume
from lockstep.compiler.schedule.parameters import Template
from lockstep.program.target import CpuTarget

_TILES_IN_A_BLOCK = 24
# Keeps the planes of the points from falling into the same sets of the cache.
_PLANE_GAP = 16


def build_winograd(
    template: Template, kernel: WinogradKernel, target: CpuTarget
) -> tuple[Built, ...]:
    """Outputs too short for their tiles are convolved directly."""
    suits = kernel.method.suits(tuple(axis.extent for axis in kernel.sliding))
    tiled = _Winograd(Frame(template, target), kernel, target).build()
    if suits == 1:
        return (tiled,)
    ways = (tiled, suits), (build_contraction(template, kernel, target), 1 - suits)
    return tuple(dataclasses.replace(way, count=way.count * chosen) for way, chosen in ways)


class _Winograd:
    """A task is one panel of columns for one block of tiles.

    Scratch memory holds the patches `[point][tile][channel]`, the products `[point][tile][column]`
    and the zeros that padding points to.
    """

    def __init__(self, frame: Frame, kernel: WinogradKernel, target: CpuTarget) -> None:
        self._frame, self._function, self._kernel, self._target = (
            frame,
            frame.function,
            kernel,
            target,
        )
        self._micro = micro = microkernel_for(kernel, target)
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
        self._scratch_floats = zeros_at + self._channels
        self._patches, self._products, self._zeros = (
            frame.function.offset(frame.scratch, FLOAT, at) for at in (0, products_at, zeros_at)
        )
        self._pointers = frame.function.stack(POINTER, max(self._taps * micro.rows, self._points))
        outputs = math.prod(tiling.tile for tiling in self._tilings)
        self._sums = frame.function.stack(FLOAT, outputs * micro.width)

    def build(self) -> Built:
        frame, function, kernel = self._frame, self._function, self._kernel
        with function.loop(0, self._channels, self._micro.lanes) as channel:
            function.store(llvm.constant(self._vector, 0), self._zeros, channel)
        panels = panels_of(kernel)
        tiles = sizes.product(self._grid)
        with frame.tasks([self._blocks, panels]) as (block, panel):
            # Blocks are whole tiles of the microkernel, spread evenly.
            start, stop = (
                frame.share_start(function.add(block, x), self._blocks, tiles, self._micro.rows)
                for x in (0, 1)
            )
            with frame.when_new(panel, panels):
                self._transform_patches(start, stop)
            first_column = function.mul(panel, kernel.panel)
            self._multiply(function.sub(stop, start), first_column)
            self._finish_tiles(start, stop, first_column)
        work = (tiles + 8) * panels * (self._points * self._channels * kernel.panel // 32)
        helpers = (source_of(self._micro),)
        return Built(frame.source(), self._blocks * panels, work, 4 * self._scratch_floats, helpers)

    def _corner(self, indices: list[Value]) -> tuple[Renderer, list[Value]]:
        """A scope with the axes that are not tiled, and a tile's first output on the others."""
        function, at = self._function, dict(zip(self._kernel.rows, indices, strict=True))
        corner = []
        for axis, tiling in zip(self._kernel.sliding, self._tilings, strict=True):
            number = at.pop(axis)
            # As many tiles as the dilation are woven into each other.
            passed = function.mul(function.divide(number, tiling.dilation), tiling.dilation)
            corner.append(function.add(number, function.mul(passed, tiling.tile - 1)))
        return self._frame.scope.at(at.items()), corner

    def _moved(self, start: Sequence[Value], steps: Sequence[Value]) -> list[Value]:
        function = self._function
        return [
            function.add(first, function.mul(step, tiling.dilation))
            for first, step, tiling in zip(start, steps, self._tilings, strict=True)
        ]

    def _list_pixels(
        self, scope: Renderer, start: Sequence[Value], extents: Sequence[int], stride: int
    ) -> None:
        """Points to the channels of each pixel in a part of the padded image."""
        function, kernel, patch = self._function, self._kernel, as_load(self._kernel.patch)
        steps = [Index(f"step{axis}", extent) for axis, extent in enumerate(extents)]
        with loop_nest(scope, steps) as inner:
            position = self._moved(start, list(map(inner.size, steps)))
            pixel = inner.at([*zip(kernel.padded, position, strict=True), (kernel.depth, 0)])
            pointer = function.select(pixel.value(patch.guard), pixel.address(patch), self._zeros)
            entry = inner.size(sizes.flatten_index(steps, extents) * stride)
            function.store(pointer, self._pointers, entry)

    def _transform_patches(self, start: Value, stop: Value) -> None:
        function, row = self._function, self._function.variable(self._patches)
        matrices = [tiling.transforms.patch for tiling in self._tilings]
        with positions(self._frame.scope, self._grid, start, stop) as indices:
            self._list_pixels(*self._corner(indices), [x.side for x in self._tilings], 1)
            with function.loop(0, self._channels, self._micro.lanes) as channel:
                place = function.offset(row.get(), FLOAT, channel)

                def load(pixel: Value) -> Value:
                    channels = function.load(POINTER, self._pointers, pixel)
                    return function.load(self._vector, channels, channel)

                def store(point: Value, value: Value) -> None:
                    function.store(value, place, function.mul(point, self._patch_plane))

                transform(function, self._vector, matrices, load, store)
            row.set(function.offset(row.get(), FLOAT, self._channels))

    def _multiply(self, count: Value, first_column: Value) -> None:
        function, kernel, micro = self._function, self._kernel, self._micro
        first_panel = panel_address(
            self._frame.scope,
            kernel.filters,
            kernel.column,
            first_column,
            (kernel.point, kernel.depth),
        )
        panel_floats, advance = self._channels * micro.width, micro.prefetch_step(function, count)
        with function.loop(0, self._points) as point:
            panel = function.offset(first_panel, FLOAT, function.mul(point, panel_floats))
            ahead = function.variable(function.offset(panel, FLOAT, panel_floats))
            patches = function.offset(self._patches, FLOAT, function.mul(point, self._patch_plane))
            products = function.offset(
                self._products, FLOAT, function.mul(point, self._product_plane)
            )
            with function.loop(0, count, micro.rows) as first:
                for row in range(micro.rows):
                    tile = function.minimum(function.add(first, row), function.sub(count, 1))
                    function.store(
                        function.offset(patches, FLOAT, function.mul(tile, self._channels)),
                        self._pointers,
                        row,
                    )
                sums = function.offset(products, FLOAT, function.mul(first, micro.width))
                height, prefetch = function.sub(count, first), (ahead.get(), advance)
                micro.call(
                    function, height, self._pointers, 1, self._channels, panel, sums, prefetch
                )
                ahead.set(function.offset(ahead.get(), I8, function.mul(advance, self._channels)))

    def _finish_tiles(self, start: Value, stop: Value, first_column: Value) -> None:
        function, kernel = self._function, self._kernel
        products = function.variable(self._products)
        with positions(self._frame.scope, self._grid, start, stop) as indices:
            scope, corner = self._corner(indices)
            is_spoiled = self._transform_products(products.get())
            products.set(function.offset(products.get(), FLOAT, self._micro.width))
            *lines, length = (
                function.minimum(
                    function.ceil_divide(
                        function.maximum(function.sub(scope.size(axis.extent), first), 0),
                        x.dilation,
                    ),
                    x.tile,
                )
                for axis, first, x in zip(kernel.sliding, corner, self._tilings, strict=True)
            )
            with function.loop(0, lines[0] if lines else 1) as line:
                first = self._moved(corner, [line] * len(lines) + [scope.size(0)])
                floats = function.mul(line, self._tilings[-1].tile * self._micro.width)
                sums = function.offset(self._sums, FLOAT, floats)
                self._finish_line(scope, first, length, sums, first_column, is_spoiled)

    def _finish_line(
        self,
        scope: Renderer,
        first: Sequence[Value],
        length: Value,
        sums: Value,
        first_column: Value,
        is_spoiled: Value,
    ) -> None:
        """Stores the outputs of a tile that lie along its last axis."""
        function, kernel, tiling = self._function, self._kernel, self._tilings[-1]

        def row_at(outer: Renderer, number: Value) -> Row:
            position = *first[:-1], function.add(first[-1], function.mul(number, tiling.dilation))
            return Row(
                outer.at(zip(kernel.sliding, position, strict=True)),
                function.offset(sums, FLOAT, function.mul(number, self._micro.width)),
            )

        with function.when(is_spoiled), function.loop(0, length) as number:
            self._convolve_directly(row_at(scope, number), first_column)
        with function.loop(tiling.tile, 2 * tiling.tile) as of_next_tile:
            prefetch_epilogue(row_at(scope, of_next_tile).scope, kernel, first_column)
        store_tile(scope, kernel, self._target, kernel.panel, first_column, length, row_at)

    def _transform_products(self, products: Value) -> Value:
        """Fills in a tile's sums, and tells whether any of them is not finite."""
        function, micro, zero = self._function, self._micro, llvm.constant(self._vector, 0)
        spoilage = function.variable(zero)
        with function.loop(0, micro.width, micro.lanes) as column:
            source, result = (function.offset(x, FLOAT, column) for x in (products, self._sums))

            def load(point: Value) -> Value:
                return function.load(self._vector, source, function.mul(point, self._product_plane))

            def store(output: Value, total: Value) -> None:
                function.store(total, result, function.mul(output, micro.width))
                spoilage.set(function.multiply_add(total, zero, spoilage.get()))

            matrices = [tiling.transforms.result for tiling in self._tilings]
            transform(function, self._vector, matrices, load, store)
        is_nan = function.compare("uno", spoilage.get(), zero)
        return function.compare("ne", function.bits_of(is_nan), 0)

    def _convolve_directly(self, row: Row, first_column: Value) -> None:
        """The transforms smear an infinity over its tile as NaN. This gives the true sums."""
        kernel, micro, scope = self._kernel, self._micro, row.scope
        position = list(map(scope.size, kernel.sliding))
        self._list_pixels(scope, position, [x.window for x in self._tilings], micro.rows)
        panel = panel_address(
            scope, kernel.right, kernel.column, first_column, (*kernel.taps, kernel.depth)
        )
        micro.call(self._function, 1, self._pointers, self._taps, self._channels, panel, row.sums)
