"""The rounding of a float32 to an unsigned byte as a clamp, one addition, and the lowest bits."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Apply, Const, Expr
from lockstep.dtypes import DType

# Adding this to a small float32 rounds it to an integer, which then lies in the lowest bits.
ROUNDER = 3 << 22
_LARGEST = DType.UINT8.limits[1]


def _with_rounder(steps: Expr, zero: int) -> Expr:
    raised = ex.select(steps > -zero, steps, -zero)
    clamped = ex.select(raised < _LARGEST - zero, raised, _LARGEST - zero)
    # An odd zero point would turn ties towards the odd codes.
    return clamped + (ROUNDER + zero - zero % 2)


def byte_by_addition(steps: Expr, zero: int) -> Expr:
    """`rint(steps) + zero`, saturated. NaN gives 0."""
    return ex.cast(ex.bitcast(_with_rounder(steps, zero), DType.INT32) + zero % 2, DType.UINT8)


def float_by_addition(steps: Expr, zero: int, *, less: int) -> Expr:
    """That byte `less` another, as a float32."""
    return _with_rounder(steps, zero) - (ROUNDER - zero % 2 + less)


def rounded_from(code: Expr) -> tuple[Expr, int] | None:
    """The steps and the zero point, if `byte_by_addition` has made this code."""
    if code.dtype is not DType.UINT8:
        return None
    node = code
    while isinstance(node, Apply) and node.name in ("cast", "bitcast", "add"):
        node = node.operands[0]
    match node:
        case Apply(name="select", operands=(_, Apply(operands=(_, steps, Const() as low)), _)):
            if steps.dtype is DType.FLOAT32 and -low.value in range(_LARGEST + 1):
                zero = int(-low.value)
                return (steps, zero) if byte_by_addition(steps, zero) is code else None
    return None
