"""Products of float64 on the tensor cores of data-centre cards, which round as multiply-adds do."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.mma import SIDE, Fragments, Multiply, in_halves
from lockstep.compiler.codegen.cuda.packed_contraction import SLAB_ROWS, build_packed
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import DOUBLE, Function, Type, Value, Variable
from lockstep.compiler.schedule.cuda.matvec import MMA_THREADS_IN_A_COLUMN
from lockstep.compiler.schedule.kernels import ContractionKernel

_FOUR_SUMS = Type("{double, double, double, double}")


def build_double_mma(request: Request, kernel: ContractionKernel) -> list[Built]:
    return build_packed(request, kernel, _DoubleMma)


def _at_once(function: Function, terms: Sequence[Value], sums: list[Value]) -> list[Value]:
    results = function.call(_FOUR_SUMS, "llvm.nvvm.mma.m16n8k4.row.col.f64", *terms, *sums)
    return [function.emit(DOUBLE, f"extractvalue {results}, {number}") for number in range(4)]


# Each adds four terms to a fragment.
EMITTERS: dict[str, Multiply] = {
    "m8n8k4": functools.partial(in_halves, "llvm.nvvm.mma.m8n8k4.row.col.f64"),
    "m16n8k4": _at_once,
}


class _DoubleMma(Fragments):
    """A thread's run of a line has its term for each of two instructions."""

    adds_in_blocks = True

    def add_products(self, totals: list[Variable], left: Value, right: Value) -> None:
        columns = [self._run_of(right, self.first_column, x) for x in self.fragments]
        multiply = EMITTERS[self.kernel.product.instruction]
        for slab in self.slabs:
            halves = [self._run_of(left, self.first_row, slab * SLAB_ROWS + x) for x in (0, SIDE)]
            self.add_to_slab(totals, slab, halves, columns, multiply)

    def _run_of(self, tile: Value, first: Value, onward: int) -> list[Value]:
        own = self.place_of(first + self.lane // MMA_THREADS_IN_A_COLUMN, self.member)
        run = self.function.load(DOUBLE.times(2), tile + own + onward * self.pitch, aligned=2)
        return self.function.scalars(run)
