"""The division by a constant scale before a rounding, as two multiplications.

They miss the quotient by a last place at most, so only a value next to a tie could get another
code. All those are tried.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow, traversal
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.expressions import Apply, Const, Expr, Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood
from lockstep.compiler.rewrite.quantized.codes import LARGEST_CODE, rounding_in
from lockstep.compiler.rewrite.quantized.float8 import E4M3
from lockstep.dtypes import Array, DType

# The last places on either side of a tie.
_NEIGHBOURS = np.arange(-8, 9, dtype=np.int32)
# Beyond these, a part of the inverse could leave the normal numbers.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-40, 2.0**40


def multiply_by_inverse(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    if not isinstance(step, prim.Map):
        return None
    steps: Expr | None
    if (rounding := rounding_in(step)) is not None:
        steps, levels = rounding.steps, np.arange(LARGEST_CODE + 1.0) - rounding.zero
    elif step.output.dtype is E4M3:
        every_code = np.arange(LARGEST_CODE + 1, dtype=np.uint8).view(E4M3.numpy).astype(float)
        steps, levels = narrow.saturated_from(step.body), np.unique(every_code)[:-1]
    else:
        return None
    match steps:
        case Apply(name="div", operands=(real, Const(value=scale))):
            if not _LEAST_SCALE < scale < _LARGEST_SCALE:
                return None
        case _:
            return None
    body = traversal.replace(step.body, {steps: _over(real, scale)})
    ties = ((levels[1:] + levels[:-1]) / 2 * scale).astype(np.float32)
    near = (ties.view(np.int32)[:, None] + _NEIGHBOURS).view(np.float32).ravel()
    if not np.array_equal(_values_at(body, real, near), _values_at(step.body, real, near)):
        raise Decline("a value next to a tie would get another code")
    return [replace(step, body=body)]


def _over(real: Expr, scale: float) -> Expr:
    """Both parts of the inverse are positive, so that an infinity does not meet its opposite."""
    high = np.float32(1 / scale)
    if float(high) * scale == 1:
        return real * float(high)
    high = high if float(high) * scale < 1 else np.nextafter(high, np.float32(0))
    return ex.apply("fma", real, float(high), real * (1 / scale - float(high)))


def _values_at(body: Expr, real: Expr, values: Array) -> Array:
    at = Index("value", len(values))
    sample = Tensor("values", DType.FLOAT32, values.shape, values)[at]
    return Grid((at,), {}, {}).full(traversal.replace(body, {real: sample}))
