"""A few float16 rows times block-quantized weights, which go from registers to tensor cores.

The weights are the left operand of `mma.m16n8k8`: 16 columns of the result, for up to 8 rows. A sum
may take its terms in any order, so each thread loads 16 bytes of two columns as they lie, and the
activations that belong to them. The warps of a block share the depth.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.matvec.pairs import paired_levels, paired_positions
from lockstep.compiler.codegen.cuda.mma import mma
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import FLOAT, HALF, I32, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.cuda.matvec import (
    MMA_ROWS,
    MMA_THREADS_IN_A_COLUMN,
    run_of,
    suits_mma,
)
from lockstep.compiler.schedule.kernels import MatVecKernel, estimate, volume
from lockstep.program.abi import VECTOR_BYTES

_COLUMNS = 16
_HALVES_IN_A_VECTOR = VECTOR_BYTES // 2
# A block has a thread for each result of its tile, at least.
_WARPS = (16, 8, 4)
# With more warps on a multiprocessor, the next kernel could not start and fetch its weights.
_RESIDENT_WARPS = 16
# The loads of each column that a thread has in flight, and the registers that they need.
_LOADS, _REGISTERS = 4, 128


def fits(request: Request, kernel: MatVecKernel) -> bool:
    if not suits_mma(kernel, kernel.streamed, request.target):
        return False
    left = kernel.left.load
    is_aligned = sizes.modulo(left.at[0] - kernel.depth, _HALVES_IN_A_VECTOR) == 0
    return is_aligned and left.tensor in request.aligned_buffers and left.guard is ex.TRUE


def build(request: Request, kernel: MatVecKernel, chosen: Size) -> Built:
    format = kernel.streamed.format
    steps = sizes.high(kernel.depth.extent) // (MMA_THREADS_IN_A_COLUMN * run_of(format))
    tiles = estimate(sizes.ceil_divide(kernel.column.extent, _COLUMNS))
    most = min(_RESIDENT_WARPS * request.target.multiprocessors // tiles, steps)
    warps = next((count for count in _WARPS if count <= most), _WARPS[-1])
    loads = _LOADS
    while loads > 1 and (steps % loads or steps < loads * warps):
        loads //= 2
    frame = Frame(request, warps * WARP)
    frame.function.allow_registers(_REGISTERS)
    return frame.built(_Product(frame, kernel, loads).emit() * chosen)


@dataclass(frozen=True)
class _Run:
    """What a thread has loaded of one column."""

    words: Value
    scale: Value
    zero_point: Value | None


class _Product:
    """Thread `4 * group + member` has the columns `group` and `group + 8`, and row `group`."""

    def __init__(self, frame: Frame, kernel: MatVecKernel, loads: int) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        assert isinstance(kernel.streamed.format, BlockFormat)
        self._format = kernel.streamed.format
        self._loads, self._run = loads, run_of(self._format)
        self._warps, self._warp = frame.threads // WARP, frame.thread // WARP
        self._group = (frame.thread & WARP - 1) // MMA_THREADS_IN_A_COLUMN
        self._member = frame.thread & MMA_THREADS_IN_A_COLUMN - 1
        self._partial_sums = frame.shared(FLOAT, self._warps * MMA_ROWS * _COLUMNS)

    def emit(self) -> Size:
        frame, kernel = self._frame, self._kernel
        down = Index("down", sizes.ceil_divide(volume(kernel.rows), MMA_ROWS))
        across = Index("across", sizes.ceil_divide(kernel.column.extent, _COLUMNS))
        pieces = volume((*kernel.batch, down, across))
        with frame.pieces(pieces) as piece:
            scope = at_position(frame.scope, (*kernel.batch, down, across), piece)
            self._emit_tile(scope, scope.size(down) * MMA_ROWS, scope.size(across) * _COLUMNS)
        return pieces

    def _emit_tile(self, matrix: Renderer, first_row: Value, first_column: Value) -> None:
        """Rows and columns past the end repeat the last one."""
        frame, function, kernel = self._frame, self._function, self._kernel
        rows, columns = (frame.scope.size(volume(x)) for x in (kernel.rows, (kernel.column,)))

        def scope_at(row: Value, column: Value) -> Renderer:
            scope = at_position(matrix, kernel.rows, function.minimum(row, rows - 1))
            return scope.at([(kernel.column, function.minimum(column, columns - 1))])

        down, across = frame.thread // _COLUMNS, frame.thread & _COLUMNS - 1
        row, column = first_row + down, first_column + across
        result = scope_at(row, column)
        result.hoist(kernel.value)
        own = [first_column + self._group + half for half in (0, _COLUMNS // 2)]
        self._share(self._sums([scope_at(first_row + self._group, x) for x in own]))
        with function.when((down < MMA_ROWS) & (row < rows) & (column < columns)):
            places = [frame.thread + warp * MMA_ROWS * _COLUMNS for warp in range(self._warps)]
            parts = [function.load(FLOAT, self._partial_sums, place) for place in places]
            total = functools.reduce(Value.__add__, parts)
            result = result.given(total, kernel.product.accumulator)
            result.store(kernel.target, result.value(kernel.value))
        frame.barrier()

    def _share(self, sums: Sequence[Value]) -> None:
        """A thread has two rows of each of its columns. Memory has `[warp][row][column]`."""
        first = (self._warp * MMA_ROWS + self._member * 2) * _COLUMNS + self._group
        for number, total in enumerate(sums):
            place = first + (number % 2 * _COLUMNS + number // 2 * (_COLUMNS // 2))
            self._function.store(total, self._partial_sums, place)
        self._frame.barrier()

    def _sums(self, columns: Sequence[Renderer]) -> list[Value]:
        """Tensor cores round towards zero, so each step's sums are added up outside them."""
        function, depth, zero = (
            self._function,
            self._kernel.depth,
            self._function.constant(FLOAT, 0),
        )
        totals, stride = (
            [function.variable(zero) for _ in range(4)],
            self._run * MMA_THREADS_IN_A_COLUMN,
        )
        span, stop = stride * self._loads, self._frame.scope.size(depth.extent)
        with function.loop(self._warp * span, stop, self._warps * span) as start:
            firsts = [start + self._member * self._run + x for x in range(0, span, stride)]
            steps = [[column.at([(depth, first)]) for column in columns] for first in firsts]
            weights = [[self._load_run(scope) for scope in step] for step in steps]
            activations = [self._load_activations(step[0]) for step in steps]
            for (upper, lower), left in zip(weights, activations, strict=True):
                sums = [zero] * len(totals)
                for operands in zip(
                    self._pairs(upper), self._pairs(lower), self._in_order(left), strict=True
                ):
                    sums = mma(function, operands, sums)
                for total, part in zip(totals, sums, strict=True):
                    total.set(total.get() + part)
        return [total.get() for total in totals]

    def _load_activations(self, scope: Renderer) -> Value:
        address = scope.address(self._kernel.left.load)
        return self._function.load(HALF.times(self._run), address, aligned=_HALVES_IN_A_VECTOR)

    def _load_run(self, scope: Renderer) -> _Run:
        function, format = self._function, self._format
        words, scale, zero_point, _ = (
            None if x is None else scope.address(x)
            for x in format.named(self._kernel.streamed.planes)
        )
        assert words is not None and scale is not None
        count = self._run // format.codes_in_a_word
        return _Run(
            words=function.load(I32.times(count), words, aligned=count),
            scale=function.load(HALF, scale),
            zero_point=None if zero_point is None else function.load(HALF, zero_point),
        )

    def _in_order(self, halves: Value) -> Iterator[Value]:
        for pair in paired_positions(self._format, self._run):
            yield self._function.shuffle(halves, halves, pair)

    def _pairs(self, run: _Run) -> Iterator[Value]:
        """The weights, rounded as the unpacked ones are."""
        scale = self._function.splat(run.scale, 2)
        for levels in paired_levels(self._frame, self._format, run.words, run.zero_point):
            yield levels * scale
