"""Matrix products."""

from __future__ import annotations

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import elementwise, stretch
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
)


@operator("MatMul")
def matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return matrix_product(b, left, right)


@operator("Gemm")
def gemm(
    b: Builder,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    require_rank(b, right, 2, "B")
    left = views.swap_last_axes(b, left) if transA and left.rank > 1 else left
    right = views.swap_last_axes(b, right) if transB else right
    product = matrix_product(b, left, right, left.dtype.computed)
    if addend is None or beta == 0:
        return elementwise(b, lambda x: x * alpha, product, dtype=left.dtype)
    addend = stretch(b, addend, product.shape)
    return elementwise(b, lambda x, y: x * alpha + y * beta, product, addend, dtype=left.dtype)
