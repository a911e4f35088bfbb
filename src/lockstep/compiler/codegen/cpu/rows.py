"""Kernels whose lanes run along a row that is folded, such as softmax and the norms."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

from lockstep.compiler.codegen.cpu.byte_sums import sum_bytes, summed_bytes
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.maps import registers_for
from lockstep.compiler.codegen.cpu.prefetching import prefetch_streams
from lockstep.compiler.codegen.cpu.searches import find_position, searched_for
from lockstep.compiler.codegen.cpu.vectors import FEWEST_LANES, for_each_vector, lanes_for
from lockstep.compiler.codegen.llvm.builder import Value, type_of
from lockstep.compiler.codegen.llvm.folds import Running, loop_nest, running_fold
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder
from lockstep.compiler.schedule.kernels import LoopKernel, substitute_in, volume

# A term of fewer instructions than this takes less time than adding it to the total does.
_SHORT_TERM = 8
# From so many instructions on, a term is cheaper to store and load than to compute again.
_TERM_WORTH_KEEPING = 16
# A long float32 sum is kept in float64, but each lane adds up so many terms before it converts.
_STEPS_IN_A_BLOCK = 16
_SHORTEST_INTERLEAVED_ROW = 64
_LONGEST_SHORT_ROW, _ROWS_IN_A_BLOCK = 256, 16


def registers_for_terms(*terms: Expr) -> int:
    return 4 if all(cost_of(term) < _SHORT_TERM for term in terms) else 2


def has_interleaved_rows(kernel: LoopKernel) -> bool:
    """Whether too few rows for a vector alternate in memory, as the colours of pixels do."""
    if not (kernel.across_rows and kernel.rows and kernel.folds):
        return False
    count = kernel.rows[-1].extent
    return sizes.high(count) < FEWEST_LANES and all(
        sizes.high(fold.over[-1].extent) >= _SHORTEST_INTERLEAVED_ROW
        and all(sizes.stride_along(x.at[0], fold.over[-1]) in (0, count) for x in loads_in(fold))
        for fold in kernel.folds
    )


def emit_along_rows(frame: Frame, kernel: LoopKernel) -> None:
    """Emits a kernel whose vectors run along a row."""
    kernel, keeper = with_kept_terms(kernel)

    def fold(scope: Renderer, node: ex.Fold) -> Value:
        return _fold_over_lanes(frame, scope, node, kernel.target if node is keeper else None)

    def emit_vector(scope: Renderer, first: Value | None) -> None:
        if keeper is not None:
            scope.define(keeper.body, scope.load(kernel.target))
        scope.store(kernel.target, scope.value(kernel.value))

    frame.scope.fold = fold
    with (_rows_in_stages if _has_short_rows(kernel) else _single_rows)(frame, kernel) as row:
        row.hoist(kernel.value)
        with loop_nest(row, kernel.inner[:-1]) as scope:
            if kernel.inner:
                last, native = kernel.inner[-1], frame.lanes
                lanes = lanes_for(last, native, kernel.expressions(), registers_for(kernel.value))
                for_each_vector(scope, last, lanes, emit_vector, streams=True)
            else:
                emit_vector(scope, None)


@contextlib.contextmanager
def _single_rows(frame: Frame, kernel: LoopKernel) -> Iterator[Renderer]:
    """A task is a row. Interleaved ones share it, or two threads would write to each cache line."""
    shared = kernel.rows[-1:] if has_interleaved_rows(kernel) else ()
    own = kernel.rows[: len(kernel.rows) - len(shared)]
    with frame.tasks_over(own) as (task, _), loop_nest(task, shared) as row:
        yield row


def _has_short_rows(kernel: LoopKernel) -> bool:
    if kernel.across_rows or not (kernel.rows and kernel.folds and kernel.inner):
        return False
    lengths = (volume(x) for x in (kernel.inner, *(fold.over for fold in kernel.folds)))
    is_short = max(map(sizes.high, lengths)) <= _LONGEST_SHORT_ROW
    return is_short and sizes.high(kernel.rows[-1].extent) >= _ROWS_IN_A_BLOCK


@contextlib.contextmanager
def _rows_in_stages(frame: Frame, kernel: LoopKernel) -> Iterator[Renderer]:
    """A task is a block of rows, which get one statistic after the other.

    A short row is one long chain of instructions. Only loops over parts of it overlap their steps.
    """
    function, (*outer, last) = frame.function, kernel.rows
    arrays: dict[Expr, Value] = {}

    @contextlib.contextmanager
    def each_row() -> Iterator[tuple[Renderer, Value]]:
        with function.loop(start, stop) as number:
            row = task.at([(last, number)])
            for known, array in arrays.items():
                row.define(known, function.load(type_of(known.dtype), array, number - start))
            yield row, number - start

    with frame.tasks_over(outer, sizes.ceil_divide(last.extent, _ROWS_IN_A_BLOCK)) as (
        task,
        [block],
    ):
        start, stop = frame.span(block, _ROWS_IN_A_BLOCK, last)
        for statistic in _statistics(kernel):
            array = function.stack(type_of(statistic.dtype), _ROWS_IN_A_BLOCK)
            with each_row() as (row, place):
                function.store(row.value(statistic), array, place)
            arrays[statistic] = array
        with each_row() as (row, _):
            yield row


def _statistics(kernel: LoopKernel) -> list[Expr]:
    """A row's folds, and the results of them that its loops use, in order."""
    nodes, rows = postorder([kernel.value]), set(kernel.rows)
    following: set[Expr] = set()
    for node in nodes:
        if isinstance(node, ex.Fold) or not following.isdisjoint(node.children):
            following.add(node)
    used = {x for node in nodes if not node.indices <= rows for x in node.children}
    wanted = (x for x in nodes if isinstance(x, ex.Fold) or (x in used and x in following))
    return [x for x in wanted if x.indices <= rows]


def with_kept_terms(kernel: LoopKernel) -> tuple[LoopKernel, ex.Fold | None]:
    """A fold whose terms the result needs again, as a softmax does, leaves them in the output.

    The kernel then runs over that fold's own loops.
    """
    for fold in kernel.folds:
        extents = [[axis.extent for axis in loops] for loops in (fold.over, kernel.inner)]
        fits = extents[0] == extents[1] and fold.dtype is kernel.output.dtype
        if fits and kernel.target.guard is ex.TRUE and fold.body.indices.issuperset(fold.over):
            renamed = substitute_in(kernel, sizes.bind_indices(kernel.inner, fold.over))
            outside = postorder([renamed.value], stop=lambda node: isinstance(node, ex.Fold))
            if fold.body in outside and fold in outside and _own_cost(fold) >= _TERM_WORTH_KEEPING:
                return dataclasses.replace(renamed, inner=fold.over), fold
    return kernel, None


def _own_cost(fold: ex.Fold) -> int:
    """The operations that each of its steps repeats."""
    nodes = postorder([fold.body], skip=lambda node: node.indices.isdisjoint(fold.over))
    return sum(isinstance(node, ex.Apply) for node in nodes)


def _fold_over_lanes(
    frame: Frame, scope: Renderer, node: ex.Fold, kept_at: ex.Load | None
) -> Value:
    if kept_at is None and (codes := summed_bytes(node, frame.target)) is not None:
        return sum_bytes(scope, node, codes)
    if kept_at is None and (test := searched_for(node)) is not None:
        return find_position(scope, node, test, frame.lanes)
    function, (*outer, last) = scope.function, node.over
    native = frame.lanes
    has_room = kept_at is not None
    lanes = lanes_for(last, native, [node.body], 4 if has_room else registers_for_terms(node.body))
    running = running_fold(scope, node, lanes)
    is_first_pass = not any(isinstance(x, ex.Fold) for x in postorder([node.body]))

    def include(total: Running, vector: Renderer, first: Value) -> None:
        if is_first_pass:
            prefetch_streams(vector, loads_in(node.body))
        if kept_at is not None:
            prefetch_streams(vector, [kept_at])
            vector.store(kept_at, vector.value(node.body))
        total.include(vector, node.body, vector.tail)

    def include_span(total: Running, start: Value, stop: Value) -> None:
        step = functools.partial(include, total)
        for_each_vector(inner, last, lanes, step, (start, stop), streams=True)

    with loop_nest(scope, outer) as inner:
        fold_last_loop(inner, node, running, include_span, stride=lanes)
    return running.result(function.reduce_lanes(running.total.get(), running.merge))


def fold_last_loop(
    scope: Renderer,
    node: ex.Fold,
    running: Running,
    include: Callable[[Running, Value, Value], None],
    *,
    stride: int,
) -> None:
    """Has spans of the loop included in a total: the whole, or blocks if the sum is kept wider."""
    function, end = scope.function, scope.size(node.over[-1].extent)
    if running.dtype is node.dtype or node.operation != "add":
        include(running, scope.size(0), end)
        return
    length, lanes = _STEPS_IN_A_BLOCK * stride, running.neutral.type.lanes
    with function.loop(0, end, length) as start:
        block = Running(scope, "add", node.dtype, _STEPS_IN_A_BLOCK, lanes)
        include(block, start, function.minimum(start + length, end))
        running.include_all([block.total.get()])
