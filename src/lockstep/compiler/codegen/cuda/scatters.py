"""Scatters, with the result of applying their updates in order, and without float atomics.

A thread applies a few updates itself. Of many that replace an element, the last one is elected.
Integers are combined by atomics, as their order does not matter. All others are sorted by their
targets, and a thread then combines those of one target.
"""

from __future__ import annotations

from collections.abc import Callable

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds
from lockstep.compiler.codegen.cuda.merge_sort import MergeSort
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, thread_for_each
from lockstep.compiler.codegen.legalize import combine
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position, loop_nest
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.primitives import MOST_SORTED
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import Axes, ScatterKernel, volume
from lockstep.dtypes import DType

# A thread takes all updates of a row if they are so few, or if there are so many rows.
_FEW_STEPS, _MANY_ROWS = 8, 1 << 16
_UPDATES_AT_ONCE = 8


def build_scatter(request: Request, kernel: ScatterKernel) -> list[Built]:
    steps, dtype = volume(kernel.steps), kernel.value.dtype
    if kernel.operation in ("add", "min", "max") and dtype.is_integer and dtype.bits >= 32:
        return [_combine_atomically(request, kernel)]
    is_parallel = exceeds(steps, _FEW_STEPS) * (1 - exceeds(volume(kernel.rows), _MANY_ROWS))
    is_parallel *= 1 - exceeds(sizes.maximum(steps, kernel.slots.extent), MOST_SORTED)
    built = []
    if is_parallel != 1:
        built.append(_apply_in_order(request, kernel, 1 - is_parallel))
    if is_parallel != 0:
        build = _elect_the_last if kernel.operation is None else _combine_sorted
        built += build(request, kernel, is_parallel)
    return built


def _in_memory_order(kernel: ScatterKernel, rows: Axes, steps: Axes) -> Axes:
    last = rows[-1:] if kernel.has_adjacent_rows and rows[-1:] == kernel.rows[-1:] else ()
    return (*rows[: len(rows) - len(last)], *steps, *last)


def _number(point: Renderer, axes: Axes) -> Value:
    return point.size(sizes.flatten_index(axes, [axis.extent for axis in axes]))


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

    axes = _in_memory_order(kernel, kernel.rows, kernel.steps)
    return frame.built(thread_for_each(frame, axes, emit))


def _elect_the_last(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """Each target has a word of scratch memory, which ends up with the last step that hits it."""
    nbytes = volume(kernel.owners) * kernel.slots.extent * chosen * 4

    def for_each_update(rows: Axes, act: Callable[[Frame, Renderer, Value, Value], None]) -> Built:
        frame = Frame(request, is_pass=True)
        function = frame.function

        def emit(point: Renderer) -> None:
            with function.when(point.value(kernel.target.guard)):
                first = _number(point, kernel.owners) * point.size(kernel.slots.extent)
                word = function.offset(frame.scratch, I32, first + point.value(kernel.slot))
                act(
                    frame, point, word, function.convert("trunc", _number(point, kernel.steps), I32)
                )

        pieces = thread_for_each(frame, _in_memory_order(kernel, rows, kernel.steps), emit)
        return frame.built(pieces * chosen, scratch=nbytes)

    def clear(frame: Frame, point: Renderer, word: Value, step: Value) -> None:
        frame.function.store(llvm.constant(I32, 0), word)

    def vote(frame: Frame, point: Renderer, word: Value, step: Value) -> None:
        atomic(frame.function, "max", word, step)

    def write(frame: Frame, point: Renderer, word: Value, step: Value) -> None:
        value = point.value(kernel.value)
        with frame.function.when(frame.function.load(I32, word).equals(step)):
            point.store(kernel.target, value)

    passes = (kernel.owners, clear), (kernel.owners, vote), (kernel.rows, write)
    return [for_each_update(rows, act) for rows, act in passes]


def _combine_sorted(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    sort = MergeSort(
        request=request,
        rows=kernel.owners,
        steps=kernel.steps,
        key=ex.cast(kernel.slot, DType.INT32),
        wanted=volume(kernel.steps),
        chosen=chosen,
        takes_part=kernel.target.guard,
    )
    frame, turn = Frame(request, is_pass=True), Index("turn", volume(kernel.steps))
    function, entries = frame.function, Entries(frame.function, DType.INT32)

    def emit(point: Renderer) -> None:
        ordered, count = sort.result(frame, _number(point, kernel.owners))
        with function.when((own := point.size(turn)) < count):
            before, entry = (
                function.load(entries.type, ordered, x) for x in (function.maximum(own - 1, 0), own)
            )
            with function.when(
                own.equals(0) | entries.key(before).differs_from(entries.key(entry))
            ):
                _combine_run(
                    point, kernel, function.offset(ordered, entries.type, own), count - own
                )

    # Neighbouring threads share their entries where they can, and else read neighbouring ones.
    sharing = tuple(axis for axis in kernel.rows if axis not in kernel.owners)
    pieces = thread_for_each(frame, (*kernel.owners, turn, *sharing), emit)
    return [*sort.passes(), frame.built(pieces * chosen)]


def _combine_run(row: Renderer, kernel: ScatterKernel, run: Value, most: Value) -> None:
    """The updates from the entry at `run` on that have the same target."""
    function, entries, operation = (
        row.function,
        Entries(row.function, DType.INT32),
        kernel.operation,
    )
    assert operation is not None
    head = function.load(entries.type, run)
    target = at_position(row, kernel.steps, entries.position(head))
    total, first = function.variable(target.value(kernel.place)), function.variable(0)
    at_once = loads_at_once(kernel.value, volume(kernel.steps), _UPDATES_AT_ONCE)
    with function.forever() as done:
        updates = []
        for turn in [first.get() + step for step in range(at_once)]:
            entry = function.load(entries.type, run, function.minimum(turn, most - 1))
            belongs = (turn < most) & entries.key(entry).equals(entries.key(head))
            position = entries.position(function.select(belongs, entry, head))
            updates.append((belongs, at_position(row, kernel.steps, position).value(kernel.value)))
        for belongs, update in updates:
            combined = row.combine(operation, total.get(), update, kernel.value.dtype)
            total.set(function.select(belongs, combined, total.get()))
        function.leave_if(~updates[-1][0], done)
        first.set(first.get() + at_once)
    target.store(kernel.target, total.get())
