"""The register-tiled inner loop of every matmul, convolution and attention on the CPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.cpu.dot_products import DotProduct
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.blocked_sums import (
    BLOCK_TERMS,
    BLOCK_TERMS_UNDER_A_WINDOW,
    carry,
)
from lockstep.compiler.codegen.llvm.builder import (
    I32,
    I64,
    POINTER,
    Function,
    Operand,
    Value,
    Variable,
)
from lockstep.compiler.schedule.cpu.tiles import lanes_of, tile_rows
from lockstep.dtypes import DType

_UNROLL, _SHORT_UNROLL = 2, 4
# Heights at which the last, partial tile of a panel runs. Its spare rows repeat the last real one.
_SHORT_TILES = (1, 2, 4)


@dataclass(frozen=True)
class Microkernel:
    """Multiplies up to `rows` rows with a panel of `vectors` vectors of columns.

    Each row comes as one pointer for each tap, to `depth` elements that are `left_stride` apart.
    A group of narrow operands counts as one element. One that `skips_padding` passes over a tap at
    which all rows point to the padding.
    """

    product: DotProduct
    vectors: int
    left_stride: int = 1
    is_compensated: bool = False
    skips_padding: bool = False

    @property
    def dtype(self) -> DType:
        return self.product.row.accumulator

    @property
    def lanes(self) -> int:
        return lanes_of(self.product.target, self.dtype)

    @property
    def rows(self) -> int:
        return tile_rows(self.product.target, self.vectors, self.product.emitter.temporaries)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """The bytes of a panel's weights for one element of the depth."""
        return self.width * self.product.group * self.product.right.itemsize

    def prefetch_step(self, function: Function, rows: Value) -> Value:
        """The step at which the tiles of so many rows together fetch the whole next panel."""
        tiles = function.maximum(function.ceil_divide(rows, self.rows), 1)
        share = function.ceil_divide(self.step_bytes, tiles)
        return function.minimum(share, CACHE_LINE)

    def add_step(
        self,
        function: Function,
        rows: Sequence[Value],
        position: Value,
        panel: Variable,
        sums: Sequence[Sequence[Variable]],
    ) -> None:
        """Adds the products of one element of the depth to a tile, and moves on in the panel."""
        product, lanes, start = self.product, self.lanes, panel.get()
        weights = [product.load_weights(function, start, x, lanes) for x in range(self.vectors)]
        panel.set(start + self.step_bytes)
        offset = position * self.left_stride
        for row, totals in zip(rows, sums, strict=True):
            element = function.splat(function.load(product.lane, row, offset), lanes)
            for weight, total in zip(weights, totals, strict=True):
                total.set(product.emitter.add(function, element, weight, total.get()))

    def add_lists(
        self,
        function: Function,
        rows_at: Callable[[Value], Sequence[Value]],
        panel: Variable,
        sums: Sequence[Sequence[Variable]],
    ) -> None:
        """At a panel's end, adds the steps that `with_lists` has put there. A tap has `rows_at`."""

        def next_number() -> Value:
            number = function.convert("zext", function.load(I32, panel.get()), I64)
            panel.set(function.offset(panel.get(), I32, 1))
            return number

        for vector in range(self.vectors if self.product.row.has_lists else 0):
            with function.loop(0, next_number()):
                rows, column = rows_at(next_number()), [[totals[vector]] for totals in sums]
                replace(self, vectors=1).add_step(function, rows, next_number(), panel, column)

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
        padding: Value | None = None,
    ) -> None:
        """Emits a call: `pointers[taps][rows]`, `panel[taps][depth][width]`, `sums[rows][width]`.

        `prefetch` is an address, and the bytes by which it advances with each step of the depth.
        """
        arguments = height, pointers, taps, depth, panel, sums, *(prefetch or (panel, 0))
        skipped = [padding] if self.skips_padding and padding is not None else []
        function.call(llvm.VOID, source_of(self).name, *arguments, *skipped)


@functools.cache
def source_of(kernel: Microkernel) -> Source:
    module = llvm.Module()
    parameters = [I64, POINTER, I64, I64, POINTER, POINTER, POINTER, I64]
    parameters += [POINTER] * kernel.skips_padding
    function = module.function(PLACEHOLDER, llvm.VOID, parameters)
    for rows in (height for height in _SHORT_TILES if height < kernel.rows):
        with function.when(function.arguments[0] <= rows):
            _Tile(function, kernel, rows).emit()
            function.finish()
    _Tile(function, kernel, kernel.rows).emit()
    return named_source("host", "microkernel", str(module))


class _Tile:
    """A register tile. It holds one block's sums, and the output those of earlier blocks."""

    def __init__(self, function: Function, kernel: Microkernel, rows: int) -> None:
        self._function, self._kernel = function, kernel
        self._zero = function.constant(llvm.type_of(kernel.dtype).times(kernel.lanes), 0)
        self._sums = [
            [function.variable(self._zero) for _ in range(kernel.vectors)] for _ in range(rows)
        ]
        _, self._pointers, self._taps, self._depth, panel, self._output, ahead, self._advance = (
            function.arguments[:8]
        )
        self._panel, self._ahead = function.variable(panel), function.variable(ahead)
        self._unroll = _SHORT_UNROLL if rows < kernel.rows else _UNROLL
        # Memory serves several streams faster than one, so each unrolled step follows its own.
        self._stream = self._taps * (self._depth // self._unroll) * self._advance
        self._terms_in_registers = function.variable(0)
        self._has_carried = function.variable(llvm.constant(llvm.I1, 0))

    def emit(self) -> None:
        function, kernel = self._function, self._kernel
        with function.loop(0, self._taps) as tap:
            rows = self._rows_at(tap)
            if kernel.dtype.is_float:
                self._add_in_blocks(rows)
            else:
                self._add_products(rows, 0, self._depth)
        kernel.add_lists(function, self._rows_at, self._panel, self._sums)
        with function.when(self._has_carried.get()):
            for place, total in self._places():
                total.set(function.load(self._zero.type, self._output, place) + total.get())
        for place, total in self._places():
            function.store(total.get(), self._output, place)

    def _rows_at(self, tap: Value) -> list[Value]:
        table = self._function.offset(self._pointers, POINTER, tap * self._kernel.rows)
        return [self._function.load(POINTER, table, row) for row in range(len(self._sums))]

    def _places(self) -> Iterator[tuple[int, Variable]]:
        """Each register, with its position in the output."""
        for number, total in enumerate(itertools.chain(*self._sums)):
            yield number * self._kernel.lanes, total

    def _add_in_blocks(self, rows: Sequence[Value]) -> None:
        function, held = self._function, self._terms_in_registers
        block = function.select(self._taps > 1, BLOCK_TERMS_UNDER_A_WINDOW, BLOCK_TERMS)
        with function.loop(0, self._depth, block) as start:
            length = function.minimum(self._depth - start, block)
            with function.when(held.get() + length > block):
                self._carry()
                held.set(llvm.constant(I64, 0))
            held.set(held.get() + length)
            if self._kernel.skips_padding:
                length = self._unless_padding(rows, length)
            self._add_products(rows, start, start + length)

    def _unless_padding(self, rows: Sequence[Value], length: Value) -> Value:
        """The steps to take. Those left out still count in a block, so that no sum changes."""
        function, padding = self._function, self._function.arguments[-1]
        is_padding = functools.reduce(Value.__and__, [row.equals(padding) for row in rows])
        skipped = function.select(is_padding, length, 0)
        self._panel.set(self._panel.get() + skipped * self._kernel.step_bytes)
        return length - skipped

    def _carry(self) -> None:
        function, is_compensated = self._function, self._kernel.is_compensated
        with function.when(~self._has_carried.get()):
            for place, _ in self._places():
                function.store(self._zero, self._output, place)
            self._has_carried.set(llvm.constant(llvm.I1, 1))
        for place, block in self._places():
            earlier = function.load(self._zero.type, self._output, place)
            total, rest = carry(function, earlier, block.get(), is_compensated=is_compensated)
            function.store(total, self._output, place)
            block.set(rest)

    def _add_products(self, rows: Sequence[Value], start: Operand, stop: Value) -> None:
        function, unrolled = self._function, stop & -self._unroll
        with function.loop(start, unrolled, self._unroll) as first:
            for step in range(self._unroll):
                self._kernel.add_step(function, rows, first + step, self._panel, self._sums)
                function.prefetch(self._ahead.get() + self._stream * step)
            self._ahead.set(self._ahead.get() + self._advance)
        with function.loop(unrolled, stop) as last:
            self._kernel.add_step(function, rows, last, self._panel, self._sums)
