"""Sorts a block's updates into a run for each target, and combines a run in order."""

from __future__ import annotations

from collections.abc import Callable

from lockstep.compiler.codegen.cuda.bitonic import sort_words
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.builder import I1, I32, Function, Value

# Loads are in flight together for so many bytes in a long run, and so many terms in a short one.
_BYTES_AT_ONCE, _FEW_TERMS = 128, 2


class Runs:
    """Takes up to `count` updates, a power of two, in shared memory for as many `keys`.

    A key has its target's number, which is less than `numbers`, above its place in their order.
    """

    def __init__(self, frame: Frame, keys: Value, count: int) -> None:
        self._frame, self._function, self._keys, self._count = frame, frame.function, keys, count
        self.numbers = numbers_for(count)
        # A bit for each rank at which a run starts.
        self._starts = frame.held(frame.shared(I32, count // WARP))
        self._thread = frame.function.low_word(frame.thread)

    def key(self, number: Value, place: Value, is_wanted: Value) -> Value:
        """Those that are not wanted are the last run."""
        return self._function.select(is_wanted, number, self.numbers) * self._count + place

    def sort(self, keys: list[Value], count: Value) -> None:
        """Those of the first warps, which have `count` in all. It ends with a barrier."""
        function, frame = self._function, self._frame
        sort_words(frame, keys, self._keys, count)
        with function.loop(self._thread & -WARP, count, frame.threads) as first:
            rank = first + self._thread % WARP
            before, own = (self._number_at(x) for x in (function.maximum(rank - 1, 0), rank))
            bits = frame.ballot(own.differs_from(before))
            with function.when(rank.equals(first)):
                function.store(bits, self._starts, rank // WARP)
        frame.barrier()

    def _number_at(self, rank: Value) -> Value:
        return self._function.load(I32, self._keys, rank) // self._count

    def at(self, rank: Value) -> tuple[Value, Value, Value]:
        """The target's number, the place, and whether that update is wanted."""
        key = self._function.load(I32, self._keys, rank)
        return key // self._count, key % self._count, key // self._count < self.numbers

    def starts_at(self, rank: Value, first: Value | int) -> Value:
        """Whether a run does, among the ranks from `first` on."""
        bits = self._function.load(I32, self._starts, rank // WARP)
        return (bits >> rank % WARP & 1).differs_from(0) | rank.equals(first)

    def end_of(self, rank: Value, stop: Value) -> Value:
        """That of the run with this rank, among those before `stop`."""
        function = self._function
        later = function.constant(I32, -2) << rank % WARP
        first = function.variable(rank & -WARP)
        bits = function.variable(function.load(I32, self._starts, rank // WARP) & later)
        with function.forever() as done:
            function.leave_if(bits.get().differs_from(0) | (first.get() + WARP >= stop), done)
            first.set(first.get() + WARP)
            bits.set(function.load(I32, self._starts, first.get() // WARP))
        zeros = function.intrinsic("cttz", bits.get(), function.constant(I1, 0))
        return function.minimum(first.get() + zeros, stop)


def numbers_for(count: int) -> int:
    """The targets that the keys of so many updates can tell apart."""
    return (1 << I32.bits - 1) // count


def fold_run(
    function: Function,
    total: Value,
    ranks: tuple[Value, Value],
    term_at: Callable[[Value], Value],
    combine: Callable[[Value, Value], Value],
) -> Value:
    """Combines the terms from the first of the `ranks` up to the second, as fast as it can add."""
    (start, stop), result = ranks, function.variable(total)
    many = _BYTES_AT_ONCE * 8 // (max(total.type.bits, I32.bits) * total.type.lanes)
    rest = stop - (stop - start) % many
    with function.loop(start, rest, many) as first:
        for term in [term_at(first + x) for x in range(many)]:
            result.set(combine(result.get(), term))
    with function.loop(rest, stop, _FEW_TERMS) as first:
        terms = [term_at(function.minimum(first + x, stop - 1)) for x in range(_FEW_TERMS)]
        for number, term in enumerate(terms):
            with function.when(first + number < stop):
                result.set(combine(result.get(), term))
    return result.get()
