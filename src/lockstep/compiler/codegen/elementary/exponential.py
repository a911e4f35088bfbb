"""The exponential and the functions made of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lockstep.compiler.codegen.elementary.floats import (
    as_bits,
    as_float,
    clamp,
    fma,
    is_single,
    layout_of,
    odd_series,
    polynomial,
    with_sign_of,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Apply, Expr

# The least relative error (9e-8) within ln(2)/2 of zero, by Lawson's reweighted least squares.
_SINGLE_EXP = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)


@dataclass(frozen=True)
class Reduced:
    """`x = count * ln(2) + rest`, for a whole `count` that leaves a rest of at most ln(2)/2.

    The low bits of `biased` hold `count` plus an offset. `coarse` is an exact first try at `rest`.
    """

    count: Expr
    biased: Expr
    coarse: Expr

    @property
    def rest(self) -> Expr:
        return fma(self.count, -layout_of(self.count).ln2[1], self.coarse)


def _reduce(x: Expr, offset: int) -> Reduced:
    layout = layout_of(x)
    # The last place of this number is worth one, so adding it rounds to a whole number.
    anchor = 1.5 * 2**layout.mantissa + offset
    anchored = fma(x, 1 / math.log(2), anchor)
    count = anchored - anchor
    return Reduced(count, as_bits(anchored, signed=False), fma(count, -layout.ln2[0], x))


def reduce_for_scaling(x: Expr, doublings: int = 0) -> Reduced:
    """The range reduction of `x`, clamped to where `scale` gives zero and infinity anyway.

    At the lower end both of its factors are zero, so that a masked score of minus infinity takes
    no slow path for subnormals.
    """
    offset = 2 * layout_of(x).bias + doublings
    return _reduce(clamp(x, -offset * math.log(2), offset * math.log(2)), offset)


def scale(value: Expr, reduced: Reduced) -> Expr:
    """`value * 2**(count + doublings)`. Two factors reach subnormals and infinity; one cannot."""
    return _scaled(value, reduced.biased)


def _scaled(value: Expr, biased: Expr) -> Expr:
    half, mantissa = biased >> 1, layout_of(value).mantissa
    return value * as_float(half << mantissa) * as_float((biased - half) << mantissa)


def parts_of_scaled(node: Expr) -> tuple[Expr, Expr] | None:
    """The value and the exponent, as a float, if the node is a result of `scale`."""
    match node:
        case Apply(
            name="mul",
            operands=(
                Apply(name="mul", operands=(value, _)),
                Apply(operands=(Apply(name="shl", operands=(Apply(operands=(biased, _)), _)),)),
            ),
        ) if biased.dtype is as_bits(value, signed=False).dtype and node is _scaled(value, biased):
            layout = layout_of(value)
            return value, as_float(biased) - (1.5 * 2**layout.mantissa + 2 * layout.bias)
    return None


def beyond_linear(rest: Expr) -> Expr:
    """`(exp(rest) - 1 - rest) / rest**2`, from the Taylor series."""
    degree = 7 if is_single(rest) else 13
    return polynomial(rest, [1 / math.factorial(n) for n in range(2, degree + 1)])


def exp(x: Expr, doublings: int = 0) -> Expr:
    """`exp(x) * 2**doublings`."""
    reduced = reduce_for_scaling(x, doublings)
    rest = reduced.rest
    if is_single(x):
        return scale(polynomial(rest, _SINGLE_EXP), reduced)
    return scale(fma(rest * rest, beyond_linear(rest), rest) + 1, reduced)


def exp_of_nonpositive(x: Expr) -> Expr:
    """The bits of `exp`, in float32. One factor reaches the subnormals if the series is smaller."""
    layout = layout_of(x)
    halvings = layout.mantissa + 2
    offset = layout.bias + halvings
    reduced = _reduce(ex.apply("max", x, -offset * math.log(2)), offset)
    small = polynomial(reduced.rest, [2.0**-halvings * coefficient for coefficient in _SINGLE_EXP])
    return small * as_float(reduced.biased << layout.mantissa)


def one_plus_exp(x: Expr) -> Expr:
    """The divisor of a sigmoid, in float32. It needs no subnormal, so one factor scales enough."""
    layout = layout_of(x)
    # Half the power of two is used, as the whole one may overflow when the result does not.
    reduced = _reduce(clamp(x, -40, (layout.bias + 2) * math.log(2)), layout.bias - 1)
    doubled = polynomial(reduced.rest, [2 * coefficient for coefficient in _SINGLE_EXP])
    return fma(doubled, as_float(reduced.biased << layout.mantissa), 1)


def expm1(x: Expr) -> Expr:
    layout = layout_of(x)
    # Half the power of two is used, as the whole one may overflow when the result does not.
    reduced = _reduce(clamp(x, -40, (layout.bias + 1.25) * math.log(2)), layout.bias - 1)
    rest, half = reduced.rest, as_float(reduced.biased << layout.mantissa)
    result = fma(fma(rest * rest, beyond_linear(rest), rest), half, half - 0.5) * 2
    return ex.select(abs(x) < 2.0 ** -(layout.mantissa + 1), x, result)


def sinh(x: Expr) -> Expr:
    degree = 11 if is_single(x) else 19
    small = odd_series(abs(x), [1 / math.factorial(n) for n in range(3, degree + 1, 2)])
    half = exp(abs(x), -1)
    return with_sign_of(ex.select(abs(x) < 1, small, half - 0.25 / half), x)


def cosh(x: Expr) -> Expr:
    half = exp(abs(x), -1)
    return ex.select(ex.equal(x, 0), 1, half + 0.25 / half)
