"""The microkernel of a direct contraction, whose window, depth and row spacing are constants.

It is a function of its own, or the epilogue's constants would take the registers of its sums.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.cpu.microkernel import Microkernel
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, POINTER, Function, Value

_MOST_UNROLLED_PRODUCTS = 48


@dataclass(frozen=True)
class DirectMicrokernel:
    """Takes its rows, a panel, the sums, their row length, and the bytes to each axis's next tap.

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
    with _each_tap(function, kernel) as rows, function.loop(0, kernel.steps, kernel.unroll) as at:
        for step in range(kernel.unroll):
            tile.add_step(function, rows, at + step, weights, sums)
    for row, totals in enumerate(sums):
        for vector, total in enumerate(totals):
            function.store(total.get(), output, width * row + vector * tile.lanes)
    return named_source("host", "microkernel", str(module))


@contextlib.contextmanager
def _each_tap(function: Function, kernel: DirectMicrokernel) -> Iterator[list[Value]]:
    """Yields where each row starts."""
    start, rows = function.arguments[0], kernel.tile.rows
    if kernel.pitch is None:
        with function.loop(0, math.prod(kernel.taps) * rows, rows) as entry:
            yield [function.load(POINTER, start, entry + row) for row in range(rows)]
        return
    with contextlib.ExitStack() as loops:
        for extent, stride in zip(kernel.taps, function.arguments[4:], strict=True):
            start += loops.enter_context(function.loop(0, extent)) * stride
        yield [start + row * kernel.pitch for row in range(rows)]
