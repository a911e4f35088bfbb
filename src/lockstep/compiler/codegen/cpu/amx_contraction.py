"""Matmul and convolution on the matrix unit, which reads rows that are evenly spaced.

So each block of rows is first gathered: all taps of a row one after another, in the narrow type.
"""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu import amx
from lockstep.compiler.codegen.cpu.blocks import (
    BlockedContraction,
    last_panel_address,
    panel_address,
    panels_of,
)
from lockstep.compiler.codegen.cpu.epilogues import prefetch_epilogue
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE, Lookahead
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import I1, I8, VOID, Operand, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import ContractionKernel, estimate, flat_position, volume
from lockstep.dtypes import DType

# The weights pass by once for each block of rows, so more of them make the blocks longer. A block
# stays in a core's cache, which has 2 MiB on processors with AMX.
_WEIGHT_BYTES_FOR_A_TILE, _MOST_TILES, _MOST_BLOCK_BYTES = 32 << 10, 16, 896 << 10
_CYCLES_IN_A_STEP, _CYCLES_TO_STORE_A_ROW = 96, 8


class AmxContraction(BlockedContraction):
    def __init__(self, frame: Frame, kernel: ContractionKernel) -> None:
        self._narrow = kernel.product.left.planes[0]
        self._sum_bytes = sizes.high(volume((*kernel.taps, kernel.depth))) * self._narrow.itemsize
        self._steps = -(-self._sum_bytes // amx.ROW_BYTES)
        # An odd number of lines spreads the rows over the sets of the cache. A spare one takes
        # what the last store of a row overshoots.
        self._stride = ((self._steps + 1) | 1) * amx.ROW_BYTES
        self._step_bytes = kernel.panel * amx.ROW_BYTES
        weight_bytes = estimate(self._steps * self._step_bytes * panels_of(kernel))
        self._has_few_weights = weight_bytes < 2 * _WEIGHT_BYTES_FOR_A_TILE
        fitting = _MOST_BLOCK_BYTES // (self._stride * amx.TILE_ROWS)
        tiles = max(min(weight_bytes // _WEIGHT_BYTES_FOR_A_TILE, _MOST_TILES, fitting), 1)
        self._microkernel = amx.microkernel(kernel.product.instruction, kernel.panel)
        longest = tiles * amx.TILE_ROWS
        super().__init__(frame, kernel, amx.TILE_ROWS, longest, row_bytes=self._stride)

    def build(self) -> Built:
        with amx.Registers(self.function).configured():
            self.emit_tasks()
        cycles_in_a_row = self._steps * _CYCLES_IN_A_STEP // amx.TILE_ROWS + _CYCLES_TO_STORE_A_ROW
        return self.built(cycles_in_a_row, self._microkernel)

    def prepare_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        function, kernel = self.function, self.kernel
        tap_number = flat_position(kernel.taps)
        tap_start = tap_number * kernel.depth.extent * self._narrow.itemsize
        row = function.variable(self.frame.scratch)
        with self.each_row(scope, start, stop) as pixel:
            if self._sum_bytes % amx.ROW_BYTES:
                zeros = llvm.constant(I8.times(amx.ROW_BYTES), 0)
                function.store(zeros, row.get(), (self._steps - 1) * amx.ROW_BYTES)
            with loop_nest(pixel, kernel.taps) as tap:
                destination = row.get() + tap.size(tap_start)
                self._copy_depth(self.left_address(tap), destination)
            row.set(row.get() + self._stride)

    def _copy_depth(self, source: Value, destination: Value) -> None:
        """The last vector may write zeros past the end, where the next tap is yet to come."""
        depth, lanes = sizes.high(self.kernel.depth.extent), amx.ROW_BYTES // self._narrow.itemsize
        rest = depth % lanes
        with self.function.loop(0, depth - rest, lanes) as first:
            self._copy_vector(source, destination, first, lanes)
        if rest:
            self._copy_vector(source, destination, depth - rest, rest)

    def _copy_vector(self, source: Value, destination: Value, first: Operand, count: int) -> None:
        function, stored = self.function, self.kernel.left.load.tensor.dtype
        # What is narrow already moves as its bits.
        read, written = (DType.UINT16,) * 2 if stored is DType.BFLOAT16 else (stored, self._narrow)
        lanes = 1 << (count - 1).bit_length()
        mask = (
            None if count == lanes else llvm.vector_of(I1, [int(x < count) for x in range(lanes)])
        )
        address = function.offset(source, memory.stored_type(read), first)
        values = memory.read(function, read, address, lanes, mask)
        address = function.offset(destination, memory.stored_type(written), first)
        memory.write(function, written, address, values, None)

    def multiply_block(self, scope: Renderer, count: Value, first_column: Value) -> None:
        function, kernel = self.function, self.kernel
        panel = panel_address(scope, kernel, kernel.right.load, first_column)
        advance = self._prefetch_step(count)
        last = last_panel_address(scope, kernel, kernel.right.load)
        ahead = Lookahead(function, *(x + self._steps * self._step_bytes for x in (panel, last)))
        with function.loop(0, count, amx.TILE_ROWS) as first_row:
            height = function.minimum(count - first_row, amx.TILE_ROWS)
            rows = self.frame.scratch + first_row * self._stride
            operands = height, rows, self._stride, self._steps, panel, self.sums
            prefetch = ahead.take(advance * (self._steps * amx.STREAMS))
            function.call(VOID, self._microkernel.name, *operands, prefetch, advance)
            self.store_sums(scope, first_row, height, first_column)

    def _prefetch_step(self, rows: Value) -> Operand:
        """The whole lines by which the tiles of so many rows together fetch the next panel."""
        if self._has_few_weights:
            return 0
        function, lines = self.function, self._step_bytes // (amx.STREAMS * CACHE_LINE)
        tiles = function.ceil_divide(rows, amx.TILE_ROWS)
        return function.ceil_divide(lines, tiles) * CACHE_LINE

    def before_storing(self, row: Renderer, first_column: Value) -> None:
        """Prefetches the next tile's residual, as a tile is multiplied too soon to hide a wait.

        Past the end of the last axis, a dense tensor goes on with its next line.
        """
        for axis in self.kernel.rows[-1:]:
            later = row.at([(axis, row.size(axis) + amx.TILE_ROWS)])
            prefetch_epilogue(later, self.kernel, first_column)
