"""Scatters that combine many updates in order, by grouping them by their targets.

An atomic exchange threads each update onto its target's linked list, in any order. A thread then
sorts one short list, and combines it. Only if there are longer lists does a merge sort take those.
"""

from __future__ import annotations

from collections.abc import Callable

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.merge_sort import MergeSort, Sieve
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import busy_grid, loads_at_once, thread_for_each
from lockstep.compiler.codegen.cuda.targets import NOBODY, Targets, in_memory_order, number_of
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_LONGEST_LIST = 48
# Takes the place of the head of a longer one.
_CROWDED = -2
_UPDATES_AT_ONCE = 4
_HEADER_BYTES = 16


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
        links = frame.scratch + frame.scope.size(self._heads.end)
        return frame.function.offset(links, I32, number_of(row.at([(turn, step)]), order))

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
            with function.when(update.value(kernel.target.guard)):
                step, head = number_of(update, kernel.steps), self._heads.word_of(frame, update)
                earlier = atomic(function, "xchg", head, function.convert("trunc", step, I32))
                function.store(earlier, self._link_of(frame, update, step))

        pieces = thread_for_each(frame, in_memory_order(kernel, kernel.owners, kernel.steps), emit)
        return frame.built(pieces * self._chosen)

    def _combine_lists(self) -> Built:
        frame, kernel = Frame(self._request, is_pass=True), self._kernel
        function, steps = frame.function, frame.function.stack(I32, _LONGEST_LIST)

        def emit(row: Renderer, word: Value, voter: Value) -> None:
            head = function.load(I32, word)
            with function.when((head >= 0) & (voter.equals(NOBODY) | head.equals(voter))):
                length = self._sort_list(frame, row, head, steps)
                with function.when(length > _LONGEST_LIST):
                    function.store(llvm.constant(I32, _CROWDED), word)
                    function.store(llvm.constant(I32, 1), self._flag(frame))
                with function.when(length <= _LONGEST_LIST):

                    def step_at(turn: Value) -> tuple[Value, Value]:
                        step = function.load(I32, steps, function.maximum(length - 1 - turn, 0))
                        return turn < length, function.convert("zext", step, I64)

                    _combine(row, kernel, step_at)

        return frame.built(self._heads.for_each(frame, kernel.rows, emit) * self._chosen)

    def _sort_list(self, frame: Frame, row: Renderer, head: Value, steps: Value) -> Value:
        """Into `steps`, descending, as it nearly is. Returns its length, or one too many."""
        function = frame.function
        step, length = function.variable(head), function.variable(0)
        with function.forever() as done:
            function.leave_if(step.get().equals(NOBODY), done)
            length.set(length.get() + 1)
            function.leave_if(length.get() > _LONGEST_LIST, done)
            link = self._link_of(frame, row, function.convert("zext", step.get(), I64))
            following = function.load(I32, link)
            _insert(function, steps, length.get() - 1, step.get())
            step.set(following)
        return length.get()

    def _combine_runs(self) -> Built:
        frame, kernel = Frame(self._request, is_pass=True), self._kernel
        function, entries = frame.function, Entries(frame.function, DType.INT32)
        first = Index("first", self._steps)

        def emit(row: Renderer) -> None:
            ordered, count = self._sort.result(frame, number_of(row, kernel.owners))

            def entry_at(rank: Value) -> Value:
                return function.load(entries.type, ordered, function.minimum(rank, count - 1))

            def step_at(turn: Value) -> tuple[Value, Value]:
                entry = entry_at(start + turn)
                belongs = (start + turn < count) & entries.key(entry).equals(entries.key(head))
                return belongs, entries.position(function.select(belongs, entry, head))

            with function.when((start := row.size(first)) < count):
                before, head = entry_at(function.maximum(start - 1, 0)), entry_at(start)
                is_new = entries.key(before).differs_from(entries.key(head))
                with function.when(start.equals(0) | is_new):
                    _combine(row, kernel, step_at, at_once=4 * _UPDATES_AT_ONCE)

        sharing = tuple(axis for axis in kernel.rows if axis not in kernel.owners)
        with function.when(self._is_any_crowded(frame)):
            pieces = thread_for_each(frame, (*kernel.owners, first, *sharing), emit)
        return frame.built(busy_grid(self._request, pieces, frame.threads) * self._chosen)


def _insert(function: Function, descending: Value, length: Value, step: Value) -> None:
    hole = function.variable(length)
    with function.forever() as found:
        function.leave_if(hole.get().equals(0), found)
        before = function.load(I32, descending, hole.get() - 1)
        function.leave_if(before > step, found)
        function.store(before, descending, hole.get())
        hole.set(hole.get() - 1)
    function.store(step, descending, hole.get())


def _combine(
    row: Renderer,
    kernel: ScatterKernel,
    step_at: Callable[[Value], tuple[Value, Value]],
    at_once: int = _UPDATES_AT_ONCE,
) -> None:
    """The updates of one target. `step_at(turn)` is whether there is one, and some valid step."""
    function, operation = row.function, kernel.operation
    assert operation is not None
    target = at_position(row, kernel.steps, step_at(function.constant(I64, 0))[1])
    total, first = function.variable(target.value(kernel.place)), function.variable(0)
    at_once = loads_at_once(kernel.value, volume(kernel.steps), at_once)
    with function.forever() as done:
        steps = [step_at(first.get() + turn) for turn in range(at_once)]
        updates = [at_position(row, kernel.steps, step).value(kernel.value) for _, step in steps]
        for (exists, _), update in zip(steps, updates, strict=True):
            combined = row.combine(operation, total.get(), update, kernel.value.dtype)
            total.set(function.select(exists, combined, total.get()))
        function.leave_if(~steps[-1][0], done)
        first.set(first.get() + at_once)
    target.store(kernel.target, total.get())
