"""Powers, as `exp(y * log(x))` with a logarithm more precise than the result."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lockstep.compiler.codegen.elementary import exponential, logarithm
from lockstep.compiler.codegen.elementary.floats import (
    as_bits,
    as_float,
    clamp,
    fma,
    is_single,
    layout_of,
    polynomial,
    with_sign_of,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr
from lockstep.dtypes import DType

# Every base but one overflows or vanishes under this exponent, which is even like all above it.
_LARGEST_EXPONENT = 2.0**64
# Two to this power, or to its negative, is infinity or zero in float32.
_BEYOND_SINGLES = 160
_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)


def _head(x: Expr) -> Expr:
    """The leading 26 bits of a float64. The product of two heads is exact."""
    return as_float(as_bits(x) & -(1 << 27))


@dataclass(frozen=True)
class _Pair:
    """A number of about 75 bits, as the sum of a float64 and a much smaller one."""

    high: Expr
    low: Expr

    @staticmethod
    def of(high: Expr | float, low: Expr | float = 0.0) -> _Pair:
        return _Pair(ex.scalar(high, DType.FLOAT64), ex.scalar(low, DType.FLOAT64))

    @property
    def value(self) -> Expr:
        return self.high + self.low

    def shortened(self) -> _Pair:
        return _Pair(_head(self.high), self.high - _head(self.high) + self.low)

    def __add__(self, other: _Pair) -> _Pair:
        total = self.high + other.high
        taken = total - self.high
        lost = (self.high - (total - taken)) + (other.high - taken)
        return _Pair(total, lost + (self.low + other.low))

    def __mul__(self, other: _Pair) -> _Pair:
        left, right = self.shortened(), other.shortened()
        return _Pair(left.high * right.high, fma(left.high, right.low, left.low * other.value))


def _precise_log(x: Expr) -> _Pair:
    """Sums the series of `2 * atanh(s)`, where `s = (m - 1) / (m + 1)` for the significand `m`."""
    significand, count = logarithm.split_exponent(x)
    numerator, denominator = significand - 1, significand + 1
    head, divisor = _head(numerator / denominator), _head(denominator)
    residue = (numerator - head * divisor) - head * (significand - (divisor - 1))
    ratio = _Pair(head, residue / denominator)
    square = ratio * ratio
    tail = square.value * polynomial(square.value, [2 / n for n in range(5, 27, 2)])
    series = _Pair.of(2.0) + square * (_Pair.of(*_TWO_THIRDS) + _Pair.of(tail))
    high, low = layout_of(x).ln2
    return _Pair(count * high, count * low) + ratio * series


def _precise_exp(x: _Pair) -> Expr:
    """The exponential of a pair.

    Close enough before its last rounding that an exact result, such as 10**2, stays exact.
    """
    reduced = exponential.reduce_for_scaling(x.value)
    lost = ex.select(abs(x.value) < 1000, x.low - (x.value - x.high), 0)
    fine = fma(reduced.count, -layout_of(x.high).ln2[1], lost)
    rest = reduced.coarse + fine
    curved = _Pair.of(1.0, fma(rest * rest, exponential.beyond_linear(rest), fine))
    return exponential.scale((curved + _Pair.of(reduced.coarse)).value, reduced)


def _log2_of_single(x: Expr) -> Expr:
    """In float64, to 39 bits."""
    significand, count = (ex.cast(n, DType.FLOAT64) for n in logarithm.split_exponent(x))
    ratio = (significand - 1) / (significand + 1)
    series = polynomial(ratio * ratio, [2 / (n * math.log(2)) for n in range(1, 15, 2)])
    return fma(ratio, series, count)


def _exp2_as_single(x: Expr) -> Expr:
    """Of a float64. It has 32 bits before it is rounded, so an exact result stays exact."""
    layout, x = layout_of(x), clamp(x, -_BEYOND_SINGLES, _BEYOND_SINGLES)
    # The last place of this number is worth one, so adding it rounds to a whole number.
    anchor = 1.5 * 2**layout.mantissa + layout.bias
    rest = x - (x + anchor - anchor)
    series = polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(9)])
    return ex.cast(series * as_float(as_bits(x + anchor) << layout.mantissa), DType.FLOAT32)


def _positive_power(x: Expr, y: Expr) -> Expr:
    if is_single(x):
        return _exp2_as_single(ex.cast(y, DType.FLOAT64) * _log2_of_single(x))
    return _precise_exp(_precise_log(x) * _Pair.of(y))


def _is_whole(x: Expr) -> Expr:
    return ex.equal(ex.apply("floor", x), x)


def power(x: Expr, y: Expr) -> Expr:
    """A power, with the special cases of C's `pow`."""
    y = clamp(y, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    is_zero = ex.equal(x, 0)
    is_limit = is_zero | ex.equal(abs(x), math.inf)
    limit = ex.select(is_zero ^ (y < 0), 0, ex.const(math.inf, x.dtype))
    result = ex.select(is_limit, limit, _positive_power(abs(x), y))
    result = ex.select(_is_whole(y) & ~_is_whole(y * 0.5), with_sign_of(result, x), result)
    undefined = ex.is_nan(x) | ex.is_nan(y) | ((x < 0) & ~is_limit & ~_is_whole(y))
    return ex.select(ex.equal(x, 1) | ex.equal(y, 0), 1, ex.select(undefined, math.nan, result))
