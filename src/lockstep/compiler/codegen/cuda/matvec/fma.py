"""A matrix-vector product in float32 multiply-adds, for any format and any card.

A thread block takes a few columns of one row. Its threads lie along the depth, and each loads 16
bytes of every column at a time, so that the activations in its registers serve all columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, Value
from lockstep.compiler.codegen.llvm.codes import Decoder
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.block_formats import BlockFormat, Planes
from lockstep.compiler.schedule.cuda.matvec import run_of
from lockstep.compiler.schedule.kernels import MatVecKernel, volume


@dataclass(frozen=True, kw_only=True)
class _Shape:
    """A thread block's size, and each thread's most `registers`.

    These are the fastest on an H100.
    """

    columns: int
    most_threads: int
    registers: int


_FOR_CODES = _Shape(columns=8, most_threads=256, registers=80)
_FOR_FLOATS = _Shape(columns=4, most_threads=256, registers=64)


def build(request: Request, kernel: MatVecKernel, chosen: Size) -> Built:
    format, constants = kernel.streamed.format, dict(request.template.weights)
    shape = _FOR_CODES if isinstance(format, BlockFormat) else _FOR_FLOATS
    runs = sizes.high(kernel.depth.extent) // run_of(format)
    steps = math.ceil(runs / shape.most_threads)
    loads_early = all(plane.tensor in constants for plane in kernel.streamed.planes)
    frame = Frame(request, math.ceil(runs / steps / WARP) * WARP, waits_later=loads_early)
    frame.function.allow_registers(shape.registers)
    return frame.built(_Product(frame, kernel, shape.columns, loads_early).emit() * chosen)


class _Product:
    """A thread takes a run of the depth in each step.

    If it `loads_early`, the first step's weights arrive while the kernel before this one runs.
    """

    def __init__(self, frame: Frame, kernel: MatVecKernel, columns: int, loads_early: bool) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._columns, self._loads_early = columns, loads_early
        self._run, self._warps = run_of(kernel.streamed.format), frame.threads // WARP
        self._partial_sums = frame.shared(FLOAT, columns * self._warps)
        format, function = kernel.streamed.format, frame.function
        if isinstance(format, BlockFormat) and format.codebook is not None:
            self._codebook = frame.shared(FLOAT, len(format.codebook))
            with function.when(frame.thread.equals(0)):
                for code, level in enumerate(format.codebook):
                    function.store(function.constant(FLOAT, level), self._codebook, code)
            frame.barrier()

    def emit(self) -> Size:
        """Rows are neighbours among the pieces, so that they share the weights in the cache."""
        frame, kernel = self._frame, self._kernel
        group = Index("group", sizes.ceil_divide(kernel.column.extent, self._columns))
        axes = (*kernel.batch, group, *kernel.rows)
        with frame.pieces(pieces := volume(axes)) as piece:
            row = at_position(frame.scope, axes, piece)
            self._emit_piece(row, row.size(group) * self._columns)
        return pieces

    def _emit_piece(self, row: Renderer, first: Value) -> None:
        """Columns and runs past the end repeat the last one."""
        frame, function, kernel = self._frame, self._function, self._kernel
        width, depth = row.size(kernel.column.extent), row.size(kernel.depth.extent)

        def column(position: Value) -> Renderer:
            is_whole = sizes.modulo(kernel.column.extent, self._columns) == 0
            position = position if is_whole else function.minimum(position, width - 1)
            return row.at([(kernel.column, position)])

        columns = [column(first + number) for number in range(self._columns)]
        start, stride = frame.thread * self._run, frame.threads * self._run
        within = function.minimum(start, depth - self._run)
        weights = [self._load(scope, within) for scope in columns]
        if self._loads_early:
            frame.take_over()
        result = column(first + (frame.thread & self._columns - 1))
        result.hoist(kernel.value)
        activations = self._activations(row, within)
        # ptxas would delay each of these loads until its use, but for this barrier and the branch.
        frame.barrier()
        sums = [function.variable(function.constant(FLOAT, 0)) for _ in columns]
        with function.when(start < depth):
            for total, part in zip(sums, self._sums(activations, weights), strict=True):
                total.set(part)
        if stride < sizes.high(kernel.depth.extent):
            with function.loop(start + stride, depth, stride) as later:
                weights = [self._load(scope, later) for scope in columns]
                parts = self._sums(self._activations(row, later), weights)
                for total, part in zip(sums, parts, strict=True):
                    total.set(total.get() + part)
        self._share([total.get() for total in sums])
        with function.when((frame.thread < self._columns) & (first + frame.thread < width)):
            result = result.given(self._total(), kernel.product.accumulator)
            result.store(kernel.target, result.value(kernel.value))
        frame.barrier()

    def _load(self, column: Renderer, start: Value) -> Value | Planes[Value]:
        """A run of floats, or of codes with their block's parameters."""
        depth, streamed = self._kernel.depth, self._kernel.streamed
        if not isinstance(format := streamed.format, BlockFormat):
            return column.across(Lanes(depth, start, self._run)).vector(legalize(streamed.element))
        scope, (words, *others) = column.at([(depth, start)]), streamed.planes
        count = self._run // format.codes_in_a_word
        codes = self._function.load(I32.times(count), scope.address(words), aligned=count)
        return format.named([codes, *map(scope.value, others)])

    def _activations(self, row: Renderer, start: Value) -> Value:
        lanes = Lanes(self._kernel.depth, start, self._run)
        return row.across(lanes).vector(legalize(self._kernel.left.element))

    def _sums(self, activations: Value, weights: Sequence[Value | Planes[Value]]) -> list[Value]:
        """Each activation meets all columns before the next one, which spares registers."""
        function, left = self._function, self._function.scalars(activations)
        sums = [function.constant(FLOAT, 0)] * len(weights)
        for activation, *factors in zip(left, *map(self._factors, weights), strict=True):
            pairs = zip(factors, sums, strict=True)
            sums = [function.multiply_add(activation, factor, total) for factor, total in pairs]
        return [
            total if isinstance(run, Value) or run.offsets is not None else total * run.scales
            for total, run in zip(sums, weights, strict=True)
        ]

    def _factors(self, run: Value | Planes[Value]) -> Iterator[Value]:
        """The weights, or their levels where the sum can be scaled instead."""
        function, format = self._function, self._kernel.streamed.format
        if isinstance(run, Value):
            yield from self._function.scalars(run)
            return
        assert isinstance(format, BlockFormat)
        decoder = Decoder(
            function, format, run.zero_points, self._look_up, self._frame.in_a_register
        )
        for word in self._function.scalars(run.words):
            for level in decoder.levels(word):
                yield (
                    function.multiply_add(level, run.scales, run.offsets) if run.offsets else level
                )

    def _look_up(self, code: Value) -> Value:
        return self._function.load(FLOAT, self._codebook, code & 15)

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
        with function.when(lane < self._columns):
            function.store(sums[0], self._partial_sums, frame.thread // WARP * self._columns + lane)
        frame.barrier()

    def _total(self) -> Value:
        places = [self._frame.thread + warp * self._columns for warp in range(self._warps)]
        parts = [self._function.load(FLOAT, self._partial_sums, place) for place in places]
        return functools.reduce(Value.__add__, parts)
