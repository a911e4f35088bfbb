"""Spreads the points of some loops over the grid's threads, and their loads over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import loads_in, postorder
from lockstep.compiler.schedule.kernels import Axes, flat_position, volume

_MOST_UNROLLED_NODES = 128


def thread_for_each(frame: Frame, axes: Axes, emit: Callable[[Renderer], None]) -> Size:
    """Returns the number of blocks that this takes."""
    pieces = sizes.ceil_divide(volume(axes), frame.threads)
    with frame.pieces(pieces) as piece:
        position = piece * frame.threads + frame.thread
        with frame.function.when(position < frame.scope.size(volume(axes))):
            emit(at_position(frame.scope, axes, position))
    return pieces


def number_of(point: Renderer, axes: Axes) -> Value:
    """The inverse of `at_position`."""
    return point.size(flat_position(axes))


def load_ahead(points: Sequence[Renderer], *roots: Expr) -> None:
    """Issues the loads of all points first, as none can overtake a check that stores a fault."""
    for load in loads_in(*roots):
        if not (load.computed or load.may_fault):
            for point in (x for x in points if x.binds(load)):
                point.value(load)


def loads_at_once(value: Expr, length: Size, most: int) -> int:
    """The steps of a loop to unroll, so that their loads are in flight together. A power of two."""
    steps = min(most, sizes.high(length), _MOST_UNROLLED_NODES // len(postorder([value])))
    return 1 << max(steps.bit_length() - 1, 0)
