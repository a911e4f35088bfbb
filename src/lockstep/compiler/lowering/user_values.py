"""Elements, indices and extents as a user's lowering sees them.

The compiler's own compare by identity, with which a user's `x[i] == 0` would just be False.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Symbolic
from lockstep.dtypes import DType


def wrapped(value: Any) -> Any:
    return UserValue(value) if isinstance(value, Expr | Symbolic) else value


def unwrapped(value: Any) -> Any:
    return value.inner if isinstance(value, UserValue) else value


def on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of expressions and sizes, as one of a user's values."""
    return lambda *values: wrapped(function(*_fitting(list(map(unwrapped, values)))))


def _fitting(values: list[Any]) -> list[Any]:
    """A number takes the type of the expression beside it, which must be able to hold it."""
    is_typed = any(isinstance(x, Expr | Symbolic) for x in values)
    dtype = next((x.dtype for x in values if isinstance(x, Expr)), DType.INT64)
    for number in (x for x in values if isinstance(x, Real)):
        if is_typed and not dtype.is_float and ex.const(number, dtype).value != number:
            raise TypeError(f"{dtype} cannot hold {number}; convert the other value with b.cast")
    return values


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return on_values(lambda right, left: function(left, right))


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return on_values(function), _reflected(function)


class UserValue:
    """An expression or a symbolic size, all of whose operators build another one."""

    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    def __init__(self, inner: Expr | Symbolic) -> None:
        self.inner = inner

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __and__, __rand__ = _both_ways(functools.partial(ex.apply, "and"))
    __or__, __ror__ = _both_ways(functools.partial(ex.apply, "or"))
    __xor__, __rxor__ = _both_ways(functools.partial(ex.apply, "xor"))
    __lt__, __gt__ = _both_ways(ex.less)
    __le__, __ge__ = _both_ways(ex.at_most)
    __eq__, __ne__ = on_values(ex.equal), on_values(functools.partial(ex.apply, "ne"))
    __neg__, __abs__ = on_values(operator.neg), on_values(operator.abs)
    __invert__ = on_values(operator.invert)

    def __hash__(self) -> int:
        return hash(self.inner)

    def __bool__(self) -> bool:
        if not isinstance(self.inner, ex.Const):
            raise TypeError(
                "a value that only a run gives has no truth value; use b.where, b.require, & or |"
            )
        return bool(self.inner.value)

    def __repr__(self) -> str:
        return repr(self.inner)
