"""Matmul and convolution in vectors: the microkernel reads rows through a table of pointers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.blocks import (
    BlockedContraction,
    last_panel_address,
    panel_address,
    panels_of,
)
from lockstep.compiler.codegen.cpu.dot_products import DotProduct
from lockstep.compiler.codegen.cpu.epilogues import prefetch_epilogue
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.microkernel import Microkernel, source_of
from lockstep.compiler.codegen.cpu.prefetching import Lookahead
from lockstep.compiler.codegen.cpu.shallow_products import build_shallow, is_shallow
from lockstep.compiler.codegen.cpu.ways import Way
from lockstep.compiler.codegen.llvm.blocked_sums import needs_compensation
from lockstep.compiler.codegen.llvm.builder import POINTER, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import ContractionKernel, estimate, flat_position, volume
from lockstep.program.target import CpuTarget

# Weights up to this size stay in a core's own cache, so short blocks of rows cost nothing. Larger
# ones are streamed once for each block, which therefore is long.
_CACHED_WEIGHT_BYTES = 384 << 10
_SHORT_BLOCK, _LONG_BLOCK, _FEW_PANELS = 48, 264, 1
_SHALLOW_SUM, _LONG_ROW, _PANELS_AHEAD = 16, 2048, 4


def contraction_ways(kernel: ContractionKernel, lanes: int) -> Iterator[Way]:
    yield is_shallow(kernel, lanes), functools.partial(build_shallow, kernel=kernel)
    yield 1, lambda frame: Contraction(frame, kernel).build()


def microkernel_for(kernel: ContractionKernel, target: CpuTarget) -> Microkernel:
    sums = kernel.product.accumulator
    product = DotProduct(kernel.product, target)
    is_long = sums.is_float and needs_compensation(volume((*kernel.taps, kernel.depth)))
    return Microkernel(product, kernel.panel // lanes_of(target, sums), is_compensated=is_long)


def _lead(kernel: ContractionKernel) -> int:
    """How many columns ahead the epilogue is prefetched. A shallow tile is too short a wait."""
    is_shallow = sizes.high(volume((*kernel.taps, kernel.depth))) <= _SHALLOW_SUM
    is_long = sizes.high(kernel.column.extent) >= _LONG_ROW
    return _PANELS_AHEAD * kernel.panel if is_shallow and is_long else 0


class Contraction(BlockedContraction):
    """An indirect GEMM. Scratch memory holds the row pointers, as `[tile][tap][row]`."""

    def __init__(self, frame: Frame, kernel: ContractionKernel) -> None:
        micro = microkernel_for(kernel, frame.target)
        self._micro = micro = dataclasses.replace(micro, skips_padding=kernel.skips_padding)
        self._taps, self._depth = volume(kernel.taps), kernel.depth.extent // micro.product.group
        self._panel_bytes = self._taps * self._depth * micro.step_bytes
        is_cached = estimate(self._panel_bytes * panels_of(kernel)) <= _CACHED_WEIGHT_BYTES
        # With so few panels, long blocks would leave too few tasks.
        is_narrow = sizes.high(panels_of(kernel)) <= _FEW_PANELS
        longest = sizes.round_up(
            _SHORT_BLOCK if is_cached or is_narrow else _LONG_BLOCK, micro.rows
        )
        super().__init__(frame, kernel, micro.rows, longest, row_bytes=8 * self._taps)

    def build(self) -> Built:
        self.emit_tasks()
        cycles_in_a_row = self._taps * self._depth * self._micro.vectors // 2 + 4
        return self.built(cycles_in_a_row, source_of(self._micro))

    def prepare_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        """The last tile repeats its last row."""
        function, kernel, height = self.function, self.kernel, self._micro.rows
        tile_length = scope.size(self._taps * height)
        tap_entry = flat_position(kernel.taps) * height
        tile, row = function.variable(self.frame.scratch), function.variable(0)
        with self.each_row(scope, start, stop) as pixel:
            is_full = row.get().equals(height)
            tile.set(function.offset(tile.get(), POINTER, function.select(is_full, tile_length, 0)))
            row.set(function.select(is_full, 0, row.get()))
            with loop_nest(pixel, kernel.taps) as tap:
                entry = row.get() + tap.size(tap_entry)
                function.store(self.left_address(tap), tile.get(), entry)
            row.set(row.get() + 1)
        with function.loop(row.get(), height) as spare, function.loop(0, tile_length, height) as at:
            last = function.load(POINTER, tile.get(), at + (row.get() - 1))
            function.store(last, tile.get(), at + spare)

    def panels_at(self, scope: Renderer, first_column: Value) -> tuple[Value, Value]:
        """Where this task's panel lies, and the last one."""
        kernel, packed = self.kernel, self.kernel.right.load
        last = last_panel_address(scope, kernel, packed)
        return panel_address(scope, kernel, packed, first_column), last

    def multiply_block(self, scope: Renderer, count: Value, first_column: Value) -> None:
        function, kernel, micro = self.function, self.kernel, self._micro
        panel, last = self.panels_at(scope, first_column)
        taps, depth = scope.size(self._taps), scope.size(self._depth)
        # While the tiles of this panel run, each fetches its share of the next one.
        advance = micro.prefetch_step(function, count)
        ahead = Lookahead(function, *(x + scope.size(self._panel_bytes) for x in (panel, last)))
        with function.loop(0, count, micro.rows) as first_row:
            height = function.minimum(count - first_row, micro.rows)
            pointers = function.offset(self.frame.scratch, POINTER, first_row * taps)
            with function.loop(first_row, first_row + height) as row:
                prefetch_epilogue(self.row(scope, row), kernel, first_column + _lead(kernel))
            prefetch = ahead.take(taps * depth * advance), advance
            micro.call(
                function, height, pointers, taps, depth, panel, self.sums, prefetch, self.zeros
            )
            self.store_sums(scope, first_row, height, first_column)
