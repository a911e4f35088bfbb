"""Shorter arithmetic for the modes that round anyway, such as the GPU's own exponential.

Activations are within 2e-6 of the exact ones, which is far below what those modes round off.
"""

from __future__ import annotations

import math

from lockstep.compiler.codegen.elementary.floats import polynomial
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Apply, Const, Expr
from lockstep.compiler.ir.traversal import postorder, transform
from lockstep.dtypes import DType

# log2(erfc(x)) / x for positive x, with the least absolute error in erfc (6e-7). It keeps falling.
_LOG_ERFC = (-1.627889, -0.91850936, -0.14866562, 0.02959004, -0.0029441572)


def rough_exp(x: Expr, factor: float = 1.0) -> Expr:
    """`exp(factor * x)`."""
    return ex.apply("rough_exp2", x * (factor / math.log(2)))


def with_rough_activations(root: Expr) -> Expr:
    return transform(root, _rough)


def with_fused_products(root: Expr) -> Expr:
    """A multiple of the accumulator and the sum that takes it become one instruction.

    Other products may lead to an index or a comparison, where a last place matters.
    """
    return transform(root, _fused)


def _fused(node: Expr) -> Expr:
    if isinstance(node, Apply) and node.name == "add" and node.dtype is DType.FLOAT32:
        for product, addend in (node.operands, node.operands[::-1]):
            is_product = isinstance(product, Apply) and product.name == "mul"
            if is_product and ex.Accumulator(node.dtype) in postorder([product]):
                return ex.apply("fma", *product.operands, addend)
    return node


def _rough(node: Expr) -> Expr:
    if node.dtype is not DType.FLOAT32:
        return node
    match node:
        case Apply(name="div", operands=(top, low)) if (
            x := _under_one_plus("exp", low)
        ) is not None:
            return top * ex.apply("rough_inverse", 1 + rough_exp(x))
        case Apply(
            name="fma", operands=(Apply(name="erf") as erf, Const(value=0.5), Const(value=0.5))
        ):
            return _one_plus_erf(erf.operands[0]) * 0.5
    if (x := _under_one_plus("erf", node)) is not None:
        return _one_plus_erf(x)
    if (x := _under_one_plus("tanh", node)) is not None:
        return 2 * ex.apply("rough_inverse", 1 + rough_exp(x, -2))
    return node


def _under_one_plus(function: str, node: Expr) -> Expr | None:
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
    match x:
        # An exported GELU divides by the root of two, which would take as long as all the rest.
        case Apply(name="div", operands=(dividend, Const(value=divisor))) if 1 < divisor < 2:
            x = dividend * (1 / divisor)
    tail = ex.apply("rough_exp2", abs(x) * polynomial(abs(x), _LOG_ERFC))
    return ex.select(x < 0, tail, 2 - tail)
