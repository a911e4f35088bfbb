"""The circular functions and their inverses, from Taylor series over a reduced range."""

from __future__ import annotations

import math
from collections.abc import Callable

from lockstep.compiler.codegen.elementary.floats import (
    as_bits,
    is_single,
    odd_series,
    polynomial,
    with_sign_of,
)
from lockstep.compiler.codegen.elementary.turns import few_quarter_turns, quarter_turns
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr


def _sine_after(count: Expr, rest: Expr) -> Expr:
    """The sine of `count` quarter turns plus `rest`."""
    degree = 10 if is_single(rest) else 17
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(degree + 1)]
    sine, cosine = odd_series(rest, series[3::2]), polynomial(rest * rest, series[::2])
    value = ex.select(ex.equal(count & 1, 0), sine, cosine)
    return ex.select(ex.equal(count & 2, 0), value, -value)


def _cosine_after(count: Expr, rest: Expr) -> Expr:
    return _sine_after(count + 1, rest)


def _tangent_after(count: Expr, rest: Expr) -> Expr:
    return _sine_after(count, rest) / _cosine_after(count, rest)


def _of_magnitude(function: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    return ex.apply("unless_nan", function(*few_quarter_turns(x)), function(*quarter_turns(x)))


def sin(x: Expr) -> Expr:
    return with_sign_of(_of_magnitude(_sine_after, x), x)


def cos(x: Expr) -> Expr:
    return _of_magnitude(_cosine_after, x)


def tan(x: Expr) -> Expr:
    return with_sign_of(_of_magnitude(_tangent_after, x), x)


def _angle(rise: Expr, run: Expr) -> Expr:
    """`atan(rise / run)` for sides that are not negative, from the nearest multiple of pi/4."""
    edge = math.tan(math.pi / 8)
    flat, steep = rise <= run * edge, run < rise * edge
    numerator = ex.select(flat, rise, ex.select(steep, -run, rise - run))
    denominator = ex.select(flat, run, ex.select(steep, rise, rise + run))
    start = ex.select(flat, 0, ex.select(steep, math.pi / 2, ex.const(math.pi / 4, rise.dtype)))
    terms = 9 if is_single(rise) else 20
    series = [(-1) ** n / (2 * n + 1) for n in range(1, terms + 1)]
    return start + odd_series(numerator / denominator, series)


def _other_side(x: Expr) -> Expr:
    """The other leg of a right triangle whose hypotenuse is one."""
    return ex.apply("sqrt", (1 - x) * (1 + x))


def atan(x: Expr) -> Expr:
    return with_sign_of(_angle(abs(x), ex.const(1, x.dtype)), x)


def asin(x: Expr) -> Expr:
    return with_sign_of(_angle(abs(x), _other_side(x)), x)


def acos(x: Expr) -> Expr:
    angle = _angle(_other_side(x), abs(x))
    return ex.select(as_bits(x) < 0, math.pi - angle, angle)
