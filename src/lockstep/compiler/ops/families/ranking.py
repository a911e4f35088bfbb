"""Operators that find the largest or the smallest elements. NaN counts as the extreme."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.reduction import collapsed, reduce_axes
from lockstep.compiler.ops.shared.sorting import key_type, require_sortable, sort_key
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


def position_of_extreme(b: Builder, x: Tensor, operation: str, axis: int, last: bool) -> Tensor:
    """An argmax or argmin as two reductions, which vectorize where one over pairs would not."""
    peak = reduce_axes(b, operation, x.dtype.computed, x.shape, [axis], lambda at: x[at])

    def candidate(at: Shape) -> Expr:
        is_peak = ex.equal(x[at], peak[collapsed(at, [axis])])
        is_peak = is_peak | ex.is_nan(x[at]) if x.dtype.is_float else is_peak
        return ex.select(is_peak, at[axis], -1 if last else x.shape[axis])

    return reduce_axes(b, "max" if last else "min", DType.INT64, x.shape, [axis], candidate)


@operator("ArgMax")
@operator("ArgMin")
def arg_extreme(
    b: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis, operation = b.axis(axis, x.rank), "max" if b.node.op_type == "ArgMax" else "min"
    has_answer = ex.less(0, x.shape[axis]) | ex.equal(sizes.product(replaced(x.shape, axis)), 0)
    b.require(has_answer, f"axis {axis} of the shape {{}} is empty", x.shape)
    positions = position_of_extreme(b, x, operation, axis, bool(select_last_index))
    return positions if keepdims else views.drop_axes(b, positions, [axis])


@operator("Hardmax")
def hardmax_of_flattened(b: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    cut = b.axis(axis, x.rank)
    rows = views.reshape(b, x, (*x.shape[:cut], sizes.product(x.shape[cut:])))
    return views.reshape(b, hardmax(b, rows), x.shape)


@operator("Hardmax", since=13)
def hardmax(b: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    axis = b.axis(axis, x.rank)
    positions = position_of_extreme(b, x, "max", axis, last=False)

    def body(*at: Size) -> Expr:
        return ex.cast(ex.equal(positions[collapsed(at, [axis])], at[axis]), x.dtype)

    return b.map(x.dtype, x.shape, body)


@operator("TopK")
def top_k_by_attribute(
    b: Builder, x: Tensor, *, k: Size, axis: int = -1, largest: int = 1
) -> list[Tensor]:
    axis = b.axis(axis, x.rank)
    length, others = x.shape[axis], replaced(x.shape, axis)
    problem = "k is {}, but must be from 0 to the axis's length {}"
    b.require(ex.at_most(0, k) & ex.at_most(k, length), problem, k, length)
    require_sortable(b, length)
    count = sizes.maximum(k, 0)

    def key(*at: Size) -> Expr:
        ascending = sort_key(x[(*at[:axis], at[-1], *at[axis:-1])])
        return ~ascending if largest else ascending

    keys = b.map(key_type(x.dtype), (*others, length), key)
    if count == 1:
        order = position_of_extreme(b, keys, "min", x.rank - 1, last=False)
    else:
        order = b.compute(prim.Sort(b.tensor(DType.INT64, (*others, count)), keys))
    shape = replaced(x.shape, axis, count)
    positions = order
    if axis != x.rank - 1:
        positions = b.map(DType.INT64, shape, lambda *at: order[(*replaced(at, axis), at[axis])])
    values = b.map(x.dtype, shape, lambda *at: x[replaced(at, axis, ex.to_size(positions[at]))])
    return [values, positions]


@operator("TopK", since=10)
def top_k(
    b: Builder, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    b.single_value(k, "k")
    return top_k_by_attribute(b, x, k=b.sizes(k)[0], axis=axis, largest=largest)
