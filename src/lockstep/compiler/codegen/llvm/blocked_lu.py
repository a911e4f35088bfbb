"""The determinant of a matrix of any order, by a blocked LU factorization with partial pivoting.

Within a panel of columns, Crout's method finishes one column of L and one row of U in each step.
The rest of the matrix is updated once for each panel. Every element still has its products
subtracted one by one and in order, so the result is that of plain Gaussian elimination.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import DOUBLE, I64, Operand, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import EliminationKernel

_PANEL = 16
# A cache line of elements, which is a whole number of vectors.
_LINE = 8


@dataclass(frozen=True)
class Stride:
    """A thread's share of some items: every `step`th, from number `first` on."""

    first: Operand = 0
    step: int = 1


@dataclass(frozen=True, kw_only=True)
class Crew:
    """The threads that factor one matrix, in warps. By default it is one thread.

    Each takes so many `lanes` at once. `largest` gives the greatest of a warp's integers.
    """

    lanes: int = 1
    threads: Stride = Stride()
    warps: Stride = Stride()
    in_a_warp: Stride = Stride()
    wait: Callable[[], None] = lambda: None
    largest: Callable[[Value], Value] = lambda x: x


def matrix_elements(kernel: EliminationKernel) -> Size:
    return kernel.order * _pitch(kernel)


def panel_elements(kernel: EliminationKernel) -> Size:
    """Its columns, and then a line for the latest pivot."""
    return _PANEL * _pitch(kernel) + _LINE


def _pitch(kernel: EliminationKernel) -> Size:
    """An odd number of cache lines, which spreads a column over the cache's sets."""
    return (2 * (sizes.ceil_divide(kernel.order, _LINE) // 2) + 1) * _LINE


_Lines = Callable[[Value], Value]


class BlockedLu:
    """Emits the work on the matrix that `scope` is at.

    U takes the place of the `matrix`. Of L, only the `panel` is kept, column by column.
    """

    def __init__(
        self, scope: Renderer, kernel: EliminationKernel, crew: Crew, matrix: Value, panel: Value
    ) -> None:
        self._scope, self._function, self._kernel, self._crew = scope, scope.function, kernel, crew
        self._matrix, self._panel = matrix, panel
        self._order, self._pitch = scope.size(kernel.order), scope.size(_pitch(kernel))
        self._vector = DOUBLE.times(crew.lanes)

    def emit(self) -> None:
        function = self._function
        product = function.variable(llvm.constant(DOUBLE, 1))
        self._load_matrix()
        with function.loop(0, self._order, _PANEL) as start:
            stop = function.minimum(start + _PANEL, self._order)
            self._load_panel(start, stop)
            with function.loop(start, stop) as k:
                product.set(product.get() * self._step(start, stop, k))
            self._update_the_rest(start)
        with self._for_the_first(self._crew.threads):
            self._scope.store(self._kernel.target, product.get())

    def _row(self, number: Value) -> Value:
        return self._function.offset(self._matrix, DOUBLE, number * self._pitch)

    def _column(self, number: Value) -> Value:
        return self._function.offset(self._panel, DOUBLE, number % _PANEL * self._pitch)

    def _for_the_first(self, stride: Stride) -> contextlib.AbstractContextManager[None]:
        return self._function.when(self._function.compare("eq", stride.first, 0))

    def _each(
        self, stride: Stride, start: Value, stop: Value
    ) -> contextlib.AbstractContextManager[Value]:
        return self._function.loop(start + stride.first, stop, stride.step)

    def _vectors(self, stride: Stride, start: Value) -> contextlib.AbstractContextManager[Value]:
        """Their starts, from the one with element `start` on. Its earlier lanes are dead."""
        lanes = self._crew.lanes
        first = (start // lanes + stride.first) * lanes
        return self._function.loop(first, self._order, stride.step * lanes)

    def _pad(self, line: Value) -> None:
        """With zeros, as the last vector's spare lanes could else be slow subnormals."""
        if (lanes := self._crew.lanes) > 1:
            last = (self._order - 1) // lanes * lanes
            self._function.store(llvm.constant(self._vector, 0), line, last)

    def _load_matrix(self) -> None:
        kernel, crew, zero = self._kernel, self._crew, self._scope.size(0)
        with self._each(crew.warps, zero, self._order) as row:
            self._pad(line := self._row(row))
            with self._each(crew.in_a_warp, zero, self._order) as column:
                point = self._scope.at([(kernel.row, row), (kernel.column, column)])
                self._function.store(point.value(kernel.value), line, column)
        crew.wait()

    def _load_panel(self, start: Value, stop: Value) -> None:
        function, crew = self._function, self._crew
        with self._each(crew.warps, start, stop) as column:
            self._pad(line := self._column(column))
            with self._each(crew.in_a_warp, start, self._order) as row:
                function.store(function.load(DOUBLE, self._row(row), column), line, row)
        crew.wait()

    def _step(self, start: Value, stop: Value, k: Value) -> Value:
        """Gives the pivot, negated if it came from another row."""
        function, crew = self._function, self._crew
        self._finish(self._column, self._row, start, k, k)
        crew.wait()
        row, pivot = self._pivot(k)
        with function.when(row.differs_from(k)):
            self._swap_rows(start, stop, k, row)
        with self._vectors(crew.threads, k + 1) as at:
            divisor = function.splat(pivot, crew.lanes)
            quotients = function.load(self._vector, self._column(k), at) / divisor
            function.store(function.select(divisor.equals(0), 0, quotients), self._column(k), at)
        self._finish(self._row, self._column, start, k, k + 1)
        crew.wait()
        return function.select(row.equals(k), pivot, pivot * -1)

    def _finish(self, own: _Lines, crossing: _Lines, start: Value, k: Value, first: Value) -> None:
        """Subtracts from line `k`, from element `first` on, the panel's earlier lines' share."""
        function = self._function
        with self._vectors(self._crew.threads, first) as at:
            rest = function.variable(function.load(self._vector, own(k), at))
            with function.loop(start, k) as earlier:
                factor = self._spread(crossing(earlier), k)
                rest.set(rest.get() - factor * function.load(self._vector, own(earlier), at))
            function.store(rest.get(), own(k), at)

    def _spread(self, line: Value, at: Value) -> Value:
        return self._function.splat(self._function.load(DOUBLE, line, at), self._crew.lanes)

    def _pivot(self, k: Value) -> tuple[Value, Value]:
        """Its row and its value, which the first warp finds for all."""
        function, crew = self._function, self._crew
        found = function.offset(self._panel, DOUBLE, self._pitch * _PANEL)
        with self._for_the_first(crew.warps):
            row = self._row_of_largest(k)
            with self._for_the_first(crew.in_a_warp):
                function.store(row, found)
                function.store(function.load(DOUBLE, self._column(k), row), found, 1)
        crew.wait()
        return function.load(I64, found), function.load(DOUBLE, found, 1)

    def _row_of_largest(self, k: Value) -> Value:
        """The first such. Magnitudes compare as their bits do, where a NaN is the largest."""
        function, crew = self._function, self._crew
        best, largest = function.variable(k), function.variable(function.constant(I64, -1))
        with self._each(crew.in_a_warp, k, self._order) as row:
            bits = function.load(I64, self._column(k), row) & (1 << 63) - 1
            best.set(function.select(bits > largest.get(), row, best.get()))
            largest.set(function.maximum(bits, largest.get()))
        wins = largest.get().equals(crew.largest(largest.get()))
        return self._order - crew.largest(function.select(wins, self._order - best.get(), 0))

    def _swap_rows(self, start: Value, stop: Value, k: Value, other: Value) -> None:
        function, crew = self._function, self._crew
        with self._each(crew.threads, start, stop) as column:
            line = self._column(column)
            self._swap(DOUBLE, *(function.offset(line, DOUBLE, x) for x in (k, other)))
        with self._vectors(crew.threads, k + 1) as at:
            places = (function.offset(self._row(x), DOUBLE, at) for x in (k, other))
            self._swap(self._vector, *places)
        crew.wait()

    def _swap(self, type: llvm.Type, *places: Value) -> None:
        values = [self._function.load(type, place) for place in places]
        for value, place in zip(values, reversed(places), strict=True):
            self._function.store(value, place)

    def _update_the_rest(self, start: Value) -> None:
        function, crew, stop = self._function, self._crew, start + _PANEL
        with self._each(crew.warps, stop, self._order) as row:
            factors = [self._spread(self._column(start + x), row) for x in range(_PANEL)]
            with self._vectors(crew.in_a_warp, stop) as at:
                rest = function.load(self._vector, self._row(row), at)
                for number, factor in enumerate(factors):
                    rest -= factor * function.load(self._vector, self._row(start + number), at)
                function.store(rest, self._row(row), at)
        crew.wait()
