"""Scatters that combine many updates into few slots, as pooling does, by a stable counting sort.

A warp ranks each update among those of its chunk that have the same slot. A prefix sum over the
chunks then gives it a place in its slot's run, and a block combines each run.
"""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda import long_runs
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, thread_for_each
from lockstep.compiler.codegen.cuda.targets import NOBODY, Targets, number_of
from lockstep.compiler.codegen.llvm.builder import I32, I64, Operand, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import Axes, ScatterKernel, volume

# Lists are faster for fewer updates of a slot.
_FEWEST_FOR_A_SLOT = 32
_MOST_SLOTS, _FEWEST_STEPS = 1024, 256
_RANK_BITS = 9
_CHUNK = 1 << _RANK_BITS
# A block's warps take adjacent rows, whose indices share a sector of memory.
_WARPS, _MOST_LOADS = 4, 8


def suits_counting(kernel: ScatterKernel) -> Size:
    """1 where few slots have many updates each, and otherwise 0."""
    steps, slots = volume(kernel.steps), kernel.slots.extent
    fewest = sizes.maximum(_FEWEST_FOR_A_SLOT * slots, _FEWEST_STEPS)
    return none_is_positive(slots - _MOST_SLOTS, fewest - steps)


class Counting:
    """Each row that owns indices has these arrays of words in scratch memory.

    `marks` has each step's slot above its rank, and `runs` the steps, sorted. `counts` has each
    slot's number of updates in each chunk, and later that in all earlier ones. A run has its
    `starts` and `lengths`, and takes its room from the `cursor`, so runs lie in any order.
    """

    def __init__(self, request: Request, kernel: ScatterKernel, chosen: Size) -> None:
        self._request, self._kernel, self._chosen = request, kernel, chosen
        self._steps, slots = volume(kernel.steps), kernel.slots.extent
        self._chunk = Index("chunk", sizes.ceil_divide(self._steps, _CHUNK))
        self._slot_bits = (min(sizes.high(slots), _MOST_SLOTS) - 1).bit_length()
        self._marks, self._runs, self._counts = 0, self._steps, 2 * self._steps
        self._starts = self._counts + slots * self._chunk.extent
        self._lengths, self._cursor = self._starts + slots, self._starts + 2 * slots

    def passes(self) -> list[Built]:
        return [self._rank(), self._sum_counts(), self._place(), self._combine()]

    def _word(self, frame: Frame, row: Renderer, array: Size, number: Operand = 0) -> Value:
        start = number_of(row, self._kernel.owners) * row.size(self._cursor + 1) + row.size(array)
        return frame.function.offset(frame.scratch, I32, start + number)

    def _count_of(self, frame: Frame, row: Renderer, slot: Value, chunk: Value) -> Value:
        return self._word(frame, row, self._counts, slot * row.size(self._chunk.extent) + chunk)

    def _warp_at(self, frame: Frame, piece: Value, axes: Axes) -> tuple[Renderer, Value]:
        """A warp's point, and whether it is one. A spare warp repeats the last."""
        number, count = piece * _WARPS + frame.thread // WARP, frame.scope.size(volume(axes))
        point = at_position(frame.scope, axes, frame.function.minimum(number, count - 1))
        return point, number < count

    def _rank(self) -> Built:
        frame, kernel = Frame(self._request, _WARPS * WARP, is_pass=True), self._kernel
        function, lane, axes = frame.function, frame.thread % WARP, (self._chunk, *kernel.owners)
        pieces, zero = sizes.ceil_divide(volume(axes), _WARPS), function.constant(I32, 0)
        counters = frame.shared(I32, _WARPS << self._slot_bits)
        counters = function.offset(counters, I32, frame.thread // WARP << self._slot_bits)
        with frame.pieces(pieces) as piece:
            row, exists = self._warp_at(frame, piece, axes)
            slots, chunk = row.size(kernel.slots.extent), row.size(self._chunk)
            with function.loop(lane, slots, WARP) as slot:
                function.store(zero, counters, slot)
            frame.barrier()
            self._rank_chunk(frame, row, exists, counters)
            with function.when(exists), function.loop(lane, slots, WARP) as slot:
                count = function.load(I32, counters, slot)
                function.store(count, self._count_of(frame, row, slot, chunk))
            with function.when(exists & (chunk + lane).equals(0)):
                function.store(zero, self._word(frame, row, self._cursor))
        nbytes = volume(kernel.owners) * (self._cursor + 1) * 4
        return frame.built(pieces * self._chosen, scratch=nbytes * self._chosen)

    def _rank_chunk(self, frame: Frame, row: Renderer, exists: Value, counters: Value) -> None:
        function, kernel, count = frame.function, self._kernel, row.size(self._steps)
        at_once = loads_at_once(kernel.slot, self._steps, _MOST_LOADS)
        with function.loop(0, _CHUNK, at_once * WARP) as offset:
            first = row.size(self._chunk) * _CHUNK + offset + frame.thread % WARP
            steps = [first + number * WARP for number in range(at_once)]
            points = [at_position(row, kernel.steps, function.minimum(x, count - 1)) for x in steps]
            for step, slot in zip(steps, list(map(Targets(kernel).slot_of, points)), strict=True):
                slot = function.convert("trunc", function.select(step < count, slot, NOBODY), I32)
                mark = slot << _RANK_BITS | self._take_a_rank(frame, counters, slot)
                with function.when(exists & (step < count)):
                    function.store(mark, self._word(frame, row, self._marks, step))

    def _take_a_rank(self, frame: Frame, counters: Value, slot: Value) -> Value:
        """The lanes with one slot find each other by a vote on each of its bits."""
        function, counter = frame.function, frame.function.maximum(slot, 0)
        peers = frame.ballot(slot >= 0)
        for bit in range(self._slot_bits):
            is_set = (slot & 1 << bit).differs_from(0)
            votes = frame.ballot(is_set)
            peers &= function.select(is_set, votes, ~votes)
        lane = function.convert("trunc", frame.thread % WARP, I32)
        earlier = function.intrinsic("ctpop", peers & (function.constant(I32, 1) << lane) - 1)
        before = function.load(I32, counters, counter)
        frame.barrier()
        with function.when((slot >= 0) & earlier.equals(0)):
            function.store(before + function.intrinsic("ctpop", peers), counters, counter)
        frame.barrier()
        return before + earlier

    def _sum_counts(self) -> Built:
        frame, kernel = Frame(self._request, _WARPS * WARP, is_pass=True), self._kernel
        function, lane, axes = frame.function, frame.thread % WARP, (*kernel.owners, kernel.slots)
        pieces, zero = sizes.ceil_divide(volume(axes), _WARPS), function.constant(I32, 0)
        with frame.pieces(pieces) as piece:
            row, exists = self._warp_at(frame, piece, axes)
            slot, chunks = row.size(kernel.slots), row.size(self._chunk.extent)
            # Each lane has a stretch of the chunks.
            share = function.select(exists, function.ceil_divide(chunks, WARP), 0)
            stretch = lane * share, function.minimum((lane + 1) * share, chunks)
            own, counts = function.variable(zero), self._count_of(frame, row, slot, lane * 0)
            with function.loop(*stretch) as chunk:
                own.set(own.get() + function.load(I32, counts, chunk))
            before, length = frame.warp_prefix_sum(own.get())
            own.set(before)
            with function.loop(*stretch) as chunk:
                count = function.load(I32, counts, chunk)
                function.store(own.get(), counts, chunk)
                own.set(own.get() + count)
            with function.when(exists & lane.equals(0)):
                start = atomic(function, "add", self._word(frame, row, self._cursor), length)
                function.store(start, self._word(frame, row, self._starts, slot))
                function.store(length, self._word(frame, row, self._lengths, slot))
        return frame.built(pieces * self._chosen)

    def _place(self) -> Built:
        frame, step = Frame(self._request, is_pass=True), Index("step", self._steps)
        function = frame.function

        def emit(row: Renderer) -> None:
            number = row.size(step)
            mark = function.load(I32, self._word(frame, row, self._marks, number))
            with function.when(mark >= 0):
                slot = function.convert("zext", mark >> _RANK_BITS, I64)
                place = function.load(I32, self._word(frame, row, self._starts, slot))
                place += function.load(I32, self._count_of(frame, row, slot, number // _CHUNK))
                place = function.convert("zext", place + mark % _CHUNK, I64)
                own = self._word(frame, row, self._runs, place)
                function.store(function.convert("trunc", number, I32), own)

        pieces = thread_for_each(frame, (*self._kernel.owners, step), emit)
        return frame.built(pieces * self._chosen)

    def _combine(self) -> Built:
        frame, kernel = Frame(self._request, long_runs.THREADS, is_pass=True), self._kernel
        function, runs = frame.function, long_runs.LongRuns(frame, kernel)
        axes = (kernel.slots, *kernel.owners, runs.group)
        with frame.pieces(volume(axes)) as piece:
            row = at_position(frame.scope, axes, piece)

            def word(array: Size, number: Value) -> Value:
                loaded = function.load(I32, self._word(frame, row, array, number))
                return function.convert("zext", loaded, I64)

            start, length = (word(x, row.size(kernel.slots)) for x in (self._starts, self._lengths))
            with function.when(length > 0):
                run = long_runs.Run(length=length, step_at=lambda x: word(self._runs, start + x))
                runs.combine(row, run)
        return frame.built(volume(axes) * self._chosen)
