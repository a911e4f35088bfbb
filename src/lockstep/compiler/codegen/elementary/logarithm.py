"""The logarithm and the functions made of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from lockstep.compiler.codegen.elementary.floats import (
    as_bits,
    as_float,
    fma,
    is_single,
    layout_of,
    polynomial,
    with_sign_of,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Operand
from lockstep.dtypes import DType

Division = Callable[[Expr, Expr], Expr]

# Beyond this, one is lost beside `x` in either type, and `x * x` still fits a float32.
_HUGE = 2.0**56


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """`(m, n)` with `x = m * 2**n` and `m` between sqrt(1/2) and sqrt(2), for a positive `x`."""
    layout = layout_of(x)
    subnormal = x < 2.0 ** (1 - layout.bias)
    bits = as_bits(ex.select(subnormal, x * 2.0**layout.mantissa, x))
    exponent = (bits - as_bits(ex.const(math.sqrt(0.5), x.dtype))) >> layout.mantissa
    count = ex.cast(ex.cast(exponent, DType.INT32), x.dtype)
    significand = as_float(bits - (exponent << layout.mantissa))
    return significand, ex.select(subnormal, count - layout.mantissa, count)


def _log_plus(x: Expr, correction: Operand, divide: Division) -> Expr:
    """`log(x) + correction`, the latter being added before the last rounding."""
    significand, count = split_exponent(x)
    high, low = layout_of(x).ln2
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - f*s, whose first term is exact.
    excess = significand - 1
    ratio = divide(excess, excess + 2)
    square = ratio * ratio
    series = polynomial(square, [2 / n for n in range(3, 11 if is_single(x) else 23, 2)])
    small = fma(ratio, fma(square, series, -excess), fma(count, low, correction))
    result = fma(count, high, excess + small)
    special = ex.select(x < 0, math.nan, ex.select(ex.equal(x, 0), -math.inf, x))
    return ex.select((x > 0) & (x < math.inf), result, special)


def log(x: Expr, divide: Division = operator.truediv) -> Expr:
    return _log_plus(x, 0, divide)


def log1p(x: Expr, divide: Division = operator.truediv) -> Expr:
    rounded = x + 1
    lost = x - (rounded - 1)
    return ex.select(ex.equal(rounded, 1), x, _log_plus(rounded, divide(lost, rounded), divide))


def _area(x: Expr, less_one: Expr) -> Expr:
    """`log(1 + less_one)`, whose argument approaches `2 * x` but overflows before `x` does."""
    logarithm = log1p(ex.select(x > _HUGE, x, less_one))
    return ex.select(x > _HUGE, logarithm + math.log(2), logarithm)


def asinh(x: Expr) -> Expr:
    root = ex.apply("sqrt", fma(x, x, 1))
    return with_sign_of(_area(abs(x), abs(x) + x * x / (1 + root)), x)


def acosh(x: Expr) -> Expr:
    excess = x - 1
    return ex.select(x < 1, math.nan, _area(x, excess + ex.apply("sqrt", excess * (x + 1))))


def atanh(x: Expr) -> Expr:
    result = with_sign_of(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)
    return ex.select(abs(x) > 1, math.nan, result)
