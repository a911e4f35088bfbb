"""The layout of float32 and float64, and the small steps that the functions share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Operand
from lockstep.dtypes import DType, integer_type


@dataclass(frozen=True)
class Layout:
    """A float type's fields.

    `ln2` is a sum whose first part is so short that its product with any exponent is exact.
    """

    mantissa: int
    bias: int
    ln2: tuple[float, float]


_LAYOUTS = {
    DType.FLOAT32: Layout(23, 127, (0.693145751953125, 1.4286068203094173e-06)),
    DType.FLOAT64: Layout(52, 1023, (0.6931471803691238, 1.9082149292705877e-10)),
}


def layout_of(x: Expr) -> Layout:
    return _LAYOUTS[x.dtype]


def is_single(x: Expr) -> bool:
    return x.dtype is DType.FLOAT32


def as_bits(x: Expr, *, signed: bool = True) -> Expr:
    return ex.bitcast(x, integer_type(x.dtype.bits, signed=signed))


def as_float(bits: Expr) -> Expr:
    return ex.bitcast(bits, DType[f"FLOAT{bits.dtype.bits}"])


def decompose(x: Expr) -> tuple[Expr, Expr]:
    """The whole significand and the biased exponent of a magnitude, 1 for a subnormal."""
    mantissa, bits = layout_of(x).mantissa, as_bits(abs(x))
    exponent = ex.apply("max", bits >> mantissa, 1)
    return bits - ((exponent - 1) << mantissa), exponent


def with_sign_of(value: Expr, x: Expr) -> Expr:
    """`value`, negated where the sign bit of `x` is set."""
    return as_float(as_bits(value) ^ (as_bits(x) & 1 << x.dtype.bits - 1))


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    return ex.apply("fma", left, right, addend)


def clamp(x: Expr, lowest: float, highest: float) -> Expr:
    return ex.apply("min", ex.apply("max", x, lowest), highest)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule. The constant term comes first."""
    result: Expr = ex.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """`x` plus multiples of its third, fifth, ... power. The sign of a zero may be lost."""
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)
