"""Shorter arithmetic for the modes that round anyway, such as the GPU's own exponential.

Activations are within 2e-6 of the exact ones, which is far below what those modes round off.
"""

from __future__ import annotations

import math

from lockstep.compiler.codegen.elementary.floats import polynomial
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.byte_rounding import ROUNDER
from lockstep.compiler.ir.expressions import Apply, Const, Expr
from lockstep.compiler.ir.traversal import has_accumulator, postorder, transform
from lockstep.dtypes import DType

# log2(erfc(x)) / x for positive x, with the least absolute error in erfc (6e-7). It keeps falling.
_LOG_ERFC = (-1.627889, -0.91850936, -0.14866562, 0.02959004, -0.0029441572)


def rough_exp(x: Expr, factor: float = 1.0) -> Expr:
    """`exp(factor * x)`."""
    return ex.apply("rough_exp2", x * (factor / math.log(2)))


def with_rough_activations(root: Expr) -> Expr:
    return transform(transform(root, _rough), _rough_code)


def with_fused_products(root: Expr) -> Expr:
    """A multiple of the accumulator and the sum that takes it become one instruction.

    Other products may lead to an index or a comparison, where a last place matters.
    """
    return transform(root, _fused)


def _fused(node: Expr) -> Expr:
    if isinstance(node, Apply) and node.name == "add" and node.dtype is DType.FLOAT32:
        for product, addend in (node.operands, node.operands[::-1]):
            is_product = isinstance(product, Apply) and product.name == "mul"
            if is_product and has_accumulator(product):
                return ex.apply("fma", *product.operands, addend)
    return node


def _rough(node: Expr) -> Expr:
    if node.dtype is not DType.FLOAT32:
        return node
    match node:
        case Apply(name="div", operands=(top, low)) if (
            x := under_one_plus("exp", low)
        ) is not None:
            return top * ex.apply("rough_inverse", 1 + rough_exp(x))
        case Apply(
            name="fma", operands=(Apply(name="erf") as erf, Const(value=0.5), Const(value=0.5))
        ):
            return _one_plus_erf(erf.operands[0]) * 0.5
    if (x := under_one_plus("erf", node)) is not None:
        return _one_plus_erf(x)
    if (x := under_one_plus("tanh", node)) is not None:
        return 2 * ex.apply("rough_inverse", 1 + rough_exp(x, -2))
    return node


def _rough_code(node: Expr) -> Expr:
    """The code of a rough activation takes one multiply-add, as its ties are blurred already."""
    if not (isinstance(node, Apply) and node.name in ("nearest_byte", "nearest_e4m3")):
        return node
    if not any(isinstance(x, Apply) and x.name == "rough_exp2" for x in postorder([node])):
        return node
    (steps,), zero = node.operands, None
    match steps:
        case Apply(name="sub", operands=(Apply(name="add", operands=(exact, rounder)), shifted)):
            if rounder is ex.const(ROUNDER, steps.dtype):
                steps, zero = exact, rounder - shifted
    real, factor = _factored(steps)
    real = with_fused_products(real)
    return ex.apply(
        node.name, real * factor if zero is None else ex.apply("fma", real, factor, zero)
    )


def _factored(value: Expr) -> tuple[Expr, Expr]:
    """The value as a product, whose second factor gathers a scale's inverse and a GELU's half."""
    match value:
        # A quotient, by the two parts of the divisor's inverse.
        case Apply(name="fma", operands=(real, high, Apply(name="mul", operands=(same, low)))):
            if same is real and not (high + low).indices:
                rest, factor = _factored(real)
                return rest, factor * (high + low)
        case Apply(name="mul", operands=(first, second)):
            rest, factor = _factored(first)
            is_half = second is ex.const(0.5, value.dtype)
            return (rest, factor * second) if is_half else (rest * second, factor)
    return value, ex.const(1, value.dtype)


def under_one_plus(function: str, node: Expr) -> Expr | None:
    """`x`, if the node is `1 + function(x)`."""
    if isinstance(node, Apply) and node.name == "add":
        for one, other in (node.operands, node.operands[::-1]):
            if (
                one is ex.const(1, node.dtype)
                and isinstance(other, Apply)
                and other.name == function
            ):
                return other.operands[0]
    return None


def _one_plus_erf(x: Expr) -> Expr:
    scale = 1.0
    match x:
        # An exported GELU divides by the root of two, which would take as long as all the rest.
        case Apply(name="div", operands=(dividend, Const(value=divisor))) if 1 < divisor < 2:
            x, scale = dividend, 1 / divisor
    coefficients = [value * scale**power for power, value in enumerate(_LOG_ERFC, 1)]
    tail = ex.apply("rough_exp2", abs(x) * polynomial(abs(x), coefficients))
    return ex.select(x < 0, tail, 2 - tail)
