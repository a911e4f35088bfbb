"""The interior of a long line, where no tap of a window meets the padding and so none is masked."""

from __future__ import annotations

import dataclasses

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import loads_in, postorder, replace
from lockstep.compiler.schedule.kernels import Axes, LoopKernel

_FEWEST_SPANS = 4


@dataclasses.dataclass(frozen=True)
class Interior:
    """The `kernel` for a span of the last row from a position at which the `condition` holds."""

    kernel: LoopKernel
    condition: Expr


def interior_of(kernel: LoopKernel, span: int) -> Interior | None:
    last, taps = kernel.rows[-1], tuple(x for fold in kernel.folds for x in fold.over)
    if kernel.inner or sizes.high(last.extent) < _FEWEST_SPANS * span:
        return None
    guards = [load.guard for load in loads_in(*kernel.folds)]
    slacks = {
        test: least
        for test in postorder(guards)
        if last in test.indices and (least := _least_slack(test, last, span, taps)) is not None
    }
    if not slacks:
        return None
    value = replace(kernel.value, dict.fromkeys(slacks, ex.TRUE))
    holds = ex.all_of(ex.at_most(0, x) for x in (*slacks.values(), last.extent - last - span))
    return Interior(dataclasses.replace(kernel, value=value), holds)


def _least_slack(test: Expr, last: Index, span: int, taps: Axes) -> Size | None:
    """Over a span and all taps. An affine one is least at an end of each."""
    if (slack := ex.slack_of(test)) is None or loads_in(test):
        return None
    ends: dict[Index, tuple[Size, Size]] = {tap: (0, tap.extent - 1) for tap in taps}
    worst: dict[Leaf, Size] = {}
    for axis, (low, high) in (ends | {last: (last, last + span - 1)}).items():
        if not isinstance(stride := sizes.stride_along(slack, axis), int):
            return None
        worst[axis] = low if stride >= 0 else high
    return sizes.substitute(slack, worst)
