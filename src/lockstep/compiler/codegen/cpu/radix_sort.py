"""A stable radix sort of entries by their keys, as a function that kernels share."""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I1, I32, I64, POINTER, Function, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.dtypes import DType

_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
# Quicksort is faster for fewer entries, or for keys that lie further apart.
FEWEST_ENTRIES, _MOST_PASSES = 2048, 3


def try_radix_sort(
    function: Function, key: DType, entries: Value, spare: Value, count: Value
) -> Value:
    """Whether it has sorted them. They must be in the order of their positions."""
    return function.call(I1, _name(key), entries, spare, count)


def _name(key: DType) -> str:
    return f"lockstep_radix_sort_{key}"


@functools.cache
def radix_sort(key: DType) -> Source:
    module = llvm.Module()
    _RadixSort(module.function(_name(key), I1, [POINTER, POINTER, I64]), key).emit()
    return Source("host", _name(key), str(module))


class _RadixSort:
    """Its digits are those of a key's distance from the lowest."""

    def __init__(self, function: Function, key: DType) -> None:
        self._function, self._entries = function, Entries(function, key)
        self._places = function.stack(I32, _DIGITS)
        self._array, self._spare, self._count = function.arguments

    def emit(self) -> None:
        function = self._function
        with function.when(self._count < FEWEST_ENTRIES):
            function.finish(llvm.constant(I1, 0))
        lowest, spread = self._range()
        bits = I64.bits - function.intrinsic("ctlz", spread, llvm.constant(I1, 0))
        passes = function.ceil_divide(bits, _DIGIT_BITS)
        with function.when(passes > _MOST_PASSES):
            function.finish(llvm.constant(I1, 0))
        with function.loop(0, passes) as number:
            is_even = (number & 1).equals(0)
            source = function.select(is_even, self._array, self._spare)
            target = function.select(is_even, self._spare, self._array)
            self._pass(source, target, lowest, number * _DIGIT_BITS)
        with function.loop(0, (passes & 1) * self._count) as place:
            function.store(self._entry(self._spare, place), self._array, place)
        function.finish(llvm.constant(I1, 1))

    def _entry(self, array: Value, place: Value) -> Value:
        return self._function.load(self._entries.type, array, place)

    def _key(self, entry: Value) -> Value:
        return self._function.convert("sext", self._entries.key(entry), I64)

    def _range(self) -> tuple[Value, Value]:
        """The lowest key, and the highest one's distance from it, which may wrap around."""
        function, (least, most) = self._function, DType.INT64.limits
        lowest, highest = function.variable(most), function.variable(least)
        with function.loop(0, self._count) as place:
            key = self._key(self._entry(self._array, place))
            lowest.set(function.minimum(lowest.get(), key))
            highest.set(function.maximum(highest.get(), key))
        return lowest.get(), highest.get() - lowest.get()

    def _pass(self, source: Value, target: Value, lowest: Value, shift: Value) -> None:
        function, places = self._function, self._places

        def take_a_place(entry: Value) -> Value:
            digit = self._key(entry) - lowest >> shift & _DIGITS - 1
            place = function.load(I32, places, digit)
            function.store(place + 1, places, digit)
            return place

        with function.loop(0, _DIGITS) as digit:
            function.store(llvm.constant(I32, 0), places, digit)
        with function.loop(0, self._count) as number:
            take_a_place(self._entry(source, number))
        start = function.variable(llvm.constant(I32, 0))
        with function.loop(0, _DIGITS) as digit:
            count = function.load(I32, places, digit)
            function.store(start.get(), places, digit)
            start.set(start.get() + count)
        with function.loop(0, self._count) as number:
            entry = self._entry(source, number)
            function.store(entry, target, take_a_place(entry))
