"""Determinants and inverses, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

import functools

from lockstep.compiler.ir import expressions as ex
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

    candidates = b.map(matrices.dtype, matrices.shape[:2], candidate)
    return position_of_extreme(b, candidates, "max", axis=1, last=False)


@operator("Det")
def determinant(b: Builder, x: Tensor) -> Tensor:
    """In float64, as a running product of pivots leaves float32's range sooner than the result."""
    matrices = _square_matrices(b, x)
    count, order, _ = matrices.shape
    start = [matrices, b.map(DType.FLOAT64, [count], lambda _: 1)]
    (_, products), _ = loop(
        b, order, start, lambda k, carried: _eliminate(b, k, *carried), stack_types=[]
    )
    return views.reshape(b, views.converted(b, products, x.dtype), x.shape[:-2])


def _eliminate(b: Builder, k: Size, matrices: Tensor, products: Tensor) -> Step:
    """Clears column `k` below the diagonal. What lies above or to the left is not read again."""
    pivots = _pivots(b, k, matrices)

    def pivot_row(n: Size, column: Size) -> Expr:
        return matrices[n, ex.to_size(pivots[n, 0]), column]

    def reduced(n: Size, row: Size, column: Size) -> Expr:
        source = ex.to_size(ex.select(ex.equal(pivots[n, 0], row), k, row))
        pivot = pivot_row(n, k)
        factor = ex.select(ex.equal(pivot, 0), 0, matrices[n, source, k] / pivot)
        return matrices[n, source, column] - factor * pivot_row(n, column)

    def product(n: Size) -> Expr:
        return products[n] * ex.select(ex.equal(pivots[n, 0], k), pivot_row(n, k), -pivot_row(n, k))

    dtype = matrices.dtype
    return Step([b.map(dtype, matrices.shape, reduced), b.map(dtype, products.shape, product)])


@operator("Inverse", domain="com.microsoft")
def inverse(b: Builder, x: Tensor) -> Tensor:
    """Gauss-Jordan elimination. As in onnxruntime, a pivot of zero gives infinities or NaN."""
    if not x.dtype.is_float:
        raise ex.TypeMismatch("it takes floats")
    matrices = _square_matrices(b, x)
    identities = b.map(
        matrices.dtype, matrices.shape, lambda _, i, j: ex.cast(ex.equal(i, j), matrices.dtype)
    )
    start, order = [matrices, identities], x.shape[-1]
    (_, inverses), _ = loop(b, order, start, functools.partial(_clear_column, b), stack_types=[])
    return views.reshape(b, views.converted(b, inverses, x.dtype), x.shape)


def _clear_column(b: Builder, k: Size, sides: list[Tensor]) -> Step:
    """Gives both `sides` the row operations that make column `k` of the first a unit vector."""
    matrices = sides[0]
    pivots = _pivots(b, k, matrices)

    def reduced(side: Tensor) -> Tensor:
        def quotient(n: Size, column: Size) -> Expr:
            pivot = ex.to_size(pivots[n, 0])
            return side[n, pivot, column] / matrices[n, pivot, k]

        scaled = b.map(side.dtype, side.shape[::2], quotient)

        def element(n: Size, row: Size, column: Size) -> Expr:
            source = ex.to_size(ex.select(ex.equal(pivots[n, 0], row), k, row))
            cleared = side[n, source, column] - matrices[n, source, k] * scaled[n, column]
            return ex.select(ex.equal(row, k), scaled[n, column], cleared)

        return b.map(side.dtype, side.shape, element)

    return Step(list(map(reduced, sides)))
