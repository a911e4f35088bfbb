"""Cheap maps with an axis too short for a vector, in scalar loops along a longer one."""

from __future__ import annotations

from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.pieces import joined_pieces_of, merged_pieces_of
from lockstep.compiler.codegen.cpu.transposing import crossing_axis
from lockstep.compiler.codegen.cpu.tuples import has_short_tuples
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import cost_of
from lockstep.compiler.schedule.kernels import LoopKernel

# The lines of a task stay in the first-level cache while each of their elements takes its turn.
_SPAN = 256
_MOST_INSTRUCTIONS = 4
_SIDE = 4


def short_axes_of(kernel: LoopKernel) -> list[tuple[Index, Index]]:
    """Each axis along which the kernel has vectors, with the one to loop along if that is short."""
    if kernel.folds or kernel.inner or len(kernel.rows) < 2:
        return []
    if merged_pieces_of(kernel):
        return []
    if any(cost_of(x.value) > _MOST_INSTRUCTIONS for x in joined_pieces_of(kernel) or [kernel]):
        return []
    before, last = kernel.rows[-2:]
    if has_short_tuples(kernel):
        return [(before, kernel.rows[-3])] if len(kernel.rows) > 2 else []
    crossing = crossing_axis(kernel, _SIDE)
    return [(last, before)] if crossing is None else [(last, crossing), (crossing, last)]


def parts_of(kernel: LoopKernel, short: Index) -> list[tuple[LoopKernel, Index]]:
    """The pieces of a Concat along that axis, or else the whole, each with its own axis."""
    pieces = joined_pieces_of(kernel) if short is kernel.rows[-1] else []
    return [(piece, piece.rows[-1]) for piece in pieces] or [(kernel, short)]


def emit_strided(frame: Frame, kernel: LoopKernel, short: Index, along: Index) -> None:
    """The members of a tuple stay together."""
    last, is_tuple = kernel.rows[-1], has_short_tuples(kernel)
    members = [[(last, x)] for x in range(sizes.high(last.extent))] if is_tuple else [[]]
    function, outer = frame.function, [x for x in kernel.rows[:-1] if x not in (short, along)]
    with frame.tasks_over(outer, sizes.ceil_divide(along.extent, _SPAN)) as (scope, [number]):
        start, stop = frame.span(number, _SPAN, along)
        for part, axis in parts_of(kernel, short):
            with loop_nest(scope, [axis]) as column:
                column.hoist(part.value)
                with function.loop(start, stop) as line:
                    elements = [column.at([(along, line), *member]) for member in members]
                    values = [element.value(part.value) for element in elements]
                    for element, value in zip(elements, values, strict=True):
                        element.store(part.target, value)
