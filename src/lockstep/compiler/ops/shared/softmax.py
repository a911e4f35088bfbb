"""The softmax, for the operator and for attention."""

from __future__ import annotations

from collections.abc import Callable, Collection

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import lowest_finite
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.reduction import collapsed, reduce_axes
from lockstep.dtypes import DType


def _at_least(value: Expr, floor: float | None) -> Expr:
    return value if floor is None else ex.apply("max", value, floor)


def _shift(
    b: Builder, x: Tensor, axes: Collection[int], floor: float | None
) -> Callable[[Shape], Expr]:
    peak = reduce_axes(b, "max", x.dtype.computed, x.shape, axes, lambda at: x[at])
    return lambda at: _at_least(peak[collapsed(at, axes)], floor)


def less_peak(b: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    shift = _shift(b, x, axes, None)
    return b.map(x.dtype.computed, x.shape, lambda *at: x[at] - shift(at))


def softmax_over(
    b: Builder,
    x: Tensor,
    axes: Collection[int],
    dtype: DType | None = None,
    *,
    allows_empty_rows: bool = False,
    sink: Callable[[Shape], Expr] | None = None,
) -> Tensor:
    """The softmax, in the type of `x` unless `dtype` is given.

    A row of minus infinity gives NaN, or zeros if it `allows_empty_rows`. No other row has a peak
    or a sum below the floors that bring this about. A `sink` is one more score of its row, whose
    weight is dropped.
    """
    floors = (lowest_finite(x.dtype.computed), 1) if allows_empty_rows else (None, None)
    shift, dtype = _shift(b, x, axes, floors[0]), dtype or x.dtype
    shifted = b.map(x.dtype.computed, x.shape, lambda *at: x[at] - shift(at))

    def power(at: Shape) -> Expr:
        return ex.apply("exp", shifted[at])

    sums = reduce_axes(b, "add", shifted.dtype, x.shape, axes, power)

    def weight(*at: Size) -> Expr:
        total = _at_least(sums[collapsed(at, axes)], floors[1])
        if sink is not None:
            total += ex.apply("exp", ex.cast(sink(at), total.dtype) - shift(at))
        return ex.cast(power(at) / total, dtype)

    return b.map(dtype, x.shape, weight)
