"""Sorts a scatter's updates by their slots: a stable radix sort, from the lowest byte up.

Its time does not depend on how the updates crowd. For each byte, one pass counts the digits in each
span of a row, a second sums those counts over the spans, and a third moves the entries.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import load_ahead, loads_at_once
from lockstep.compiler.codegen.cuda.targets import Targets, number_of
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value, Variable
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

# A block has a thread for each digit.
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_WARPS = _DIGITS // WARP
_SHORTEST_SPAN, _MOST_SPANS = 1024, 256
_MOST_LOADS = 4


class RadixSort:
    """For each row that owns indices, scratch memory has two arrays of entries and the counts.

    An update that is left out has the slot behind the last.
    """

    def __init__(self, request: Request, kernel: ScatterKernel, chosen: Size) -> None:
        self._request, self._kernel, self._chosen = request, kernel, chosen
        self._steps, slots = volume(kernel.steps), kernel.slots.extent
        spans = sizes.clamp(sizes.ceil_divide(self._steps, _SHORTEST_SPAN), 1, _MOST_SPANS)
        self._span = Index("span", spans)
        self._span_length = sizes.round_up(sizes.ceil_divide(self._steps, spans), _DIGITS)
        self._row_bytes = 2 * self._steps * I64.bits // 8 + (spans + 1) * _DIGITS * I32.bits // 8
        self._takes_byte = [1, *(exceeds(slots + 1, 1 << x) for x in range(8, 32, _DIGIT_BITS))]
        self._loads = loads_at_once(kernel.slot, self._steps, _MOST_LOADS)

    def passes(self) -> list[Built]:
        count, sums, move = self._count(), self._sum_counts(), self._move()
        return [
            replace(built, count=built.count * is_taken, pass_number=number)
            for number, is_taken in enumerate(self._takes_byte)
            if is_taken != 0
            for built in (count, sums, move)
        ]

    def result(self, frame: Frame, row: Renderer) -> Value:
        """The address of a row's sorted entries, for a pass after these."""
        return frame.scratch + number_of(row, self._kernel.owners) * row.size(self._row_bytes)

    def _moved(self, frame: Frame, row: Renderer, pass_number: Value) -> Value:
        """Where a pass leaves the entries. The arrays take turns, and the last writes the first."""
        passes_left = row.size(sizes.total(self._takes_byte) - 1) - pass_number
        start = (passes_left & 1) * row.size(self._steps)
        return frame.function.offset(self.result(frame, row), I64, start)

    def _counts(self, frame: Frame, row: Renderer, span: Value, digit: Value) -> Value:
        """Behind the last span are the totals."""
        counts = frame.function.offset(self.result(frame, row), I64, row.size(2 * self._steps))
        return frame.function.offset(counts, I32, span * _DIGITS + digit)

    def _bounds(self, row: Renderer) -> tuple[Value, Value]:
        start = self._span * self._span_length
        return row.size(start), row.size(sizes.minimum(start + self._span_length, self._steps))

    def _entries_from(self, frame: Frame, row: Renderer, first: Value) -> list[Value]:
        """This thread's, of some tiles. Past the end, the last repeats."""
        function, kernel, last = frame.function, self._kernel, row.size(self._steps - 1)
        ranks = [function.minimum(first + x * _DIGITS, last) for x in range(self._loads)]
        entries = [function.variable(0) for _ in ranks]
        with function.when(frame.pass_number.equals(0)):
            updates = [at_position(row, kernel.steps, step) for step in ranks]
            load_ahead(updates, kernel.slot)
            for entry, step, update in zip(entries, ranks, updates, strict=True):
                slot = Targets(kernel).slot_of(update)
                slot = function.select(slot < 0, row.size(kernel.slots.extent), slot)
                entry.set(
                    Entries(function, DType.INT32).of(function.convert("trunc", slot, I32), step)
                )
        with function.when(frame.pass_number > 0):
            source = self._moved(frame, row, frame.pass_number - 1)
            for entry, rank in zip(entries, ranks, strict=True):
                entry.set(function.load(I64, source, rank))
        return [entry.get() for entry in entries]

    def _digit_of(self, frame: Frame, entry: Value) -> Value:
        shift = frame.function.convert("trunc", frame.pass_number * _DIGIT_BITS, I32)
        return Entries(frame.function, DType.INT32).key(entry) >> shift & _DIGITS - 1

    def _count(self) -> Built:
        frame = Frame(self._request, _DIGITS, is_pass=True)
        axes = (self._span, *self._kernel.owners)
        function, counts = frame.function, frame.shared(I32, _DIGITS)
        with frame.pieces(volume(axes)) as piece:
            row = at_position(frame.scope, axes, piece)
            start, stop = self._bounds(row)
            function.store(function.constant(I32, 0), counts, frame.thread)
            frame.barrier()
            with function.loop(start + frame.thread, stop, self._loads * _DIGITS) as first:
                for number, entry in enumerate(self._entries_from(frame, row, first)):
                    with function.when(first + number * _DIGITS < stop):
                        count = function.offset(counts, I32, self._digit_of(frame, entry))
                        atomic(function, "add", count, function.constant(I32, 1))
            frame.barrier()
            own = function.load(I32, counts, frame.thread)
            function.store(own, self._counts(frame, row, row.size(self._span), frame.thread))
        nbytes = volume(self._kernel.owners) * self._row_bytes
        return frame.built(volume(axes) * self._chosen, scratch=nbytes * self._chosen)

    def _sum_counts(self) -> Built:
        """A block for each digit, with a thread for each span."""
        frame, digit = Frame(self._request, _MOST_SPANS, is_pass=True), Index("digit", _DIGITS)
        function, axes = frame.function, (*self._kernel.owners, digit)
        with frame.pieces(volume(axes)) as piece:
            row = at_position(frame.scope, axes, piece)
            spans, count = row.size(self._span.extent), function.variable(function.constant(I32, 0))
            own, behind = (
                self._counts(frame, row, x, row.size(digit)) for x in (frame.thread, spans)
            )
            with function.when(frame.thread < spans):
                count.set(function.load(I32, own))
            earlier, total = frame.block_prefix_sum(count.get())
            with function.when(frame.thread < spans):
                function.store(earlier, own)
            with function.when(frame.thread.equals(0)):
                function.store(total, behind)
            frame.barrier()
        return frame.built(volume(axes) * exceeds(self._span.extent, 1) * self._chosen)

    def _move(self) -> Built:
        frame = Frame(self._request, _DIGITS, is_pass=True)
        axes = (self._span, *self._kernel.owners)
        function, places = frame.function, frame.shared(I32, _WARPS * _DIGITS)
        with frame.pieces(volume(axes)) as piece:
            row = at_position(frame.scope, axes, piece)
            (start, stop), moved = self._bounds(row), self._moved(frame, row, frame.pass_number)
            vacant = function.variable(self._first_place(frame, row))
            with function.loop(start, stop, self._loads * _DIGITS) as tile:
                first = tile + frame.thread
                for number, entry in enumerate(self._entries_from(frame, row, first)):
                    exists, digit = first + number * _DIGITS < stop, self._digit_of(frame, entry)
                    place = _place_in_order(frame, places, vacant, digit, exists)
                    with function.when(exists):
                        function.store(entry, moved, place)
            frame.barrier()
        return frame.built(volume(axes) * self._chosen, spreads=True)

    def _first_place(self, frame: Frame, row: Renderer) -> Value:
        """That of this thread's digit: behind all lower ones, and its own of earlier spans."""
        function, span, spans = frame.function, row.size(self._span), row.size(self._span.extent)
        # The counts of a single span are their own totals.
        rows = span, function.select(spans > 1, spans, 0)
        earlier, total = (
            function.load(I32, self._counts(frame, row, x, frame.thread)) for x in rows
        )
        return frame.block_prefix_sum(total)[0] + function.select(span > 0, earlier, 0)


def _place_in_order(
    frame: Frame, places: Value, vacant: Variable, digit: Value, exists: Value
) -> Value:
    """`vacant` is the next place for this thread's own digit. `places` has one for each warp."""
    function, zero = frame.function, frame.function.constant(I32, 0)
    peers = _peers_of(frame, digit, exists)
    lane = function.convert("trunc", frame.thread % WARP, I32)
    rank = function.intrinsic("ctpop", peers & (function.constant(I32, 1) << lane) - 1)
    own = [function.offset(places, I32, frame.thread + x * _DIGITS) for x in range(_WARPS)]
    shared = function.offset(
        function.offset(places, I32, frame.thread // WARP * _DIGITS), I32, digit
    )
    for address in own:
        function.store(zero, address)
    frame.barrier()
    with function.when(exists & rank.equals(0)):
        function.store(function.intrinsic("ctpop", peers), shared)
    frame.barrier()
    for address, count in zip(own, [function.load(I32, x) for x in own], strict=True):
        function.store(vacant.get(), address)
        vacant.set(vacant.get() + count)
    frame.barrier()
    place = function.load(I32, shared) + rank
    frame.barrier()
    return place


def _peers_of(frame: Frame, digit: Value, exists: Value) -> Value:
    """The lanes with one digit find each other by a vote on each of its bits."""
    bits = [(digit & 1 << bit).differs_from(0) for bit in range(_DIGIT_BITS)]
    votes = zip(bits, map(frame.ballot, bits), strict=True)
    agreeing = (frame.function.select(is_set, vote, ~vote) for is_set, vote in votes)
    return functools.reduce(operator.and_, agreeing, frame.ballot(exists))
