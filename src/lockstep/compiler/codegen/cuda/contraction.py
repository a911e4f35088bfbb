"""The generic matmul and convolution: tiles staged through shared memory, for any GPU and type."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import choose_by, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.blocked_sums import (
    BLOCK_TERMS,
    BLOCK_TERMS_UNDER_A_WINDOW,
    carry,
    needs_compensation,
)
from lockstep.compiler.codegen.llvm.builder import Function, Value, Variable
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import Axes, ContractionKernel, volume
from lockstep.program.abi import VECTOR_BYTES

# The threads form a square with this side, and each holds a smaller square of sums.
_SIDE = 16
_FEW_SUMS, _MANY_SUMS = 2, 4
# A thread loads so many elements of each operand in a step.
_LOADS = 4
# So many blocks on a multiprocessor hide each other's loads.
_BLOCKS_AT_ONCE = 4
_SHORT_SUM = 64


def build_contraction(request: Request, kernel: ContractionKernel) -> list[Built]:
    """Large tiles where they fill the GPU, and else small ones."""
    large_tiles = sizes.product(_grid(kernel, _SIDE * _MANY_SUMS))
    ways = choose_by(large_tiles, [(request.target.multiprocessors, _FEW_SUMS)], _MANY_SUMS)
    return [_build(request, kernel, chosen, sums) for chosen, sums in ways]


def saturates(request: Request, kernel: ContractionKernel) -> Size:
    """1 where there are enough large tiles for the multiply-adds to set the pace, and else 0."""
    large_tiles = sizes.product(_grid(kernel, _SIDE * _MANY_SUMS))
    return exceeds(large_tiles, _BLOCKS_AT_ONCE * request.target.multiprocessors)


def has_unaligned_operands(kernel: ContractionKernel) -> bool:
    """Whether tensor cores would mostly wait for single elements of the right operand's rows.

    With a free depth, they would wait for those of the left one's too, however long the sum.
    """
    right = kernel.right.loads[0]
    if not isinstance(right, Load) or sizes.stride_along(right.at[0], kernel.column) != 1:
        return False
    pitch = sizes.stride_along(right.at[0], kernel.depth)
    is_aligned = (
        pitch is None or sizes.modulo(pitch * right.tensor.dtype.itemsize, VECTOR_BYTES) == 0
    )
    terms = volume((*kernel.taps, kernel.depth))
    return not is_aligned and (not isinstance(terms, int) or terms <= _SHORT_SUM)


def build_in_large_tiles(request: Request, kernel: ContractionKernel, chosen: Size) -> Built:
    return _build(request, kernel, chosen, _MANY_SUMS)


def _build(request: Request, kernel: ContractionKernel, chosen: Size, sums: int) -> Built:
    frame = Frame(request, _SIDE * _SIDE)
    return frame.built(_Contraction(frame, kernel, sums).emit() * chosen)


def _grid(kernel: ContractionKernel, tile: int) -> list[Size]:
    tiles = [sizes.ceil_divide(x, tile) for x in (volume(kernel.rows), kernel.column.extent)]
    return [*(axis.extent for axis in kernel.batch), *tiles]


def carry_after(
    function: Function,
    step: Value,
    depth: int,
    kernel: ContractionKernel,
    blocks: list[Variable],
    totals: list[Variable],
) -> None:
    """Moves the sums into the totals, if this step of `depth` terms has completed a block."""
    terms = volume((*kernel.taps, kernel.depth))
    length = BLOCK_TERMS_UNDER_A_WINDOW if kernel.taps else BLOCK_TERMS
    if not kernel.product.accumulator.is_float or sizes.high(terms) <= length:
        return
    is_long = needs_compensation(terms)
    with function.when((step % (length // depth)).equals(0)):
        for block, total in zip(blocks, totals, strict=True):
            carried, rest = carry(function, total.get(), block.get(), is_compensated=is_long)
            total.set(carried)
            block.set(rest)


@dataclass(frozen=True)
class _Staged:
    """The rows or columns that this thread loads, what it has loaded, and the block's tile."""

    element: Expr
    lines: list[Renderer]
    loaded: list[Variable]
    tile: Value


class _Contraction:
    """Emits a tiled matrix product that uses no tensor cores.

    Each thread holds `sums` by `sums` results. It loads a step while it multiplies the last.
    """

    def __init__(self, frame: Frame, kernel: ContractionKernel, sums: int) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._type, self._sums, self._tile = (
            llvm.type_of(kernel.product.accumulator),
            sums,
            _SIDE * sums,
        )
        self._depth = _LOADS * frame.threads // self._tile
        # Longer than the tile, so that the threads along the depth write to different banks.
        self._pitch = self._tile + sums
        self._down, self._across = self._digits(_SIDE)
        self._line, self._place = self._digits(self._depth)

    def _digits(self, base: int) -> tuple[Value, Value]:
        return self._frame.thread // base, self._frame.thread & (base - 1)

    def emit(self) -> Size:
        frame, kernel = self._frame, self._kernel
        extents = _grid(kernel, self._tile)
        with frame.pieces(sizes.product(extents)) as piece:
            *batch, row_tile, column_tile = unflatten(frame.scope, piece, extents)
            scope = frame.scope.at(zip(kernel.batch, batch, strict=True))
            row, column = (x * self._tile for x in (row_tile, column_tile))
            left = self._staged(scope, kernel.padded_left, kernel.rows, row)
            right = self._staged(scope, kernel.right.element, (kernel.column,), column)
            self._store(scope, row, column, self._multiply(scope, left, right))
        return sizes.product(extents)

    def _staged(self, scope: Renderer, element: Expr, axes: Axes, first: Value) -> _Staged:
        """Past the last row or column, it repeats."""
        function, last = self._function, scope.size(volume(axes) - 1)
        positions = [first + line for line in self._lines()]
        return _Staged(
            element=legalize(element),
            lines=[at_position(scope, axes, function.minimum(x, last)) for x in positions],
            loaded=[function.variable(llvm.constant(self._type, 0)) for _ in positions],
            tile=self._frame.shared(self._type, self._depth * self._pitch),
        )

    def _lines(self) -> list[Value]:
        return [self._line + x for x in range(0, self._tile, self._tile // _LOADS)]

    def _multiply(self, scope: Renderer, left: _Staged, right: _Staged) -> list[Value]:
        function, kernel = self._function, self._kernel
        blocks, totals = (
            [function.variable(llvm.constant(self._type, 0)) for _ in range(self._sums**2)]
            for _ in range(2)
        )
        extents = [
            *(tap.extent for tap in kernel.taps),
            sizes.ceil_divide(kernel.depth.extent, self._depth),
        ]
        steps = scope.size(sizes.product(extents))
        with function.loop(0, steps + 1) as step:
            with function.when(step < steps):
                *taps, piece = unflatten(scope, step, extents)
                for operand in (left, right):
                    self._load(operand, taps, piece * self._depth + self._place)
            with function.when(step > 0):
                self._add_products(blocks, left.tile, right.tile)
            carry_after(function, step, self._depth, kernel, blocks, totals)
            self._frame.barrier()
            for operand in (left, right):
                for line, loaded in zip(self._lines(), operand.loaded, strict=True):
                    place = self._place * self._pitch + line
                    function.store(loaded.get(), operand.tile, place)
            self._frame.barrier()
        return [x.get() + y.get() for x, y in zip(totals, blocks, strict=True)]

    def _load(self, operand: _Staged, taps: list[Value], depth: Value) -> None:
        function, kernel = self._function, self._kernel
        for loaded in operand.loaded:
            loaded.set(llvm.constant(self._type, 0))
        with function.when(depth < operand.lines[0].size(kernel.depth.extent)):
            indices = [*zip(kernel.taps, taps, strict=True), (kernel.depth, depth)]
            for line, loaded in zip(operand.lines, operand.loaded, strict=True):
                loaded.set(line.at(indices).value(operand.element))

    def _add_products(self, totals: list[Variable], left_tile: Value, right_tile: Value) -> None:
        for place in range(self._depth):
            left = self._read(left_tile, place, self._down)
            right = self._read(right_tile, place, self._across)
            for number, total in enumerate(totals):
                row, column = divmod(number, self._sums)
                total.set(self._function.multiply_add(left[row], right[column], total.get()))

    def _read(self, tile: Value, place: int, square: Value) -> list[Value]:
        function = self._function
        start = square * self._sums + place * self._pitch
        aligned = min(self._sums, 8 * VECTOR_BYTES // self._type.bits)
        vector = function.load(self._type.times(self._sums), tile, start, aligned=aligned)
        return function.scalars(vector)

    def _store(
        self, scope: Renderer, first_row: Value, first_column: Value, sums: list[Value]
    ) -> None:
        """A loop rather than a copy of the epilogue for each sum."""
        function, kernel = self._function, self._kernel
        with function.loop(0, self._sums) as down:
            row = first_row + down + self._down * self._sums
            line = [self._pick(sums[i :: self._sums], down) for i in range(self._sums)]
            with function.when(row < scope.size(volume(kernel.rows))):
                pixel = at_position(scope, kernel.rows, row)
                with function.loop(0, self._sums) as across:
                    column = first_column + across + self._across * self._sums
                    with function.when(column < scope.size(kernel.column.extent)):
                        element = pixel.at([(kernel.column, column)]).given(
                            self._pick(line, across), kernel.product.accumulator
                        )
                        element.store(kernel.target, element.value(kernel.value))

    def _pick(self, values: list[Value], number: Value) -> Value:
        """By selects, since an indexed array would leave the registers."""

        def choose(other: Value, candidate: int) -> Value:
            return self._function.select(number.equals(candidate), values[candidate], other)

        return functools.reduce(choose, range(1, len(values)), values[0])
