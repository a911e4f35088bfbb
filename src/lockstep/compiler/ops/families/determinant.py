"""Determinants and inverses, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.dtypes import DType


def _square_matrices(b: Builder, x: Tensor) -> Tensor:
    """`x` with one leading axis, in float64."""
    require_rank(b, x, 2, "the input", or_more=True)
    b.require(ex.equal(*x.shape[-2:]), "the matrices in the shape {} are not square", x.shape)
    shape = (sizes.product(x.shape[:-2]), x.shape[-1], x.shape[-1])
    return views.converted(b, views.reshape(b, x, shape), DType.FLOAT64)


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
    matrices = _square_matrices(b, x)
    output = b.tensor(DType.FLOAT64, matrices.shape)
    inverses = b.compute(prim.Eliminate(output, matrices, inverts=True))
    return views.reshape(b, views.converted(b, inverses, x.dtype), x.shape)
