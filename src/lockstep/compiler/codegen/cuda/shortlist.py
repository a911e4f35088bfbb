"""Radix selection: finds the few entries of a long row that may be among its smallest.

Two histograms give the leading 22 bits of the last wanted key. All entries up to those are listed,
in any order, and only they need sorting.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, number_of, thread_for_each
from lockstep.compiler.codegen.llvm.builder import I32, I64, Operand, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import SortKernel, volume

_DIGIT_BITS, _LEVELS = 11, 2
_DIGITS = 1 << _DIGIT_BITS
_THREADS, _MOST_LOADS = 512, 16
_DIGITS_OF_A_THREAD = _DIGITS // _THREADS
# The histograms, and the number of listed entries with room that keeps those aligned.
_COUNTER, _WORDS = _LEVELS * _DIGITS, _LEVELS * _DIGITS + 4
# A card sorts fewer keys in the time that these passes take.
_SHORTEST_ROW, _FEWEST_KEYS = 8192, 1 << 19


def suits_shortlist(kernel: SortKernel) -> Size:
    """1 or 0."""
    length = kernel.position.extent
    return none_is_positive(
        _SHORTEST_ROW - length,
        _FEWEST_KEYS - volume(kernel.rows) * length,
        2 * kernel.rank.extent - length,
    )


@dataclass(frozen=True, kw_only=True)
class _Key:
    """`leading` are its first bits, as a number that is never negative."""

    exists: Value
    leading: Value
    entry: Value


class Shortlist:
    """From byte `start` of scratch memory on, each row has its words and then its list."""

    def __init__(self, request: Request, kernel: SortKernel, start: Size, chosen: Size) -> None:
        self._request, self._kernel, self._start, self._chosen = request, kernel, start, chosen
        self._row_bytes = 4 * _WORDS + kernel.position.extent * 2 * kernel.value.dtype.itemsize
        self._loads = loads_at_once(kernel.value, kernel.position.extent, _MOST_LOADS)
        self._span = Index(
            "span", sizes.ceil_divide(kernel.position.extent, _THREADS * self._loads)
        )
        self._pieces = volume(kernel.rows) * self._span.extent

    def passes(self) -> list[Built]:
        return [self._clear(), *map(self._count, range(_LEVELS)), self._list()]

    def result(self, frame: Frame, row: Value) -> tuple[Value, Value]:
        """The address of a row's list, and its length, for a pass after these."""
        length = frame.function.load(I32, self._word(frame, row, _COUNTER))
        return self._word(frame, row, _WORDS), frame.function.convert("zext", length, I64)

    def _word(self, frame: Frame, row: Value, number: Operand) -> Value:
        start = frame.scope.size(self._start) + row * frame.scope.size(self._row_bytes)
        return frame.function.offset(frame.scratch + start, I32, number)

    def _clear(self) -> Built:
        frame = Frame(self._request, is_pass=True)
        word = Index("word", _WORDS)
        rows = self._kernel.rows

        def emit(point: Renderer) -> None:
            address = self._word(frame, number_of(point, rows), point.size(word))
            frame.function.store(frame.function.constant(I32, 0), address)

        pieces, nbytes = thread_for_each(frame, (*rows, word), emit), volume(rows) * self._row_bytes
        return frame.built(pieces * self._chosen, scratch=(self._start + nbytes) * self._chosen)

    @contextmanager
    def _spans(self, frame: Frame) -> Iterator[tuple[Value, list[_Key]]]:
        """Loops over a block's spans, with the number of their row and this thread's keys."""
        function, kernel = frame.function, self._kernel
        with frame.pieces(self._pieces) as piece:
            row = at_position(frame.scope, (self._span, *kernel.rows), piece)
            first = row.size(self._span) * (_THREADS * self._loads)
            length = row.size(kernel.position.extent)
            keys = []
            for position in (first + frame.thread + x * _THREADS for x in range(self._loads)):
                key = row.at([(kernel.position, function.minimum(position, length - 1))]).value(
                    kernel.value
                )
                leading = function.binary("ashr", key, key.type.bits - _LEVELS * _DIGIT_BITS)
                leading = function.convert("trunc", leading, I32) + _DIGITS**_LEVELS // 2
                entry = Entries(function, kernel.value.dtype).of(key, position)
                keys.append(_Key(exists=position < length, leading=leading, entry=entry))
            yield number_of(row, kernel.rows), keys
            frame.barrier()

    def _last_wanted(self, frame: Frame, row: Value, levels: int) -> Value:
        """So many leading digits of that key."""
        function, found = frame.function, frame.shared(I32, 2 * _LEVELS)
        digits = function.constant(I32, 0)
        wanted = function.convert("trunc", frame.scope.size(self._kernel.rank.extent), I32)
        own = [frame.thread * _DIGITS_OF_A_THREAD + x for x in range(_DIGITS_OF_A_THREAD)]
        for level in range(levels):
            counts = [function.load(I32, self._word(frame, row, x + level * _DIGITS)) for x in own]
            before, _ = frame.block_prefix_sum(sum(counts[1:], counts[0]))
            for digit, count in zip(own, counts, strict=True):
                with function.when((before < wanted) & (wanted <= before + count)):
                    function.store(function.convert("trunc", digit, I32), found, 2 * level)
                    function.store(wanted - before, found, 2 * level + 1)
                before += count
            frame.barrier()
            digits = digits << _DIGIT_BITS | function.load(I32, found, 2 * level)
            wanted = function.load(I32, found, 2 * level + 1)
        return digits

    def _count(self, level: int) -> Built:
        """The digits of this level, in the keys whose earlier ones are the last wanted key's."""
        frame = Frame(self._request, _THREADS, is_pass=True)
        function, counts = frame.function, frame.shared(I32, _DIGITS)
        own = [frame.thread + first for first in range(0, _DIGITS, _THREADS)]
        with self._spans(frame) as (row, keys):
            for digit in own:
                function.store(function.constant(I32, 0), counts, digit)
            frame.barrier()
            earlier = self._last_wanted(frame, row, level)
            for key in keys:
                digits = key.leading >> (_LEVELS - 1 - level) * _DIGIT_BITS
                with function.when(key.exists & (digits >> _DIGIT_BITS).equals(earlier)):
                    count = function.offset(counts, I32, digits % _DIGITS)
                    atomic(function, "add", count, function.constant(I32, 1))
            frame.barrier()
            for digit in own:
                with function.when((count := function.load(I32, counts, digit)) > 0):
                    atomic(function, "add", self._word(frame, row, digit + level * _DIGITS), count)
        return frame.built(self._pieces * self._chosen)

    def _list(self) -> Built:
        frame = Frame(self._request, _THREADS, is_pass=True)
        function, start = frame.function, frame.shared(I32, 1)
        with self._spans(frame) as (row, keys):
            last = self._last_wanted(frame, row, _LEVELS)
            are_listed = [key.exists & (key.leading <= last) for key in keys]
            ones = [function.convert("zext", x, I32) for x in are_listed]
            place, total = frame.block_prefix_sum(sum(ones[1:], ones[0]))
            with function.when(frame.thread.equals(0)):
                function.store(
                    atomic(function, "add", self._word(frame, row, _COUNTER), total), start
                )
            frame.barrier()
            place += function.load(I32, start)
            for key, is_listed, one in zip(keys, are_listed, ones, strict=True):
                with function.when(is_listed):
                    function.store(key.entry, self._word(frame, row, _WORDS), place)
                place += one
        return frame.built(self._pieces * self._chosen)
