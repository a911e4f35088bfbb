"""Matmul and convolution: the microkernel, a table of row pointers, and the epilogue."""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.dot_products import DotProduct
from lockstep.compiler.codegen.cpu.epilogues import Row, prefetch_epilogue, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame, positions
from lockstep.compiler.codegen.cpu.microkernel import Microkernel, source_of
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I64, POINTER, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import (
    Axes,
    ContractionKernel,
    NarrowKernel,
    estimate,
    volume,
)
from lockstep.compiler.schedule.parameters import Template
from lockstep.compiler.schedule.tiles import lanes_of
from lockstep.program.target import CpuTarget

# Weights up to this size stay in a core's own cache, so short blocks of rows cost nothing. Larger
# ones are streamed once for each block, which therefore is long.
_CACHED_WEIGHT_BYTES = 384 << 10
_SHORT_BLOCK, _LONG_BLOCK = 48, 264


def build_contraction(template: Template, kernel: ContractionKernel, target: CpuTarget) -> Built:
    return _Contraction(Frame(template), kernel, target).build()


def microkernel_for(kernel: ContractionKernel, target: CpuTarget) -> Microkernel:
    sums = kernel.sums if isinstance(kernel, NarrowKernel) else kernel.left.dtype
    product = DotProduct(kernel.left.dtype, kernel.right.dtype, sums, target)
    return Microkernel(product, kernel.panel // lanes_of(target, sums))


def panel_address(
    scope: Renderer, packed: Expr, column: Index, first: Value, depths: Axes
) -> Value:
    """Where the panel that starts at the column `first` lies."""
    return scope.at((axis, 0) for axis in depths).at([(column, first)]).address(as_load(packed))


class _Contraction:
    """A task is one panel of columns for one block of rows. Scratch memory describes the block."""

    def __init__(self, frame: Frame, kernel: ContractionKernel, target: CpuTarget) -> None:
        self._frame, self._function, self._kernel, self._target = (
            frame,
            frame.function,
            kernel,
            target,
        )
        self._micro = microkernel_for(kernel, target)
        dtype, self._depth = self._micro.dtype, kernel.depth.extent // self._micro.product.group
        self._rows, self._taps = volume(kernel.rows), volume(kernel.taps)
        self._panel_bytes = self._taps * self._depth * self._micro.step_bytes
        self._panels = sizes.ceil_divide(kernel.column.extent, kernel.panel)
        is_cached = estimate(self._panel_bytes * self._panels) <= _CACHED_WEIGHT_BYTES
        longest = sizes.round_up(_SHORT_BLOCK if is_cached else _LONG_BLOCK, self._micro.rows)
        self._blocks = sizes.ceil_divide(self._rows, longest)

        # Scratch holds the row pointers, each row's indices, and the zeros that padding points to.
        indices_at = 8 * longest * self._taps
        zeros_at = indices_at + 8 * longest * len(kernel.rows)
        self._scratch_bytes = zeros_at + self._depth * dtype.itemsize
        self._indices, self._zeros = (
            frame.function.offset(frame.scratch, I8, frame.scope.size(at))
            for at in (indices_at, zeros_at)
        )
        self._sums = frame.function.stack(llvm.type_of(dtype), self._micro.rows * kernel.panel)

    def build(self) -> Built:
        frame, function, kernel = self._frame, self._function, self._kernel
        if as_load(kernel.left).guard is not ex.TRUE:
            with function.loop(0, frame.scope.size(self._depth)) as position:
                function.store(
                    llvm.constant(llvm.type_of(self._micro.dtype), 0), self._zeros, position
                )
        extents = [*(axis.extent for axis in kernel.batch), self._blocks, self._panels]
        with frame.tasks(extents) as (*batch, block, panel):
            scope = frame.scope.at(zip(kernel.batch, batch, strict=True))
            start, stop = (
                frame.share_start(
                    function.add(block, x), self._blocks, self._rows, self._micro.rows
                )
                for x in (0, 1)
            )
            with frame.when_new(panel):
                self._describe_block(scope.at([]), start, stop)
            self._multiply_block(
                scope, function.sub(stop, start), function.mul(panel, kernel.panel)
            )
        cycles_in_a_row = self._taps * self._depth * self._micro.vectors // 2 + 4
        work = volume(kernel.batch) * (self._rows + 8) * self._panels * cycles_in_a_row
        helpers = (source_of(self._micro),)
        return Built(frame.source(), sizes.product(extents), work, self._scratch_bytes, helpers)

    def _describe_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        """Fills in the pointers `[tile][tap][row]`. The last tile repeats its last row."""
        function, kernel, height = self._function, self._kernel, self._micro.rows
        left, tile_length = as_load(kernel.left), scope.size(self._taps * height)
        tap_entry = sizes.flatten_index(kernel.taps, [tap.extent for tap in kernel.taps]) * height
        tile, row = function.variable(self._frame.scratch), function.variable(0)
        stored_indices = function.variable(self._indices)
        with positions(scope, [axis.extent for axis in kernel.rows], start, stop) as indices:
            is_full = function.compare("eq", row.get(), height)
            tile.set(function.offset(tile.get(), POINTER, function.select(is_full, tile_length, 0)))
            row.set(function.select(is_full, 0, row.get()))
            for axis, index in enumerate(indices):
                function.store(index, stored_indices.get(), axis)
            stored_indices.set(function.offset(stored_indices.get(), I64, len(indices)))
            pixel = scope.at([*zip(kernel.rows, indices, strict=True), (kernel.depth, 0)])
            with loop_nest(pixel, kernel.taps) as tap:
                pointer = function.select(tap.value(left.guard), tap.address(left), self._zeros)
                function.store(pointer, tile.get(), function.add(row.get(), tap.size(tap_entry)))
            row.set(function.add(row.get(), 1))
        with function.loop(row.get(), height) as spare, function.loop(0, tile_length, height) as at:
            last = function.load(POINTER, tile.get(), function.add(at, function.sub(row.get(), 1)))
            function.store(last, tile.get(), function.add(at, spare))

    def _multiply_block(self, scope: Renderer, count: Value, first_column: Value) -> None:
        function, kernel, micro = self._function, self._kernel, self._micro
        panel = panel_address(
            scope, kernel.right, kernel.column, first_column, (*kernel.taps, kernel.depth)
        )
        taps, depth = scope.size(self._taps), scope.size(self._depth)
        # While the tiles of this panel run, each fetches its share of the next one.
        advance = micro.prefetch_step(function, count)
        ahead = function.variable(function.offset(panel, I8, scope.size(self._panel_bytes)))
        with function.loop(0, count, micro.rows) as first_row:
            height = function.minimum(function.sub(count, first_row), micro.rows)
            pointers = function.offset(self._frame.scratch, POINTER, function.mul(first_row, taps))
            with function.loop(first_row, function.add(first_row, height)) as row:
                prefetch_epilogue(self._row(scope, row), kernel, first_column)
            micro.call(
                function, height, pointers, taps, depth, panel, self._sums, (ahead.get(), advance)
            )
            ahead.set(
                function.offset(ahead.get(), I8, function.mul(function.mul(taps, depth), advance))
            )
            row_at = functools.partial(self._summed_row, first_row)
            store_tile(scope, kernel, micro, first_column, height, row_at)

    def _summed_row(self, first_row: Value, scope: Renderer, number: Value) -> Row:
        function, micro = self._function, self._micro
        start = function.mul(number, micro.width)
        sums = function.offset(self._sums, llvm.type_of(micro.dtype), start)
        return Row(self._row(scope, function.add(first_row, number)), sums)

    def _row(self, scope: Renderer, number: Value) -> Renderer:
        function, axes = self._function, self._kernel.rows
        indices = function.offset(self._indices, I64, function.mul(number, len(axes)))
        return scope.at((axis, function.load(I64, indices, i)) for i, axis in enumerate(axes))


def as_load(operand: Expr) -> ex.Load:
    assert isinstance(operand, ex.Load)
    return operand
