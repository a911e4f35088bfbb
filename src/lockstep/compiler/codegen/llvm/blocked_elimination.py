"""Blocked Gaussian elimination with partial pivoting, for matrices of any order.

Within a panel of columns, each step finishes one column and one row, as in Crout's method. The
rest of the matrix is updated once for each panel. Every element still has its products subtracted
one by one and in order, so the results are those of plain elimination.
"""

from __future__ import annotations

import abc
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
# The address of a row or a column, by its number.
_Lines = Callable[[Value], Value]


@dataclass(frozen=True)
class Stride:
    """A thread's share of some items: every `step`th, from number `first` on."""

    first: Operand = 0
    step: int = 1


@dataclass(frozen=True, kw_only=True)
class Crew:
    """The threads that work on one matrix, in warps. By default it is one thread.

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
    """The latest pivot and the panel's columns. For an inverse, its rows and the places follow."""
    return _LINE + (2 * _PANEL + 1 if kernel.inverts else _PANEL) * _pitch(kernel)


def _pitch(kernel: EliminationKernel) -> Size:
    """An odd number of cache lines, which spreads a column over the cache's sets."""
    return (2 * (sizes.ceil_divide(kernel.order, _LINE) // 2) + 1) * _LINE


def eliminate_in_panels(
    scope: Renderer, kernel: EliminationKernel, crew: Crew, matrix: Value, panel: Value
) -> None:
    """Emits the work on the matrix that `scope` is at, in memory for those two sets of elements."""
    (_GaussJordan if kernel.inverts else _Lu)(scope, kernel, crew, matrix, panel).emit()


class _Elimination(abc.ABC):
    def __init__(
        self, scope: Renderer, kernel: EliminationKernel, crew: Crew, matrix: Value, panel: Value
    ) -> None:
        self._scope, self._function, self._kernel, self._crew = scope, scope.function, kernel, crew
        self._matrix, self._panel, self._zero = matrix, panel, scope.size(0)
        self._order, self._pitch = scope.size(kernel.order), scope.size(_pitch(kernel))
        self._vector = DOUBLE.times(crew.lanes)

    @abc.abstractmethod
    def emit(self) -> None: ...

    def _row(self, number: Value) -> Value:
        return self._function.offset(self._matrix, DOUBLE, number * self._pitch)

    def _line_of_the_panel(self, number: Operand) -> Value:
        return self._function.offset(self._panel, DOUBLE, self._pitch * number + _LINE)

    def _column(self, number: Value) -> Value:
        return self._line_of_the_panel(number % _PANEL)

    def _for_the_first(self, stride: Stride) -> contextlib.AbstractContextManager[None]:
        return self._function.when(self._function.compare("eq", stride.first, 0))

    def _each(
        self, stride: Stride, start: Value, stop: Operand
    ) -> contextlib.AbstractContextManager[Value]:
        return self._function.loop(start + stride.first, stop, stride.step)

    def _vectors(self, stride: Stride, start: Value) -> contextlib.AbstractContextManager[Value]:
        """Their starts, from the one with element `start` on. Its earlier lanes are dead."""
        lanes = self._crew.lanes
        first = (start // lanes + stride.first) * lanes
        return self._function.loop(first, self._order, stride.step * lanes)

    def _spread(self, value: Value) -> Value:
        return self._function.splat(value, self._crew.lanes)

    def _pad(self, line: Value) -> None:
        """With zeros, as the last vector's spare lanes could else be slow subnormals."""
        if (lanes := self._crew.lanes) > 1:
            last = (self._order - 1) // lanes * lanes
            self._function.store(llvm.constant(self._vector, 0), line, last)

    def _load_matrix(self) -> None:
        kernel, crew = self._kernel, self._crew
        with self._each(crew.warps, self._zero, self._order) as row:
            self._pad(line := self._row(row))
            with self._each(crew.in_a_warp, self._zero, self._order) as column:
                point = self._scope.at([(kernel.row, row), (kernel.column, column)])
                self._function.store(point.value(kernel.value), line, column)
        crew.wait()

    def _finished(
        self, line: Value, earlier: _Lines, crossing: _Lines, k: Value, at: Value
    ) -> Value:
        """A vector of line `k`, less its share of the panel's `earlier` lines."""
        function = self._function
        rest = function.variable(function.load(self._vector, line, at))
        with function.loop(k - k % _PANEL, k) as number:
            factor = self._spread(function.load(DOUBLE, crossing(number), k))
            rest.set(rest.get() - factor * function.load(self._vector, earlier(number), at))
        return rest.get()

    def _finish_column(self, k: Value, rows: _Lines, first: Value) -> None:
        with self._vectors(self._crew.threads, first) as at:
            line = self._column(k)
            self._function.store(self._finished(line, self._column, rows, k, at), line, at)
        self._crew.wait()

    def _pivot(self, k: Value) -> tuple[Value, Value]:
        """Its row and its value, which the first warp finds for all."""
        function, crew = self._function, self._crew
        with self._for_the_first(crew.warps):
            row = self._row_of_largest(k)
            with self._for_the_first(crew.in_a_warp):
                function.store(row, self._panel)
                function.store(function.load(DOUBLE, self._column(k), row), self._panel, 1)
        crew.wait()
        return function.load(I64, self._panel), function.load(DOUBLE, self._panel, 1)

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

    def _swap_rows(self, k: Value, other: Value, end_of_panel: Value, first: Value) -> None:
        """In the panel's columns, and in the matrix from column `first` on."""
        function, crew = self._function, self._crew
        with self._each(crew.threads, k - k % _PANEL, end_of_panel) as column:
            line = self._column(column)
            self._swap(DOUBLE, *(function.offset(line, DOUBLE, x) for x in (k, other)))
        with self._vectors(crew.threads, first) as at:
            places = (function.offset(self._row(x), DOUBLE, at) for x in (k, other))
            self._swap(self._vector, *places)
        crew.wait()

    def _swap(self, type: llvm.Type, *places: Value) -> None:
        values = [self._function.load(type, place) for place in places]
        for value, place in zip(values, reversed(places), strict=True):
            self._function.store(value, place)

    def _subtract_panel(self, start: Value, rows: _Lines, first: Value) -> None:
        """Its columns times its `rows`, from the matrix's `first` row and column on."""
        function, crew = self._function, self._crew
        with self._each(crew.warps, first, self._order) as row:
            factors = [
                function.load(DOUBLE, self._line_of_the_panel(x), row) for x in range(_PANEL)
            ]
            with self._vectors(crew.in_a_warp, first) as at:
                rest = function.load(self._vector, self._row(row), at)
                for number, factor in enumerate(map(self._spread, factors)):
                    rest -= factor * function.load(self._vector, rows(start + number), at)
                function.store(rest, self._row(row), at)
        crew.wait()


class _Lu(_Elimination):
    """A determinant. U takes the place of the matrix. Of L, only the panel is kept."""

    def emit(self) -> None:
        function = self._function
        product = function.variable(llvm.constant(DOUBLE, 1))
        self._load_matrix()
        with function.loop(0, self._order, _PANEL) as start:
            stop = function.minimum(start + _PANEL, self._order)
            self._load_panel(start, stop)
            with function.loop(start, stop) as k:
                product.set(product.get() * self._step(k, stop))
            self._subtract_panel(start, self._row, start + _PANEL)
        with self._for_the_first(self._crew.threads):
            self._scope.store(self._kernel.target, product.get())

    def _load_panel(self, start: Value, stop: Value) -> None:
        function, crew = self._function, self._crew
        with self._each(crew.warps, start, stop) as column:
            self._pad(line := self._column(column))
            with self._each(crew.in_a_warp, start, self._order) as row:
                function.store(function.load(DOUBLE, self._row(row), column), line, row)
        crew.wait()

    def _step(self, k: Value, stop: Value) -> Value:
        """Gives the pivot, negated if it came from another row."""
        function, crew = self._function, self._crew
        self._finish_column(k, self._row, k)
        other, pivot = self._pivot(k)
        with function.when(other.differs_from(k)):
            self._swap_rows(k, other, stop, k + 1)
        row, column, divisor = self._row(k), self._column(k), self._spread(pivot)
        with self._vectors(crew.threads, k + 1) as at:
            quotients = function.load(self._vector, column, at) / divisor
            function.store(function.select(divisor.equals(0), 0, quotients), column, at)
            function.store(self._finished(row, self._row, self._column, k, at), row, at)
        crew.wait()
        return function.select(other.equals(k), pivot, pivot * -1)


class _GaussJordan(_Elimination):
    """An inverse, in the place of the matrix.

    A step replaces its row and its column there, and zeroes what the panel would still subtract
    from them. The places say where each row has been moved, which is where the inverse's column is.
    """

    def emit(self) -> None:
        function, crew, kernel = self._function, self._crew, self._kernel
        with self._each(crew.threads, self._zero, self._order) as row:
            function.store(row, self._places(), row)
        self._load_matrix()
        with function.loop(0, self._order, _PANEL) as start:
            self._clear_panel()
            with function.loop(start, function.minimum(start + _PANEL, self._order)) as k:
                self._step(start, k)
            self._subtract_panel(start, self._scaled_row, self._zero)
        with (
            self._each(crew.warps, self._zero, self._order) as row,
            self._each(crew.in_a_warp, self._zero, self._order) as column,
        ):
            value = function.load(
                DOUBLE, self._row(row), function.load(I64, self._places(), column)
            )
            self._scope.at([(kernel.row, row), (kernel.column, column)]).store(kernel.target, value)
        crew.wait()

    def _scaled_row(self, number: Value) -> Value:
        return self._line_of_the_panel(number % _PANEL + _PANEL)

    def _places(self) -> Value:
        return self._line_of_the_panel(2 * _PANEL)

    def _clear_panel(self) -> None:
        with (
            self._each(self._crew.warps, self._zero, 2 * _PANEL) as line,
            self._vectors(self._crew.in_a_warp, self._zero) as at,
        ):
            self._function.store(llvm.constant(self._vector, 0), self._line_of_the_panel(line), at)
        self._crew.wait()

    def _step(self, start: Value, k: Value) -> None:
        function, crew = self._function, self._crew
        with self._each(crew.threads, self._zero, self._order) as row:
            function.store(function.load(DOUBLE, self._row(row), k), self._column(k), row)
            function.store(llvm.constant(DOUBLE, 0), self._row(row), k)
        self._finish_column(k, self._scaled_row, self._zero)
        self._clear_across(self._scaled_row, start, k)
        other, pivot = self._pivot(k)
        with function.when(other.differs_from(k)):
            self._swap_places(k, other)
            self._swap_rows(k, other, k + 1, self._zero)
        self._scale_row(k, pivot)
        self._clear_across(self._column, start, k)
        crew.wait()

    def _clear_across(self, lines: _Lines, start: Value, k: Value) -> None:
        with self._each(self._crew.threads, start, k + 1) as number:
            self._function.store(llvm.constant(DOUBLE, 0), lines(number), k)

    def _swap_places(self, k: Value, other: Value) -> None:
        function = self._function
        with self._each(self._crew.threads, self._zero, self._order) as row:
            place = function.load(I64, self._places(), row)
            moved = function.select(place.equals(other), k, place)
            function.store(function.select(place.equals(k), other, moved), self._places(), row)

    def _scale_row(self, k: Value, pivot: Value) -> None:
        function, lanes, row = self._function, self._crew.lanes, self._row(k)
        with self._vectors(self._crew.threads, self._zero) as at:
            columns = self._spread(at) + llvm.vector_of(I64, range(lanes)) if lanes > 1 else at
            rest = self._finished(row, self._scaled_row, self._column, k, at)
            scaled = function.select(columns.equals(self._spread(k)), 1, rest) / self._spread(pivot)
            for line in (row, self._scaled_row(k)):
                function.store(scaled, line, at)
        self._crew.wait()
