"""One float16 row times a matrix of codes or halves: a decoder's product for one token.

Eight threads read 128 bytes of a column at a time, and each thread has two such lines of weights:
two columns, or one of the matrix and one of its gate. The row waits in shared memory. A thread's
first weights arrive while the kernel before this one runs, and its next ones while others compute.

Tensor cores add up the products, since multiply-adds would take as long as the memory. The lines
are the left operand of `mma.m16n8k8`, of which the right one selects each thread's own sums.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.matvec.pairs import PAIR, paired_levels
from lockstep.compiler.codegen.cuda.matvec.staging import StagedRow, plain_loads
from lockstep.compiler.codegen.cuda.mma import mma
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import FLOAT, HALF, Value, Variable
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.block_formats import WORD_BITS, BlockFormat
from lockstep.compiler.schedule.cuda.matvec import MMA_THREADS_IN_A_COLUMN, run_of
from lockstep.compiler.schedule.formats import Operand
from lockstep.compiler.schedule.kernels import MatVecKernel, volume
from lockstep.dtypes import DType

_THREADS_IN_A_LINE, _LINES = 8, 2
_COLUMNS_SIDE_BY_SIDE = WARP // _THREADS_IN_A_LINE
# These are the fastest on an H200. Prefetching later turns into the L2 cache slows every model.
_WARPS, _RESIDENT_WARPS, _REGISTERS = 8, 16, 128
# Of each line: the loads that a thread has in flight, and those that it renews together.
_MOST_LOADS, _RENEWED_LOADS = 8, 4


class _Turn(NamedTuple):
    """One round of the depth, for one piece of the columns."""

    piece: Value
    round: Value


@dataclass(frozen=True, kw_only=True)
class _Layout:
    """A warp takes a tile of `columns`, of whose depth it has one of the `parts`.

    In each of the `rounds`, a thread has so many `loads` of each line in flight.
    """

    columns: int
    parts: int
    rounds: int
    loads: int
    pieces: int
    blocks: int

    @property
    def turns(self) -> int:
        """The most that a block takes."""
        return self.rounds * math.ceil(self.pieces / self.blocks)


def _layout_of(kernel: MatVecKernel, multiprocessors: int) -> _Layout:
    """Warps share a tile only where there are too few tiles to fill the GPU."""
    columns = _COLUMNS_SIDE_BY_SIDE * (_LINES if kernel.gate is None else 1)
    tiles = math.ceil(sizes.high(kernel.column.extent) / columns)
    runs = sizes.high(kernel.depth.extent) // run_of(kernel.streamed.format)
    steps, warps = math.ceil(runs / _THREADS_IN_A_LINE), multiprocessors * _RESIDENT_WARPS
    parts = 1 << max(min(warps // tiles, steps, _WARPS), 1).bit_length() - 1
    rounds = math.ceil(steps / (parts * _MOST_LOADS))
    pieces = math.ceil(tiles * parts / _WARPS)
    return _Layout(
        columns=columns,
        parts=parts,
        rounds=rounds,
        loads=math.ceil(steps / (parts * rounds)),
        pieces=pieces,
        blocks=min(pieces, warps // _WARPS),
    )


def build(request: Request, kernel: MatVecKernel, chosen: Size) -> Built:
    layout = _layout_of(kernel, request.target.multiprocessors)
    frame = Frame(request, _WARPS * WARP, waits_later=True)
    frame.function.allow_registers(_REGISTERS)
    _Product(request, frame, kernel, layout).emit()
    return frame.built(layout.blocks * volume(kernel.rows) * chosen)


class _Product:
    """Columns and runs past the end repeat the last one."""

    def __init__(
        self, request: Request, frame: Frame, kernel: MatVecKernel, layout: _Layout
    ) -> None:
        self._request, self._frame, self._function = request, frame, frame.function
        self._kernel, self._layout, self._format = kernel, layout, kernel.streamed.format
        self._scope = frame.scope.at((axis, 0) for axis in kernel.rows)
        self._run, self._width = run_of(self._format), sizes.high(kernel.column.extent)
        self._runs = sizes.high(kernel.depth.extent) // self._run
        self._warp, self._lane = frame.thread // WARP, frame.thread & WARP - 1
        self._member, self._part = self._lane % _THREADS_IN_A_LINE, self._warp % layout.parts
        self._row = StagedRow(frame, kernel, self._scope)
        # The thread's first run in a round. Its others follow at constant distances.
        span = layout.loads * _THREADS_IN_A_LINE
        self._is_ragged = layout.rounds * layout.parts * span != self._runs
        self._first_run = Index(
            "first", layout.rounds * layout.parts * span - span + _THREADS_IN_A_LINE
        )

    def emit(self) -> None:
        frame, layout, constants = self._frame, self._layout, dict(self._request.template.weights)
        first = _Turn(frame.block, self._scope.size(0))
        loaded = [self._load(first, step) for step in range(layout.loads)]
        self._weights = [[list(map(self._function.variable, x)) for x in step] for step in loaded]
        self._row.load_ahead(constants)
        frame.wait()
        is_alone = layout.pieces == layout.blocks
        result = self._result_scope(frame.block) if is_alone else None
        self._row.fill()
        # The next kernel's weights would hold up the loads of the row.
        frame.start_the_next()
        if result is not None:
            self._emit_piece(frame.block, result)
            return
        with frame.pieces(layout.pieces) as piece:
            self._emit_piece(piece, self._result_scope(piece))

    def _lines(self) -> list[tuple[Operand, int]]:
        """Each one's matrix, and how far its column is from the thread's first."""
        streamed, gate = self._kernel.streamed, self._kernel.gate_weights
        return [(streamed, 0), (streamed, _COLUMNS_SIDE_BY_SIDE) if gate is None else (gate, 0)]

    def _column(self, piece: Value) -> Value:
        """The thread's first."""
        tile = piece * (_WARPS // self._layout.parts) + self._warp // self._layout.parts
        return tile * self._layout.columns + self._lane // _THREADS_IN_A_LINE

    def _at_column(self, column: Value) -> Renderer:
        if self._width % (self._layout.columns * _WARPS // self._layout.parts):
            column = self._function.minimum(column, self._width - 1)
        return self._scope.at([(self._kernel.column, column)])

    def _first_run_in(self, round: Value) -> Value:
        steps = (round * self._layout.parts + self._part) * self._layout.loads
        return steps * _THREADS_IN_A_LINE + self._member

    def _following(self, turn: _Turn) -> tuple[_Turn, Value]:
        """The block's next turn, and whether there is one."""
        layout, round = self._layout, turn.round + 1
        if layout.pieces == layout.blocks:
            return _Turn(turn.piece, round), round < layout.rounds
        piece = turn.piece + round // layout.rounds * layout.blocks
        return _Turn(piece, round % layout.rounds), piece < layout.pieces

    def _load(self, turn: _Turn, step: int) -> list[list[Value]]:
        """For each line, a run's words and then its block's parameters."""
        run = sizes.minimum(self._first_run + step * _THREADS_IN_A_LINE, self._runs - 1)
        start = sizes.bind_indices((self._kernel.depth,), (run * self._run,))
        bits = self._format.bits if isinstance(self._format, BlockFormat) else HALF.bits
        first, lines = [(self._first_run, self._first_run_in(turn.round))], []
        for matrix, onward in self._lines():
            scope = self._at_column(self._column(turn.piece) + onward).at(first)
            words, *others = (
                scope.address(x, scope.size(sizes.substitute(x.at[0], start)))
                for x in matrix.planes
            )
            loaded = self._frame.load_once(self._run * bits // WORD_BITS, words)
            lines.append([loaded, *(self._function.load(HALF, x) for x in others)])
        return lines

    def _result_column(self, piece: Value) -> Value:
        """A line's first threads finish its results."""
        if self._kernel.gate is not None:
            return self._column(piece)
        return self._column(piece) + self._member % _LINES * _COLUMNS_SIDE_BY_SIDE

    def _result_scope(self, piece: Value) -> Renderer:
        """One in which what the epilogue needs besides the sums is loading."""
        kernel, scope = self._kernel, self._at_column(self._result_column(piece))
        if kernel.gate is not None:
            return scope
        for load in plain_loads(kernel.value):
            scope.value(load)
        return scope

    def _emit_piece(self, piece: Value, result: Renderer) -> None:
        function, layout = self._function, self._layout
        totals = [function.variable(function.constant(FLOAT, 0)) for _ in range(_LINES)]
        once = contextlib.nullcontext(self._scope.size(0))
        with function.loop(0, layout.rounds) if layout.rounds > 1 else once as round:
            for total, part in zip(totals, self._take(_Turn(piece, round)), strict=True):
                total.set(total.get() + part)
        self._finish(piece, result, *self._combined([total.get() for total in totals]))
        if layout.parts > 1 and layout.pieces > layout.blocks:
            self._frame.barrier()

    def _finish(self, piece: Value, result: Renderer, first: Value, second: Value) -> None:
        """From the sums of both lines."""
        function, kernel = self._function, self._kernel
        results = self._layout.columns // _COLUMNS_SIDE_BY_SIDE
        is_finisher = (self._member < results) & self._part.equals(0)
        with function.when(is_finisher & (self._result_column(piece) < self._width)):
            if kernel.gate is None or kernel.gate_value is None:
                own = function.select(self._member.equals(0), first, second)
                result = result.given(own, DType.FLOAT32)
            else:
                gate = result.given(second, DType.FLOAT32).value(kernel.gate_value)
                result = result.given(first, DType.FLOAT32)
                result.define(kernel.gate, gate)
            result.store(kernel.target, result.value(kernel.value))

    def _take(self, turn: _Turn) -> list[Value]:
        """Its sums. The next turn's weights load into the registers as those become free.

        Tensor cores round towards zero, so the steps' sums are added up outside them.
        """
        function, first = self._function, self._first_run_in(turn.round)
        totals = [function.constant(FLOAT, 0)] * _LINES
        for start in range(0, self._layout.loads, _RENEWED_LOADS):
            steps = range(start, min(start + _RENEWED_LOADS, self._layout.loads))
            for step in steps:
                sums = self._step_sums(self._weights[step], first + step * _THREADS_IN_A_LINE)
                totals = [total + part for total, part in zip(totals, sums, strict=True)]
            if self._layout.turns > 1:
                self._renew(turn, steps)
        return totals

    def _renew(self, turn: _Turn, steps: range) -> None:
        following, exists = self._following(turn)
        with self._function.when(exists):
            for step in steps:
                loaded = itertools.chain(*self._load(following, step))
                variables = itertools.chain(*self._weights[step])
                for variable, value in zip(variables, loaded, strict=True):
                    variable.set(value)

    def _step_sums(self, weights: list[list[Variable]], run: Value) -> list[Value]:
        function, lines = self._function, [[x.get() for x in line] for line in weights]
        sums = (
            self._sums_of_codes if isinstance(self._format, BlockFormat) else self._sums_of_halves
        )
        if not self._is_ragged:
            return sums(lines, run)
        within = function.minimum(run, self._runs - 1)
        return [function.select(run < self._runs, x, 0) for x in sums(lines, within)]

    def _sums_of_codes(self, lines: Sequence[Sequence[Value]], run: Value) -> list[Value]:
        """Each thread's own sums, which it scales. The two lines are the upper and the lower rows.

        Those sums are in the column `2 * (lane % 4) + lane // 4 % 2` of the result. Of the four
        threads that make up that column of the right operand, three give zeros.
        """
        function, format = self._function, self._format
        assert isinstance(format, BlockFormat)
        planes = [format.named(line) for line in lines]
        levels = [paired_levels(self._frame, format, x.words, x.zero_points) for x in planes]
        gives = (self._lane // _THREADS_IN_A_LINE).equals(self._lane % MMA_THREADS_IN_A_COLUMN)
        activations = self._row.pairs(function.select(gives, run, self._row.zeros))
        halves = self._multiplied(*levels, activations)
        scales = [function.convert("fpext", x.scales, FLOAT) for x in planes]
        return [total * scale for total, scale in zip(halves, scales, strict=True)]

    def _sums_of_halves(self, lines: Sequence[Sequence[Value]], run: Value) -> list[Value]:
        """Even threads get the sums of four neighbours' even words, and odd ones the others.

        The even words are the upper rows and the odd ones the lower, as the instruction needs them
        in neighbouring registers. The columns of the right operand take turns alike.
        """
        function, pairs, sums = self._function, self._row.pairs(run), []
        gives_odd, gets_odd = ((self._lane & x).differs_from(0) for x in (_THREADS_IN_A_LINE, 1))
        given = [
            function.select(gives_odd, y, x) for x, y in zip(pairs[::2], pairs[1::2], strict=True)
        ]
        for (words,) in lines:
            weights = [function.reinterpret(x, PAIR) for x in function.scalars(words)]
            even, odd = self._multiplied(weights[::2], weights[1::2], given)
            sums.append(function.select(gets_odd, odd, even))
        return sums

    def _multiplied(self, *operands: Iterable[Value]) -> list[Value]:
        """Of the upper and of the lower row. Each half of a line's threads has its own column."""
        function = self._function
        sums = [function.constant(FLOAT, 0)] * 4
        for pairs in zip(*operands, strict=True):
            sums = mma(function, pairs, sums)
        is_first = self._member < MMA_THREADS_IN_A_COLUMN
        return [function.select(is_first, *sums[first : first + 2]) for first in (0, 2)]

    def _combined(self, sums: list[Value]) -> list[Value]:
        """Over the threads of a line, and over the parts. The first part's threads have them."""
        frame, function, parts = self._frame, self._function, self._layout.parts
        for distance in (1, 2, 4) if isinstance(self._format, BlockFormat) else (1, 4):
            sums = [total + frame.exchange(total, distance) for total in sums]
        if parts == 1:
            return sums
        shared = frame.shared(FLOAT, _WARPS * _COLUMNS_SIDE_BY_SIDE * _LINES)
        side = self._lane // _THREADS_IN_A_LINE
        with function.when(self._member.equals(0)):
            place = self._warp * _COLUMNS_SIDE_BY_SIDE + side
            function.store(function.joined(sums), shared, place * _LINES, aligned=_LINES)
        frame.barrier()
        first = (self._warp - self._part) * _COLUMNS_SIDE_BY_SIDE + side
        places = (first + part * _COLUMNS_SIDE_BY_SIDE for part in range(parts))
        pairs = [
            function.load(FLOAT.times(_LINES), shared, x * _LINES, aligned=_LINES) for x in places
        ]
        return function.scalars(functools.reduce(Value.__add__, pairs))
