"""Gaussian elimination of one small matrix, by a CPU task or by a team of GPU threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import DOUBLE, I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import EliminationKernel

# Two copies of such a matrix fit any card's shared memory.
_LARGEST_ORDER = 48


@dataclass(frozen=True)
class Share:
    """One thread's elements: `lanes` columns of every `row_step`th row. `wait` is a barrier."""

    first_row: Value
    row_step: int
    first_column: Value
    lanes: int
    wait: Callable[[], None]


@dataclass(frozen=True)
class _Pivot:
    """The element in `row` that clears column `k`."""

    k: Value
    row: Value
    value: Value


def is_small(kernel: EliminationKernel) -> bool:
    return isinstance(kernel.order, int) and 1 < kernel.order <= _LARGEST_ORDER


def working_elements(kernel: EliminationKernel) -> int:
    """The float64 elements of two copies of a matrix. Each step reads one and writes the other."""
    return 2 * sizes.high(kernel.order) ** 2


class Elimination:
    """Emits the work on the matrix that `scope` is at. `memory` has the `working_elements`."""

    def __init__(
        self, scope: Renderer, kernel: EliminationKernel, memory: Value, share: Share
    ) -> None:
        self._scope, self._function, self._kernel = scope, scope.function, kernel
        self._memory, self._share, self._order = memory, share, sizes.high(kernel.order)
        self._columns = self._splat(share.first_column)
        if share.lanes > 1:
            self._columns += llvm.vector_of(I64, range(share.lanes))

    def emit(self) -> None:
        start = self._function.constant(I64, 0)
        with self._own_elements() as (point, row, column):
            value = point.value(self._kernel.value)
            self._function.store(value, self._address(start, row, column))
        self._share.wait()
        if self._kernel.inverts:
            self._invert()
        else:
            self._multiply_pivots()
        self._share.wait()

    def _invert(self) -> None:
        """`places` say where each row has been moved, which is where the inverse's column is."""
        function, places = self._function, self._function.variable(self._columns)
        with self._pivots() as pivot:
            k, row, place = self._splat(pivot.k), self._splat(pivot.row), places.get()
            moved = function.select(place.equals(row), k, place)
            places.set(function.select(place.equals(k), row, moved))
            self._clear_column(pivot)
        end = function.constant(I64, self._order)
        with self._own_elements() as (point, row, column):
            place = function.lane(places.get(), column - self._share.first_column)
            point.store(self._kernel.target, self._element(end, row, place))

    def _clear_column(self, pivot: _Pivot) -> None:
        """Makes it a unit vector, and keeps in its place what that makes of the identity's."""
        function, k = self._function, pivot.k
        is_cleared = self._columns.equals(self._splat(k))
        scaled = function.select(is_cleared, 1, self._line(k, pivot.row)) / self._splat(pivot.value)
        with self._own_rows() as row:
            source = function.select(row.equals(pivot.row), k, row)
            multiple = self._splat(self._element(k, source, k)) * scaled
            rest = function.select(is_cleared, 0, self._line(k, source)) - multiple
            self._store_line(k + 1, row, function.select(row.equals(k), scaled, rest))

    def _multiply_pivots(self) -> None:
        function, share = self._function, self._share
        product = function.variable(llvm.constant(DOUBLE, 1))
        with self._pivots() as pivot:
            signed = function.select(pivot.row.equals(pivot.k), pivot.value, pivot.value * -1)
            product.set(product.get() * signed)
            self._clear_below(pivot)
        with function.when((share.first_row + share.first_column).equals(0)):
            self._scope.store(self._kernel.target, product.get())

    def _clear_below(self, pivot: _Pivot) -> None:
        function, k, line = self._function, pivot.k, self._line(pivot.k, pivot.row)
        with self._own_rows() as row, function.when(row > k):
            source = function.select(row.equals(pivot.row), k, row)
            quotient = self._element(k, source, k) / pivot.value
            factor = self._splat(function.select(pivot.value.equals(0), 0, quotient))
            self._store_line(k + 1, row, self._line(k, source) - factor * line)

    @contextlib.contextmanager
    def _pivots(self) -> Iterator[_Pivot]:
        """Loops over the steps. A pivot is the first NaN from row `k` on, or the largest entry."""
        function = self._function
        with function.loop(0, self._order) as k:
            best, value = function.variable(k), function.variable(self._element(k, k, k))
            with function.loop(k + 1, self._order) as row:
                candidate, held = self._element(k, row, k), value.get()
                wins = ~(abs(candidate) <= abs(held)) & held.equals(held)
                best.set(function.select(wins, row, best.get()))
                value.set(function.select(wins, candidate, held))
            yield _Pivot(k=k, row=best.get(), value=value.get())
            self._share.wait()

    def _own_rows(self) -> contextlib.AbstractContextManager[Value]:
        return self._function.loop(self._share.first_row, self._order, self._share.row_step)

    @contextlib.contextmanager
    def _own_elements(self) -> Iterator[tuple[Renderer, Value, Value]]:
        kernel, first = self._kernel, self._share.first_column
        with (
            self._own_rows() as row,
            self._function.loop(first, first + self._share.lanes) as column,
        ):
            yield self._scope.at([(kernel.row, row), (kernel.column, column)]), row, column

    def _splat(self, value: Value) -> Value:
        return self._function.splat(value, self._share.lanes)

    def _address(self, step: Value, row: Value, column: Value) -> Value:
        """In the copy that this step reads."""
        position = ((step & 1) * self._order + row) * self._order + column
        return self._function.offset(self._memory, DOUBLE, position)

    def _element(self, step: Value, row: Value, column: Value) -> Value:
        return self._function.load(DOUBLE, self._address(step, row, column))

    def _line(self, step: Value, row: Value) -> Value:
        address = self._address(step, row, self._share.first_column)
        return self._function.load(DOUBLE.times(self._share.lanes), address)

    def _store_line(self, step: Value, row: Value, line: Value) -> None:
        self._function.store(line, self._address(step, row, self._share.first_column))
