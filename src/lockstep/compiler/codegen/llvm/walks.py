"""Walks to a fixed point, as down a decision tree, on either device."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.codegen.llvm.builder import I64, Value, type_of
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.schedule.kernels import WalkKernel

_STEPS_BETWEEN_TESTS = 2


def walk_in_step(points: Sequence[Renderer], kernel: WalkKernel) -> None:
    """Interleaves the walks from several points, which hides the latency of their loads.

    No branch depends on a single step: one that has arrived stays where it is until all have.
    """
    function = points[0].function

    def following(point: Renderer, state: Value) -> Value:
        return function.convert("zext", point.at([(kernel.state, state)]).value(kernel.value), I64)

    states = [
        function.variable(function.convert("zext", x.value(kernel.start), I64)) for x in points
    ]
    with function.forever() as arrived:
        moved = function.constant(I64, 0)
        for step in range(_STEPS_BETWEEN_TESTS):
            for point, state in zip(points, states, strict=True):
                before = state.get()
                state.set(after := following(point, before))
                if step == _STEPS_BETWEEN_TESTS - 1:
                    moved |= before ^ after
        function.leave_if(moved.equals(0), arrived)
    for point, state in zip(points, states, strict=True):
        point.store(
            kernel.target, function.convert("trunc", state.get(), type_of(kernel.value.dtype))
        )
