"""Reductions over axes, shared by the families that reduce, pool and normalize."""

from __future__ import annotations

from collections.abc import Callable, Collection

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import DType


def collapsed(at: Shape, axes: Collection[int]) -> Shape:
    """The position of the reduced value that belongs to the element `at`."""
    return tuple(0 if axis in axes else index for axis, index in enumerate(at))


def operation_for(operation: str, dtype: DType) -> str:
    """The operation for a type: on booleans, its logical counterpart."""
    on_booleans = {"min": "and", "mul": "and", "max": "or", "add": "or"}
    return on_booleans[operation] if dtype is DType.BOOL else operation


def reduce_axes(
    b: Builder,
    operation: str,
    dtype: DType,
    shape: Shape,
    axes: Collection[int],
    element: Callable[[Shape], Operand],
) -> Tensor:
    """Combine `element(at)` over some axes of `shape`, which stay as axes of size 1."""
    reduced = sorted(axes)

    def body(at: Shape, over: Shape) -> Operand:
        inner = dict(zip(reduced, over, strict=True))
        return element(tuple(inner.get(axis, index) for axis, index in enumerate(at)))

    kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    return b.reduce(operation, dtype, kept, [shape[axis] for axis in reduced], body)


def mean_over(
    b: Builder, dtype: DType, shape: Shape, axes: Collection[int], element: Callable[[Shape], Expr]
) -> Tensor:
    """The mean of `element(at)`. The sum stays in the computed type, so that it cannot overflow."""
    sums = reduce_axes(b, "add", dtype.computed, shape, axes, element)
    count = sizes.product(shape[axis] for axis in axes)
    return b.map(dtype, sums.shape, lambda *at: sums[at] / count)
