"""Maps that interleave planes into short tuples, such as RGB pixels, or take those apart."""

from __future__ import annotations

from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_streams
from lockstep.compiler.codegen.cpu.shuffles import picked
from lockstep.compiler.codegen.cpu.transposing import QUAD, transposed_quads
from lockstep.compiler.codegen.cpu.vectors import FEWEST_LANES, for_each_vector
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import cost_of
from lockstep.compiler.schedule.cpu.tiles import LANE_BYTES
from lockstep.compiler.schedule.kernels import LoopKernel

# The tuples in one task.
_SPAN = 2048
# A longer expression hides the loads, and is not worth its code for each member.
_MOST_INSTRUCTIONS = 12


def has_short_tuples(kernel: LoopKernel) -> bool:
    """Whether it writes densely with a last axis too short for a vector, such as RGB pixels."""
    if len(kernel.rows) < 2 or kernel.target.guard is not ex.TRUE:
        return False
    (axis, member), offset = kernel.rows[-2:], kernel.target.at[0]
    strides = sizes.stride_along(offset, axis), sizes.stride_along(offset, member)
    is_short = isinstance(member.extent, int) and 1 < member.extent < FEWEST_LANES
    return is_short and strides == (member.extent, 1) and sizes.high(axis.extent) >= FEWEST_LANES


def emit_tuples(frame: Frame, kernel: LoopKernel) -> None:
    """Each member of the tuples is a vector along the axis before it. They are stored in turns."""
    function, (*outer, axis, member) = frame.function, kernel.rows
    count, lanes = sizes.high(member.extent), frame.lanes

    def emit_vector(vector: Renderer, first: Value) -> None:
        scopes = [vector.at([(member, i)]) for i in range(count)]
        for one in scopes:
            prefetch_streams(one, kernel.reads())
        members = [one.vector(kernel.value) for one in scopes]
        pairs = (members[0], members[1]), (members[-1], members[-1])
        front, back = [function.shuffle(left, right, range(2 * lanes)) for left, right in pairs]
        start = scope.at([(axis, first), (member, 0)]).size(kernel.target.at[0])
        for done in range(0, count * lanes, lanes):
            picks = [divmod(done + lane, count) for lane in range(lanes)]
            values = function.shuffle(front, back, [i * lanes + lane for lane, i in picks])
            if (mask := vector.tail) is not None:
                mask = function.shuffle(mask, mask, [lane for lane, _ in picks])
            address = scope.address(kernel.target, start + done)
            memory.write(function, kernel.output.dtype, address, values, mask)

    with frame.tasks_over(outer, sizes.ceil_divide(axis.extent, _SPAN)) as (scope, [number]):
        scope.hoist(kernel.value)
        span = frame.span(number, _SPAN, axis)
        for_each_vector(scope, axis, lanes, emit_vector, span, streams=True)


def member_of_tuples_read(kernel: LoopKernel) -> Index | None:
    """An outer axis over the few members of tuples that lie end to end along the last."""
    if cost_of(kernel.value) > _MOST_INSTRUCTIONS or sizes.high(kernel.rows[-1].extent) < 2 * QUAD:
        return None
    short = [x for x in kernel.rows[:-1] if isinstance(x.extent, int) and 1 < x.extent <= QUAD]
    return next((member for member in short if _loads_of_tuples(kernel, member)), None)


def _loads_of_tuples(kernel: LoopKernel, member: Index) -> list[ex.Load]:
    return [
        load
        for load in kernel.reads()
        if sizes.stride_along(load.at[0], kernel.rows[-1]) == member.extent
        and sizes.stride_along(load.at[0], member) == 1
        and load.guard is ex.TRUE
        and not (load.computed or load.may_fault)
        and load.tensor.dtype.itemsize == LANE_BYTES
    ]


def emit_planes_of_tuples(frame: Frame, kernel: LoopKernel, member: Index) -> None:
    """Whole vectors load their tuples once for all members."""
    *outer, axis = (x for x in kernel.rows if x is not member)

    def emit_vector(vector: Renderer, first: Value) -> None:
        scopes = [vector.at([(member, i)]) for i in range(sizes.high(member.extent))]
        for load in _loads_of_tuples(kernel, member) if vector.tail is None else ():
            start = scope.at([(axis, first), (member, 0)]).address(load)
            for one, values in zip(scopes, _members(frame, load, start, len(scopes)), strict=True):
                one.define(load, values)
        for one in scopes:
            prefetch_streams(one, [kernel.target])
            one.store(kernel.target, one.value(kernel.value))

    with frame.tasks_over(outer, sizes.ceil_divide(axis.extent, _SPAN)) as (scope, [number]):
        scope.hoist(kernel.value)
        span = frame.span(number, _SPAN, axis)
        for_each_vector(scope, axis, frame.lanes, emit_vector, span, streams=True)


def _members(frame: Frame, load: ex.Load, start: Value, count: int) -> list[Value]:
    """Quads are put side by side as they load, so that no shuffle leaves its 128 bits."""
    function, lanes = frame.function, frame.lanes
    width = QUAD if count == QUAD else lanes
    addresses = [start + x * LANE_BYTES for x in range(0, count * lanes, width)]
    pieces = [memory.read(function, load.tensor.dtype, x, width, None) for x in addresses]
    if count < QUAD:
        return [picked(function, pieces, range(x, count * lanes, count)) for x in range(count)]
    rows = [picked(function, pieces[x::QUAD], range(lanes)) for x in range(QUAD)]
    return transposed_quads(function, rows)
