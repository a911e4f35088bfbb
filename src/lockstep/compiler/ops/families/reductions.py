"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.reduction import collapsed, mean_over, operation_for, reduce_axes
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
)
from lockstep.dtypes import DType

Axes = Collection[int]
Reduction = Callable[[Builder, Tensor, Axes], Tensor]


def _plain(operation: str, term: Callable[[Expr], Expr] = lambda x: x) -> Reduction:
    def reduction(b: Builder, x: Tensor, axes: Axes) -> Tensor:
        combine = operation_for(operation, x.dtype)
        return reduce_axes(b, combine, x.dtype, x.shape, axes, lambda at: term(x[at]))

    return reduction


def _real_type(x: Tensor) -> DType:
    return x.dtype.computed if x.dtype.is_float else DType.FLOAT64


def _function_of_sum(outer: Callable[[Expr], Expr], term: Callable[[Expr], Expr]) -> Reduction:
    def reduction(b: Builder, x: Tensor, axes: Axes) -> Tensor:
        real = _real_type(x)
        sums = reduce_axes(b, "add", real, x.shape, axes, lambda at: term(ex.cast(x[at], real)))
        return b.map(x.dtype, sums.shape, lambda *at: ex.cast(outer(sums[at]), x.dtype))

    return reduction


def _mean(b: Builder, x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.is_float or x.dtype.bits == 64:
        return mean_over(b, x.dtype, x.shape, axes, lambda at: x[at])
    means = mean_over(b, DType.INT64, x.shape, axes, lambda at: ex.cast(x[at], DType.INT64))
    return views.converted(b, means, x.dtype)


def _log_sum_exp(b: Builder, x: Tensor, axes: Axes) -> Tensor:
    real = _real_type(x)
    peak = reduce_axes(b, "max", real, x.shape, axes, lambda at: ex.cast(x[at], real))
    # Subtracting an infinite peak would turn it into NaN.
    shift = b.map(real, peak.shape, lambda *at: ex.select(abs(peak[at]) < math.inf, peak[at], 0))

    def term(at: sizes.Shape) -> Expr:
        return ex.apply("exp", ex.cast(x[at], real) - shift[collapsed(at, axes)])

    sums = reduce_axes(b, "add", real, x.shape, axes, term)
    return b.map(
        x.dtype, sums.shape, lambda *at: ex.cast(ex.apply("log", sums[at]) + shift[at], x.dtype)
    )


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _plain("add"),
    "ReduceProd": _plain("mul"),
    "ReduceMin": _plain("min"),
    "ReduceMax": _plain("max"),
    "ReduceL1": _plain("add", abs),
    "ReduceSumSquare": _plain("add", lambda x: x * x),
    "ReduceL2": _function_of_sum(lambda total: ex.apply("sqrt", total), lambda x: x * x),
    "ReduceLogSum": _function_of_sum(lambda total: ex.apply("log", total), lambda x: x),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": _mean,
}


def _register(name: str, reduction: Reduction) -> None:
    @operator(name)
    def lowering(
        b: Builder,
        x: Tensor,
        axes_input: Tensor | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = {b.axis(axis, x.rank) for axis in (b.integers(axes_input) if axes_input else axes)}
        if not chosen and not noop_with_empty_axes:
            chosen = set(range(x.rank))
        result = reduction(b, x, chosen)
        return result if keepdims else views.drop_axes(b, result, chosen)


for _name, _reduction in _REDUCTIONS.items():
    _register(_name, _reduction)


def _spatial_axes(b: Builder, x: Tensor) -> Axes:
    require_rank(b, x, 2, "its input", or_more=True)
    return range(2, x.rank)


@operator("GlobalAveragePool")
def global_average_pool(b: Builder, x: Tensor) -> Tensor:
    return _mean(b, x, _spatial_axes(b, x))


@operator("GlobalMaxPool")
def global_max_pool(b: Builder, x: Tensor) -> Tensor:
    return _plain("max")(b, x, _spatial_axes(b, x))


@operator("GlobalLpPool")
def global_lp_pool(b: Builder, x: Tensor, *, p: float = 2) -> Tensor:
    if p <= 0:
        raise b.invalid(f"p must be positive, but is {p}")
    norm = _function_of_sum(
        lambda total: ex.apply("pow", total, 1 / p), lambda value: ex.apply("pow", abs(value), p)
    )
    usual = {1: _REDUCTIONS["ReduceL1"], 2: _REDUCTIONS["ReduceL2"]}
    return (usual[int(p)] if p in usual else norm)(b, x, _spatial_axes(b, x))
