"""A matrix-vector product in float32 multiply-adds, for any format and any card.

A thread block takes a few columns. Its threads lie along the depth, and each loads
16 bytes of every column at a time, so that the activations in its registers serve all columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, Value
from lockstep.compiler.codegen.llvm.codes import Decoder
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.cuda.matvec import run_of
from lockstep.compiler.schedule.kernels import MatVecKernel, volume
from lockstep.program.abi import VECTOR_BYTES

_COLUMNS = 4
_MOST_THREADS, _REGISTERS = 256, 64
# With more threads on a multiprocessor, the next kernel could not start and fetch its weights.
_RESIDENT_THREADS = 512
# Larger weights do not wait in the cache, and need all threads to keep the memory busy.
_FETCHED_BYTES = 16 << 20


def build(request: Request, kernel: MatVecKernel, chosen: Size) -> Built:
    run = run_of(kernel.streamed.format)
    runs = sizes.high(kernel.depth.extent) // run
    steps = math.ceil(runs / _MOST_THREADS)
    frame = Frame(request, math.ceil(runs / steps / WARP) * WARP)
    frame.function.allow_registers(_REGISTERS)
    blocks = _MatVec(frame, kernel, run).emit()
    if sizes.high(kernel.column.extent) * runs * VECTOR_BYTES <= _FETCHED_BYTES:
        resident = _RESIDENT_THREADS // frame.threads * request.target.multiprocessors
        blocks = sizes.minimum(blocks, resident)
    return frame.built(sizes.if_nonempty(blocks, volume(kernel.rows)) * chosen)


class _MatVec:
    """A thread takes a `run` of the depth in each step."""

    def __init__(self, frame: Frame, kernel: MatVecKernel, run: int) -> None:
        self._frame, self._function, self._kernel, self._run = frame, frame.function, kernel, run
        self._warps = frame.threads // WARP
        self._partial_sums = frame.shared(FLOAT, _COLUMNS * self._warps)
        format = kernel.streamed.format
        if isinstance(format, BlockFormat) and format.codebook is not None:
            self._codebook = frame.shared(FLOAT, len(format.codebook))
            with self._function.when(frame.thread.equals(0)):
                for code, level in enumerate(format.codebook):
                    self._function.store(
                        self._function.constant(FLOAT, level), self._codebook, code
                    )
            frame.barrier()

    def emit(self) -> Size:
        """Rows after the first find the weights in the cache."""
        frame, kernel = self._frame, self._kernel
        pieces = sizes.ceil_divide(kernel.column.extent, _COLUMNS)
        with frame.pieces(pieces) as piece, loop_nest(frame.scope, kernel.rows) as row:
            self._emit_row(row, piece * _COLUMNS)
        return pieces

    def _emit_row(self, row: Renderer, first: Value) -> None:
        frame, function, kernel = self._frame, self._function, self._kernel
        width = row.size(kernel.column.extent)

        def column(position: Value) -> Renderer:
            """Those past the end repeat the last one."""
            is_whole = sizes.modulo(kernel.column.extent, _COLUMNS) == 0
            position = position if is_whole else function.minimum(position, width - 1)
            return row.at([(kernel.column, position)])

        result = column(first + (frame.thread & _COLUMNS - 1))
        result.hoist(kernel.value)
        self._share(self._sums(row, [column(first + number) for number in range(_COLUMNS)]))
        with function.when((frame.thread < _COLUMNS) & (first + frame.thread < width)):
            result = result.given(self._total(), kernel.product.accumulator)
            result.store(kernel.target, result.value(kernel.value))
        frame.barrier()

    def _sums(self, row: Renderer, columns: Sequence[Renderer]) -> list[Value]:
        """This thread's share of each column's sum."""
        frame, function, kernel = self._frame, self._function, self._kernel
        sums = [function.variable(function.constant(FLOAT, 0)) for _ in columns]
        start, stop = frame.thread * self._run, row.size(kernel.depth.extent)
        with function.loop(start, stop, frame.threads * self._run) as first:
            lanes = Lanes(kernel.depth, first, self._run)
            left = self._scalars(row.across(lanes).vector(legalize(kernel.left.element)))
            for column, total in zip(columns, sums, strict=True):
                total.set(total.get() + self._sum_of_run(column, lanes, left))
        return [total.get() for total in sums]

    def _sum_of_run(self, column: Renderer, lanes: Lanes, left: Sequence[Value]) -> Value:
        function, streamed = self._function, self._kernel.streamed
        if not isinstance(format := streamed.format, BlockFormat):
            right = column.across(lanes).vector(legalize(streamed.element))
            return self._dot(left, self._scalars(right))
        scope = column.at([(lanes.index, lanes.first)])
        loads, count = format.named(streamed.planes), self._run // format.codes_in_a_word
        words = function.load(I32.times(count), scope.address(loads.words), aligned=count)
        zero_point = None if loads.zero_points is None else scope.value(loads.zero_points)
        decoder = Decoder(function, format, zero_point, self._look_up, self._frame.in_a_register)
        levels = [level for word in self._scalars(words) for level in decoder.levels(word)]
        scale = scope.value(loads.scales)
        if loads.offsets is None:
            return self._dot(left, levels) * scale
        offset = scope.value(loads.offsets)
        return self._dot(left, [function.multiply_add(x, scale, offset) for x in levels])

    def _look_up(self, code: Value) -> Value:
        return self._function.load(FLOAT, self._codebook, code & 15)

    def _scalars(self, vector: Value) -> list[Value]:
        return [self._function.lane(vector, lane) for lane in range(vector.type.lanes)]

    def _dot(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        total = left[0] * right[0]
        for one, other in zip(left[1:], right[1:], strict=True):
            total = self._function.multiply_add(one, other, total)
        return total

    def _share(self, sums: list[Value]) -> None:
        """Puts each warp's sums into shared memory.

        In the first exchanges a thread hands over half of its columns, until it has one left.
        """
        frame, function = self._frame, self._function
        for distance in (1, 2, 4, 8, 16):
            if len(sums) == 1:
                sums = [sums[0] + frame.exchange(sums[0], distance)]
                continue
            keeps_odd = (frame.thread & distance).differs_from(0)
            sums = [
                function.select(keeps_odd, odd, even)
                + frame.exchange(function.select(keeps_odd, even, odd), distance)
                for even, odd in zip(sums[::2], sums[1::2], strict=True)
            ]
        lane = frame.thread & WARP - 1
        with function.when(lane < _COLUMNS):
            function.store(sums[0], self._partial_sums, frame.thread // WARP * _COLUMNS + lane)
        frame.barrier()

    def _total(self) -> Value:
        places = [self._frame.thread + warp * _COLUMNS for warp in range(self._warps)]
        parts = [self._function.load(FLOAT, self._partial_sums, place) for place in places]
        return functools.reduce(Value.__add__, parts)
