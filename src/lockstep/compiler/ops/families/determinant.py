"""Determinants and inverses, by Gaussian elimination with partial pivoting.

Small matrices of a fixed order take one kernel. All others take a loop over their columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import Step, loop
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ranking import position_of_extreme
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.dtypes import DType

_STAGES, _LOWEST_ORDER_FOR_STAGES = 4, 128
_Element = Callable[[Size, Size, Size], Expr]


def _square_matrices(b: Builder, x: Tensor) -> Tensor:
    """`x` with one leading axis, in float64."""
    require_rank(b, x, 2, "the input", or_more=True)
    b.require(ex.equal(*x.shape[-2:]), "the matrices in the shape {} are not square", x.shape)
    shape = (sizes.product(x.shape[:-2]), x.shape[-1], x.shape[-1])
    return views.converted(b, views.reshape(b, x, shape), DType.FLOAT64)


def _are_small(matrices: Tensor) -> bool:
    order = matrices.shape[-1]
    return isinstance(order, int) and 1 < order <= prim.LARGEST_ORDER


def _elements_of(matrices: Tensor) -> _Element:
    return lambda *at: matrices[at]


def _pivots(b: Builder, k: Size, shape: Shape, element: _Element) -> Tensor:
    """The row, from `k` on, with the largest entry in column `k`, in the shape `[count, 1]`."""

    def candidate(n: Size, row: Size) -> Expr:
        return ex.select(ex.less(row, k), -1, abs(element(n, row, k)))

    return position_of_extreme(
        b, b.map(DType.FLOAT64, shape[:2], candidate), "max", axis=1, last=False
    )


@operator("Det")
def determinant(b: Builder, x: Tensor) -> Tensor:
    """In float64, as a running product of pivots leaves float32's range sooner than the result."""
    matrices = _square_matrices(b, x)
    return views.reshape(b, views.converted(b, _determinants(b, matrices), x.dtype), x.shape[:-2])


def _determinants(b: Builder, matrices: Tensor) -> Tensor:
    count, order, _ = matrices.shape
    if _are_small(matrices):
        return b.compute(prim.Eliminate(b.tensor(DType.FLOAT64, [count]), matrices, inverts=False))
    products = b.map(DType.FLOAT64, [count], lambda _: 1)
    # Each step passes over a whole matrix. So a large one takes two columns in a step, and what is
    # done with is cut off now and then.
    stages = _STAGES if sizes.high(order) >= _LOWEST_ORDER_FOR_STAGES else 1
    for stages_left in range(stages, 1, -1):
        pairs, step = matrices.shape[-1] // (2 * stages_left), functools.partial(_eliminate, b, 2)
        (matrices, products), _ = loop(b, pairs, [matrices, products], step, stack_types=[])
        matrices = _without_first(b, matrices, 2 * pairs)
    step = functools.partial(_eliminate, b, 1)
    (_, products), _ = loop(b, matrices.shape[-1], [matrices, products], step, stack_types=[])
    return products


def _without_first(b: Builder, matrices: Tensor, lines: Size) -> Tensor:
    """So many rows and columns."""
    count, order, _ = matrices.shape
    shape = count, sizes.maximum(order - lines, 0), sizes.maximum(order - lines, 0)
    return b.map(matrices.dtype, shape, lambda n, i, j: matrices[n, i + lines, j + lines])


def _eliminate(b: Builder, columns: int, number: Size, carried: list[Tensor]) -> Step:
    """So many columns, in one pass over the matrices."""
    matrices, products = carried
    element = _elements_of(matrices)
    for k in (number * columns + x for x in range(columns)):
        element, products = _cleared(b, k, matrices.shape, element, products)
    return Step([b.map(matrices.dtype, matrices.shape, element), products])


def _cleared(
    b: Builder, k: Size, shape: Shape, element: _Element, products: Tensor
) -> tuple[_Element, Tensor]:
    """Clears column `k` below the diagonal. What lies above or to the left is not read again."""
    pivots = _pivots(b, k, shape, element)
    rows = b.map(DType.FLOAT64, shape[:2], lambda n, x: element(n, ex.to_size(pivots[n, 0]), x))

    def swapped(n: Size, row: Size, column: Size) -> Expr:
        """A walk along a row picks the row once. One down a column picks among its values."""
        is_pivot = ex.equal(pivots[n, 0], row)
        if isinstance(column, Index):
            return element(n, ex.to_size(ex.select(is_pivot, k, row)), column)
        return ex.select(is_pivot, element(n, k, column), element(n, row, column))

    def reduced(n: Size, row: Size, column: Size) -> Expr:
        pivot = rows[n, k]
        factor = ex.select(ex.equal(pivot, 0), 0, swapped(n, row, k) / pivot)
        return swapped(n, row, column) - factor * rows[n, column]

    def product(n: Size) -> Expr:
        return products[n] * ex.select(ex.equal(pivots[n, 0], k), rows[n, k], -rows[n, k])

    return reduced, b.map(products.dtype, products.shape, product)


@operator("Inverse", domain="com.microsoft")
def inverse(b: Builder, x: Tensor) -> Tensor:
    """Gauss-Jordan elimination. As in onnxruntime, a pivot of zero gives infinities or NaN."""
    if not x.dtype.is_float:
        raise ex.TypeMismatch("it takes floats")
    inverses = _inverses(b, _square_matrices(b, x))
    return views.reshape(b, views.converted(b, inverses, x.dtype), x.shape)


def _inverses(b: Builder, matrices: Tensor) -> Tensor:
    if _are_small(matrices):
        output = b.tensor(matrices.dtype, matrices.shape)
        return b.compute(prim.Eliminate(output, matrices, inverts=True))
    unmoved = b.map(DType.INT64, matrices.shape[:2], lambda _, row: row)
    step = functools.partial(_clear_column, b)
    (inverses, places), _ = loop(b, matrices.shape[-1], [matrices, unmoved], step, stack_types=[])

    def element(n: Size, row: Size, column: Size) -> Expr:
        return inverses[n, row, ex.to_size(places[n, column])]

    return b.map(matrices.dtype, matrices.shape, element)


def _clear_column(b: Builder, k: Size, carried: list[Tensor]) -> Step:
    """Makes column `k` a unit vector, and keeps in its place what that makes of the identity's.

    `places` says where each row has been moved, which is also where the inverse's column is.
    """
    matrices, places = carried
    pivots = _pivots(b, k, matrices.shape, _elements_of(matrices))

    def with_column(n: Size, row: Size, column: Size, at_k: int) -> Expr:
        return ex.select(ex.equal(column, k), at_k, matrices[n, row, column])

    def quotient(n: Size, column: Size) -> Expr:
        pivot = ex.to_size(pivots[n, 0])
        return with_column(n, pivot, column, 1) / matrices[n, pivot, k]

    scaled = b.map(matrices.dtype, matrices.shape[::2], quotient)

    def element(n: Size, row: Size, column: Size) -> Expr:
        source = ex.to_size(ex.select(ex.equal(pivots[n, 0], row), k, row))
        cleared = with_column(n, source, column, 0) - matrices[n, source, k] * scaled[n, column]
        return ex.select(ex.equal(row, k), scaled[n, column], cleared)

    def moved(n: Size, row: Size) -> Expr:
        place, pivot = places[n, row], pivots[n, 0]
        return ex.select(ex.equal(place, k), pivot, ex.select(ex.equal(place, pivot), k, place))

    return Step(
        [b.map(matrices.dtype, matrices.shape, element), b.map(places.dtype, places.shape, moved)]
    )
