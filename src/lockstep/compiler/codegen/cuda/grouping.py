"""Scatters that combine many updates in order, by grouping them by their targets.

An atomic exchange threads each update onto its target's linked list, in any order. A thread then
sorts one short list, and combines it. Only if there are longer lists does a merge sort take those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda import long_runs
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import busy_grid
from lockstep.compiler.codegen.cuda.merge_sort import MergeSort, Sieve
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, thread_for_each
from lockstep.compiler.codegen.cuda.targets import NOBODY, Targets, in_memory_order, number_of
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic, read, write
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_LONGEST_LIST = 96
# A thread takes so many of the rows that share a list.
_MOST_SHARERS = 4
# Takes the place of the head of a longer one.
_CROWDED = -2
_UPDATES_AT_ONCE = 4
_HEADER_BYTES = 16
# A block lasts as long as its longest list.
_COMBINING_THREADS = 64
# For each multiprocessor.
_SORTING_BLOCKS = 4
# Long runs are found at the ranks that are multiples of this.
_MILESTONE_SPACING = 128


@dataclass(frozen=True)
class _Turn:
    """One of a target's updates, if it `exists`. `step` is always valid."""

    exists: Value
    step: Value


class Grouping:
    """Scratch memory has the sort's, whether any list is long, the heads, and the links."""

    def __init__(self, request: Request, kernel: ScatterKernel, chosen: Size) -> None:
        self._request, self._kernel, self._chosen = request, kernel, chosen
        self._steps = volume(kernel.steps)
        self._sort = MergeSort(
            request=request,
            rows=kernel.owners,
            steps=kernel.steps,
            key=ex.cast(kernel.slot, DType.INT32),
            wanted=self._steps,
            chosen=chosen,
            sieve=Sieve(passes=self._is_crowded, may_pass=self._is_any_crowded),
            # It mostly has nothing to do, and then takes as long as its blocks need to start.
            most_blocks=_SORTING_BLOCKS * request.target.multiprocessors,
        )
        self._heads = Targets(kernel, start=self._sort.nbytes + _HEADER_BYTES)

    def passes(self) -> list[Built]:
        lists = [self._clear(), self._link(), self._combine_lists()]
        return [*lists, *self._sort.passes(), self._combine_runs()]

    def _flag(self, frame: Frame) -> Value:
        return frame.scratch + frame.scope.size(self._sort.nbytes)

    def _is_any_crowded(self, frame: Frame) -> Value:
        return frame.function.load(I32, self._flag(frame)).differs_from(0)

    def _is_crowded(self, frame: Frame, update: Renderer) -> Value:
        function, head = frame.function, frame.function.variable(llvm.constant(I32, NOBODY))
        with function.when(update.value(self._kernel.target.guard)):
            head.set(function.load(I32, self._heads.word_of(frame, update)))
        return head.get().equals(_CROWDED)

    def _link_of(self, frame: Frame, row: Renderer, step: Value) -> Value:
        turn = Index("link", self._steps)
        order = in_memory_order(self._kernel, self._kernel.owners, (turn,))
        place = number_of(row.at([(turn, step)]), order)
        return frame.function.offset(frame.scratch + row.size(self._heads.end), I32, place)

    def _clear(self) -> Built:
        frame = Frame(self._request, is_pass=True)
        with frame.function.when(frame.thread.equals(0)):
            frame.function.store(llvm.constant(I32, 0), self._flag(frame))
        nbytes = self._heads.end + volume(self._kernel.owners) * self._steps * 4
        return frame.built(self._heads.clear(frame) * self._chosen, scratch=nbytes * self._chosen)

    def _link(self) -> Built:
        frame, kernel = Frame(self._request, is_pass=True), self._kernel
        function = frame.function

        def emit(update: Renderer) -> None:
            step = number_of(update, kernel.steps)
            with function.when(update.value(kernel.target.guard)):
                head = self._heads.word_of(frame, update)
                earlier = atomic(function, "xchg", head, function.convert("trunc", step, I32))
                function.store(earlier, self._link_of(frame, update, step))

        axes = in_memory_order(kernel, kernel.owners, kernel.steps)
        return frame.built(thread_for_each(frame, axes, emit) * self._chosen)

    def _combine_lists(self) -> Built:
        frame, kernel = Frame(self._request, _COMBINING_THREADS, is_pass=True), self._kernel
        function, steps = frame.function, frame.function.stack(I32, _LONGEST_LIST)
        sharers = volume(kernel.sharers)
        share = min(sizes.high(sharers), _MOST_SHARERS) or 1
        first = Index("sharer", sizes.ceil_divide(sharers, share))

        def emit(owner: Renderer, word: Value, voter: Value) -> None:
            def turn_at(turn: Value) -> _Turn:
                step = function.load(I32, steps, function.maximum(length - 1 - turn, 0))
                return _Turn(exists=turn < length, step=function.convert("zext", step, I64))

            head = function.convert("sext", function.load(I32, word), I64)
            with function.when((head >= 0) & (voter.equals(NOBODY) | voter.equals(head))):
                length = self._sort_list(frame, owner, head, steps)
                with function.when(length > _LONGEST_LIST):
                    function.store(llvm.constant(I32, _CROWDED), word)
                    function.store(llvm.constant(I32, 1), self._flag(frame))
                with function.when(length <= _LONGEST_LIST):
                    # One past the end repeats the thread's first.
                    numbers = [owner.size(first + x * first.extent) for x in range(share)]
                    numbers = [
                        function.select(x < owner.size(sharers), x, numbers[0]) for x in numbers
                    ]
                    rows = [at_position(owner, kernel.sharers, x) for x in numbers]
                    _combine(rows, kernel, head, turn_at)

        return frame.built(self._heads.for_each(frame, emit, (first,)) * self._chosen)

    def _sort_list(self, frame: Frame, row: Renderer, head: Value, steps: Value) -> Value:
        """Into `steps`, descending, as it nearly is. Returns its length, or one too many."""
        function = frame.function
        step, length = function.variable(head), function.variable(0)
        with function.forever() as done:
            function.leave_if(step.get().equals(NOBODY), done)
            length.set(length.get() + 1)
            function.leave_if(length.get() > _LONGEST_LIST, done)
            following = function.load(I32, self._link_of(frame, row, step.get()))
            _insert(function, steps, length.get() - 1, function.convert("trunc", step.get(), I32))
            step.set(function.convert("sext", following, I64))
        return length.get()

    def _combine_runs(self) -> Built:
        frame = Frame(self._request, long_runs.THREADS, is_pass=True)
        with frame.function.when(self._is_any_crowded(frame)):
            pieces = sizes.maximum(self._combine_long_runs(frame), self._combine_short_runs(frame))
        return frame.built(busy_grid(self._request, pieces, frame.threads) * self._chosen)

    def _sorted(self, frame: Frame, row: Renderer) -> _Sorted:
        ordered, count = self._sort.result(frame, number_of(row, self._kernel.owners))
        return _Sorted(frame.function, ordered, count)

    def _combine_long_runs(self, frame: Frame) -> Size:
        """A block takes the run that covers its milestone and the next, but not the one before."""
        function, runs = frame.function, long_runs.LongRuns(frame, self._kernel)
        milestone = Index("milestone", self._steps // _MILESTONE_SPACING)
        axes = (*self._kernel.owners, milestone, runs.group)
        with frame.pieces(volume(axes)) as piece:
            row = at_position(frame.scope, axes, piece)
            updates, rank = self._sorted(frame, row), row.size(milestone) * _MILESTONE_SPACING
            with function.when(rank < updates.count):
                slot = updates.slot_at(rank)
                is_first = ~updates.has(slot, rank - _MILESTONE_SPACING)
                with function.when(is_first & updates.has(slot, rank + _MILESTONE_SPACING)):
                    start, stop = (updates.count_below(slot + x) for x in (0, 1))
                    run = long_runs.Run(
                        length=stop - start, step_at=lambda turn: updates.step_at(start + turn)
                    )
                    runs.combine(row, run)
        return volume(axes)

    def _combine_short_runs(self, frame: Frame) -> Size:
        """A thread takes each run that covers no two milestones."""
        function, kernel, first = frame.function, self._kernel, Index("first", self._steps)

        def emit(row: Renderer) -> None:
            updates, start = self._sorted(frame, row), row.size(first)

            def turn_at(turn: Value) -> _Turn:
                belongs = updates.has(slot, start + turn)
                step = function.select(belongs, updates.step_at(start + turn), first_step)
                return _Turn(exists=belongs, step=step)

            with function.when(start < updates.count):
                slot, first_step = updates.slot_at(start), updates.step_at(start)
                second = (function.ceil_divide(start, _MILESTONE_SPACING) + 1) * _MILESTONE_SPACING
                with function.when(~(updates.has(slot, start - 1) | updates.has(slot, second))):
                    _combine([row], kernel, first_step, turn_at, at_once=4 * _UPDATES_AT_ONCE)

        return thread_for_each(frame, (*kernel.owners, first, *kernel.sharers), emit)


class _Sorted:
    """A row's updates in the order of their slots. A rank beyond either end reads that end."""

    def __init__(self, function: Function, address: Value, count: Value) -> None:
        self._function, self._address, self.count = function, address, count
        self._entries = Entries(function, DType.INT32)

    def _entry_at(self, rank: Value) -> Value:
        function = self._function
        rank = function.maximum(function.minimum(rank, self.count - 1), 0)
        return function.load(self._entries.type, self._address, rank)

    def slot_at(self, rank: Value) -> Value:
        return self._entries.key(self._entry_at(rank))

    def step_at(self, rank: Value) -> Value:
        return self._entries.position(self._entry_at(rank))

    def has(self, slot: Value, rank: Value) -> Value:
        return (rank >= 0) & (rank < self.count) & self.slot_at(rank).equals(slot)

    def count_below(self, slot: Value) -> Value:
        """A binary search."""
        function = self._function
        low, high = function.variable(0), function.variable(self.count)
        with function.forever() as done:
            function.leave_if(low.get() >= high.get(), done)
            middle = low.get() + high.get() >> 1
            is_below = self.slot_at(middle) < slot
            low.set(function.select(is_below, middle + 1, low.get()))
            high.set(function.select(is_below, high.get(), middle))
        return low.get()


def _insert(function: Function, descending: Value, length: Value, entry: Value) -> None:
    hole = function.variable(length)
    with function.forever() as found:
        function.leave_if(hole.get().equals(0), found)
        before = function.load(I32, descending, hole.get() - 1)
        function.leave_if(before > entry, found)
        function.store(before, descending, hole.get())
        hole.set(hole.get() - 1)
    function.store(entry, descending, hole.get())


def _combine(
    rows: Sequence[Renderer],
    kernel: ScatterKernel,
    any_step: Value,
    turn_at: Callable[[Value], _Turn],
    at_once: int = _UPDATES_AT_ONCE,
) -> None:
    """The updates of one target in each of some rows that share their indices."""
    function, operation, dtype = rows[0].function, kernel.operation, kernel.output.dtype
    assert operation is not None
    addresses = [at_position(row, kernel.steps, any_step).address(kernel.target) for row in rows]
    totals = [function.variable(read(function, dtype, x, 1, None)) for x in addresses]
    first, at_once = (
        function.variable(0),
        loads_at_once(kernel.value, volume(kernel.steps), at_once),
    )
    with function.forever() as done:
        turns = [turn_at(first.get() + turn) for turn in range(at_once)]
        updates = [
            (turn, lane, at_position(row, kernel.steps, turn.step).value(kernel.value))
            for turn in turns
            for lane, row in enumerate(rows)
        ]
        for turn, lane, update in updates:
            total = totals[lane].get()
            combined = rows[lane].combine(operation, total, update, kernel.value.dtype)
            totals[lane].set(function.select(turn.exists, combined, total))
        function.leave_if(~turns[-1].exists, done)
        first.set(first.get() + at_once)
    for place, result in zip(addresses, totals, strict=True):
        write(function, dtype, place, result.get(), None)
