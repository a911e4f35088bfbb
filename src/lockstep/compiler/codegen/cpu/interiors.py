"""The parts of a kernel that meet no padding, and so need no mask."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from lockstep.compiler.codegen.cpu.accesses import target_of
from lockstep.compiler.codegen.cpu.masks import has_slow_masks
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import loads_in, postorder, replace
from lockstep.compiler.schedule.kernels import Axes, LoopKernel

_FEWEST_SPANS = 4

_Ends = dict[Index, tuple[Size, Size]]


@dataclasses.dataclass(frozen=True)
class Interior:
    """The `kernel` for a part of the work at whose start the `condition` holds."""

    kernel: LoopKernel
    condition: Expr


def interior_of(kernel: LoopKernel, span: int) -> Interior | None:
    """For a span of a long line under a window."""
    last, taps = kernel.rows[-1], tuple(x for fold in kernel.folds for x in fold.over)
    if kernel.inner or sizes.high(last.extent) < _FEWEST_SPANS * span:
        return None
    ends = _whole(taps) | {last: (last, last + span - 1)}
    return _interior(kernel, loads_in(*kernel.folds), ends, ex.at_most(last + span, last.extent))


def _interior(kernel: LoopKernel, loads: list[ex.Load], ends: _Ends, fits: Expr) -> Interior | None:
    slacks = {
        test: least
        for test in postorder([load.guard for load in loads])
        if kernel.rows[-1] in test.indices and (least := _least_slack(test, ends)) is not None
    }
    holds = ex.all_of([*(ex.at_most(0, x) for x in slacks.values()), fits])
    if not slacks or holds is ex.FALSE:
        return None
    value = replace(kernel.value, dict.fromkeys(slacks, ex.TRUE))
    return Interior(dataclasses.replace(kernel, value=value), holds)


def _whole(axes: Axes) -> _Ends:
    return {axis: (0, axis.extent - 1) for axis in axes}


def _least_slack(test: Expr, ends: _Ends) -> Size | None:
    """An affine one is least at an end of each loop."""
    if (slack := ex.slack_of(test)) is None or loads_in(test):
        return None
    worst: dict[Leaf, Size] = {}
    for axis, (low, high) in ends.items():
        if not isinstance(stride := sizes.stride_along(slack, axis), int):
            return None
        worst[axis] = low if stride >= 0 else high
    return sizes.substitute(slack, worst)


def emit_with_interior(
    scope: Renderer, kernel: LoopKernel, axes: Axes, emit: Callable[[Renderer, LoopKernel], None]
) -> None:
    """Emits a part of a map that spans these axes, with and without its tests of the last row.

    In the packing of a matrix, only the last panel needs them.
    """
    interior = _interior(kernel, kernel.reads(), _whole(axes), ex.TRUE)
    if interior is None or not has_slow_masks(target_of(scope)):
        emit(scope, kernel)
        return
    is_inside = scope.value(interior.condition)
    for condition, variant in ((is_inside, interior.kernel), (~is_inside, kernel)):
        with scope.function.when(condition):
            emit(scope.at([]), variant)
