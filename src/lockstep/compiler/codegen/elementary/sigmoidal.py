"""The hyperbolic tangent and the error function, which activations spend their time in."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lockstep.compiler.codegen.elementary.exponential import exp, expm1
from lockstep.compiler.codegen.elementary.floats import (
    clamp,
    fma,
    is_single,
    polynomial,
    with_sign_of,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr


@dataclass(frozen=True)
class _OddRational:
    """`x * numerator(x**2) / denominator(x**2)` in float32.

    The coefficients give the least relative error, by Lawson's reweighted least squares. `limit`
    is the first float32 at which the result is exactly one, so that it never exceeds one. That
    takes a correctly rounded division.
    """

    limit: float
    numerator: tuple[float, ...]
    denominator: tuple[float, ...]

    def fraction(self, x: Expr) -> tuple[Expr, Expr]:
        """The divisor is exactly one for a tiny `x`, and never less."""
        x = clamp(x, -self.limit, self.limit)
        return x * polynomial(x * x, self.numerator), polynomial(x * x, self.denominator)

    def __call__(self, x: Expr) -> Expr:
        dividend, divisor = self.fraction(x)
        return dividend / divisor


SINGLE_TANH = _OddRational(
    8.0940485,
    (1.0, 0.13428353, 0.0035520834, 2.1555277e-05, 1.4711388e-08),
    (1.0, 0.4676168, 0.026091123, 0.00033786628, 8.321274e-07),
)
SINGLE_ERF = _OddRational(
    3.6251433,
    (1.1283792, 0.18052886, 0.05137948, 0.0033313108, 0.00027325246, 2.0968837e-06),
    (1.0, 0.49332407, 0.109970845, 0.014092584, 0.0010542832, 3.7979273e-05),
)

# erfc(x) * exp(x**2) for x from 1 to 6, interpolated at Chebyshev nodes in (x - 3) / (x + 3).
_SCALED_ERFC = (
    *(0.17900115118138996, -0.32623356004303716, 0.24560380171233195, -0.15011593650078744),
    *(0.07166583719774874, -0.024392499318273194, 0.004269136347508256, 0.0007077464443901538),
    *(-0.0005970623517093284, 4.525472635483354e-05, 6.406182073530546e-05),
    *(-1.284889451252353e-05, -8.008021319412685e-06, 2.023603179641757e-06),
    1.2801900862962662e-06,
)
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)
]


def tanh(x: Expr) -> Expr:
    if is_single(x):
        return SINGLE_TANH(x)
    grown = expm1(2 * ex.apply("min", abs(x), 20))
    return with_sign_of(grown / (grown + 2), x)


def erf(x: Expr) -> Expr:
    if is_single(x):
        return SINGLE_ERF(x)
    size = ex.apply("min", abs(x), 6)
    small = size * polynomial(size * size, _ERF_SERIES)
    large = fma(-exp(-size * size), polynomial((size - 3) / (size + 3), _SCALED_ERFC), 1)
    return with_sign_of(ex.select(size < 1, small, large), x)
