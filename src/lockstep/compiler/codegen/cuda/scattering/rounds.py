"""Applies a block's float32 updates in order, and yet all at once where their targets differ.

In each round, the earliest of the updates that wait for one target wins. Those that crowd too much
for that are sorted.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering import runs
from lockstep.compiler.codegen.cuda.scattering.counting_sort import (
    ENTRY_BYTES,
    entry_of,
    number_in,
    table_entries,
)
from lockstep.compiler.codegen.llvm.builder import FLOAT, I1, I32, I64, Value, Variable
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.dtypes import DType

# After a few rounds, a sort is faster if nearly all threads still wait. After many, it always is.
_FEW_ROUNDS, _MOST_ROUNDS, _NEARLY_ALL = 4, 24, 15 / 16
_NO_TARGET = -1
_CELL_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An update of element `target`, which has its own `place` in the order of a block's."""

    waits: Value
    target: Value
    place: Value
    value: Value


@dataclass(frozen=True, kw_only=True)
class _Bidder:
    """An entry in the rounds. Once it is done, its `cell` is a spare one, where it never wins."""

    entry: Entry
    cell: Variable
    bid: Variable


def shared_bytes(count: int, cells: int, threads: int) -> int:
    """What `Rounds` take beside the totals."""
    return (cells + WARP) * _CELL_BYTES + runs.shared_bytes(count, threads)


class Rounds:
    """Takes `count` entries at once for the `totals` in shared memory, and bids in so many `cells`.

    Both are powers of two. The entries are at their `places_by_warp`, and no target is above the
    `highest`. Targets share the cells by their remainder.
    """

    def __init__(
        self, frame: Frame, operation: str, totals: Value, *, count: int, cells: int, highest: Value
    ) -> None:
        assert cells * _CELL_BYTES >= count * ENTRY_BYTES
        function = frame.function
        self._frame, self._function, self._operation = frame, function, operation
        self._totals, self._count, self._cells = totals, count, cells
        self._table = frame.held(frame.shared(I32, cells + WARP))
        self._thread = function.low_word(frame.thread)
        self._spare = (self._thread % WARP + cells) * _CELL_BYTES
        # A bid has the turn in its high bits, and so beats all of earlier rounds.
        self._turns = (1 << I32.bits - 1) // count
        self._turn = function.variable(function.constant(I32, self._turns))
        # The bids make room for a sort.
        digits = cells * _CELL_BYTES // ENTRY_BYTES // table_entries(frame.threads, 1)
        self._runs = runs.Runs(frame, self._table, count=count, digits=digits)
        self._highest = highest
        # One target, such as that of padding, may have most updates. Its bids would queue up.
        self._hot = function.variable(function.constant(I32, _NO_TARGET))

    def apply(self, entries: list[Entry]) -> None:
        """A barrier passes before it reads a total, and another after it has written the last."""
        function, hot = self._function, self._hot.get()
        with function.when(self._turn.get() > self._turns - _MOST_ROUNDS):
            self._clear()
        bidders = [self._bidder(x, x.waits & x.target.differs_from(hot)) for x in entries]
        with function.when(self._take_turns(bidders) | hot.differs_from(_NO_TARGET), is_rare=True):
            left = [(x.cell.get() < self._spare) | x.entry.target.equals(hot) for x in bidders]
            self._apply_crowded(
                [replace(x, waits=x.waits & y) for x, y in zip(entries, left, strict=True)]
            )
            self._turn.set(function.constant(I32, self._turns))

    def _take_turns(self, bidders: list[_Bidder]) -> Value:
        """Returns whether any still wait."""
        frame, function, turn, first = self._frame, self._function, self._turn, self._turn.get()
        is_busy = function.variable(function.constant(I1, 1))
        waiting = function.variable(function.constant(I32, 0))
        with function.forever() as done:
            self._round(bidders, is_busy.get())
            turn.set(turn.get() + 1)
            lowest = functools.reduce(function.minimum, (x.cell.get() for x in bidders))
            waits = lowest < self._spare
            is_busy.set(frame.ballot(waits).differs_from(0))
            waiting.set(frame.count_threads(waits))
            is_crowded = waiting.get() > int(frame.threads * _NEARLY_ALL)
            last = function.select(is_crowded, first + _FEW_ROUNDS, first + _MOST_ROUNDS)
            function.leave_if(waiting.get().equals(0) | (turn.get() >= last), done)
        return waiting.get() > 0

    def _clear(self) -> None:
        function, zero = self._function, self._function.constant(I32, 0)
        for first in range(0, self._cells, self._frame.threads):
            function.store(zero, self._table, self._thread + first)
        with function.when(self._thread < WARP):
            function.store(~zero, self._table + self._spare)
        self._turn.set(zero)
        self._frame.barrier()

    def _bidder(self, entry: Entry, bids: Value) -> _Bidder:
        function, cell = self._function, entry.target % self._cells * _CELL_BYTES
        return _Bidder(
            entry=entry,
            cell=function.variable(function.select(bids, cell, self._spare)),
            bid=function.variable((self._turn.get() + 1) * self._count - entry.place),
        )

    def _round(self, bidders: list[_Bidder], is_busy: Value) -> None:
        """Those that are done take part too, as a branch for each would take longer."""
        function = self._function
        cells = [self._table + bidder.cell.get() for bidder in bidders]
        bids = [bidder.bid.get() for bidder in bidders]
        with function.when(is_busy):
            for cell, bid in zip(cells, bids, strict=True):
                atomic(function, "umax", cell, bid)
        self._frame.barrier()
        with function.when(is_busy):
            # All loads come before any store, so that they are in flight together.
            won = [function.load(I32, x).equals(y) for x, y in zip(cells, bids, strict=True)]
            totals = list(map(self._total_if, won, bidders))
            for bidder, wins, total in zip(bidders, won, totals, strict=True):
                entry = bidder.entry
                with function.when(wins):
                    function.store(self._combined(total, entry.value), self._totals, entry.target)
                bidder.cell.set(function.select(wins, self._spare, bidder.cell.get()))
                bidder.bid.set(bidder.bid.get() + self._count)

    def _total_if(self, wins: Value, bidder: _Bidder) -> Value:
        function, total = self._function, self._function.variable(bidder.entry.value)
        with function.when(wins):
            total.set(function.load(FLOAT, self._totals, bidder.entry.target))
        return total.get()

    def _apply_crowded(self, entries: list[Entry]) -> None:
        """If all that wait have one target, they need no sort."""
        frame, function = self._frame, self._function
        for entry in entries:
            value = function.select(entry.waits, entry.value, self._neutral())
            function.store(value, self._table, entry.place)
        targets = [function.select(entry.waits, entry.target, _NO_TARGET) for entry in entries]
        highest = self._highest_of(own := functools.reduce(function.maximum, targets))
        differs = functools.reduce(operator.or_, (x.waits & (x.target < highest) for x in entries))
        is_single = frame.count_threads(differs).equals(0) & highest.differs_from(_NO_TARGET)
        with function.when(~is_single):
            self._apply_by_sorting(entries)
        with function.when(is_single & self._thread.equals(0)):
            count = function.constant(I32, self._count)
            self._fold(highest, runs.Terms(first=self._table, count=count, are_many=True))
        is_hot = is_single & (frame.count_threads(own >= 0) > frame.threads // 2)
        self._hot.set(function.select(is_hot, highest, _NO_TARGET))

    def _neutral(self) -> Value:
        """Only a negative zero leaves every sum as it is."""
        neutral = neutral_element(self._operation, DType.FLOAT32)
        return self._function.constant(FLOAT, -0.0 if self._operation == "add" else neutral)

    def _highest_of(self, target: Value) -> Value:
        """In the block, by way of a spare cell, whose bits are `_NO_TARGET`. A barrier too."""
        function, cell = self._function, self._table + self._cells * _CELL_BYTES
        in_warp = self._frame.warp_reduce(target, function.maximum)
        with function.when((self._thread % WARP).equals(0)):
            atomic(function, "max", cell, in_warp)
        self._frame.barrier()
        return function.load(I32, cell)

    def _apply_by_sorting(self, entries: list[Entry]) -> None:
        function, order = self._function, self._runs
        packed = [entry_of(function, entry.target, entry.value) for entry in entries]
        order.sort(packed, [x.waits for x in entries], highest=self._highest, tile=self._count)
        count = order.before(function.constant(I32, self._count))
        with function.loop(self._thread, count, self._frame.threads) as run:
            start, stop = order.start_of(run), order.start_of(run + 1)
            first = function.offset(self._table, I64, start)
            terms = runs.Terms(first=first, count=stop - start, spacing=I64.bits // FLOAT.bits)
            self._fold(number_in(function, order.entry_at(start)), terms)

    def _fold(self, target: Value, terms: runs.Terms) -> None:
        total = self._function.load(FLOAT, self._totals, target)
        total = runs.fold(self._frame, self._operation, DType.FLOAT32, total, terms)
        self._function.store(total, self._totals, target)

    def _combined(self, total: Value, update: Value) -> Value:
        return self._frame.scope.combine(self._operation, total, update, DType.FLOAT32)
