"""The microkernel of a direct contraction, whose window, depth and row spacing are constants.

It is a function of its own, or the epilogue's constants would take the registers of its sums.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.cpu.microkernel import Microkernel
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, POINTER, Function, Value

_MOST_UNROLLED_PRODUCTS = 48


@dataclass(frozen=True)
class DirectMicrokernel:
    """A function of rows, a panel, the sums, their row length, and each axis's bytes per tap.

    Rows are `pitch` bytes apart. Without one, they come as a table of pointers `[taps][rows]`.
    """

    tile: Microkernel
    taps: tuple[int, ...]
    steps: int
    pitch: int | None

    @property
    def unroll(self) -> int:
        most = max(_MOST_UNROLLED_PRODUCTS // (self.tile.rows * self.tile.vectors), 1)
        return next(x for x in range(most, 0, -1) if self.steps % x == 0)


@functools.cache
def direct_source(kernel: DirectMicrokernel) -> Source:
    module, tile = llvm.Module(), kernel.tile
    parameters = [POINTER, POINTER, POINTER, I64, *[I64] * len(kernel.taps)]
    function = module.function(PLACEHOLDER, llvm.VOID, parameters)
    _, panel, output, width, *_ = function.arguments
    zero, weights = llvm.constant(I32.times(tile.lanes), 0), function.variable(panel)
    sums = [[function.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]
    rows_at = _rows_of_taps(function, kernel)
    with function.loop(0, math.prod(kernel.taps)) as tap:
        rows = rows_at(tap)
        with function.loop(0, kernel.steps, kernel.unroll) as first:
            for step in range(kernel.unroll):
                tile.add_step(function, rows, first + step, weights, sums)
    tile.add_lists(function, rows_at, weights, sums)
    for row, totals in enumerate(sums):
        for vector, total in enumerate(totals):
            function.store(total.get(), output, width * row + vector * tile.lanes)
    return named_source("host", "microkernel", str(module))


def _rows_of_taps(function: Function, kernel: DirectMicrokernel) -> Callable[[Value], list[Value]]:
    """Where each row starts, for a tap's number."""
    start, rows, pitch = function.arguments[0], range(kernel.tile.rows), kernel.pitch
    if pitch is None:
        return lambda tap: [function.load(POINTER, start, tap * len(rows) + row) for row in rows]
    corners, strides = function.stack(POINTER, math.prod(kernel.taps)), function.arguments[4:]
    for number, tap in enumerate(itertools.product(*map(range, kernel.taps))):
        function.store(sum(map(operator.mul, strides, tap), start), corners, number)

    def rows_at(tap: Value) -> list[Value]:
        corner = function.load(POINTER, corners, tap)
        return [corner + row * pitch for row in rows]

    return rows_at
