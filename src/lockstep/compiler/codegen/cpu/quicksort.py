"""Partial quicksort of distinct integers, as a function that kernels share."""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I64, POINTER, Function, Operand, Type, Value

# So many entries past the end must be readable.
SLACK = 16
# The smaller part is taken first, so no more than so many wait.
_DEPTH = 64
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407


def _name(type: Type) -> str:
    return f"lockstep_quicksort_{type}"


def sort_ranks(
    function: Function, type: Type, entries: Value, count: Value, first: Operand, end: Value
) -> None:
    """Puts the entries of the ranks from `first` to `end` in their places, all less ones before."""
    function.call(llvm.VOID, _name(type), entries, count, first, end)


@functools.cache
def quicksort(type: Type) -> Source:
    module = llvm.Module()
    _Quicksort(module.function(_name(type), llvm.VOID, [POINTER, I64, I64, I64]), type).emit()
    return Source("host", _name(type), str(module))


class _Quicksort:
    """A branchless quicksort: a branch on a comparison would be mispredicted half the time."""

    def __init__(self, function: Function, type: Type) -> None:
        self._function, self._type = function, type
        self._entries, self._count, self._first, self._end = function.arguments
        self._waiting, self._depth = function.stack(I64, 2 * _DEPTH), function.variable(0)
        self._random = function.variable(1)
        self._leaf = SLACK if type == I64 else SLACK // 4

    def emit(self) -> None:
        function = self._function
        self._push(function.constant(I64, 0), self._count)
        with function.forever() as done:
            function.leave_if(self._depth.get().equals(0), done)
            self._depth.set(self._depth.get() - 2)
            low, high = (function.load(I64, self._waiting, self._depth.get() + i) for i in (0, 1))
            with function.when(high - low <= self._leaf):
                self._sort_by_counting(low, high)
            with function.when(high - low > self._leaf):
                middle = self._partition(low, high)
                lower, upper = (low, middle), (middle + 1, high)
                is_lower_larger = middle - low > high - middle
                for parts in (zip(lower, upper, strict=True), zip(upper, lower, strict=True)):
                    self._push(*[function.select(is_lower_larger, *ends) for ends in parts])

    def _push(self, low: Value, high: Value) -> None:
        function, depth = self._function, self._depth.get()
        function.store(low, self._waiting, depth)
        function.store(high, self._waiting, depth + 1)
        matters = (high - low > 1) & (low < self._end) & (high > self._first)
        self._depth.set(function.select(matters, depth + 2, depth))

    def _get(self, position: Value) -> Value:
        return self._function.load(self._type, self._entries, position)

    def _set(self, position: Value, entry: Value) -> None:
        self._function.store(entry, self._entries, position)

    def _pivot_position(self, low: Value, high: Value) -> Value:
        """That of the median of three entries, drawn at random so that no pattern is slow."""
        function, drawn = self._function, []
        for _ in range(3):
            self._random.set(self._random.get() * _MULTIPLIER + _INCREMENT)
            drawn.append(low + ((self._random.get() >> 32) * (high - low) >> 32))
        a, b, c = map(self._get, drawn)
        outer = function.select((a < b) ^ (a < c), drawn[0], drawn[2])
        return function.select((b < a) ^ (b < c), drawn[1], outer)

    def _partition(self, low: Value, high: Value) -> Value:
        """Lomuto's. Returns the place of the pivot."""
        function, position, last = self._function, self._pivot_position(low, high), high - 1
        pivot, middle = self._get(position), function.variable(low)
        self._set(position, self._get(last))
        with function.loop(low, last) as current:
            entry, boundary = self._get(current), middle.get()
            self._set(current, self._get(boundary))
            self._set(boundary, entry)
            middle.set(boundary + function.convert("zext", entry < pivot, I64))
        self._set(last, self._get(middle.get()))
        self._set(middle.get(), pivot)
        return middle.get()

    def _sort_by_counting(self, low: Value, high: Value) -> None:
        function, lanes = self._function, self._leaf
        start = function.offset(self._entries, self._type, low)
        part, copy = (
            function.load(self._type.times(lanes), start),
            function.stack(self._type, lanes),
        )
        function.store(part, copy)
        inside = (function.constant(I64, 1) << high - low) - 1
        with function.loop(0, high - low) as position:
            entry = function.load(self._type, copy, position)
            less = function.bits_of(part < function.splat(entry, lanes))
            rank = function.intrinsic("ctpop", function.convert("zext", less, I64) & inside)
            function.store(entry, start, rank)
