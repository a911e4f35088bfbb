"""Operators that write elements at indices which come from data."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.broadcasting import (
    elementwise,
)
from lockstep.compiler.ops.shared.indexing import index_reader, require_within, tuple_reader
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.reduction import operation_for
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
    require_shape,
)
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType

_OPERATIONS = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max"}


def _scatter(
    b: Builder,
    x: Tensor,
    updates: Tensor,
    target: Callable[[Shape], Shape],
    reduction: str,
    *,
    is_injective: bool = False,
    is_valid: Callable[[Shape], Expr] = lambda at: ex.TRUE,
) -> Tensor:
    """`x` with each element of `updates` combined into the position that `target` gives it."""
    require_one_type(x, updates)
    require_choice(b, "reduction", reduction, (*_OPERATIONS, "mean"))
    if 0 in updates.shape:
        return x
    over = sizes.loop_indices(updates.shape, "r")

    def combine(base: Tensor, value: Expr, operation: str | None) -> Tensor:
        output, value = b.tensor(base.dtype, base.shape), ex.cast(value, base.dtype)
        placement = updates.shape, target(over), value, is_valid(over)
        return b.compute(prim.Scatter(output, base, *placement, operation, is_injective))

    if reduction == "mean":
        # The sum of a group may overflow its type although the mean cannot.
        wide = DType.FLOAT64 if x.dtype.is_float else x.dtype if x.dtype.bits == 64 else DType.INT64
        sums = combine(views.converted(b, x, wide), updates[over], "add")
        counts = combine(b.map(wide, x.shape, lambda *at: 1), ex.const(1, wide), "add")
        return views.converted(b, elementwise(b, _mean, sums, counts), x.dtype)
    operation = _OPERATIONS[reduction]
    if operation is None:
        return combine(x, updates[over], None)
    if x.dtype.is_handle:
        raise b.unsupported(f"the reduction {reduction!r} of strings")
    base = views.converted(b, x, x.dtype.computed)
    result = combine(base, updates[over], operation_for(operation, x.dtype))
    return views.converted(b, result, x.dtype)


def _mean(total: Expr, count: Expr) -> Expr:
    """A sum over its count. Integers round down."""
    if total.dtype.is_float:
        return total / count
    return total / count - ex.cast(ex.apply("rem", total, count) < 0, total.dtype)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    axis = b.axis(axis, x.rank)
    require_within(b, indices, x, axis)
    require_shape(b, updates, indices.shape, "updates")
    index = index_reader(b, indices, x.shape[axis])
    return _scatter(b, x, updates, lambda at: replaced(at, axis, index(at)), reduction)


@operator("ScatterND")
def scatter_nd(
    b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    require_rank(b, x, 1, "data", or_more=True)
    require_rank(b, indices, 1, "indices", or_more=True)
    (depth, position), outer = tuple_reader(b, indices, x.shape), indices.rank - 1
    require_shape(b, updates, indices.shape[:-1] + x.shape[depth:], "updates")

    def target(at: Shape) -> Shape:
        return position(at[:outer]) + at[outer:]

    return _scatter(b, x, updates, target, reduction, is_injective=_are_distinct(indices))


def _are_distinct(tuples: Tensor) -> bool:
    """Whether they are constants, of which no two address the same element."""
    # Beside a negative index, it would take the extent to tell.
    if tuples.data is None or tuples.data.size == 0 or tuples.data.min() < 0:
        return False
    rows = tuples.data.reshape(-1, tuples.data.shape[-1])
    ordered = rows[np.lexsort(rows.T)]
    return bool((ordered[1:] != ordered[:-1]).any(axis=1).all())


@operator("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = b.axis(axis, cache.rank)
    require_choice(b, "mode", mode, ("linear", "circular"))
    if axis == 0:
        raise b.invalid("axis may not be the batch's")
    require_rank(b, update, cache.rank, "update")
    capacity, length = cache.shape[axis], update.shape[axis]
    require_shape(b, update, replaced(cache.shape, axis, length), "update")
    b.require(ex.at_most(length, capacity), "{} entries do not fit a cache of {}", length, capacity)
    require_shape(b, starts, cache.shape[:1], "write_indices")

    def target(at: Shape) -> Shape:
        if starts is None:
            return at
        start = starts[at[0]]
        if mode == "circular":
            start = b.checked_value(start, start < 0, "a write index is negative")
            return replaced(at, axis, (ex.to_size(start) % capacity + at[axis]) % capacity)
        first = b.checked_position(start, capacity - length + 1, "the write index")
        return replaced(at, axis, first + at[axis])

    def is_valid(at: Shape) -> Expr:
        """A run that fails leaves a cache which is updated in place as it was."""
        if starts is None:
            return ex.TRUE
        room = sizes.INT64_MAX if mode == "circular" else capacity - length
        start = ex.cast(starts[at[0]], DType.INT64)
        return ex.at_most(0, start) & ex.at_most(start, room)

    return _scatter(b, cache, update, target, "none", is_injective=True, is_valid=is_valid)
