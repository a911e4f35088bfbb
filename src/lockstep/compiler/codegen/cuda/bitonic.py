"""Bitonic sorting networks of a block, and the search in what they have sorted."""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.builder import I32, I64, Function, Type, Value

_WARP_LEVELS = WARP.bit_length() - 1


def bitonic_sort(frame: Frame, entry: Value, place: Value, levels: Value, shared: Value) -> Value:
    """Sorts each stretch of `1 << levels` threads, in which this one has the given `place`.

    Partners in one warp trade by shuffles, and others through `shared`, with a slot for each.
    """
    function, own, one = (
        frame.function,
        frame.function.variable(entry),
        frame.function.constant(I32, 1),
    )
    thread, place, levels = (
        function.convert("trunc", x, I32) for x in (frame.thread, place, levels)
    )

    def trade(other: Value, distance: Value | int) -> None:
        takes_less = (place & distance).equals(0) ^ (place & one << level + 1).differs_from(0)
        own.set(function.select((other < own.get()) ^ takes_less, own.get(), other))

    with function.loop(0, levels) as level:
        with function.loop(0, level + 1 - _WARP_LEVELS) as halvings:
            distance = one << level - halvings
            function.store(own.get(), shared, thread)
            frame.barrier()
            trade(function.load(entry.type, shared, thread ^ distance), distance)
            frame.barrier()
        for bit in reversed(range(_WARP_LEVELS)):
            with function.when(level >= bit):
                trade(_exchange(frame, own.get(), 1 << bit), 1 << bit)
    return own.get()


def _exchange(frame: Frame, entry: Value, distance: int) -> Value:
    function = frame.function
    words = function.reinterpret(entry, I64.times(entry.type.bits // 64))
    traded = [frame.exchange(function.lane(words, i), distance) for i in range(words.type.lanes)]
    return function.reinterpret(function.joined(traded), entry.type)


def sort_in_shared_memory(frame: Frame, table: Value, type: Type, count: int) -> None:
    """A power of two of keys, at least two for each thread. It starts and ends with a barrier."""
    function, one = frame.function, frame.function.constant(I32, 1)
    thread = function.convert("trunc", frame.thread, I32)
    frame.barrier()
    with (
        function.loop(one - 1, count.bit_length() - 1) as level,
        function.loop(one - 1, level + 1) as halvings,
    ):
        distance = one << level - halvings
        for pair in (thread + first for first in range(0, count // 2, frame.threads)):
            lower = pair + (pair & ~(distance - 1))
            first, second = (function.load(type, table, x) for x in (lower, lower + distance))
            with function.when((second < first) ^ (lower & one << level + 1).differs_from(0)):
                function.store(second, table, lower)
                function.store(first, table, lower + distance)
        frame.barrier()


def count_less(function: Function, table: Value, count: int, key: Value) -> Value:
    """A binary search among a power of two of keys, which never counts the last."""
    less = function.constant(I32, 0)
    for step in (1 << bit for bit in reversed(range(count.bit_length() - 1))):
        is_less = function.load(key.type, table, less + (step - 1)) < key
        less = function.select(is_less, less + step, less)
    return less
