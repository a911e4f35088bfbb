"""The register-tiled inner loop of every matmul, convolution and attention on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.cpu.dot_products import DotProduct
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import (
    I64,
    POINTER,
    Function,
    Operand,
    Value,
    Variable,
)
from lockstep.compiler.schedule.tiles import lanes_of, tile_rows
from lockstep.dtypes import DType

_UNROLL, _SHORT_UNROLL = 2, 4
# Heights at which the last, partial tile of a panel runs. Its spare rows repeat the last real one.
_SHORT_TILES = (1, 2, 4)


@dataclass(frozen=True)
class Microkernel:
    """Multiplies up to `rows` rows with a panel of `vectors` vectors of columns.

    Each row comes as one pointer for each tap, to `depth` elements that are `left_stride` apart.
    A group of narrow operands counts as one element.
    """

    product: DotProduct
    vectors: int
    left_stride: int = 1

    @property
    def dtype(self) -> DType:
        return self.product.sums

    @property
    def lanes(self) -> int:
        return lanes_of(self.product.target, self.dtype)

    @property
    def rows(self) -> int:
        return tile_rows(self.product.target, self.vectors)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """Of the weights for one element of the depth."""
        return self.width * self.product.group * self.product.right.itemsize

    def prefetch_step(self, function: Function, rows: Value) -> Value:
        """The step at which the tiles of so many rows together fetch the whole next panel."""
        tiles = function.maximum(function.ceil_divide(rows, self.rows), 1)
        share = function.ceil_divide(self.step_bytes, tiles)
        return function.minimum(share, CACHE_LINE)

    def call(
        self,
        function: Function,
        height: Operand,
        pointers: Value,
        taps: Operand,
        depth: Operand,
        panel: Value,
        sums: Value,
        prefetch: tuple[Value, Operand] | None = None,
    ) -> None:
        """`pointers` is `[taps][rows]`, `panel` is `[taps][depth][width]`, `sums` `[rows][width]`.

        `prefetch` is an address, and the bytes by which it advances with each step of the depth.
        """
        arguments = height, pointers, taps, depth, panel, sums, *(prefetch or (panel, 0))
        function.call(llvm.VOID, source_of(self).name, *arguments)


@functools.cache
def source_of(kernel: Microkernel) -> Source:
    module = llvm.Module()
    parameters = [I64, POINTER, I64, I64, POINTER, POINTER, POINTER, I64]
    function = module.function(PLACEHOLDER, llvm.VOID, parameters)
    for rows in (height for height in _SHORT_TILES if height < kernel.rows):
        with function.when(function.compare("sle", function.arguments[0], rows)):
            _Tile(function, kernel, rows).emit()
            function.finish()
    _Tile(function, kernel, kernel.rows).emit()
    return named_source("host", "microkernel", str(module))


class _Tile:
    def __init__(self, function: Function, kernel: Microkernel, rows: int) -> None:
        self._function, self._kernel = function, kernel
        self._vector = llvm.type_of(kernel.dtype).times(kernel.lanes)
        zero = llvm.constant(self._vector, 0)
        self._sums = [[function.variable(zero) for _ in range(kernel.vectors)] for _ in range(rows)]

    def emit(self) -> None:
        function, kernel = self._function, self._kernel
        _, pointers, taps, depth, first_panel, output, first_prefetch, advance = function.arguments
        panel, prefetch = function.variable(first_panel), function.variable(first_prefetch)
        unroll = _SHORT_UNROLL if len(self._sums) < kernel.rows else _UNROLL
        unrolled = function.binary("and", depth, -unroll)
        # Memory serves several streams faster than one, so each step follows its own.
        stream = function.mul(function.mul(taps, function.divide(depth, unroll)), advance)
        with function.loop(0, taps) as tap:
            table = function.offset(pointers, POINTER, function.mul(tap, kernel.rows))
            rows = [function.load(POINTER, table, row) for row in range(len(self._sums))]
            with function.loop(0, unrolled, unroll) as first:
                for step in range(unroll):
                    self._step(rows, function.add(first, step), panel)
                    ahead = function.mul(stream, step)
                    function.prefetch(function.offset(prefetch.get(), llvm.I8, ahead))
                prefetch.set(function.offset(prefetch.get(), llvm.I8, advance))
            with function.loop(unrolled, depth) as last:
                self._step(rows, last, panel)
        for row, sums in enumerate(self._sums):
            for column, total in enumerate(sums):
                function.store(total.get(), output, row * kernel.width + column * kernel.lanes)

    def _step(self, rows: Sequence[Value], position: Value, panel: Variable) -> None:
        function, kernel, start = self._function, self._kernel, panel.get()
        product, lanes = kernel.product, kernel.lanes
        weights = [product.load_weights(function, start, x, lanes) for x in range(kernel.vectors)]
        panel.set(function.offset(start, llvm.I8, kernel.step_bytes))
        offset = function.mul(position, kernel.left_stride)
        for row, sums in zip(rows, self._sums, strict=True):
            element = function.splat(function.load(product.lane, row, offset), lanes)
            for weight, total in zip(weights, sums, strict=True):
                total.set(product.add_to(function, element, weight, total.get()))
