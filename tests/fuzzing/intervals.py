"""Interval arithmetic on arrays: every value that a scalar operation may rightly give.

Rounding is monotonic, so an IEEE operation on the ends of its operands, done in their own type,
encloses its results. Operands that are certain therefore give a result that is certain.
"""

import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np

from lockstep.compiler.ir.scalar_ops import evaluate_op
from lockstep.dtypes import DType

# The error of an elementary function, in units in the last place.
FUNCTION_ULPS = 6

_MONOTONIC_FUNCTIONS = {"exp", "expm1", "log", "log1p", "tanh", "erf", "atan", "sinh", "asinh"}
_OTHER_FUNCTIONS = {"sin", "cos", "tan", "asin", "acos", "cosh", "acosh", "atanh", "pow", "fma"}
FUNCTIONS = _MONOTONIC_FUNCTIONS | _OTHER_FUNCTIONS
_ROUNDINGS = {"floor", "ceil", "trunc", "rint", "round_half", "cast"}
_WRAPPING = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_WRAPPING |= {"abs": np.abs, "cast": np.positive}
_MONOTONIC = {*_WRAPPING, *_ROUNDINGS, *_MONOTONIC_FUNCTIONS, "min", "max", "not", "sqrt", "fma"}


@dataclass(frozen=True)
class Interval:
    """For each element, the numbers from `low` to `high`, and NaN too where it `may_be_nan`.

    Both ends are NaN where nothing else is right. Elements with the same `origin`, other than 0,
    are copies of one value. So the largest of a row is known to equal itself, whatever it is.
    """

    low: np.ndarray
    high: np.ndarray
    may_be_nan: np.ndarray = np.False_
    origin: np.ndarray = 0

    @staticmethod
    def of(values):
        values = np.asarray(values)
        return Interval(values, values, values != values)

    @staticmethod
    def anything(dtype):
        if dtype.kind == "f":
            return Interval(dtype.type(-np.inf), dtype.type(np.inf), np.True_)
        return Interval(*map(dtype.type, DType.of(dtype).limits))

    @property
    def dtype(self):
        return self.low.dtype

    @property
    def is_certain(self):
        """Whether every bit of every element is known. Otherwise a zero may have either sign."""
        return self.low is self.high

    @property
    def is_nan(self):
        return self.low != self.low

    @property
    def is_single(self):
        return ((self.low == self.high) & ~self.may_be_nan) | self.is_nan

    @property
    def magnitude(self):
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def parts(self):
        return self.low, self.high, self.may_be_nan, self.origin

    def admits(self, values):
        return ((self.low <= values) & (values <= self.high)) | (
            self.may_be_nan & (values != values)
        )

    def moved(self, move):
        """With `move` applied to each of its arrays."""
        if self.is_certain:
            return Interval.of(move(self.low))
        return Interval(*map(move, np.broadcast_arrays(*self.parts)))

    def spread_over(self, shape):
        return self.moved(lambda part: np.broadcast_to(part, shape))

    def converted(self, dtype):
        if self.is_certain:
            return Interval.of(self.low.astype(dtype))
        return Interval(self.low.astype(dtype), self.high.astype(dtype), self.may_be_nan)

    def widened(self, error):
        error = np.where(np.isfinite(error), error, 0)
        low, high = (np.asarray(x, self.dtype) for x in (self.low - error, self.high + error))
        return Interval(low, high, self.may_be_nan)

    def unless(self, is_open):
        """It, but anything at all where `is_open`."""
        return where(is_open, Interval.anything(self.dtype), self) if np.any(is_open) else self


def where(condition, chosen, other):
    return Interval(
        *(np.where(condition, a, b) for a, b in zip(chosen.parts, other.parts, strict=True))
    )


def hull(one, other):
    low, high = np.fmin(one.low, other.low), np.fmax(one.high, other.high)
    return Interval(low, high, one.may_be_nan | other.may_be_nan)


def wider_type(dtype):
    """The type in which the judge computes what an engine computes in `dtype`."""
    return np.longdouble if dtype.itemsize == 8 else np.float64


def select(condition, chosen, other):
    if condition.is_certain and chosen.is_certain and other.is_certain:
        return Interval.of(np.where(condition.low, chosen.low, other.low))
    decided = where(condition.low, chosen, other)
    if condition.is_certain:
        return decided
    return where(condition.is_single, decided, hull(chosen, other))


def apply(name, dtype, operands):
    """The results of the scalar operation `name`, whose type is `dtype`."""
    if name == "select":
        return select(*operands)
    is_certain = all(x.is_certain for x in operands)
    if is_certain:
        result = Interval.of(evaluate_op(name, dtype, [x.low for x in operands]))
    elif name in ("lt", "le", "eq", "ne"):
        return _compare(name, *operands)
    elif dtype.is_float:
        result = _of_floats(name, dtype, operands)
    else:
        result = _of_integers(name, dtype, operands)
    if name in FUNCTIONS:
        return _with_function_error(result, operands[0])
    if name in ("min", "max") and dtype.is_float and is_certain:
        # Either zero is the larger one.
        return replace(result, high=result.low.copy())
    return result


def _with_function_error(result, argument):
    limits = np.finfo(result.dtype)
    is_plain_zero = (result.magnitude == 0) & argument.is_single
    is_plain_zero &= (argument.low == 0) | np.isinf(argument.low)
    underflow = np.where(is_plain_zero, 0, limits.tiny)
    low, high = (
        Interval.of(end).widened(FUNCTION_ULPS * limits.eps * np.abs(end) + underflow)
        for end in (result.low, result.high)
    )
    return Interval(low.low, high.high, result.may_be_nan)


def _are_copies(left, right):
    return np.bool_(left is right) | ((left.origin == right.origin) & (left.origin != 0))


def _compare(name, left, right):
    are_copies, is_ordered = _are_copies(left, right), ~(left.may_be_nan | right.may_be_nan)
    if name == "lt":
        must, may = left.high < right.low, (left.low < right.high) & ~are_copies
    elif name == "le":
        must, may = (left.high <= right.low) | are_copies, left.low <= right.high
    else:
        must = ((left.high <= right.low) & (right.high <= left.low)) | are_copies
        may = (left.low <= right.high) & (right.low <= left.high)
    must = must & is_ordered
    return Interval(~may, ~must) if name == "ne" else Interval(must, np.array(may))


def _all(flags):
    return functools.reduce(np.logical_and, flags)


def _any(flags):
    return functools.reduce(np.logical_or, flags)


def _corners(name, operands):
    ends = [[x.low] if x.is_certain else [x.low, x.high] for x in operands]
    if name in ("abs", "pow"):
        # These turn at zero.
        first = operands[0]
        ends[0].append(np.clip(first.dtype.type(0), first.low, first.high))
    return [list(map(np.asarray, corner)) for corner in itertools.product(*ends)]


def _span(values):
    low, high = (functools.reduce(pick, values) for pick in (np.fmin, np.fmax))
    return Interval(low, np.array(high), _any(x != x for x in values))


def _of_floats(name, dtype, operands):
    first, last = operands[0], operands[-1]
    result = _span([evaluate_op(name, dtype, x) for x in _corners(name, operands)])
    is_open = np.False_
    if name in ("sin", "cos"):
        # Their slope is at most 1.
        result = result.widened(first.high / 2 - first.low / 2)
        result = replace(result, low=result.low.clip(-1), high=result.high.clip(None, 1))
        is_open = np.isinf(first.magnitude)
    elif name == "div":
        is_open = last.admits(0) & first.admits(0)
        result = result if last.is_certain else result.unless(last.admits(0) & ~first.is_nan)
    elif name == "pow" and not (first.is_certain and last.is_certain):
        result = result.unless(first.admits(0) & (last.low < 0))
        is_open = (first.low < 0) & ~(last.is_single & (last.low % 1 == 0))
    elif name == "rem":
        result = _remainder(result, operands)
    elif name not in _MONOTONIC:
        is_open = np.True_
    if name == "mul":
        is_open = _any(a.admits(0) & np.isinf(b.magnitude) for a, b in (operands, operands[::-1]))
        result = replace(
            result, low=np.where(_are_copies(*operands), result.low.clip(0), result.low)
        )
    if name == "sub":
        zero = Interval.of(dtype.numpy.type(0))
        result = where(_are_copies(*operands) & np.isfinite(first.magnitude), zero, result)
    if len(operands) > 1 or name not in _MONOTONIC:
        is_open = is_open | result.may_be_nan
    else:
        # An interval that crosses the edge of the domain.
        is_open = result.may_be_nan & ~result.is_nan
    is_settled = _all(x.is_single for x in operands) | _any(x.is_nan for x in operands)
    result = result.unless(is_open & ~is_settled)
    inherited = _any(x.may_be_nan & ~x.is_nan for x in operands)
    return Interval(result.low, result.high, result.may_be_nan | inherited)


def _remainder(result, operands):
    """It is monotonic as long as the whole quotient stays the same."""
    wide, divisor = wider_type(result.dtype), operands[1]
    quotients = _span([np.trunc(a.astype(wide) / b) for a, b in _corners("rem", operands)])
    is_steady = quotients.is_single & (quotients.magnitude < 1 / np.finfo(result.dtype).eps)
    is_steady = (is_steady & ~divisor.admits(0)) | _all(x.is_single for x in operands)
    jumping = Interval(-divisor.magnitude, divisor.magnitude, divisor.admits(0) | result.may_be_nan)
    return where(is_steady | _any(x.is_nan for x in operands), result, jumping)


def _of_integers(name, dtype, operands):
    corners, first = _corners(name, operands), operands[0]
    result = _span([evaluate_op(name, dtype, x) for x in corners])
    is_open = np.bool_(name not in _MONOTONIC and dtype is not DType.BOOL)
    if first.dtype.kind == "f":
        is_open = first.may_be_nan | (np.signbit(first.low) & (name == "bitcast"))
    elif name in _WRAPPING:
        unwrapped = _span([_WRAPPING[name](*[x.astype(np.longdouble) for x in c]) for c in corners])
        is_open = (unwrapped.low < dtype.limits[0]) | (unwrapped.high > dtype.limits[1])
    return result.unless(is_open & ~_all(x.is_single for x in operands))
