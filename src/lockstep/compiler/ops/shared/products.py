"""The matrix product with NumPy's broadcasting."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import broadcast_shapes, stretch
from lockstep.dtypes import DType


def matrix_product(b: Builder, left: Tensor, right: Tensor, dtype: DType | None = None) -> Tensor:
    """NumPy's `matmul`. `dtype` may keep the product of narrow floats in float32."""
    if left.dtype is not right.dtype or 0 in (left.rank, right.rank):
        raise ex.TypeMismatch("a matrix product needs operands of one type and of rank 1 or more")
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    problem = "the inner sizes of the shapes {} and {} differ"
    shapes = left.shape, right.shape
    left = left if rows else views.reshape(b, left, (1, *left.shape))
    right = right if columns else views.reshape(b, right, (*right.shape, 1))
    b.require(ex.equal(left.shape[-1], right.shape[-2]), problem, *shapes)
    batch = broadcast_shapes(b, left.shape[:-2], right.shape[:-2])
    output = b.tensor(dtype or left.dtype, (*batch, left.shape[-2], right.shape[-1]))
    b.emit(prim.MatMul(output, _over_batch(b, left, batch), _over_batch(b, right, batch)))
    return views.reshape(b, output, (*batch, *rows, *columns))


def _over_batch(b: Builder, x: Tensor, batch: Shape) -> Tensor:
    """`x` with the product's rank, each leading axis being either the product's or 1."""
    x = views.reshape(b, x, (1,) * (len(batch) + 2 - x.rank) + x.shape)
    leading = [1 if own == 1 else extent for own, extent in zip(x.shape, batch, strict=False)]
    return stretch(b, x, (*leading, *x.shape[-2:]))
