"""Non-maximum suppression of float32 boxes, as native code that its host step calls."""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, I64, POINTER, Function, Value
from lockstep.host.records import KEPT_MULTIPLE, MEASURES, Suppression

_NAME = "lockstep_suppress"
_LOW_WORD = (1 << 32) - 1
_VECTOR = FLOAT.times(KEPT_MULTIPLE)


@functools.cache
def suppressor() -> Source:
    module = llvm.Module()
    _Suppressor(module.function(_NAME, I64, [POINTER])).emit()
    return Source("host", _NAME, str(module))


class _Suppressor:
    """A class's candidates go into a heap, since only the best few of them are ever looked at."""

    def __init__(self, function: Function) -> None:
        self._function, (record,) = function, function.arguments
        self._words = {x: function.load(I64, record, x) for x in Suppression}
        self._pointers = {x: function.load(POINTER, record, x) for x in Suppression}
        self._heap, limits = self._pointers[Suppression.HEAP], self._pointers[Suppression.LIMITS]
        self._overlap, self._lowest_score = (function.load(FLOAT, limits, x) for x in (0, 1))

    def emit(self) -> None:
        function, rows = self._function, self._function.variable(0)
        with function.loop(0, self._words[Suppression.CLASSES]) as label:
            waiting, kept = function.variable(self._fill_heap(label)), function.variable(0)
            with function.forever() as done:
                is_full = kept.get() >= self._words[Suppression.LIMIT]
                function.leave_if(is_full, done)
                function.leave_if(waiting.get().equals(0), done)
                waiting.set(waiting.get() - 1)
                box = self._pop(waiting.get())
                measures = self._measures(Suppression.BOXES, Suppression.COUNT, box, FLOAT)
                with function.when(self._is_clear(measures, kept.get())):
                    self._keep(measures, kept.get())
                    for column, value in enumerate((label, box)):
                        at = rows.get() * 2 + column
                        function.store(value, self._pointers[Suppression.ROWS], at)
                    for counter in (kept, rows):
                        counter.set(counter.get() + 1)
        function.finish(rows.get())

    def _fill_heap(self, label: Value) -> Value:
        """Returns its length."""
        function, count = self._function, self._words[Suppression.COUNT]
        first, length = label * count, function.variable(0)
        with function.loop(0, count) as box:
            at = first + box
            score = function.load(FLOAT, self._pointers[Suppression.SCORES], at)
            with function.when(score >= self._lowest_score):
                function.store(self._key(score, box), self._heap, length.get())
                length.set(length.get() + 1)
        parents = length.get() // 2
        with function.loop(0, parents) as settled:
            parent = parents - 1 - settled
            self._sink(function.load(I64, self._heap, parent), parent, length.get())
        return length.get()

    def _key(self, score: Value, box: Value) -> Value:
        """An integer that is larger for a higher score, and among equal ones for an earlier box."""
        function = self._function
        # Adding zero gives both zeros the same bits.
        bits = function.convert("bitcast", score + 0, I32)
        flip = function.binary("ashr", bits, 31) >> 1
        rank = function.convert("sext", bits ^ flip, I64)
        return (rank << 32) + (_LOW_WORD - box)

    def _pop(self, last: Value) -> Value:
        function = self._function
        best = function.load(I64, self._heap)
        self._sink(function.load(I64, self._heap, last), function.constant(I64, 0), last)
        return _LOW_WORD - (best & _LOW_WORD)

    def _sink(self, key: Value, start: Value, end: Value) -> None:
        function, hole = self._function, self._function.variable(start)
        with function.forever() as settled:
            left = hole.get() * 2 + 1
            function.leave_if(left >= end, settled)
            right = function.minimum(left + 1, end - 1)
            first, second = (function.load(I64, self._heap, child) for child in (left, right))
            larger = function.maximum(first, second)
            function.leave_if(key > larger, settled)
            function.store(larger, self._heap, hole.get())
            hole.set(function.select(first > second, left, right))
        function.store(key, self._heap, hole.get())

    def _places(self, table: Suppression, width: Suppression, column: Value) -> list[Value]:
        function, stride = self._function, self._words[width]
        positions = [stride * row + column for row in range(MEASURES)]
        return [function.offset(self._pointers[table], FLOAT, at) for at in positions]

    def _measures(
        self, table: Suppression, width: Suppression, column: Value, type: llvm.Type
    ) -> list[Value]:
        return [self._function.load(type, place) for place in self._places(table, width, column)]

    def _keep(self, measures: list[Value], position: Value) -> None:
        """The rest of a vector is zeros, which overlap nothing."""
        function = self._function
        places = self._places(Suppression.KEPT, Suppression.ROOM, position)
        starts_vector = (position % KEPT_MULTIPLE).equals(0)
        for measure, place in zip(measures, places, strict=True):
            with function.when(starts_vector):
                function.store(llvm.constant(_VECTOR, 0), place)
            function.store(measure, place)

    def _is_clear(self, measures: list[Value], kept: Value) -> Value:
        function = self._function
        own = [function.splat(measure, KEPT_MULTIPLE) for measure in measures]
        beaten = function.variable(llvm.constant(llvm.I1.times(KEPT_MULTIPLE), 0))
        with function.loop(0, kept, KEPT_MULTIPLE) as first:
            rivals = self._measures(Suppression.KEPT, Suppression.ROOM, first, _VECTOR)
            beaten.set(beaten.get() | self._overlaps(rivals, own))
        return function.bits_of(beaten.get()).equals(0)

    def _overlaps(self, one: list[Value], other: list[Value]) -> Value:
        function = self._function

        def extreme(predicate: str, row: int) -> Value:
            is_first = function.compare(predicate, one[row], other[row])
            return function.select(is_first, one[row], other[row])

        sides = [extreme("olt", x + 2) - extreme("ogt", x) for x in (0, 1)]
        shared = sides[0] * sides[1]
        union = one[-1] + other[-1] - shared
        ratio, limit = shared / union, self._overlap
        exceeds = ratio > function.splat(limit, KEPT_MULTIPLE)
        for side in sides:
            exceeds = exceeds & (side > 0)
        return exceeds
