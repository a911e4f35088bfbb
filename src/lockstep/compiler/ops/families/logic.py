"""Comparisons, truth values and bits, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.broadcasting import elementwise
from lockstep.compiler.ops.shared.operands import numeric, require_one_type
from lockstep.dtypes import DType

_ORDERINGS = {
    "Less": Expr.__lt__,
    "LessOrEqual": Expr.__le__,
    "Greater": Expr.__gt__,
    "GreaterOrEqual": Expr.__ge__,
}
_CONNECTIVES = {"And": Expr.__and__, "Or": Expr.__or__, "Xor": Expr.__xor__}
_SHIFTS = {"LEFT": Expr.__lshift__, "RIGHT": Expr.__rshift__}


def _unary(function: Callable[[Expr], Expr], dtype: DType | None = None) -> Callable[..., Tensor]:
    return lambda b, x: numeric(b, function, x, dtype=dtype)


def _binary(function: Callable[..., Expr], dtype: DType | None = None) -> Callable[..., Tensor]:
    return lambda b, x, y: numeric(b, function, x, y, dtype=dtype)


for _name, _function in _ORDERINGS.items():
    operator(_name)(_binary(_function, DType.BOOL))
for _name, _function in _CONNECTIVES.items():
    operator(_name)(_binary(_function, DType.BOOL))
    operator(f"Bitwise{_name}")(_binary(_function))
operator("Not")(_unary(Expr.__invert__, DType.BOOL))
operator("BitwiseNot")(_unary(Expr.__invert__))
operator("IsNaN")(_unary(ex.is_nan, DType.BOOL))


@operator("Equal")
def equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require_one_type(x, y)
    return elementwise(b, ex.equal, x, y, dtype=DType.BOOL)


@operator("BitShift")
def bit_shift(b: Builder, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    require_choice(b, "direction", direction, _SHIFTS)
    return numeric(b, _SHIFTS[direction], x, count)


@operator("Where")
def where(b: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    require_one_type(if_true, if_false)
    return elementwise(b, ex.select, condition, if_true, if_false, dtype=if_true.dtype)


@operator("IsInf")
def is_inf(b: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def matches(value: Expr) -> Expr:
        negative = ex.equal(value, -math.inf) if detect_negative else ex.FALSE
        return negative | (ex.equal(value, math.inf) if detect_positive else ex.FALSE)

    if not x.dtype.is_float:
        raise ex.TypeMismatch("its input must be a float")
    return numeric(b, matches, x, dtype=DType.BOOL)
