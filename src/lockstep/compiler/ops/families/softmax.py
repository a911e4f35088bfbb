"""Softmax and its relatives."""

from __future__ import annotations

from collections.abc import Callable, Collection

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import lowest_finite
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.ops.builder import Builder
from lockstep.compiler.ops.reducing import collapsed, reduce_axes
from lockstep.compiler.ops.registry import operator
from lockstep.dtypes import DType


def _normalized_axes(b: Builder, x: Tensor, axis: int | None) -> Collection[int]:
    """Before opset 13, all axes from `axis` on count as one."""
    if b.opset < 13:
        return range(b.axis(1 if axis is None else axis, x.rank), x.rank)
    return [b.axis(-1 if axis is None else axis, x.rank)]


def _at_least(value: Expr, floor: float | None) -> Expr:
    return value if floor is None else ex.apply("max", value, floor)


def _less_peak(b: Builder, x: Tensor, axes: Collection[int], floor: float | None = None) -> Tensor:
    peak = reduce_axes(b, "max", x.dtype.computed, x.shape, axes, lambda at: x[at])
    return b.map(
        peak.dtype, x.shape, lambda *at: x[at] - _at_least(peak[collapsed(at, axes)], floor)
    )


def softmax_over(
    b: Builder,
    x: Tensor,
    axes: Collection[int],
    dtype: DType | None = None,
    *,
    allows_empty_rows: bool = False,
) -> Tensor:
    """The softmax, in the type of `x` unless `dtype` is given.

    A row of minus infinity gives NaN, or zeros if it `allows_empty_rows`. No other row has a peak
    or a sum below the floors that bring this about.
    """
    floors = (lowest_finite(x.dtype.computed), 1) if allows_empty_rows else (None, None)
    shifted, dtype = _less_peak(b, x, axes, floors[0]), dtype or x.dtype

    def power(at: Shape) -> Expr:
        return ex.apply("exp", shifted[at])

    sums = reduce_axes(b, "add", shifted.dtype, x.shape, axes, power)

    def weight(*at: Size) -> Expr:
        return ex.cast(power(at) / _at_least(sums[collapsed(at, axes)], floors[1]), dtype)

    return b.map(dtype, x.shape, weight)


@operator("Softmax")
def softmax(b: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax_over(b, x, _normalized_axes(b, x, axis))


@operator("LogSoftmax")
def log_softmax(b: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = _normalized_axes(b, x, axis)
    shifted = _less_peak(b, x, axes)

    def total(term: Callable[[Expr], Expr]) -> Tensor:
        return reduce_axes(b, "add", shifted.dtype, x.shape, axes, lambda at: term(shifted[at]))

    # The peak's own 1 would swallow the others' share, which is all of a log-probability near 0.
    peaks = total(lambda value: ex.cast(ex.equal(value, 0), value.dtype))
    others = total(lambda value: ex.select(ex.equal(value, 0), 0, ex.apply("exp", value)))
    logs = b.map(
        peaks.dtype, peaks.shape, lambda *at: ex.apply("log1p", peaks[at] - 1 + others[at])
    )
    return b.map(x.dtype, x.shape, lambda *at: shifted[at] - logs[collapsed(at, axes)])
