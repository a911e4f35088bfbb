"""Scatters, with the result of applying their updates in order, and without float atomics.

A thread applies a few updates itself. Of many that replace an element, the last one is elected.
Integers are combined by atomics where the card has them, as their order does not matter. Floats in
short rows stay with a thread, or take turns within a block. All others are partitioned, and then
take turns or are sorted.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.private_rows import (
    build_private_rows,
    suits_private_rows,
)
from lockstep.compiler.codegen.cuda.scattering.resident_buckets import (
    build_resident_buckets,
    suits_resident_buckets,
)
from lockstep.compiler.codegen.cuda.scattering.row_tiles import (
    build_row_tiles,
    build_sparse_rows,
    suits_row_tiles,
    suits_sparse_rows,
)
from lockstep.compiler.codegen.cuda.scattering.shared_indices import OWN, SHARED, SharedIndices
from lockstep.compiler.codegen.cuda.scattering.sorted_runs import build_sorted_runs
from lockstep.compiler.codegen.cuda.scattering.targets import Targets, in_memory_order
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, number_of, thread_for_each
from lockstep.compiler.codegen.legalize import combine
from lockstep.compiler.codegen.llvm.builder import I1, I32, Value
from lockstep.compiler.codegen.llvm.folds import at_position, loop_nest
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.primitives import MOST_SORTED
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import Axes, ScatterKernel, volume

# A thread takes all updates of a row if they are so few, or if there are so many rows.
_FEW_STEPS, _MANY_ROWS = 8, 1 << 16
_MOST_COMPARED_STEPS, _MOST_PAIRS, _SLOTS_AT_ONCE = 128, 1 << 21, 8


def build_scatter(request: Request, kernel: ScatterKernel) -> list[Built]:
    steps, dtype = volume(kernel.steps), kernel.value.dtype
    if kernel.operation in ("add", "min", "max") and dtype.is_integer and dtype.bits >= 32:
        return [_combine_atomically(request, kernel)]
    # The parallel methods number the updates and the targets in 32 bits.
    longest = sizes.maximum(steps, kernel.slots.extent)
    numbered = longest if kernel.operation is None else longest * volume(kernel.owners)
    is_private = exceeds(steps, _FEW_STEPS) * suits_private_rows(kernel)
    is_parallel = none_is_positive(
        _FEW_STEPS + 1 - steps, is_private, volume(kernel.rows) - _MANY_ROWS, numbered - MOST_SORTED
    )
    built = []
    if is_private != 0:
        built.append(build_private_rows(request, kernel, is_private))
    if (is_serial := 1 - is_parallel - is_private) != 0:
        built.append(_apply_in_order(request, kernel, is_serial))
    if is_parallel != 0 and kernel.operation is None:
        built += _elect_the_last(request, kernel, is_parallel)
    elif is_parallel != 0:
        built += _combine_in_order(request, kernel, is_parallel)
    return built


def _combine_in_order(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    shared = SharedIndices(kernel)
    if (is_tested := chosen * shared.is_worth_a_test) == 0:
        return _group(request, kernel, chosen)
    sharing, owning = (replace(request, method=method) for method in (SHARED, OWN))
    return [
        shared.sample(request, chosen, is_tested),
        shared.test(sharing, is_tested),
        *_group(owning, kernel, chosen),
        # One of those has waited for the test, so these can read its verdict at once.
        *_group(replace(sharing, knows_the_method=True), shared.kernel, is_tested),
    ]


def _group(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """By the first method that suits the sizes."""
    built: list[Built] = []
    taken: list[Size] = []
    for suits, build in (
        (suits_row_tiles(request, kernel), build_row_tiles),
        (_has_few_pairs(kernel), _compare_all_pairs),
        (suits_sparse_rows(kernel), build_sparse_rows),
        (suits_resident_buckets(request, kernel), build_resident_buckets),
        (1, build_sorted_runs),
    ):
        if (runs := chosen * none_is_positive(1 - suits, *taken)) != 0:
            built += build(request, kernel, runs)
        taken.append(suits)
    return built


def _has_few_pairs(kernel: ScatterKernel) -> Size:
    steps = volume(kernel.steps)
    return none_is_positive(
        steps - _MOST_COMPARED_STEPS,
        volume(kernel.axes) * sizes.minimum(steps, _MOST_COMPARED_STEPS) - _MOST_PAIRS,
    )


def _compare_all_pairs(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """The thread of a target's first update combines them all."""
    frame, operation = Frame(request, is_pass=True), kernel.operation
    function, targets, steps = frame.function, Targets(kernel), volume(kernel.steps)
    own, at_once = Index("own", steps), loads_at_once(kernel.slot, steps, _SLOTS_AT_ONCE)
    assert operation is not None

    def emit(row: Renderer) -> None:
        first, last = row.size(own), row.size(steps - 1)
        update = at_position(row, kernel.steps, first)
        with function.when((slot := targets.slot_of(update)) >= 0):
            total = function.variable(update.value(kernel.place))
            is_first = function.variable(function.constant(I1, 1))
            with function.loop(0, last + 1, at_once) as start:
                numbers = [start + x for x in range(at_once)]
                others = [
                    at_position(row, kernel.steps, function.minimum(x, last)) for x in numbers
                ]
                hits = [targets.slot_of(other).equals(slot) for other in others]
                for number, other, hit in zip(numbers, others, hits, strict=True):
                    is_first.set(is_first.get() & ~(hit & (number < first)))
                    with function.when(hit & is_first.get() & (number <= last)):
                        value = other.value(kernel.value)
                        total.set(row.combine(operation, total.get(), value, kernel.value.dtype))
            with function.when(is_first.get()):
                update.store(kernel.target, total.get())

    pieces = thread_for_each(frame, in_memory_order(kernel, kernel.rows, (own,)), emit)
    return [frame.built(pieces * chosen)]


def _apply_in_order(request: Request, kernel: ScatterKernel, chosen: Size) -> Built:
    frame, value = Frame(request), kernel.value
    if kernel.operation is not None:
        value = combine(kernel.operation, kernel.place, value)

    def emit(row: Renderer) -> None:
        with loop_nest(row, kernel.steps) as step:
            step.store(kernel.target, step.value(value))

    pieces = thread_for_each(frame, kernel.rows, emit)
    return frame.built(sizes.if_nonempty(pieces, volume(kernel.steps)) * chosen)


def _combine_atomically(request: Request, kernel: ScatterKernel) -> Built:
    frame, is_plain = Frame(request), kernel.value.dtype.is_signed or kernel.operation == "add"

    def emit(point: Renderer) -> None:
        with frame.function.when(point.value(kernel.target.guard)):
            operation = f"{'' if is_plain else 'u'}{kernel.operation}"
            value = point.value(kernel.value)
            atomic(frame.function, operation, point.address(kernel.target), value)

    axes = in_memory_order(kernel, kernel.rows, kernel.steps)
    return frame.built(thread_for_each(frame, axes, emit))


def _elect_the_last(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """The word of each target ends up with the last step that hits it."""
    targets = Targets(kernel)

    def for_each_update(rows: Axes, act: Callable[[Renderer, Value, Value], None]) -> Built:
        frame = Frame(request, is_pass=True)

        def emit(update: Renderer) -> None:
            step = frame.function.convert("trunc", number_of(update, kernel.steps), I32)
            with frame.function.when(update.value(kernel.target.guard)):
                act(update, targets.word_of(frame, update), step)

        pieces = thread_for_each(frame, in_memory_order(kernel, rows, kernel.steps), emit)
        return frame.built(pieces * chosen)

    def vote(update: Renderer, word: Value, step: Value) -> None:
        atomic(update.function, "max", word, step)

    def write(update: Renderer, word: Value, step: Value) -> None:
        value = update.value(kernel.value)
        with update.function.when(update.function.load(I32, word).equals(step)):
            update.store(kernel.target, value)

    frame = Frame(request, is_pass=True)
    clear = frame.built(targets.clear(frame) * chosen, scratch=targets.nbytes * chosen)
    return [clear, for_each_update(kernel.owners, vote), for_each_update(kernel.rows, write)]
