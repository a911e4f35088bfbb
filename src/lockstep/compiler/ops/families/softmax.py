"""Softmax and its relatives."""

from __future__ import annotations

from collections.abc import Callable, Collection

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.reduction import collapsed, reduce_axes
from lockstep.compiler.ops.shared.softmax import less_peak, softmax_over


def _normalized_axes(b: Builder, x: Tensor, axis: int | None) -> Collection[int]:
    """The axes of a softmax. Before opset 13, all from `axis` on count as one."""
    if b.opset < 13:
        return range(b.axis(1 if axis is None else axis, x.rank), x.rank)
    return [b.axis(-1 if axis is None else axis, x.rank)]


@operator("Softmax")
def softmax(b: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax_over(b, x, _normalized_axes(b, x, axis))


@operator("LogSoftmax")
def log_softmax(b: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = _normalized_axes(b, x, axis)
    shifted = less_peak(b, x, axes)

    def total(term: Callable[[Expr], Expr]) -> Tensor:
        return reduce_axes(b, "add", shifted.dtype, x.shape, axes, lambda at: term(shifted[at]))

    # The peak's own 1 would swallow the others' share, which is all of a log-probability near 0.
    peaks = total(lambda value: ex.cast(ex.equal(value, 0), value.dtype))
    others = total(lambda value: ex.select(ex.equal(value, 0), 0, ex.apply("exp", value)))
    logs = b.map(
        peaks.dtype, peaks.shape, lambda *at: ex.apply("log1p", peaks[at] - 1 + others[at])
    )
    return b.map(x.dtype, x.shape, lambda *at: shifted[at] - logs[collapsed(at, axes)])
