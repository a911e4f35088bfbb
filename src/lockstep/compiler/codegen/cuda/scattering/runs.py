"""Sorts a block's updates into a run for each target, and combines a run in order."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.bitonic import sort_words
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.builder import I32, Type, Value
from lockstep.dtypes import DType

_RANK = Type("i16")
# The registers whose loads are in flight together in a long run.
_WORDS_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class Sorted:
    """The update at some rank: its target's `number`, and the `place` that it came from."""

    number: Value
    place: Value
    is_wanted: Value


def numbers_for(count: int) -> int:
    """The targets that the keys of so many updates can tell apart."""
    return (1 << I32.bits - 1) // count


def shared_bytes(count: int, threads: int) -> int:
    """What `Runs` take at most beside their keys."""
    return (count + threads) * _RANK.bits // 8 + 2 * WARP * I32.bits // 8


class Runs:
    """Takes up to `count` updates, a power of two, and has shared memory for their `keys`.

    A key has its target's number above its place in the order of the updates.
    """

    def __init__(self, frame: Frame, keys: Value, count: int) -> None:
        self._frame, self._function, self._keys, self._count = frame, frame.function, keys, count
        self._each, self._thread = count // frame.threads, frame.function.low_word(frame.thread)
        # The rank at which each run starts, and the runs before each thread's ranks.
        self._starts = frame.held(frame.shared(_RANK, count + 1))
        self._before = frame.held(frame.shared(_RANK, frame.threads + 1))

    def key(self, number: Value, place: Value, is_wanted: Value) -> Value:
        """Those that are not wanted come last."""
        number = self._function.select(is_wanted, number, numbers_for(self._count))
        return number * self._count + place

    def sort(self, keys: list[Value], count: Value, tile: Value | int) -> None:
        """The first warps have the `count` keys. It ends with a barrier.

        The runs are cut at the multiples of `tile`, a power of two.
        """
        function, frame, first = self._function, self._frame, self._thread * self._each
        sort_words(frame, keys, self._keys, count)
        ranks = [first + x for x in range(self._each)]
        own = function.load(I32.times(self._each), self._keys, first, aligned=self._each)
        last = function.load(I32, self._keys, function.maximum(first - 1, 0))
        numbers = [key // self._count for key in (last, *function.scalars(own))]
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

    def at(self, rank: Value) -> Sorted:
        key = self._function.load(I32, self._keys, rank)
        number, place = key // self._count, key % self._count
        return Sorted(number=number, place=place, is_wanted=number < numbers_for(self._count))

    def before(self, rank: Value) -> Value:
        """The number of runs before a multiple of the tile."""
        return self._load(self._before, rank // self._each)

    def start_of(self, run: Value) -> Value:
        return self._load(self._starts, run)

    def _load(self, table: Value, at: Value) -> Value:
        return self._function.convert("zext", self._function.load(_RANK, table, at), I32)

    def _store(self, number: Value, table: Value, at: Value | int) -> None:
        self._function.store(self._function.convert("trunc", number, _RANK), table, at)


def fold(
    frame: Frame, operation: str, dtype: DType, total: Value, *, terms: Value, count: Value
) -> Value:
    """Combines so many `terms` in shared memory with a `total` of their type, one after another."""
    function, type = frame.function, total.type
    result, many = (
        function.variable(total),
        _WORDS_AT_ONCE // -(-type.bits * type.lanes // I32.bits),
    )
    done = function.constant(I32, 0)
    for step, stop in ((many, count - count % many), (1, count)):
        with function.loop(done, stop, step) as number:
            first = function.offset(terms, type, number * type.lanes)
            places = range(0, step * type.lanes, type.lanes)
            for term in [function.load(type, first, x, aligned=type.lanes) for x in places]:
                result.set(frame.scope.combine(operation, result.get(), term, dtype))
        done = stop
    return result.get()
