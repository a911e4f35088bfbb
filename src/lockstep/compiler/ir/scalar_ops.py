"""The scalar operations, each with its typing rule and its meaning in NumPy.

Every back end must agree with this table, special values included. No operation traps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType


@dataclass(frozen=True)
class ScalarOp:
    """A scalar operation. `kinds` lists the operand types allowed: float, integer, boolean.

    The result has the operands' type, unless the operation `compares` or names a `result`.
    """

    kinds: str
    reference: Callable[..., Any]
    compares: bool = False
    cost: int = 1
    result: DType | None = None


def _divide(dividend: Array, divisor: Array) -> Any:
    """Division that never traps.

    Integers round towards zero. Overflow wraps. A zero divisor gives 0: `Div` rules it out.
    """
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return np.where(divisor == 0, 0, (dividend - _remainder(dividend, divisor)) // divisor)


def _remainder(dividend: Array, divisor: Array) -> Any:
    """The remainder with the sign of the dividend. An integer remainder by zero is zero."""
    if dividend.dtype.kind == "i":
        divisor = np.where(divisor == -1, 1, divisor).astype(divisor.dtype)
    return np.fmod(dividend, divisor)


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*[np.asarray(x, np.float64) for x in operands])


def _elementary(function: Callable[..., Any]) -> ScalarOp:
    return ScalarOp("f", _in_float64(function), cost=15)


def _nearest_e4m3(values: Array) -> Any:
    largest = 448
    return np.clip(values, -largest, largest).astype(DType.FLOAT8_E4M3FN.numpy).view(np.uint8)


_NUMPY_ELEMENTARY = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan")},
    **{name: name for name in ("sinh", "cosh", "tanh")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "pow": "power",
}

SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp("fi", np.add),
    "sub": ScalarOp("fi", np.subtract),
    "mul": ScalarOp("fi", np.multiply),
    "div": ScalarOp("fi", _divide, cost=4),
    "rem": ScalarOp("fi", _remainder, cost=15),
    "fma": ScalarOp("f", _in_float64(lambda a, b, c: a * b + c)),
    "neg": ScalarOp("fi", np.negative),
    "abs": ScalarOp("fi", np.abs),
    # Both return NaN if either operand is NaN.
    "min": ScalarOp("fi", np.minimum),
    "max": ScalarOp("fi", np.maximum),
    "sqrt": ScalarOp("f", np.sqrt, cost=4),
    "floor": ScalarOp("f", np.floor),
    "ceil": ScalarOp("f", np.ceil),
    "trunc": ScalarOp("f", np.trunc),
    "rint": ScalarOp("f", np.rint),
    # The first operand, or the second where that is NaN. Code may branch around the second, which
    # must read nothing that the first does not.
    "unless_nan": ScalarOp("f", lambda usual, rare: np.where(np.isnan(usual), rare, usual)),
    # A float32 rounded to the nearest float16.
    "round_half": ScalarOp("f", lambda x: x.astype(np.float16)),
    # One instruction each on the GPU, in float32: two units in the last place off, no subnormals.
    "rough_exp2": ScalarOp("f", np.exp2),
    "rough_inverse": ScalarOp("f", np.reciprocal),
    # The GPU's conversions to codes, which saturate. Only its scheduler makes them.
    "nearest_byte": ScalarOp("f", lambda x: convert(np.rint(x), DType.UINT8), result=DType.UINT8),
    "byte_range": ScalarOp("f", lambda x: np.fmin(np.fmax(x, 0), DType.UINT8.limits[1])),
    "nearest_e4m3": ScalarOp("f", _nearest_e4m3, result=DType.UINT8),
    "lt": ScalarOp("fi", np.less, compares=True),
    "le": ScalarOp("fi", np.less_equal, compares=True),
    "eq": ScalarOp("fib", np.equal, compares=True),
    "ne": ScalarOp("fib", np.not_equal, compares=True),
    "and": ScalarOp("ib", np.bitwise_and),
    "or": ScalarOp("ib", np.bitwise_or),
    "xor": ScalarOp("ib", np.bitwise_xor),
    "not": ScalarOp("ib", np.invert),
    # A count that is negative or not below the width shifts every bit out.
    "shl": ScalarOp("i", np.left_shift),
    "shr": ScalarOp("i", np.right_shift),
    "erf": _elementary(np.vectorize(math.erf, otypes=[np.float64])),
    **{name: _elementary(getattr(np, known)) for name, known in _NUMPY_ELEMENTARY.items()},
}

REDUCTIONS = ("add", "mul", "min", "max", "and", "or")


def kind_of(dtype: DType) -> str:
    return "f" if dtype.is_float else "b" if dtype is DType.BOOL else "i"


def neutral_element(operation: str, dtype: DType) -> float | int:
    """The result of reducing no elements."""
    if operation in ("min", "max"):
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
        return highest if operation == "min" else lowest
    return {"add": 0, "or": 0, "mul": 1, "and": -1}[operation]


def lowest_finite(dtype: DType) -> float:
    """The most negative finite value of a computed float type."""
    return float(np.finfo(dtype.numpy).min)


def convert(values: Array, dtype: DType) -> Array:
    """A cast. Floats become integers by truncation, saturating, with NaN as zero. Integers wrap."""
    if values.dtype.kind != "f" or not dtype.is_integer:
        return values.astype(dtype.numpy)
    lowest, highest = dtype.limits
    values = values.astype(np.float64)
    too_large = values >= float(highest)
    inside = np.where(too_large | np.isnan(values), 0, np.maximum(values, float(lowest)))
    return np.where(too_large, dtype.numpy.type(highest), inside.astype(dtype.numpy))


def evaluate_op(name: str, dtype: DType, operands: list[Array]) -> Array:
    """Apply an operation whose result has type `dtype`."""
    with np.errstate(all="ignore"):
        if name == "select":
            return np.where(*operands)
        if name == "cast":
            return convert(operands[0], dtype)
        if name == "bitcast":
            return operands[0].view(dtype.numpy)
        return np.asarray(SCALAR_OPS[name].reference(*operands)).astype(dtype.numpy, copy=False)
