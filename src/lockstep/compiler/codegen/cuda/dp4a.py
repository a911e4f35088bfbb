"""Exact products of unsigned and signed bytes by `dp4a`, which adds four of them to an int32."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.packed_contraction import (
    SLAB_ROWS,
    STEP_BYTES,
    PackedContraction,
    build_packed,
)
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import I32, Value, Variable
from lockstep.compiler.schedule.kernels import ContractionKernel
from lockstep.program.abi import VECTOR_BYTES

# The threads form a square with this side.
_SIDE = 16


def build_dp4a(request: Request, kernel: ContractionKernel) -> list[Built]:
    return build_packed(request, kernel, _Dp4a)


class _Dp4a(PackedContraction):
    """A thread has every 16th row and column of the tile."""

    # Neighbouring threads read neighbouring lines, which this puts into different banks.
    pitch = STEP_BYTES + VECTOR_BYTES

    def __init__(self, frame: Frame, kernel: ContractionKernel, rows: int, columns: int) -> None:
        super().__init__(frame, kernel, rows, columns)
        self._down, self._across = frame.thread // _SIDE, frame.thread & _SIDE - 1
        self._own_rows, self._own_columns = range(0, rows, _SIDE), range(0, columns, _SIDE)

    def places(self) -> Iterator[tuple[int, Value, Value]]:
        for row, column in itertools.product(self._own_rows, self._own_columns):
            yield row // SLAB_ROWS, self._down + row % SLAB_ROWS, self._across + column

    def add_products(self, totals: list[Variable], left: Value, right: Value) -> None:
        function, pitch = self.function, self.pitch
        left, right = left + self._down * pitch, right + self._across * pitch
        with function.loop(0, STEP_BYTES, VECTOR_BYTES) as start:
            columns = [self.run_at(right + start + x * pitch) for x in self._own_columns]
            remaining = iter(totals)
            for row in self._own_rows:
                codes = self.run_at(left + start + row * pitch)
                for weights, total in zip(columns, remaining, strict=False):
                    for words in zip(codes, weights, strict=True):
                        total.set(function.call(I32, "llvm.nvvm.idp4a.u.s", *words, total.get()))
