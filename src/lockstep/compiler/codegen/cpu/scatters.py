"""Scatters. A task applies all updates of its rows in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for
from lockstep.compiler.codegen.legalize import combine
from lockstep.compiler.codegen.llvm.builder import I1, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.schedule.kernels import ScatterKernel, volume

# The neighbouring rows of one task: where they share their index, and where each has its own.
_SPAN, _SPAN_OF_SINGLE_ELEMENTS = 512, 32
_FEWEST_STEPS_FOR_VECTORS = 64


@contextlib.contextmanager
def _unless_skipped(scope: Renderer, guard: Expr) -> Iterator[Renderer]:
    """A guard that holds for all of a loop or for none of it is a branch, and not a mask."""
    if guard is ex.TRUE or not scope.binds(guard):
        yield scope
        return
    with scope.function.when(scope.value(guard)):
        inside = scope.at([])
        inside.define(guard, scope.function.constant(I1, 1))
        yield inside


def _steps_at_once(frame: Frame, kernel: ScatterKernel) -> int:
    """Updates that replace are checked as a vector, whose lanes are then stored in order."""
    last = kernel.steps[-1]
    is_long = sizes.high(last.extent) >= _FEWEST_STEPS_FOR_VECTORS
    has_own_targets = any(last in x.indices for x in kernel.target.computed)
    return frame.lanes if kernel.operation is None and is_long and has_own_targets else 1


def build_scatter(frame: Frame, kernel: ScatterKernel) -> Built:
    value = kernel.value
    if kernel.operation is not None:
        value = combine(kernel.operation, kernel.place, value)

    def update(scope: Renderer, first: Value | None = None) -> None:
        scope.store(kernel.target, scope.value(value))

    if not kernel.has_adjacent_rows:
        with (
            frame.tasks_over(kernel.rows) as (row, _),
            _unless_skipped(row, kernel.target.guard) as kept,
            loop_nest(kept, kernel.steps[:-1]) as step,
        ):
            if kernel.steps:
                last = kernel.steps[-1]
                for_each_vector(step, last, _steps_at_once(frame, kernel), update, streams=True)
            else:
                update(step)
    else:
        *outer, last = kernel.rows
        is_whole = last not in kernel.owners
        lanes = lanes_for(last, frame.lanes, [value]) if is_whole else 1
        length = _SPAN if is_whole else _SPAN_OF_SINGLE_ELEMENTS
        with frame.tasks_over(outer, sizes.ceil_divide(last.extent, length)) as (row, [piece]):
            span = frame.span(piece, length, last)
            with loop_nest(row, kernel.steps) as step:
                step.hoist(kernel.place)
                with _unless_skipped(step, kernel.target.guard) as kept:
                    for_each_vector(kept, last, lanes, update, span)
    return frame.built(2 * volume(kernel.axes), chosen=sizes.minimum(volume(kernel.steps), 1))
