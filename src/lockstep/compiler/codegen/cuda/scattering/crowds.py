"""Applies a block's float32 updates in order, however many of them have one target.

A frequent target is peeled off first. If few are left, they are compared in all pairs. More are
sorted by a hash of their targets, and a thread then applies those of each bin one after another.
"""

from __future__ import annotations

import functools
import itertools
import operator

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering.counting_sort import CountingSort, Item, number_in
from lockstep.compiler.codegen.cuda.scattering.runs import Terms, fold
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, I64, Value, Variable
from lockstep.dtypes import DType

_FEWEST_PEELED, _MOST_COMPARED, _AT_ONCE = 192, 384, 8


class Crowd:
    """Takes entries at their `places_by_warp`, whose payloads are their values.

    Their numbers pick from the `totals`. The `table` suits a sort into so many `bins`, and has
    room for a few more entries than a batch.
    """

    def __init__(
        self, frame: Frame, operation: str, totals: Value, table: Value, *, bins: int
    ) -> None:
        self._frame, self._function, self._operation = frame, frame.function, operation
        self._totals, self._table, self._bins = totals, table, bins
        self._thread = frame.function.low_word(frame.thread)

    def thin_out(self, entries: list[Value], left: list[Variable]) -> Value:
        """Returns whether any are still `left`. Barriers enclose its work."""
        function, exist = self._function, [exists.get() for exists in left]
        ranks, count = self._ranks(exist)
        with function.when(count > _FEWEST_PEELED):
            self._peel(self._target_of_rank(count >> 1, entries, exist, ranks), entries, left)
        exist = [exists.get() for exists in left]
        ranks, count = self._ranks(exist)
        with function.when(are_few := count <= _MOST_COMPARED):
            self._compact(entries, exist, ranks, count)
            self._compare_all_pairs(count)
            self._frame.barrier()
        return ~are_few

    def _target_of_rank(
        self, wanted: Value, entries: list[Value], exist: list[Value], ranks: list[Value]
    ) -> Value:
        function, cell = self._function, self._frame.shared(I32, 1)
        for entry, exists, rank in zip(entries, exist, ranks, strict=True):
            with function.when(exists & rank.equals(wanted)):
                function.store(number_in(function, entry), cell)
        self._frame.barrier()
        return function.load(I32, cell)

    def _peel(self, target: Value, entries: list[Value], left: list[Variable]) -> None:
        """One thread applies the entries of this target, if they are many."""
        function = self._function
        hits = [
            x.get() & number_in(function, y).equals(target)
            for x, y in zip(left, entries, strict=True)
        ]
        ranks, count = self._ranks(hits)
        with function.when(count > _FEWEST_PEELED):
            self._compact(entries, hits, ranks, count)
            for exists, is_hit in zip(left, hits, strict=True):
                exists.set(exists.get() & ~is_hit)
            with function.when(self._thread.equals(0)):
                terms = Terms(first=self._table, count=count, spacing=I64.bits // FLOAT.bits)
                total = function.load(FLOAT, self._totals, target)
                total = fold(self._frame, self._operation, DType.FLOAT32, total, terms)
                function.store(total, self._totals, target)

    def _ranks(self, flags: list[Value]) -> tuple[list[Value], Value]:
        """The set flags before each of this thread's places, and those of the whole block."""
        frame, function, lane = self._frame, self._function, self._thread % WARP
        votes, earlier = list(map(frame.ballot, flags)), (function.constant(I32, 1) << lane) - 1
        counts = [function.intrinsic("ctpop", vote) for vote in votes]
        before, total = frame.prefix_sum_of_warps(sum(counts[1:], counts[0]))
        starts = itertools.accumulate(counts[:-1], initial=before)
        own = [function.intrinsic("ctpop", vote & earlier) for vote in votes]
        return [start + rank for start, rank in zip(starts, own, strict=True)], total

    def _compact(
        self, entries: list[Value], exist: list[Value], ranks: list[Value], count: Value
    ) -> None:
        """Some entries that match no target follow."""
        function = self._function
        for entry, exists, rank in zip(entries, exist, ranks, strict=True):
            with function.when(exists):
                function.store(entry, self._table, rank)
        with function.when(self._thread < _AT_ONCE):
            function.store(-1, self._table, count + self._thread)
        self._frame.barrier()

    def _compare_all_pairs(self, count: Value) -> None:
        """Each entry's thread combines all with its target, and the last of them stores that."""
        function, zero = self._function, self._function.constant(I32, 0)
        target, last = function.variable(zero), function.variable(~zero)
        total = function.variable(function.constant(FLOAT, 0))
        with function.when(self._thread < count):
            target.set(number_in(function, function.load(I64, self._table, self._thread)))
            total.set(function.load(FLOAT, self._totals, target.get()))
            with function.loop(0, count, _AT_ONCE) as first:
                self._frame.forbid_unrolling()
                others = function.load(I64.times(_AT_ONCE), self._table, first, aligned=2)
                for place, other in enumerate(function.scalars(others)):
                    is_hit = number_in(function, other).equals(target.get())
                    combined = self._combined(total.get(), other)
                    total.set(function.select(is_hit, combined, total.get()))
                    last.set(function.select(is_hit, first + place, last.get()))
        self._frame.barrier()
        with function.when(last.get().equals(self._thread)):
            function.store(total.get(), self._totals, target.get())

    def apply_by_bins(self, entries: list[Value], exist: list[Value]) -> Value:
        """Returns whether no target was worth peeling off. Barriers enclose its work."""
        function, sort = self._function, CountingSort(self._frame, self._table, self._bins)
        numbers = [number_in(function, entry) for entry in entries]
        items = [
            Item(exists=exists, bin=(number ^ number // self._bins) % self._bins, entry=entry)
            for entry, exists, number in zip(entries, exist, numbers, strict=True)
        ]
        own = sort.sort(items, function.constant(I32, self._bins))
        last = own.start + own.length - 1
        with function.loop(own.start, last + 1, _AT_ONCE) as first:
            self._frame.forbid_unrolling()
            ranks = [first + place for place in range(_AT_ONCE)]
            group = [function.load(I64, self._table, rank) for rank in ranks]
            self._apply_in_turn(group, [rank <= last for rank in ranks])
        return self._frame.count_threads(own.length > _FEWEST_PEELED).equals(0)

    def _apply_in_turn(self, entries: list[Value], exist: list[Value]) -> None:
        """Those of a single target keep their total in a register."""
        function = self._function
        first, *others = (number_in(function, entry) for entry in entries)
        is_single = functools.reduce(operator.and_, map(first.equals, others), exist[-1])
        with function.when(is_single):
            self._update(first, entries)
        with function.when(~is_single):
            for target, entry, exists in zip((first, *others), entries, exist, strict=True):
                with function.when(exists):
                    self._update(target, [entry])

    def _update(self, target: Value, entries: list[Value]) -> None:
        total = self._function.load(FLOAT, self._totals, target)
        self._function.store(functools.reduce(self._combined, entries, total), self._totals, target)

    def _combined(self, total: Value, entry: Value) -> Value:
        value = self._function.reinterpret(self._function.low_word(entry), FLOAT)
        return self._frame.scope.combine(self._operation, total, value, DType.FLOAT32)
