"""The elementary functions, written once in the scalar operations that every device has.

They are free of loads and loops. None relies on `fma` rounding only once in float64, or
on a product and a sum staying apart, but sums must not be reordered.
"""

from __future__ import annotations

from collections.abc import Callable

from lockstep.compiler.codegen.elementary import (
    exponential,
    logarithm,
    power,
    remainder,
    sigmoidal,
    trigonometric,
)
from lockstep.compiler.codegen.elementary.floats import is_single
from lockstep.compiler.ir.expressions import Apply, Const, Expr, Fold
from lockstep.compiler.ir.traversal import substitute, transform

__all__ = ["ELEMENTARY", "expand_elementary", "expand_softmax_terms"]

ELEMENTARY: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": sigmoidal.tanh,
    "erf": sigmoidal.erf,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "pow": power.power,
    "rem": remainder.remainder,
}


def _expand_divisor(node: Expr) -> Expr:
    match node:
        case Apply(name="add", operands=(Const(value=1), Apply(name="exp", operands=(x,)))):
            return exponential.one_plus_exp(x) if is_single(x) else node
    return node


def _expand(node: Expr) -> Expr:
    if isinstance(node, Apply) and node.name in ELEMENTARY and node.dtype.is_float:
        return ELEMENTARY[node.name](*node.operands)
    return node


def expand_elementary(root: Expr) -> Expr:
    """`root` without elementary functions and without remainders of floats."""
    return transform(transform(root, _expand_divisor), _expand)


def expand_softmax_terms(root: Expr) -> Expr:
    """`root` with a shorter form for the exponential of an element less the maximum of its row."""

    def expand(node: Expr) -> Expr:
        match node:
            case Apply(
                name="exp", operands=(Apply(name="sub", operands=(element, Fold() as peak)) as x,)
            ) if is_single(x) and _is_below(element, peak):
                return exponential.exp_of_nonpositive(x)
        return node

    return transform(root, expand)


def _is_below(element: Expr, peak: Fold) -> bool:
    if peak.operation != "max" or len(peak.over) != 1:
        return False
    (step,) = peak.over
    positions = (x for x in element.indices if x.extent == step.extent)
    return any(substitute(peak.body, {step: x}) is element for x in positions)
