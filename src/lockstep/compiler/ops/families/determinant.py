"""Determinants and inverses, by Gaussian elimination with partial pivoting.

An inverse is one kernel for small matrices of a fixed order, and else a loop over their columns.
"""

from __future__ import annotations

import functools

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import Step, loop
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ranking import position_of_extreme
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.dtypes import DType


def _square_matrices(b: Builder, x: Tensor) -> Tensor:
    """`x` with one leading axis, in float64."""
    require_rank(b, x, 2, "the input", or_more=True)
    b.require(ex.equal(*x.shape[-2:]), "the matrices in the shape {} are not square", x.shape)
    shape = (sizes.product(x.shape[:-2]), x.shape[-1], x.shape[-1])
    return views.converted(b, views.reshape(b, x, shape), DType.FLOAT64)


def _pivots(b: Builder, k: Size, matrices: Tensor) -> Tensor:
    """The row, from `k` on, with the largest entry in column `k`, in the shape `[count, 1]`."""

    def candidate(n: Size, row: Size) -> Expr:
        return ex.select(ex.less(row, k), -1, abs(matrices[n, row, k]))

    candidates = b.map(DType.FLOAT64, matrices.shape[:2], candidate)
    return position_of_extreme(b, candidates, "max", axis=1, last=False)


@operator("Det")
def determinant(b: Builder, x: Tensor) -> Tensor:
    """In float64, as a running product of pivots leaves float32's range sooner than the result."""
    matrices = _square_matrices(b, x)
    output = b.tensor(DType.FLOAT64, matrices.shape[:1])
    products = b.compute(prim.Eliminate(output, matrices, inverts=False))
    return views.reshape(b, views.converted(b, products, x.dtype), x.shape[:-2])


@operator("Inverse", domain="com.microsoft")
def inverse(b: Builder, x: Tensor) -> Tensor:
    """Gauss-Jordan elimination. As in onnxruntime, a pivot of zero gives infinities or NaN."""
    if not x.dtype.is_float:
        raise ex.TypeMismatch("it takes floats")
    inverses = _inverses(b, _square_matrices(b, x))
    return views.reshape(b, views.converted(b, inverses, x.dtype), x.shape)


def _inverses(b: Builder, matrices: Tensor) -> Tensor:
    if prim.is_small_order(matrices.shape[-1]):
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
    pivots = _pivots(b, k, matrices)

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
