"""Arithmetic and the elementary functions, element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.broadcasting import broadcast_shapes, elementwise
from lockstep.compiler.ops.shared.operands import numeric, require_one_type
from lockstep.dtypes import DType

# Each multiplication adds half an ulp of error, which the later ones magnify.
_LARGEST_MULTIPLIED_POWER = 8
# Each operand is a parameter of the kernel, and a GPU takes only a few hundred.
_MOST_OPERANDS = 16


def _negate(x: Expr) -> Expr:
    """A negation, for integers as a difference, which keeps a size symbolic."""
    return -x if x.dtype.is_float else 0 - x


def _absolute(x: Expr) -> Expr:
    return abs(x) if ex.exact_size(x) is None else ex.apply("max", x, _negate(x))


def _sign(x: Expr) -> Expr:
    return ex.select(x > 0, 1, ex.select(x < 0, -1, x))


def _erf(x: Expr) -> Expr:
    """The error function, which before opset 13 also takes integers."""
    real = x if x.dtype.is_float else ex.cast(x, DType.FLOAT64)
    return ex.cast(ex.apply("erf", real), x.dtype)


def _unary(function: Callable[[Expr], Expr]) -> Callable[..., Tensor]:
    return lambda b, x: numeric(b, function, x)


def _binary(name: str) -> Callable[..., Tensor]:
    return lambda b, x, y: numeric(b, functools.partial(ex.apply, name), x, y)


def _combined(name: str, *values: Expr) -> Expr:
    return functools.reduce(functools.partial(ex.apply, name), values)


def _variadic(name: str) -> Callable[..., Tensor]:
    return lambda b, first, *rest: _combine_tensors(b, name, [first, *rest])


def _combine_tensors(b: Builder, name: str, tensors: list[Tensor], divisor: int = 1) -> Tensor:
    """Combines tensors from left to right, in the computed type, so only the last is rounded."""

    def last(*values: Expr) -> Expr:
        return _combined(name, *values) if divisor == 1 else _combined(name, *values) / divisor

    if len(tensors) <= _MOST_OPERANDS:
        return numeric(b, last, *tensors)
    dtype, combine = tensors[0].dtype, functools.partial(_combined, name)
    if dtype is DType.BOOL or any(x.dtype is not dtype for x in tensors):
        raise ex.TypeMismatch("it takes numbers of one type")
    result = tensors[0]
    for start in range(1, len(tensors), _MOST_OPERANDS):
        group = tensors[start : start + _MOST_OPERANDS]
        result = elementwise(b, combine, result, *group, dtype=dtype.computed)
    return elementwise(b, last, result, dtype=dtype)


_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "Neg": _negate,
    "Abs": _absolute,
    "Sign": _sign,
    "Erf": _erf,
    "Reciprocal": lambda x: 1 / x,
    "Round": functools.partial(ex.apply, "rint"),
    **{
        name: functools.partial(ex.apply, name.lower())
        for name in (
            *("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Floor", "Ceil"),
            *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
            *("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
        )
    },
}

for _name, _function in _UNARY.items():
    operator(_name)(_unary(_function))
for _name in ("Add", "Sub", "Mul"):
    operator(_name)(_binary(_name.lower()))
for _name, _operation in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    operator(_name)(_variadic(_operation))


@operator("Mean")
def mean(b: Builder, first: Tensor, *rest: Tensor) -> Tensor:
    return _combine_tensors(b, "add", [first, *rest], 1 + len(rest))


def _divided(b: Builder, function: Callable[[Expr, Expr], Expr], x: Tensor, y: Tensor) -> Tensor:
    """`function` of dividends and divisors. An integer divisor of zero fails the run."""
    require_one_type(x, y)
    if not y.dtype.is_integer:
        return numeric(b, function, x, y)
    problem = "an integer is divided by zero"
    has_elements = ex.less(0, sizes.product(broadcast_shapes(b, x.shape, y.shape)))
    if y.data is not None:
        b.require(~has_elements | bool(y.data.all()), problem)
    elif y in b.scope.known:
        # A condition, unlike a check in a kernel, keeps shape arithmetic symbolic.
        nonzero = ex.all_of(ex.apply("ne", divisor, 0) for divisor in b.scope.known[y])
        b.require(~has_elements | nonzero, problem)
    else:

        def checked(dividend: Expr, divisor: Expr) -> Expr:
            # A kernel may evaluate a broadcast divisor ahead of a loop that turns out empty.
            is_bad = ex.equal(divisor, 0) & has_elements
            return function(dividend, b.checked_value(divisor, is_bad, problem))

        return numeric(b, checked, x, y)
    return numeric(b, function, x, y)


@operator("Div")
def div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return _divided(b, Expr.__truediv__, x, y)


def _floored_remainder(x: Expr, y: Expr) -> Expr:
    """The remainder with the sign of the divisor, even when it is zero."""
    rest = ex.apply("rem", x, y)
    is_zero, negative = ex.equal(rest, 0), y < 0
    rest = ex.select(((rest < 0) ^ negative) & ~is_zero, rest + y, rest)
    if not x.dtype.is_float:
        return rest
    return ex.select(is_zero, ex.select(negative, ex.const(-0.0, x.dtype), 0), rest)


@operator("Mod")
def mod(b: Builder, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return _divided(b, functools.partial(ex.apply, "rem") if fmod else _floored_remainder, x, y)


def _multiplied(base: Expr, count: int) -> Expr:
    if count == 0:
        return ex.const(1, base.dtype)
    half = _multiplied(base, count // 2)
    return half * half * base if count % 2 else half * half


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """A power by squaring, exact wherever it fits. A negative exponent rounds towards zero."""
    if isinstance(exponent, ex.Const) and exponent.value >= 0:
        return _multiplied(base, exponent.value)
    # Outside 0 to 63 only the powers of 0, 1 and -1 fit, and those depend on parity alone.
    steps = ex.select((exponent < 0) | (exponent > 63), 62 + (exponent & 1), exponent)
    result: Expr = ex.const(1, base.dtype)
    square = base
    for bit in range(6):
        result = ex.select(ex.equal(steps & 1 << bit, 0), result, result * square)
        square *= square
    return ex.select((exponent < 0) & ~ex.equal(abs(base), 1), 0, result)


def _constant_power(base: Expr, exponent: float) -> Expr:
    if abs(exponent) == 0.5:
        # Unlike a root, a power is positive for the negative zero and the negative infinity.
        root = ex.select(ex.equal(base, -math.inf), math.inf, abs(ex.apply("sqrt", base)))
        return root if exponent > 0 else 1 / root
    if abs(exponent) <= _LARGEST_MULTIPLIED_POWER and exponent % 1 == 0:
        return _multiplied(base if exponent >= 0 else 1 / base, int(abs(exponent)))
    return ex.apply("pow", base, exponent)


def power(base: Expr, exponent: Expr) -> Expr:
    """A power in the type of the base. The exponent's type may differ."""
    known = exponent.value if isinstance(exponent, ex.Const) else None
    if base.dtype.is_integer:
        if known is not None and 0 <= known < 64 and known % 1 == 0:
            return _multiplied(base, int(known))
        if exponent.dtype.is_integer:
            return _integer_power(base, exponent)
    elif known is not None and ex.const(known, base.dtype).value == known:
        return _constant_power(base, known)
    if base.dtype is exponent.dtype:
        return ex.apply("pow", base, exponent)
    wide = ex.cast(base, DType.FLOAT64), ex.cast(exponent, DType.FLOAT64)
    return ex.cast(ex.apply("pow", *wide), base.dtype)


@operator("Pow")
def pow_(b: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    if not all(x.dtype.is_float or x.dtype.is_integer for x in (base, exponent)):
        raise ex.TypeMismatch("its operands must be numbers")
    if base.dtype.is_float or (exponent.data is not None and np.all(exponent.data >= 0)):
        return elementwise(b, power, base, exponent)
    has_elements = ex.less(0, sizes.product(broadcast_shapes(b, base.shape, exponent.shape)))
    problem = "an integer is divided by zero, as 0 has a negative exponent"

    def checked(x: Expr, y: Expr) -> Expr:
        return power(b.checked_value(x, ex.equal(x, 0) & (y < 0) & has_elements, problem), y)

    return elementwise(b, checked, base, exponent)
