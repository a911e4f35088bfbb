"""Matmul with block-quantized weights, which stay packed in memory."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.block_microkernels import (
    SCALE_AT,
    SUM_AT,
    TRAILER_BYTES,
    Panel,
    activation_order,
    multiplier,
    unpacker,
)
from lockstep.compiler.codegen.cpu.blocks import BlockedContraction, panel_address
from lockstep.compiler.codegen.cpu.contraction import microkernel_for
from lockstep.compiler.codegen.cpu.epilogues import prefetch_epilogue
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.microkernel import source_of
from lockstep.compiler.codegen.llvm.builder import FLOAT, I8, I32, POINTER, VOID, Function, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import LARGEST_ACTIVATION_CODE
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.cpu.block_products import INTEGER_PRODUCTS
from lockstep.compiler.schedule.kernels import ContractionKernel
from lockstep.program.abi import ALIGNMENT

# Quantized rows of up to so many bytes stay in a core's own cache while the weights stream past.
_CACHED_ROW_BYTES = 256 << 10
# Floats pay for unpacking each panel once for a block of rows, which therefore is long.
_LONGEST_BLOCK = 264
_POINTER_BYTES = 8


def build_block_matmul(frame: Frame, kernel: ContractionKernel) -> Built:
    format = kernel.right.format
    assert isinstance(format, BlockFormat)
    panel = Panel(format, frame.target, kernel.panel // frame.lanes)
    if kernel.product in INTEGER_PRODUCTS:
        return _OfIntegers(frame, kernel, panel).build()
    return _OfFloats(frame, kernel, panel).build()


class _BlockMatMul(BlockedContraction):
    """A matmul with packed blocks. Scratch has a pointer for each row, then `own_bytes`."""

    def __init__(
        self,
        frame: Frame,
        kernel: ContractionKernel,
        panel: Panel,
        tile_rows: int,
        longest: Size,
        own_bytes: Size,
    ) -> None:
        super().__init__(frame, kernel, tile_rows, longest, row_bytes=_POINTER_BYTES)
        self._panel, self._multiplier = panel, multiplier(panel, kernel.product)
        self._length = kernel.depth.extent // panel.format.block
        own_at = sizes.round_up(self._scratch_bytes, ALIGNMENT)
        self._own, self._scratch_bytes = (
            frame.scratch + frame.scope.size(own_at),
            own_at + own_bytes,
        )

    def multiply_block(self, scope: Renderer, count: Value, first_column: Value) -> None:
        function, kernel = self.function, self.kernel
        planes = [panel_address(scope, kernel, x, first_column) for x in kernel.right.loads]
        self._prepare_panel(count, planes)
        with function.loop(0, count, self._tile_rows) as first_row:
            height = function.minimum(count - first_row, self._tile_rows)
            with function.loop(first_row, first_row + height) as row:
                prefetch_epilogue(self.row(scope, row), kernel, first_column)
            pointers = function.offset(self.frame.scratch, POINTER, first_row)
            self._multiply_tile(count, height, pointers, planes)
            self.store_sums(scope, first_row, height, first_column)

    def _prepare_panel(self, count: Value, planes: list[Value]) -> None:
        """Before the tiles of `count` rows are multiplied with it."""

    def _multiply_tile(
        self, count: Value, height: Value, pointers: Value, planes: list[Value]
    ) -> None:
        blocks = self.frame.scope.size(self._length)
        self.function.call(
            VOID, self._multiplier.name, height, pointers, blocks, self.sums, *planes
        )


class _OfFloats(_BlockMatMul):
    """For float rows. One tile decodes in registers; for more, panels are unpacked to scratch."""

    def __init__(self, frame: Frame, kernel: ContractionKernel, panel: Panel) -> None:
        self._micro = micro = microkernel_for(kernel, panel.target)
        panel_bytes = kernel.depth.extent * micro.step_bytes
        longest = sizes.round_up(_LONGEST_BLOCK, micro.rows)
        super().__init__(frame, kernel, panel, micro.rows, longest, panel_bytes)

    def build(self) -> Built:
        self.emit_tasks()
        cycles_in_a_row = self.kernel.depth.extent * self._panel.vectors // 2
        helpers = self._multiplier, unpacker(self._panel), source_of(self._micro)
        return self.built(cycles_in_a_row, *helpers)

    def prepare_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        """The last tile repeats its last row."""
        function, table, number = self.function, self.frame.scratch, self.function.variable(0)
        with self.each_row(scope, start, stop) as row:
            function.store(row.address(self.kernel.left.load), table, number.get())
            number.set(number.get() + 1)
        whole = function.ceil_divide(number.get(), self._tile_rows) * self._tile_rows
        with function.loop(number.get(), whole) as spare:
            function.store(function.load(POINTER, table, spare - 1), table, spare)

    def _prepare_panel(self, count: Value, planes: list[Value]) -> None:
        with self.function.when(count > self._tile_rows):
            blocks = self.frame.scope.size(self._length)
            self.function.call(VOID, unpacker(self._panel).name, blocks, self._own, *planes)

    def _multiply_tile(
        self, count: Value, height: Value, pointers: Value, planes: list[Value]
    ) -> None:
        function, depth = self.function, self.frame.scope.size(self.kernel.depth.extent)
        with function.when(count <= self._tile_rows):
            super()._multiply_tile(count, height, pointers, planes)
        with function.when(count > self._tile_rows):
            self._micro.call(function, height, pointers, 1, depth, self._own, self.sums)


class _OfIntegers(_BlockMatMul):
    """For int8 products. Each thread quantizes the rows that it multiplies."""

    def __init__(self, frame: Frame, kernel: ContractionKernel, panel: Panel) -> None:
        block, height = panel.format.block, panel.tile_rows
        self._row_bytes = sizes.high(kernel.depth.extent) // block * (block + TRAILER_BYTES)
        longest = (
            max(min(_CACHED_ROW_BYTES // self._row_bytes, _LONGEST_BLOCK) // height, 1) * height
        )
        super().__init__(frame, kernel, panel, height, longest, longest * self._row_bytes)

    def build(self) -> Built:
        self.emit_tasks()
        return self.built(self.kernel.depth.extent * self._panel.vectors // 6, self._multiplier)

    def prepare_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        function, format, number = self.function, self._panel.format, self.function.variable(0)
        with self.each_row(scope, start, stop) as row:
            source = row.address(self.kernel.left.load)
            records = self._own + number.get() * self._row_bytes
            function.store(records, self.frame.scratch, number.get())
            with function.loop(0, scope.size(self._length)) as block:
                values = function.load(FLOAT.times(format.block), source, block * format.block)
                _quantize(
                    function, values, records + block * (format.block + TRAILER_BYTES), format
                )
            number.set(number.get() + 1)


def _quantize(function: Function, values: Value, record: Value, format: BlockFormat) -> None:
    """As `with_quantized_blocks` does. In the bits of magnitudes, a NaN is the largest."""
    magnitudes = function.convert("bitcast", abs(values), I32)
    largest = function.convert(
        "bitcast", function.reduce_lanes(magnitudes, function.maximum), FLOAT
    )
    fractions = values / function.splat(largest, format.block)
    fractions = function.select(fractions.equals(fractions), fractions, 0)
    rounded = function.intrinsic("rint", fractions * LARGEST_ACTIVATION_CODE)
    codes = function.convert("fptosi", rounded, I32)
    narrow, trailer = function.convert("trunc", codes, I8), record + format.block
    function.store(function.shuffle(narrow, narrow, activation_order(format)), record)
    function.store(largest / LARGEST_ACTIVATION_CODE, trailer + SCALE_AT)
    factor = 1 if format.zero_point is None else format.zero_point
    function.store(function.reduce_lanes(codes, Value.__add__) * -factor, trailer + SUM_AT)
