"""The documented part of the builder, with which users lower operators of their own.

Unlike lockstep's own lowerings, theirs are not trusted to read within bounds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.ir.text import format_expression
from lockstep.compiler.ir.traversal import loads_in, postorder
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.user_values import on_values, unwrapped, wrapped
from lockstep.dtypes import DType

# Lowers a standard operator, given its name, inputs, attributes and the number of its outputs.
Standard = Callable[[str, Sequence[Tensor | None], Mapping[str, Any], int], Sequence[Tensor]]

_REDUCTIONS = {"sum": "add", "product": "mul", "min": "min", "max": "max"}
# The others exist on one device only, or are reached through operators.
_FUNCTIONS = sorted(
    {name for name, operation in SCALAR_OPS.items() if operation.cost > 1}.difference(["div"])
    | {"min", "max", "floor", "ceil", "trunc", "rint"}
)


class UserTensor:
    """A tensor as a user's lowering sees it.

    `dtype` is NumPy's. An extent is a number, or a size that supports `+ - * // %`.
    """

    def __init__(self, tensor: Tensor, builder: Builder) -> None:
        self._tensor, self._builder = tensor, builder
        self.shape = tuple(map(wrapped, tensor.shape))
        self.ndim, self.dtype = tensor.rank, tensor.dtype.numpy

    def __getitem__(self, at: Any) -> Any:
        """An element. An index outside the tensor fails the run."""
        pairs = self._positions(at)
        checked = tuple(x if _is_inside(x, n) else self._checked(x, n) for x, n in pairs)
        risky = [extent for x, extent in pairs if not _is_inside(x, extent)]
        return wrapped(ex.load(self._tensor, checked, ex.all_of(ex.less(0, x) for x in risky)))

    def _checked(self, index: Size, extent: Size) -> Size:
        if loads_in(value := ex.scalar(index)):
            return self._builder.checked_position(value, extent)
        advice = "Correct the lowering that was added for it, or read with `get`"
        return self._builder.checked_position(value, extent, "its lowering's index", advice)

    def get(self, at: Any, default: Any = 0) -> Any:
        """An element, or `default` outside the tensor."""
        pairs = self._positions(at)
        is_inside = ex.all_of(ex.within(x, extent) for x, extent in pairs)
        element = ex.load(self._tensor, tuple(x for x, _ in pairs), is_inside)
        return on_values(functools.partial(ex.select, is_inside))(element, default)

    def __iter__(self) -> Any:
        raise TypeError("a tensor is not iterable")

    def _positions(self, at: Any) -> list[tuple[Size, Size]]:
        indices = at if isinstance(at, tuple | list) else (at,)
        if self._tensor.dtype.is_handle:
            raise TypeError("only a NumPy function can read strings or containers")
        if len(indices) != self.ndim:
            raise TypeError(f"a tensor of rank {self.ndim} was given {len(indices)} indices")
        return list(zip(map(as_size, indices), self._tensor.shape, strict=True))


class UserBuilder:
    """The builder for a user's lowering. It tells `note` all that identifies the definition."""

    def __init__(self, builder: Builder, standard: Standard, note: Callable[..., None]) -> None:
        self._builder, self._standard, self._note = builder, standard, note

    def map(self, shape: Iterable[Any], dtype: Any, element: Callable[..., Any]) -> UserTensor:
        """The tensor that has `element(i, j, ...)` at `i, j, ...`."""
        shape, dtype = self._shape(shape), as_dtype(dtype)
        tensor = self._builder.map(
            dtype, shape, lambda *at: self._noted(element(*map(wrapped, at)), dtype)
        )
        return self._wrapped(tensor)

    def reduce(
        self,
        operation: str,
        shape: Iterable[Any],
        over: Iterable[Any],
        dtype: Any,
        term: Callable[..., Any],
    ) -> UserTensor:
        """The tensor that combines `term(i, j, ..., r, s, ...)` over all `r, s, ...` in `over`."""
        if operation not in _REDUCTIONS:
            raise ValueError(f"{operation!r} is none of the reductions {list(_REDUCTIONS)}")
        shape, over, dtype = self._shape(shape), self._shape(over), as_dtype(dtype)
        self._note(operation, over)
        wide = dtype.computed

        def body(at: Shape, along: Shape) -> Expr:
            return self._noted(term(*map(wrapped, at + along)), wide)

        total = self._builder.reduce(_REDUCTIONS[operation], wide, shape, over, body)
        return self._wrapped(self._builder.map(dtype, shape, lambda *at: total[at]))

    def constant(self, values: Any) -> UserTensor:
        self._note(array := np.array(values))
        return self._wrapped(self._builder.constant(array))

    def call(
        self, operator: str, /, *inputs: UserTensor | None, outputs: int = 1, **attributes: Any
    ) -> UserTensor | list[UserTensor]:
        """An operator of the standard. With several `outputs`, a list of them."""
        tensors = [None if x is None else tensor_of(x) for x in inputs]
        self._note(operator, tensors, outputs, *attributes, *attributes.values())
        results = list(map(self._wrapped, self._standard(operator, tensors, attributes, outputs)))
        return results[0] if outputs == 1 else results[:outputs]

    def require(self, condition: Any, problem: str) -> None:
        """A condition on sizes. A run that breaks it fails with the node's name and `problem`."""
        holds = self._noted(condition, DType.BOOL)
        self._note(problem)
        self._builder.require(holds, problem.replace("{", "{{{{").replace("}", "}}}}"))

    @staticmethod
    def apply(function: str, *values: Any) -> Any:
        if function not in _FUNCTIONS:
            raise ValueError(f"{function!r} is none of the functions {_FUNCTIONS}")
        return on_values(ex.apply)(function, *values)

    @staticmethod
    def cast(value: Any, dtype: Any) -> Any:
        return wrapped(ex.cast(ex.scalar(unwrapped(value), as_dtype(dtype)), as_dtype(dtype)))

    @staticmethod
    def where(condition: Any, if_true: Any, if_false: Any) -> Any:
        """Where neither side is an element, a float makes the result float32."""
        sides = [unwrapped(if_true), unwrapped(if_false)]
        has_float = any(isinstance(x, float | np.floating) for x in sides)
        if has_float and not any(isinstance(x, Expr) for x in sides):
            sides = [ex.scalar(x, DType.FLOAT32) for x in sides]
        holds = ex.scalar(unwrapped(condition), DType.BOOL)
        return on_values(functools.partial(ex.select, holds))(*sides)

    def _shape(self, extents: Iterable[Any]) -> Shape:
        shape = tuple(map(as_size, extents))
        for extent in shape:
            self._builder.require(ex.at_most(0, extent), "its lowering gives the extent {}", extent)
        return tuple(sizes.maximum(extent, 0) for extent in shape)

    def _noted(self, value: Any, dtype: DType) -> Expr:
        """The value, with a check of each integer divisor in it."""
        self._note(format_expression(expression := ex.scalar(unwrapped(value), dtype)))
        for node in postorder([expression]):
            if isinstance(node, ex.Apply) and node.name in ("div", "rem") and node.dtype.is_integer:
                is_zero = ex.equal(node.operands[1], 0)
                expression = self._builder.checked_value(expression, is_zero, "a divisor is 0")
        return expression

    def _wrapped(self, tensor: Tensor) -> UserTensor:
        self._note(tensor, tensor.dtype, tensor.shape)
        return UserTensor(tensor, self._builder)


def tensor_of(given: object) -> Tensor:
    if not isinstance(given, UserTensor):
        raise TypeError(f"a {type(given).__name__} is given in the place of a tensor")
    return given._tensor


def as_dtype(given: Any) -> DType:
    return DType.of(np.dtype(given))


def as_size(given: Any) -> Size:
    given = unwrapped(given)
    if isinstance(given, Expr) and given.dtype.is_integer:
        return ex.to_size(given)
    if not isinstance(given, int | np.integer | sizes.Symbolic):
        raise TypeError(f"an index or an extent must be an integer, not {given!r}")
    return given if isinstance(given, sizes.Symbolic) else int(given)


def _is_inside(index: Size, extent: Size) -> bool:
    return sizes.is_nonnegative(index) and sizes.is_less(index, extent)
