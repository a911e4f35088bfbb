"""The divisions in float32 activations and logarithms, correctly rounded and yet without a branch.

The assembler tests each division for extreme operands. Those branches make a thread's divisions
wait for each other, and an epilogue has too few warps to hide that. An activation's operands are
known, so it takes only the steps that the card takes for moderate ones.
"""

from __future__ import annotations

import math

from lockstep.compiler.codegen.cuda.approximations import under_one_plus
from lockstep.compiler.codegen.elementary.floats import clamp, fma
from lockstep.compiler.codegen.elementary.logarithm import log, log1p
from lockstep.compiler.codegen.elementary.sigmoidal import SINGLE_ERF, SINGLE_TANH
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Apply, Const, Expr
from lockstep.compiler.ir.traversal import transform
from lockstep.dtypes import DType

# Times this, every finite divisor has an inverse that is no subnormal.
_SCALE = 2.0**-8
# From here on, the error function of a number's half is one.
_SATURATED = 8.0


def without_division_tests(root: Expr) -> Expr:
    """The results stay the same, to the bit."""
    return transform(transform(root, _in_gelu), _in_activation)


def _in_gelu(node: Expr) -> Expr:
    """An exported GELU divides by the root of two. Adding one hides what underflows there."""
    match under_one_plus("erf", node):
        case Apply(name="div", operands=(x, Const() as divisor)) if (
            node.dtype is DType.FLOAT32 and 1 < divisor.value < 2
        ):
            inverse = ex.const(1 / divisor.value, node.dtype)
            quotient = _corrected(clamp(x, -_SATURATED, _SATURATED), divisor, inverse)
            return 1 + ex.apply("erf", quotient)
    return node


def _in_activation(node: Expr) -> Expr:
    if node.dtype is not DType.FLOAT32:
        return node
    match node:
        case Apply(name="div", operands=(Const(value=1), divisor)) if (
            under_one_plus("exp", divisor) is not None
        ):
            return _inverse_from_one_on(divisor)
        case Apply(name="erf" | "tanh", operands=(x,)):
            return _quotient(*(SINGLE_ERF if node.name == "erf" else SINGLE_TANH).fraction(x))
        case Apply(name="log" | "log1p", operands=(x,)):
            return (log if node.name == "log" else log1p)(x, _quotient)
    return node


def _quotient(dividend: Expr, divisor: Expr) -> Expr:
    return _corrected(dividend, divisor, _refined(divisor, ex.apply("rough_inverse", divisor)))


def _refined(divisor: Expr, inverse: Expr) -> Expr:
    """A step of Newton's method."""
    return fma(inverse, fma(-divisor, inverse, 1), inverse)


def _corrected(dividend: Expr, divisor: Expr, inverse: Expr) -> Expr:
    """Markstein's quotient, for a positive divisor. A zero keeps its sign."""
    quotient = dividend * inverse
    return fma(-inverse, fma(divisor, quotient, -dividend), quotient)


def _inverse_from_one_on(divisor: Expr) -> Expr:
    inverse = ex.apply("rough_inverse", divisor * _SCALE) * _SCALE
    return ex.select(divisor < math.inf, _refined(divisor, inverse), inverse)
