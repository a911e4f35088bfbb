"""Bitonic sorting networks of a block."""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value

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
