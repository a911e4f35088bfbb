"""Pairwise distances, which sklearn-onnx writes for neighbours and Gaussian processes."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.requirements import require_rank


def squared_distances(b: Builder, rows: Tensor, columns: Tensor) -> Tensor:
    """From each row of one matrix to each column of the other, in the computed type.

    Expanding the square into a matrix product would cancel for nearby points.
    """

    def square(at: Shape, feature: Shape) -> Expr:
        difference = rows[at[0], feature[0]] - columns[feature[0], at[1]]
        return difference * difference

    shape = (rows.shape[0], columns.shape[1])
    return b.reduce("add", rows.dtype.computed, shape, columns.shape[:1], square)


@operator("CDist", domain="com.microsoft")
def pairwise_distances(b: Builder, x: Tensor, y: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """The metrics are those that onnxruntime has."""
    require_choice(b, "metric", metric, ("sqeuclidean", "euclidean"))
    require_one_type(x, y)
    if not x.dtype.is_float:
        raise ex.TypeMismatch("it takes floats")
    for points in (x, y):
        require_rank(b, points, 2, "each input")
    b.require_equal(x.shape[1], y.shape[1], "the inputs' numbers of columns")
    squares = squared_distances(b, x, views.swap_last_axes(b, y))
    if metric == "sqeuclidean":
        return views.converted(b, squares, x.dtype)
    return b.map(x.dtype, squares.shape, lambda *at: ex.apply("sqrt", squares[at]))
