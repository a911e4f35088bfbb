"""Applies a block's float32 updates in order, and yet all at once where their targets differ.

In each round, the earliest of the updates that wait for one target wins. Those that still wait
after some rounds are sorted.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.bitonic import count_less, sort_in_shared_memory
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, I64, Value, Variable
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.dtypes import DType

_MOST_ROUNDS = 12
# Fibonacci hashing, which spreads targets at any constant distance.
_MULTIPLIER = 0x9E3779B1


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An update of element `target`. Not all bits of its `order` are set."""

    waits: Variable
    target: Value
    order: Value
    value: Value


class Rounds:
    """Takes up to `count` entries at once, a power of two, for the array of `totals`.

    If that `is_short`, it has at most as many elements. Otherwise targets share their bids.
    """

    def __init__(
        self,
        frame: Frame,
        operation: str,
        totals: Value,
        count: int,
        *,
        is_short: bool,
        order_bits: int = 20,
    ) -> None:
        self._frame, self._function, self._operation = frame, frame.function, operation
        self._totals, self._count, self._is_short = totals, count, is_short
        self._order_bits, self._last = order_bits, (1 << order_bits) - 1
        self._key = I32 if is_short and count << order_bits <= 1 << I32.bits else I64
        self._table = frame.shared(self._key, count)
        self._cells = count if is_short else count * self._key.bits // I32.bits
        self._thread = frame.function.convert("trunc", frame.thread, I32)

    def clear(self) -> None:
        """A barrier must follow before they `apply`."""
        function, zero = self._function, self._function.constant(I32, 0)
        for first in range(0, self._cells, self._frame.threads):
            function.store(zero, self._table, self._thread + first)

    def apply(self, entries: list[Entry]) -> None:
        """A barrier must pass before they are cleared again."""
        function = self._function
        turn = function.variable(function.constant(I32, 0))
        with function.forever() as done:
            self._round(entries, turn.get())
            turn.set(turn.get() + 1)
            any_waits = functools.reduce(operator.or_, (entry.waits.get() for entry in entries))
            function.leave_if(~self._frame.holds_in_any_thread(any_waits), done)
            with function.when(turn.get().equals(_MOST_ROUNDS), is_rare=True):
                self._apply_by_sorting(entries)
            function.leave_if(turn.get().equals(_MOST_ROUNDS), done)

    def _cell_of(self, entry: Entry) -> Value:
        hashed = entry.target * _MULTIPLIER >> I32.bits + 1 - self._cells.bit_length()
        return self._function.offset(self._table, I32, entry.target if self._is_short else hashed)

    def _round(self, entries: list[Entry], turn: Value) -> None:
        """A bid has the `turn` in its high bits, and so beats all of earlier rounds."""
        frame, function = self._frame, self._function
        bids = [turn << self._order_bits | entry.order ^ self._last for entry in entries]
        for entry, bid in zip(entries, bids, strict=True):
            with function.when(entry.waits.get()):
                atomic(function, "umax", self._cell_of(entry), bid)
        frame.barrier()
        # All loads come before any store, so that they are in flight together.
        won = [self._total_if_won(*pair) for pair in zip(entries, bids, strict=True)]
        for entry, (wins, total) in zip(entries, won, strict=True):
            with function.when(wins):
                function.store(self._combined(total, entry.value), self._totals, entry.target)
            entry.waits.set(entry.waits.get() & ~wins)

    def _total_if_won(self, entry: Entry, bid: Value) -> tuple[Value, Value]:
        function = self._function
        wins, total = function.variable(entry.waits.get()), function.variable(entry.value)
        with function.when(wins.get()):
            wins.set(function.load(I32, self._cell_of(entry)).equals(bid))
        with function.when(wins.get()):
            total.set(function.load(FLOAT, self._totals, entry.target))
        return wins.get(), total.get()

    def _apply_by_sorting(self, entries: list[Entry]) -> None:
        """The bids make room for the entries' keys, and then for their values in that order.

        The rounds have applied some entries, so the last place has none.
        """
        frame, function, table, key = self._frame, self._function, self._table, self._key
        lowest = function.constant(key, -(1 << key.bits - 1))
        firsts = [
            function.convert("zext", x.target, key) << self._order_bits ^ lowest for x in entries
        ]
        keys = [
            x | function.convert("zext", y.order, key) for x, y in zip(firsts, entries, strict=True)
        ]
        for number, (entry, own) in enumerate(zip(entries, keys, strict=True)):
            place = self._thread + number * frame.threads
            function.store(function.select(entry.waits.get(), own, ~lowest), table, place)
        sort_in_shared_memory(frame, table, key, self._count)
        ranks, starts, stops = (
            [count_less(function, table, self._count, bound) for bound in bounds]
            for bounds in (keys, firsts, [x | self._last for x in firsts])
        )
        frame.barrier()
        for entry, rank in zip(entries, ranks, strict=True):
            with function.when(entry.waits.get()):
                function.store(entry.value, table, rank)
        frame.barrier()
        for entry, rank, start, stop in zip(entries, ranks, starts, stops, strict=True):
            with function.when(entry.waits.get() & rank.equals(start)):
                total = function.variable(function.load(FLOAT, self._totals, entry.target))
                with function.loop(start, stop) as place:
                    total.set(self._combined(total.get(), function.load(FLOAT, table, place)))
                function.store(total.get(), self._totals, entry.target)
        frame.barrier()

    def _combined(self, total: Value, update: Value) -> Value:
        return self._frame.scope.combine(self._operation, total, update, DType.FLOAT32)
