"""Maps, reductions and the kernels that mix them, such as softmax and the norms."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.byte_windows import ByteWindowKernel, has_byte_products
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.interiors import interior_of
from lockstep.compiler.codegen.cpu.maps import emit_map
from lockstep.compiler.codegen.cpu.planes import PlanarKernel, planar_window_of
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.rows import (
    emit_along_rows,
    fold_last_loop,
    has_interleaved_rows,
    registers_for_terms,
)
from lockstep.compiler.codegen.cpu.vectors import (
    FEWEST_LANES,
    for_each_overlapping_vector,
    is_plain,
    lanes_for,
)
from lockstep.compiler.codegen.cpu.windows import WindowKernel, window_of
from lockstep.compiler.codegen.llvm.builder import I1, Value
from lockstep.compiler.codegen.llvm.folds import (
    Running,
    fold_in_each_lane,
    has_computed_indices,
    loop_nest,
    running_fold,
)
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in
from lockstep.compiler.schedule.kernels import LoopKernel, volume

# The rows in one task when each lane has folds of its own.
_SPAN = 64
_STEPS_AHEAD = 24


def build_loops(frame: Frame, kernel: LoopKernel) -> Built:
    scratch: Size = 0
    if (planar := planar_window_of(kernel)) is not None:
        scratch = PlanarKernel(frame, kernel, planar).emit()
    elif (window := window_of(kernel, frame.lanes)) is not None:
        has_bytes = has_byte_products(kernel, window, frame.target)
        scratch = (ByteWindowKernel if has_bytes else WindowKernel)(frame, kernel, window).emit()
    elif not (kernel.across_rows and kernel.rows) or has_interleaved_rows(kernel):
        emit_along_rows(frame, kernel)
    elif kernel.folds or kernel.inner:
        _across_rows(frame, _with_lanes_on_one_index(kernel, frame.lanes))
    else:
        emit_map(frame, kernel)
    return built_loops(frame, kernel, scratch)


def build_along_rows(frame: Frame, kernel: LoopKernel) -> Built:
    emit_along_rows(frame, kernel)
    return built_loops(frame, kernel)


def build_across_rows(frame: Frame, kernel: LoopKernel) -> Built:
    _across_rows(frame, kernel)
    return built_loops(frame, kernel)


def built_loops(frame: Frame, kernel: LoopKernel, scratch: Size = 0) -> Built:
    passes = volume(kernel.inner) + sizes.total(volume(fold.over) for fold in kernel.folds)
    work = volume(kernel.rows) * passes * (cost_of(kernel.value) + 8) // 16
    return frame.built(work, scratch, chosen=sizes.if_nonempty(1, volume(kernel.inner)))


def _with_lanes_on_one_index(kernel: LoopKernel, lanes: int) -> LoopKernel:
    """A short last row on which computed indices depend yields to a row that they all share."""
    looked_up = [load for load in kernel.reads() if load.computed]
    moving = {index for load in looked_up for leaf in load.computed for index in leaf.indices}
    last = kernel.rows[-1]
    if last not in moving or sizes.high(last.extent) > 2 * lanes:
        return kernel
    for row in reversed(kernel.rows):
        is_read = any(row in load.indices for load in looked_up)
        if is_read and row not in moving and sizes.high(row.extent) >= lanes:
            return dataclasses.replace(
                kernel, rows=(*[x for x in kernel.rows if x is not row], row)
            )
    return kernel


def _across_rows(frame: Frame, kernel: LoopKernel) -> None:
    """Each lane is a row of its own."""
    *outer, last = kernel.rows
    terms, native = [fold.body for fold in kernel.folds], frame.lanes
    if any(map(has_computed_indices, kernel.folds)):
        # The arithmetic on indices is scalar, and all lanes share it.
        lanes = lanes_for(last, native, terms, registers=4)
    else:
        lanes = lanes_for(last, native, kernel.expressions(), registers_for_terms(*terms))
    if lanes == 1 < sizes.high(last.extent) and is_plain(kernel.expressions(), last, FEWEST_LANES):
        lanes = FEWEST_LANES
    span = lanes if sizes.high(last.extent) <= _SPAN else _SPAN
    piece = Index("piece", sizes.ceil_divide(last.extent, span))
    # Rows that fold the same vectors follow each other, while those are in the cache.
    vectors = [load for load in loads_in(*terms) if last in load.indices]
    sharing = [x for x in outer if vectors and all(x not in load.indices for load in vectors)]
    axes = [*(x for x in outer if x not in sharing), piece, *sharing]
    frame.scope.fold = _fold_down_columns

    def emit_vector(vector: Renderer, first: Value) -> None:
        _emit_rows(vector, kernel)

    with frame.tasks_over(axes) as (scope, _):
        start, stop = frame.span(scope.size(piece), span, last)
        with frame.function.when(~_emit_interior(frame, scope, kernel, start)):
            for_each_overlapping_vector(scope, kernel, lanes, emit_vector, (start, stop))


def _emit_interior(frame: Frame, scope: Renderer, kernel: LoopKernel, start: Value) -> Value:
    """Emits the span from `start` on if it needs no mask, and returns whether it does so."""
    if (interior := interior_of(kernel, _SPAN)) is None:
        return frame.function.constant(I1, 0)
    function, last, plain = frame.function, kernel.rows[-1], interior.kernel
    lanes = frame.lanes * registers_for_terms(*(fold.body for fold in plain.folds))
    lanes = lanes if is_plain(plain.expressions(), last, lanes) else frame.lanes
    is_inside = scope.at([(last, start)]).value(interior.condition)
    with function.when(is_inside), function.loop(start, start + _SPAN, lanes) as first:
        _emit_rows(scope.across(Lanes(last, first, lanes)), plain)
    return is_inside


def _emit_rows(vector: Renderer, kernel: LoopKernel) -> None:
    vector.hoist(kernel.value)
    with loop_nest(vector, kernel.inner) as element:
        if kernel.inner:
            _prefetch_ahead(element, [*loads_in(kernel.value), kernel.target], kernel.inner[-1])
        element.store(kernel.target, element.value(kernel.value))


def _fold_down_columns(scope: Renderer, node: ex.Fold) -> Value:
    if sizes.high(node.over[-1].extent) <= _STEPS_AHEAD or has_computed_indices(node):
        return fold_in_each_lane(scope, node)
    running = running_fold(scope, node, scope.width_of(node))
    function, (*outer, last) = scope.function, node.over

    def include(total: Running, start: Value, stop: Value) -> None:
        with function.loop(start, stop) as position:
            step = line.at([(last, position)])
            _prefetch_ahead(step, loads_in(node.body), last)
            total.include(step, node.body)

    with loop_nest(scope, outer) as line:
        fold_last_loop(line, node, running, include, stride=1)
    return running.result()


def _prefetch_ahead(scope: Renderer, accesses: Sequence[ex.Load], loop: Index) -> None:
    """A vector is a small part of each line that this loop passes."""
    if (lanes := scope.lanes) is not None:
        step = scope.function.minimum(scope.size(loop) + _STEPS_AHEAD, scope.size(loop.extent - 1))
        ahead = scope.at([(loop, step)])
        moving = [x for x in accesses if loop in x.indices and scope.binds(x)]
        prefetch_runs(ahead, moving, lanes.index, lanes.first, lanes.count, is_soon=True)
