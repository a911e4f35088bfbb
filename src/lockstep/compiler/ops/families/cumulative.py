"""Running sums and products."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.views import replaced


@operator("CumSum")
@operator("CumProd")
def accumulate(
    b: Builder, x: Tensor, axis_input: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    b.single_value(axis_input, "axis")
    axis, wide = b.axis(b.integers(axis_input)[0], x.rank), x.dtype.computed
    operation = "add" if b.node.op_type == "CumSum" else "mul"

    def oriented(at: Shape, skipped: int = 0) -> Shape:
        position = at[axis] - skipped
        return replaced(at, axis, x.shape[axis] - 1 - position if reverse else position)

    def term(*at: Size) -> Expr:
        if not exclusive:
            return x[oriented(at)]
        exists = ex.less(0, at[axis])
        return ex.select(
            exists, ex.load(x, oriented(at, 1), exists), neutral_element(operation, wide)
        )

    terms = b.map(wide, x.shape, term)
    totals = b.compute(prim.Scan(b.tensor(wide, x.shape), operation, terms, axis))
    if wide is x.dtype and not reverse:
        return totals
    return b.map(x.dtype, x.shape, lambda *at: totals[oriented(at)])
