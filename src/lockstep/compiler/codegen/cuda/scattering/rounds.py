"""Applies a block's float32 updates in order, and yet all at once where their targets differ.

In each round, the earliest of the updates that wait for one target wins. Those that crowd too much
for that are left to a `Crowd`.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering.counting_sort import (
    ENTRY_BYTES,
    entry_of,
    table_entries,
)
from lockstep.compiler.codegen.cuda.scattering.crowds import Crowd
from lockstep.compiler.codegen.llvm.builder import FLOAT, I1, I32, Value, Variable
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.dtypes import DType

# The rest are left to a `Crowd` once that is faster at the rounds' pace.
_MOST_ROUNDS, _ROUNDS_OF_PAIRS, _ROUNDS_OF_A_SORT = 24, 3, 12
# With so many entries for each target, the rounds are not even tried.
_DENSE = 2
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


def shared_bytes(cells: int) -> int:
    """What `Rounds` take beside the totals."""
    return (cells + 4 * WARP) * _CELL_BYTES


class Rounds:
    """Takes `count` entries at once for some `totals` of its own, and bids in so many `cells`.

    Both are powers of two. The entries are at their `places_by_warp`. They spread over so many
    `targets`, which share the cells by their remainder.
    """

    def __init__(
        self, frame: Frame, operation: str, totals: Value, *, count: int, cells: int, targets: Value
    ) -> None:
        assert cells * _CELL_BYTES >= count * ENTRY_BYTES
        function = frame.function
        self._frame, self._function, self._operation = frame, function, operation
        self._totals, self._count, self._cells = totals, count, cells
        self.table = frame.held(frame.shared(I32, cells + WARP))
        self._thread = function.low_word(frame.thread)
        self._spare = (self._thread % WARP + cells) * _CELL_BYTES
        # A bid has the turn in its high bits, and so beats all of earlier rounds.
        self._turns = (1 << I32.bits - 1) // count
        self._turn = function.variable(function.constant(I32, self._turns))
        # The bids make room for a sort.
        bins = cells * _CELL_BYTES // ENTRY_BYTES // table_entries(frame.threads, 1)
        self._crowd = Crowd(frame, operation, totals, self.table, bins=bins)
        # After a dense batch, the next goes without rounds, whose bids would queue up.
        self._was_dense = function.variable(_DENSE * targets <= count)

    def apply(self, entries: list[Entry]) -> None:
        """A barrier passes before it reads a total, and another after it has written the last."""
        function = self._function
        any_left = function.variable(function.constant(I1, 1))
        left = [function.variable(entry.waits) for entry in entries]
        with function.when(~self._was_dense.get()):
            with function.when(self._turn.get() > self._turns - _MOST_ROUNDS):
                self._clear()
            bidders = list(map(self._bidder, entries))
            any_left.set(self._take_turns(bidders))
            for waits, bidder in zip(left, bidders, strict=True):
                waits.set(bidder.cell.get() < self._spare)
        with function.when(any_left.get(), is_rare=True):
            packed = [entry_of(function, entry.target, entry.value) for entry in entries]
            with function.when(~self._was_dense.get()):
                any_left.set(self._crowd.thin_out(packed, left))
            with function.when(any_left.get()):
                exist = [waits.get() for waits in left]
                self._was_dense.set(self._crowd.apply_by_bins(packed, exist))
            self.forget_the_bids()

    def forget_the_bids(self) -> None:
        """After another use of their `table`."""
        self._turn.set(self._function.constant(I32, self._turns))

    def _take_turns(self, bidders: list[_Bidder]) -> Value:
        """Returns whether any still wait."""
        frame, function, turn, first = self._frame, self._function, self._turn, self._turn.get()
        is_busy = function.variable(function.constant(I1, 1))
        waiting = function.variable(function.constant(I32, frame.threads))
        with function.forever() as done:
            self._round(bidders, is_busy.get())
            turn.set(turn.get() + 1)
            lowest = functools.reduce(function.minimum, (x.cell.get() for x in bidders))
            waits = lowest < self._spare
            is_busy.set(frame.ballot(waits).differs_from(0))
            earlier = waiting.get()
            waiting.set(frame.count_threads(waits))
            are_few = waiting.get() <= frame.threads // 2
            cost = function.select(
                are_few, function.constant(I32, _ROUNDS_OF_PAIRS), _ROUNDS_OF_A_SORT
            )
            is_crowded = waiting.get() > cost * (earlier - waiting.get() + 1)
            is_last = turn.get() >= first + _MOST_ROUNDS
            function.leave_if(waiting.get().equals(0) | is_crowded | is_last, done)
        return waiting.get() > 0

    def _clear(self) -> None:
        function, zero = self._function, self._function.constant(I32, 0)
        for first in range(0, self._cells, self._frame.threads):
            function.store(zero, self.table, self._thread + first)
        with function.when(self._thread < WARP):
            function.store(~zero, self.table + self._spare)
        self._turn.set(zero)
        self._frame.barrier()

    def _bidder(self, entry: Entry) -> _Bidder:
        function, cell = self._function, entry.target % self._cells * _CELL_BYTES
        return _Bidder(
            entry=entry,
            cell=function.variable(function.select(entry.waits, cell, self._spare)),
            bid=function.variable((self._turn.get() + 1) * self._count - entry.place),
        )

    def _round(self, bidders: list[_Bidder], is_busy: Value) -> None:
        """Those that are done take part too, as a branch for each would take longer."""
        function = self._function
        cells = [self.table + bidder.cell.get() for bidder in bidders]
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
                    combined = self._frame.scope.combine(
                        self._operation, total, entry.value, DType.FLOAT32
                    )
                    function.store(combined, self._totals, entry.target)
                bidder.cell.set(function.select(wins, self._spare, bidder.cell.get()))
                bidder.bid.set(bidder.bid.get() + self._count)

    def _total_if(self, wins: Value, bidder: _Bidder) -> Value:
        function, total = self._function, self._function.variable(bidder.entry.value)
        with function.when(wins):
            total.set(function.load(FLOAT, self._totals, bidder.entry.target))
        return total.get()
