"""Scatters, with the result of applying their updates in order, and without float atomics.

A thread applies a few updates itself. Of many that replace an element, the last one is elected.
Integers are combined by atomics, as their order does not matter. All others are grouped by target.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.counting import Counting, suits_counting
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, none_is_positive
from lockstep.compiler.codegen.cuda.grouping import Grouping
from lockstep.compiler.codegen.cuda.partitioning import build_partitioning, suits_partitioning
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.shared_indices import OWN, SHARED, SharedIndices
from lockstep.compiler.codegen.cuda.spreading import thread_for_each
from lockstep.compiler.codegen.cuda.targets import Targets, in_memory_order, number_of
from lockstep.compiler.codegen.legalize import combine
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.primitives import MOST_SORTED
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import Axes, ScatterKernel, volume

# A thread takes all updates of a row if they are so few, or if there are so many rows.
_FEW_STEPS, _MANY_ROWS = 8, 1 << 16


def build_scatter(request: Request, kernel: ScatterKernel) -> list[Built]:
    steps, dtype = volume(kernel.steps), kernel.value.dtype
    if kernel.operation in ("add", "min", "max") and dtype.is_integer and dtype.bits >= 32:
        return [_combine_atomically(request, kernel)]
    is_parallel = exceeds(steps, _FEW_STEPS) * none_is_positive(
        volume(kernel.rows) - _MANY_ROWS, sizes.maximum(steps, kernel.slots.extent) - MOST_SORTED
    )
    built = []
    if is_parallel != 1:
        built.append(_apply_in_order(request, kernel, 1 - is_parallel))
    if is_parallel != 0 and kernel.operation is None:
        built += _elect_the_last(request, kernel, is_parallel)
    elif is_parallel != 0:
        built += _combine_floats(request, kernel, is_parallel)
    return built


def _combine_floats(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    shared = SharedIndices(kernel)
    if (is_tested := chosen * shared.is_worth_a_test) == 0:
        return _group(request, kernel, chosen)
    sharing, owning = (replace(request, method=method) for method in (SHARED, OWN))
    return [
        shared.sample(request, chosen, is_tested),
        shared.test(sharing, is_tested),
        *_group(sharing, shared.kernel, is_tested),
        *_group(owning, kernel, chosen),
    ]


def _group(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """By a counting sort, a radix partition or linked lists: the first that suits the sizes."""
    counts, partitions, built = suits_counting(kernel), suits_partitioning(kernel), []
    if (is_counted := chosen * counts) != 0:
        built += Counting(request, kernel, is_counted).passes()
    if (is_partitioned := chosen * (1 - counts) * partitions) != 0:
        built += build_partitioning(request, kernel, is_partitioned)
    if (is_listed := chosen * none_is_positive(counts, partitions)) != 0:
        built += Grouping(request, kernel, is_listed).passes()
    return built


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
    clear = frame.built(targets.clear(frame) * chosen, scratch=targets.end * chosen)
    return [clear, for_each_update(kernel.owners, vote), for_each_update(kernel.rows, write)]
