"""Sorts a block's updates into a run for each target, and combines a run in order."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.scattering.counting_sort import CountingSort, Item, number_in
from lockstep.compiler.codegen.llvm.builder import I32, I64, Type, Value
from lockstep.dtypes import DType

_RANK = Type("i16")
_WORDS_IN_FLIGHT = 32


class Runs:
    """Takes up to `count` entries, and leaves them sorted at the start of the `table`.

    It is a radix sort, from the lowest of their numbers' `digits` up.
    """

    def __init__(self, frame: Frame, table: Value, *, count: int, digits: int) -> None:
        self._frame, self._function, self._table = frame, frame.function, table
        self._count, self._digits = count, digits
        self._each, self._thread = count // frame.threads, frame.function.low_word(frame.thread)
        # The rank at which each run starts, and the runs before each thread's ranks.
        self._starts = frame.held(frame.shared(_RANK, count + 1))
        self._before = frame.held(frame.shared(_RANK, frame.threads + 1))

    def sort(
        self, entries: list[Value], exist: list[Value], *, highest: Value, tile: Value | int
    ) -> None:
        """No number is above the `highest`. Runs are cut at the multiples of a `tile`.

        That is a power of two. No thread may still use the table. It ends with a barrier.
        """
        frame, function = self._frame, self._function
        shift, total = (function.variable(function.constant(I32, 0)) for _ in range(2))
        held = [
            (function.variable(x), function.variable(y))
            for x, y in zip(entries, exist, strict=True)
        ]
        with function.forever() as done:
            items = [self._item(entry.get(), exists.get(), shift.get()) for entry, exists in held]
            left = highest >> shift.get()
            bins = function.minimum(left, self._digits - 1) + 1
            by_digit = CountingSort(frame, self._table, self._digits, tests_neighbours=False)
            total.set(by_digit.sort(items, bins).total)
            function.leave_if(left < self._digits, done)
            shift.set(shift.get() + (self._digits.bit_length() - 1))
            for (entry, exists), place in zip(held, frame.places_by_warp(self._count), strict=True):
                entry.set(self.entry_at(place))
                exists.set(place < total.get())
            frame.barrier()
        self._list_runs(total.get(), tile)

    def _item(self, entry: Value, exists: Value, shift: Value) -> Item:
        digit = (number_in(self._function, entry) >> shift) % self._digits
        return Item(exists=exists, bin=self._function.select(exists, digit, 0), entry=entry)

    def _list_runs(self, count: Value, tile: Value | int) -> None:
        function, frame, first = self._function, self._frame, self._thread * self._each
        ranks = [first + x for x in range(self._each)]
        own = function.load(I64.times(self._each), self._table, first, aligned=2)
        entries = self.entry_at(function.maximum(first - 1, 0)), *function.scalars(own)
        numbers = [number_in(function, entry) for entry in entries]
        flags = [one.differs_from(other) for one, other in itertools.pairwise(numbers)]
        flags[0] |= (first & tile - 1).equals(0)
        flags = [flag & (rank < count) for flag, rank in zip(flags, ranks, strict=True)]
        counts = [function.convert("zext", flag, I32) for flag in flags]
        before, total = frame.block_prefix_sum(sum(counts[1:], counts[0]))
        self._store(before, self._before, self._thread)
        runs = itertools.accumulate(counts[:-1], initial=before)
        for flag, rank, run in zip(flags, ranks, runs, strict=True):
            with function.when(flag):
                self._store(rank, self._starts, run)
        with function.when(self._thread.equals(0)):
            self._store(count, self._starts, total)
            self._store(total, self._before, frame.threads)
        frame.barrier()

    def entry_at(self, rank: Value) -> Value:
        return self._function.load(I64, self._table, rank)

    def before(self, rank: Value) -> Value:
        """The number of runs before a multiple of the tile."""
        return self._load(self._before, rank // self._each)

    def start_of(self, run: Value) -> Value:
        return self._load(self._starts, run)

    def _load(self, table: Value, at: Value) -> Value:
        return self._function.convert("zext", self._function.load(_RANK, table, at), I32)

    def _store(self, number: Value, table: Value, at: Value | int) -> None:
        self._function.store(self._function.convert("trunc", number, _RANK), table, at)


@dataclass(frozen=True, kw_only=True)
class Terms:
    """So many as `count` in shared memory, from the `first` on, and `spacing` terms apart."""

    first: Value
    count: Value
    spacing: int = 1


def fold(frame: Frame, operation: str, dtype: DType, total: Value, terms: Terms) -> Value:
    """Combines them with a `total` of their type, one after another."""
    function, type = frame.function, total.type
    result, done = function.variable(total), function.constant(I32, 0)
    stride, words = terms.spacing * type.lanes, -(-type.bits * type.lanes // I32.bits)
    for step in (_WORDS_IN_FLIGHT // words, 1):
        stop = terms.count - terms.count % step
        with function.loop(done, stop, step) as number:
            if step > 1:
                frame.forbid_unrolling()
            first = function.offset(terms.first, type, number * stride)
            places = range(0, step * stride, stride)
            for term in [function.load(type, first, x, aligned=type.lanes) for x in places]:
                result.set(frame.scope.combine(operation, result.get(), term, dtype))
        done = stop
    return result.get()
