"""Rewrites expressions into what every device computes alike, without traps or undefined cases.

Afterwards there is no elementary function, `min` or `max`. An integer divisor is neither 0 nor -1,
a shift's count is below the width, and a float that becomes an integer fits into it.
"""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.elementary import expand_elementary
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Apply, Const, Expr
from lockstep.compiler.ir.traversal import transform
from lockstep.dtypes import DType, integer_type


@functools.lru_cache(maxsize=256)
def legalize(root: Expr) -> Expr:
    return transform(expand_elementary(root), _legal)


def combine(operation: str, left: Expr, right: Expr) -> Expr:
    """One step of a fold, for operands that are legal already."""
    return _legal(ex.apply(operation, left, right))


def _legal(node: Expr) -> Expr:
    match node:
        case Apply(name="min" | "max"):
            return _extreme(node.name, *node.operands)
        case Apply(name="div" | "rem") if node.dtype.is_integer:
            return _division(node.name, *node.operands)
        case Apply(name="shl" | "shr"):
            return _shift(node.name, *node.operands)
        case Apply(name="abs", operands=(value,)) if node.dtype.is_integer:
            return ex.select(value < 0, -value, value) if node.dtype.is_signed else value
        case Apply(name="cast", operands=(value,)) if (
            value.dtype.is_float and node.dtype.is_integer
        ):
            return _saturated(value, node.dtype)
    return node


def _extreme(name: str, left: Expr, right: Expr) -> Expr:
    """A minimum or a maximum as comparisons, which gives NaN if either operand is NaN."""
    first, other = (right, left) if isinstance(right, Const) else (left, right)
    wins = first < other if name == "min" else first > other
    if not first.dtype.is_float:
        return ex.select(wins, first, other)
    if isinstance(other, Const):
        return ex.select(wins | ex.is_nan(first), first, other)
    # The inner choice is one instruction on x86, which halves the latency of a fold's step.
    return ex.select(ex.is_nan(first), first, ex.select(wins, first, other))


def _division(name: str, dividend: Expr, divisor: Expr) -> Expr:
    is_zero = ex.equal(divisor, 0)
    negates = ex.equal(divisor, -1) if divisor.dtype.is_signed else ex.FALSE
    result = Apply(name, dividend.dtype, (dividend, ex.select(is_zero | negates, 1, divisor)))
    return result if name == "rem" else ex.select(is_zero, 0, ex.select(negates, -dividend, result))


def _shift(name: str, value: Expr, count: Expr) -> Expr:
    bits = value.dtype.bits
    fits = ex.bitcast(count, integer_type(bits, signed=False)) < bits
    shifted = Apply(name, value.dtype, (value, ex.select(fits, count, bits - 1)))
    return shifted if name == "shr" and value.dtype.is_signed else ex.select(fits, shifted, 0)


def _saturated(value: Expr, dtype: DType) -> Expr:
    lowest, highest = dtype.limits
    if dtype.bits <= 16:
        # Every float type holds these bounds, and each choice is one minimum or maximum.
        number = ex.select(ex.is_nan(value), 0, value) if dtype.is_signed else value
        raised = ex.select(number > lowest, number, lowest)
        return Apply("cast", dtype, (ex.select(raised < highest, raised, highest),))
    # Both bounds are powers of two or zero, which every float type holds exactly.
    too_small, too_large = value <= float(lowest), value >= float(highest + 1)
    inside = ex.select((value > float(lowest)) & (value < float(highest + 1)), value, 0)
    return ex.select(
        too_large, highest, ex.select(too_small, lowest, Apply("cast", dtype, (inside,)))
    )
