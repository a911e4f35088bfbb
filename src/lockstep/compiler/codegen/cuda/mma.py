"""Products of float16 and of bytes on tensor cores without Triton, by Turing's `mma.sync`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.packed_contraction import (
    SLAB_ROWS,
    STEP_BYTES,
    THREADS,
    PackedContraction,
    build_packed,
)
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import FLOAT, HALF, I32, Function, Type, Value, Variable
from lockstep.compiler.schedule.cuda.matvec import MMA_THREADS_IN_A_COLUMN
from lockstep.compiler.schedule.kernels import ContractionKernel
from lockstep.program.abi import VECTOR_BYTES

_PAIR, _FOUR_SUMS = HALF.times(2), Type("{float, float, float, float}")
_FOUR_WORDS = Type("{i32, i32, i32, i32}")
_LOAD_MATRICES = "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3"
_RUNS = STEP_BYTES // VECTOR_BYTES
# A fragment of results has two halves of this many rows, and this many columns.
SIDE = 8
_WARPS_DOWN = SLAB_ROWS // (2 * SIDE)
_WARPS_ACROSS = THREADS // WARP // _WARPS_DOWN

# Adds the products of a term of the upper rows, the lower rows and a column to four sums.
Multiply = Callable[[Function, Sequence[Value], list[Value]], list[Value]]


def mma(function: Function, pairs: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """Thread `4 * group + member` gives a pair of the rows `group` and `group + 8`, and of the
    column `group`. It has the sums of both those rows in the columns `2 * member` and the next.
    """
    results = function.call(_FOUR_SUMS, "llvm.nvvm.mma.m16n8k8.row.col.f32.f32", *pairs, *sums)
    return [function.emit(FLOAT, f"extractvalue {results}, {number}") for number in range(4)]


def _mma_of_halves(function: Function, words: Sequence[Value], sums: list[Value]) -> list[Value]:
    return mma(function, [function.reinterpret(x, _PAIR) for x in words], sums)


def in_halves(
    intrinsic: str, function: Function, terms: Sequence[Value], sums: list[Value]
) -> list[Value]:
    """The same fragment by an instruction that has half its rows."""
    (upper, lower, column), element = terms, sums[0].type
    halves = [
        function.call(Type(f"{{{element}, {element}}}"), intrinsic, row, column, *own)
        for row, own in ((upper, sums[:2]), (lower, sums[2:]))
    ]
    return [function.emit(element, f"extractvalue {x}, {n}") for x in halves for n in (0, 1)]


# It takes four bytes in place of each pair.
_mma_of_bytes = functools.partial(in_halves, "llvm.nvvm.mma.m8n8k16.row.col.u8.s8")


def build_mma(request: Request, kernel: ContractionKernel) -> list[Built]:
    return build_packed(request, kernel, _Mma)


class Fragments(PackedContraction):
    """Each warp has one row of fragments in each slab."""

    def __init__(self, frame: Frame, kernel: ContractionKernel, rows: int, columns: int) -> None:
        super().__init__(frame, kernel, rows, columns)
        warp, width = frame.thread // WARP, columns // _WARPS_ACROSS
        self.lane = frame.thread & WARP - 1
        self.first_row = warp // _WARPS_ACROSS * 2 * SIDE
        self.first_column = (warp & _WARPS_ACROSS - 1) * width
        self.slabs, self.fragments = range(rows // SLAB_ROWS), range(0, width, SIDE)

    def places(self) -> Iterator[tuple[int, Value, Value]]:
        row = self.first_row + self.lane // MMA_THREADS_IN_A_COLUMN
        column = self.first_column + self.member * 2
        for slab in self.slabs:
            for fragment in self.fragments:
                for number in range(4):
                    yield slab, row + number // 2 * SIDE, column + (fragment + number % 2)

    def add_to_slab(
        self,
        totals: list[Variable],
        slab: int,
        halves: Sequence[Sequence[Value]],
        columns: Iterable[Sequence[Value]],
        multiply: Multiply,
    ) -> None:
        """The products of the terms of its upper and lower rows with those of each column."""
        for number, column in enumerate(columns, slab * len(self.fragments)):
            four = totals[4 * number : 4 * number + 4]
            sums = [total.get() for total in four]
            for terms in zip(*halves, column, strict=True):
                sums = multiply(self.function, terms, sums)
            for total, value in zip(four, sums, strict=True):
                total.set(value)


class _Mma(Fragments):
    """`ldmatrix` brings the operands to a warp's threads."""

    def place_of(self, line: Value, run: Value) -> Value:
        """Swizzled, so that the same run of eight lines lies in different banks."""
        return super().place_of(line, run ^ (line >> 1 & _RUNS - 1))

    def add_products(self, totals: list[Variable], left: Value, right: Value) -> None:
        """Two runs of the step at a time, which leaves registers for the sums."""
        multiply: Multiply = _mma_of_bytes if self.type == I32 else _mma_of_halves
        for run in range(0, _RUNS, 2):
            columns = [
                self._sixteen_lines(right, self.first_column, x, run) for x in self.fragments[::2]
            ]
            for slab in self.slabs:
                halves = self._sixteen_lines(left, self.first_row, slab * SLAB_ROWS, run)
                self.add_to_slab(totals, slab, halves, itertools.chain(*columns), multiply)

    def _sixteen_lines(self, tile: Value, first: Value, onward: int, run: int) -> list[list[Value]]:
        """For the upper and for the lower eight, this thread's word of a run and of the next."""
        own = self.place_of(first + (self.lane & 2 * SIDE - 1), self.lane // (2 * SIDE) + run)
        loaded = self.function.call(_FOUR_WORDS, _LOAD_MATRICES, tile + own + onward * self.pitch)
        words = [self.function.emit(I32, f"extractvalue {loaded}, {x}") for x in range(4)]
        return [words[::2], words[1::2]]
