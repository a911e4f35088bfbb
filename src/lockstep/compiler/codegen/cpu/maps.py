"""Kernels without a fold: elementwise work, and copies that pad, join or transpose."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from lockstep.compiler.codegen.cpu.accesses import target_of
from lockstep.compiler.codegen.cpu.bulk import TASK_BYTES, copy_elements, is_long_copy
from lockstep.compiler.codegen.cpu.columns import emit_columns, irregular_loads
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.interiors import emit_with_interior
from lockstep.compiler.codegen.cpu.joins import Arms, copied_stretches, emit_blocks
from lockstep.compiler.codegen.cpu.masks import has_slow_masks
from lockstep.compiler.codegen.cpu.pieces import joined_pieces_of, merged_pieces_of, pieces_of
from lockstep.compiler.codegen.cpu.prefetching import prefetch_streams
from lockstep.compiler.codegen.cpu.transposing import crossing_axis, emit_tiles
from lockstep.compiler.codegen.cpu.tuples import (
    emit_planes_of_tuples,
    emit_tuples,
    has_short_tuples,
    member_of_tuples_read,
)
from lockstep.compiler.codegen.cpu.vectors import (
    for_each_overlapping_vector,
    lanes_for,
)
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder, replace
from lockstep.compiler.schedule.cpu.tiles import LANE_BYTES, lanes_of
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, volume
from lockstep.dtypes import DType

# The elements of the vector axis in one task.
_SPAN = 2048
# In a transposition, the lines that one task gathers from stay cached for the next ones.
_TRANSPOSING_SPAN = 128
_MOST_ARMS = 6
# Where short lines change places, a task reads so many that are neighbours.
_LONGEST_SHORT_LINE_BYTES, _LINES_IN_A_RUN = 1024, 16
# An expression of more instructions than this waits for their latency.
_LONG_CHAIN = 12


def emit_map(frame: Frame, kernel: LoopKernel) -> None:
    last = kernel.rows[-1]
    arms, tiled = _arms(kernel, last), crossing_axis(kernel, frame.lanes)
    # Padding cuts a line that is long or free only where masks are slow.
    cuts_padding = sizes.high(last.extent) <= _SPAN or (
        tiled is None and has_slow_masks(frame.target)
    )

    def emit_arms(scope: Renderer, stretch: tuple[Value, Value] | None = None) -> None:
        for condition, arm in arms:
            with frame.function.when(scope.value(condition)):
                _emit_run(scope.at([]), arm, last, stretch)

    if has_short_tuples(kernel):
        emit_tuples(frame, kernel)
    elif pieces := pieces_of(kernel) if cuts_padding else joined_pieces_of(kernel):
        emit_pieces(frame, pieces, last.extent)
    elif len(arms) == 1 and tiled is not None:
        emit_tiles(frame, kernel, tiled)
    elif len(arms) == 1 and (member := member_of_tuples_read(kernel)) is not None:
        emit_planes_of_tuples(frame, kernel, member)
    elif pieces := merged_pieces_of(kernel):
        emit_pieces(frame, pieces, volume(kernel.rows[-2:]))
    elif stretches := copied_stretches(kernel, arms):
        emit_blocks(frame, kernel, stretches, emit_arms)
    elif len(arms) == 1 and (along := _axis_of_lines_read(kernel)) is not None:
        _emit_lines(frame, kernel, along)
    elif len(arms) == 1 and (loads := irregular_loads(kernel, frame.lanes)):
        emit_columns(frame, kernel, loads)
    elif len(arms) == 1 and _has_short_lines(kernel, frame.lanes):
        _emit_lines(frame, kernel, kernel.rows[-2])
    else:
        axes, spans, span = _spans(kernel, arms)
        with frame.tasks_over(axes) as (scope, _):
            emit_arms(scope, frame.span(scope.size(spans), span, last))


def _spans(kernel: LoopKernel, arms: Arms) -> tuple[Axes, Index, int]:
    """The axes of the tasks, the one of them that counts spans of the last axis, and a span."""
    *outer, last = kernel.rows
    crossing = _crossing_axes(kernel)
    span = _TRANSPOSING_SPAN if crossing else _SPAN
    if all(is_long_copy(arm, last) for _, arm in arms):
        span = TASK_BYTES // kernel.output.dtype.itemsize
    spans = Index("span", sizes.ceil_divide(last.extent, span))
    return (*[axis for axis in outer if axis not in crossing], spans, *crossing), spans, span


def registers_for(value: Expr) -> int:
    return 2 if cost_of(value) > _LONG_CHAIN else 1


def _emit_run(
    scope: Renderer, kernel: LoopKernel, axis: Index, span: tuple[Value, Value] | None = None
) -> None:
    def emit_vector(lanes: Renderer, first: Value) -> None:
        prefetch_streams(lanes, kernel.reads(), kernel.rows[-2] if len(kernel.rows) > 1 else None)
        prefetch_streams(lanes, [kernel.target])
        lanes.store(kernel.target, lanes.value(kernel.value))

    if span is not None and is_long_copy(kernel, axis):
        copy_elements(scope.at([(axis, span[0])]), kernel, span[1] - span[0])
        return
    scope.hoist(kernel.value)
    native = lanes_of(target_of(scope), DType.FLOAT32)
    # A register holds several native vectors of bytes or of halves.
    narrowest = min(x.tensor.dtype.itemsize for x in (kernel.target, *kernel.reads()))
    packed = LANE_BYTES // narrowest if cost_of(kernel.value) <= _LONG_CHAIN * 2 else 1
    lanes = lanes_for(axis, native, kernel.expressions(), max(registers_for(kernel.value), packed))
    for_each_overlapping_vector(scope, kernel, lanes, emit_vector, span)


def _arms(kernel: LoopKernel, axis: Index) -> list[tuple[Expr, LoopKernel]]:
    """The kernel for each outcome of the choices that a whole run shares, as in a Concat."""
    arms: list[tuple[Expr, LoopKernel]] = []
    reached: Expr = ex.TRUE
    while len(arms) + 1 < _MOST_ARMS and (test := _shared_test(kernel.value, axis)) is not None:
        (_, taken), (_, other) = _both_outcomes(kernel, test)
        arms.append((reached & test, taken))
        reached, kernel = reached & ~test, other
    return [*arms, (reached, kernel)]


def _shared_test(value: Expr, axis: Index) -> Expr | None:
    """The outermost choice that depends on indices alone, and not on the axis."""
    for node in reversed(postorder([value])):
        if isinstance(node, ex.Apply) and node.name == "select" and axis in node.indices:
            test = node.operands[0]
            if test.indices and axis not in test.indices and not loads_in(test):
                return test
    return None


def _crossing_axes(kernel: LoopKernel) -> Axes:
    """The axes along which a load is contiguous that the vectors have to gather."""
    *outer, last = kernel.rows
    for load in kernel.reads():
        if sizes.stride_along(load.at[0], last) not in (None, 0, 1):
            return tuple(x for x in outer if sizes.stride_along(load.at[0], x) == 1)
    return ()


def _axis_of_lines_read(kernel: LoopKernel) -> Index | None:
    """The one along which short lines lie side by side in the source, and apart in the result."""
    *outer, last = kernel.rows
    whole = [load for load in kernel.reads() if load.indices == set(kernel.rows)]
    nbytes = sizes.high(last.extent) * kernel.output.dtype.itemsize
    if len(whole) != 1 or whole[0].computed or nbytes > _LONGEST_SHORT_LINE_BYTES:
        return None
    strides = {axis: sizes.stride_along(whole[0].at[0], axis) for axis in kernel.rows}
    return next((x for x in outer[:-1] if (strides[x], strides[last]) == (last.extent, 1)), None)


def _has_short_lines(kernel: LoopKernel, lanes: int) -> bool:
    """Whether moving on to the next task would take longer than a line."""
    is_short = sizes.high(kernel.rows[-1].extent) <= 2 * lanes * registers_for(kernel.value)
    return is_short and len(kernel.rows) > 1 and not _crossing_axes(kernel)


def _emit_lines(frame: Frame, kernel: LoopKernel, along: Index) -> None:
    """Reads runs of lines, and writes a few streams, as when attention heads are split off."""
    *outer, last = kernel.rows
    runs = Index("run", sizes.ceil_divide(along.extent, _LINES_IN_A_RUN))
    others = [x for x in outer if x is not along]
    position = len(others) - (along is not outer[-1])
    emit_line = functools.partial(_emit_run, axis=last)
    with frame.tasks_over((*others[:position], runs, *others[position:])) as (scope, _):
        scope.hoist(kernel.value)
        run = frame.span(scope.size(runs), _LINES_IN_A_RUN, along)
        with frame.function.loop(*run) as number:
            emit_with_interior(scope.at([(along, number)]), kernel, (last,), emit_line)


def emit_pieces(frame: Frame, pieces: list[LoopKernel], length: Size) -> None:
    """A task takes all pieces if their `length` is short, or else a span of one."""
    outer = pieces[0].rows[:-1]
    # Each piece's bounds derive from those of all before it.
    for piece in pieces:
        for atom in sizes.atoms_of(piece.target.at[0] + piece.rows[-1].extent):
            if isinstance(atom, sizes.Operation) and not atom.indices:
                frame.scope.hide(atom)
    if sizes.high(length) <= _SPAN:
        with frame.tasks_over(outer) as (scope, _):
            for piece in pieces:
                with frame.function.when(scope.size(piece.rows[-1].extent) > 0):
                    _emit_piece(scope, piece)
        return
    counts = (sizes.ceil_divide(piece.rows[-1].extent, _SPAN) for piece in pieces)
    firsts = list(itertools.accumulate(counts, initial=0))
    with frame.tasks_over(outer, firsts[-1]) as (scope, [task]):
        for piece, bounds in zip(pieces, itertools.pairwise(firsts), strict=True):
            axis, (first, end) = piece.rows[-1], map(scope.size, bounds)
            with frame.function.when((task >= first) & (task < end)):
                _emit_piece(scope, piece, frame.span(task - first, _SPAN, axis))


def _emit_piece(
    scope: Renderer, piece: LoopKernel, span: tuple[Value, Value] | None = None
) -> None:
    """A line that is padding as a whole is filled, so that the others are copied without a mask."""
    axis, value = piece.rows[-1], piece.value
    arms: Arms = [(ex.TRUE, piece)]
    if isinstance(value, ex.Load) and value.guard.indices and axis not in value.guard.indices:
        arms = _both_outcomes(piece, value.guard)
    for condition, arm in arms:
        with scope.function.when(scope.value(condition)):
            _emit_run(scope.at([]), arm, axis, span)


def _both_outcomes(kernel: LoopKernel, test: Expr) -> list[tuple[Expr, LoopKernel]]:
    return [
        (condition, dataclasses.replace(kernel, value=replace(kernel.value, {test: outcome})))
        for condition, outcome in ((test, ex.TRUE), (~test, ex.FALSE))
    ]
