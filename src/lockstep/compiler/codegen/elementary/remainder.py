"""The exact remainder of floats, in a fixed number of steps however far apart they are.

With `x = a * 2**i` and `y = m * 2**j` for whole `a` and `m`, it is `a * 2**(i - j)` modulo `m`,
times `2**j`. The power comes from repeated squaring modulo `m`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from lockstep.compiler.codegen.elementary.floats import (
    as_float,
    decompose,
    is_single,
    layout_of,
    with_sign_of,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr


@dataclass(frozen=True)
class _Modulus:
    """Modular arithmetic without integer division.

    Floats estimate each quotient. Integers, which may wrap on the way, get what is left.
    """

    whole: Expr
    reciprocal: Expr

    def _less_multiple(self, value: Expr, estimate: Expr) -> Expr:
        quotient = ex.apply("rint", estimate * self.reciprocal)
        return value - ex.cast(quotient, value.dtype) * self.whole

    def real(self, value: Expr) -> Expr:
        return ex.cast(value, self.reciprocal.dtype)

    def settle(self, value: Expr) -> Expr:
        """The residue nearest to zero, give or take the error of the estimate."""
        return self._less_multiple(value, self.real(value))

    def multiply(self, left: Expr, right: Expr) -> Expr:
        return self.settle(self._less_multiple(left * right, self.real(left) * self.real(right)))


def remainder(x: Expr, y: Expr) -> Expr:
    """C's `fmod`."""
    (dividend, high), (divisor, low) = decompose(x), decompose(y)
    modulus = _Modulus(divisor, 1 / ex.cast(divisor, x.dtype))
    gap, squarings = high - low, 4 if is_single(x) else 6
    factor = modulus.settle(ex.const(1, gap.dtype) << (gap >> squarings))
    for bit in reversed(range(squarings)):
        factor = modulus.multiply(factor, factor << ((gap >> bit) & 1))
    rest = modulus.multiply(dividend, factor)
    rest = ex.select(rest < 0, rest + divisor, rest)
    mantissa = layout_of(x).mantissa
    result = with_sign_of(modulus.real(rest) * 2.0**-mantissa * as_float(low << mantissa), x)
    defined = (abs(x) < math.inf) & (abs(y) > 0)
    return ex.select(defined, ex.select(abs(x) < abs(y), x, result), math.nan)
