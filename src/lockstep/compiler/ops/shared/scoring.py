"""The masks and biases of onnxruntime's fused attention operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import (
    elementwise,
    read_broadcast,
    require_stretchable,
)
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.dtypes import DType

MASKED = -10000.0


@dataclass(frozen=True)
class Scoring:
    """What these operators do to the products. A mask only lowers a score, by `masked`."""

    mask: Tensor | None
    bias: Tensor | None
    scale: float
    masked: float
    causal: bool

    @property
    def may_hide_a_row(self) -> bool:
        return bool(self.bias or self.mask)

    def function(self, b: Builder, query: Tensor, key: Tensor, past: Size) -> attending.Score:
        shape = attending.scores_shape(query, key)
        factor = attending.scale_for(query, self.scale or None)
        is_kept = _mask_reader(b, self.mask, shape) if self.mask else None
        if self.bias:
            require_stretchable(b, self.bias, shape)

        def score(product: Expr, at: Shape) -> Expr:
            result = product * factor
            if self.bias:
                result = result + read_broadcast(b, self.bias, at, shape)
            if is_kept:
                result = result + ex.select(is_kept(at), ex.const(0, result.dtype), self.masked)
            if self.causal:
                # The last query sees every key, even if there are more keys than tokens.
                visible = ex.at_most(at[3], at[2] + past) | ex.equal(at[2], shape[2] - 1)
                result = ex.select(visible, result, -math.inf)
            return result

        return score


def _mask_reader(b: Builder, mask: Tensor, shape: Shape) -> Callable[[Shape], Expr]:
    """Tells which keys a mask keeps: by flags, or by each sequence's end and perhaps its start."""
    batch = shape[0]
    if mask.rank == 1:
        entries = mask.shape[0]
        forms = [ex.equal(entries, count) for count in (batch, 2 * batch, 3 * batch + 2)]
        problem = "a mask of {} entries does not fit a batch of {}"
        b.require(forms[0] | forms[1] | forms[2], problem, entries, batch)

        def end(n: Size) -> Expr:
            return b.checked_value(mask[n], mask[n] < 0, "a length in the mask is negative")

        ends = b.map(mask.dtype, [batch], end)

        def is_inside(at: Shape) -> Expr:
            start = ex.load(mask, (batch + at[0],), forms[1])
            return ex.at_most(start, at[3]) & ex.less(at[3], ends[at[0]])

        return is_inside
    if mask.rank not in (2, 3):
        raise b.unsupported(f"a mask of rank {mask.rank}")
    flags = views.reshape(b, mask, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    require_stretchable(b, flags, shape)
    return lambda at: read_broadcast(b, flags, at, shape) > 0


def plus_bias(b: Builder, x: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return views.converted(b, x, dtype)
    require_shape(b, bias, x.shape[-1:], "the bias")
    return elementwise(b, Expr.__add__, x, bias, dtype=dtype)
