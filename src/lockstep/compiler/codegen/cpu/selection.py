"""Kernels that list positions: of the smallest keys, of true flags, and of the best boxes."""

from __future__ import annotations

import contextlib

from lockstep.compiler.codegen.built import Built, Source
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.quicksort import SLACK, quicksort, sort_ranks
from lockstep.compiler.codegen.cpu.radix_sort import FEWEST_ENTRIES, radix_sort, try_radix_sort
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.boxes import MEASURES, Intersection, measures_of
from lockstep.compiler.codegen.llvm.builder import I64, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import each_set_bit
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.primitives import COMPACTED_CHUNK
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import (
    CompactKernel,
    SelectionKernel,
    SortKernel,
    SuppressKernel,
    volume,
)

# So many candidates more than twice the wanted ones are gathered before the worse half goes.
_SPARE_CANDIDATES = 32
# Suppression sorts a stretch of its candidates at a time, each so many times as long as the last.
_FIRST_STRETCH, _GROWTH = 128, 4


def build_compact(frame: Frame, kernel: CompactKernel) -> Built:
    position = kernel.position
    function, count = frame.function, frame.scope.size(kernel.rank.extent)
    lanes = lanes_for(position, frame.lanes, [kernel.value], registers=2)

    def emit_vector(vector: Renderer, first: Value) -> None:
        with (
            _each_lane_where(vector, vector.vector(kernel.value)) as lane,
            function.when(rank.get() < count),
        ):
            scope.at([(kernel.rank, rank.get())]).store(kernel.target, first + lane)
            rank.set(rank.get() + 1)

    with frame.tasks_over([kernel.chunk]) as (scope, _):
        rank = function.variable(scope.value(kernel.start))
        span = frame.span(scope.size(kernel.chunk), COMPACTED_CHUNK, position)
        for_each_vector(scope, position, lanes, emit_vector, span, streams=True)
    work = position.extent // 4 + 2 * kernel.rank.extent
    return frame.built(work, chosen=sizes.minimum(kernel.rank.extent, 1))


def build_sort(frame: Frame, kernel: SortKernel) -> Built:
    wanted = kernel.rank.extent
    candidates = _Candidates(frame, kernel, most=2 * wanted + _SPARE_CANDIDATES)
    function, key = frame.function, kernel.value.dtype
    is_whole = wanted == kernel.position.extent and sizes.high(wanted) >= FEWEST_ENTRIES
    with frame.tasks_over(kernel.rows) as (row, _):
        candidates.gather(row, key.limits[1])
        is_sorted = function.constant(llvm.I1, 0)
        if is_whole:
            spare = frame.scratch + row.size(candidates.nbytes)
            is_sorted = try_radix_sort(function, key, frame.scratch, spare, row.size(wanted))
        with function.when(~is_sorted):
            candidates.sort(function.constant(I64, 0), row.size(wanted))
        with function.loop(0, row.size(wanted)) as rank:
            row.at([(kernel.rank, rank)]).store(kernel.target, candidates.position_at(rank))
    return candidates.built(candidates.nbytes, radix_sort(key)) if is_whole else candidates.built(0)


def build_suppress(frame: Frame, kernel: SuppressKernel) -> Built:
    function, candidates = frame.function, _Candidates(frame, kernel, most=None)
    kept = _KeptBoxes(frame, kernel, frame.scratch + frame.scope.size(candidates.nbytes))
    with frame.tasks_over(kernel.rows) as (row, _):
        limit, overlap = row.size(kernel.rank.extent), row.value(kernel.overlap)
        candidates.gather(row, kernel.value.dtype.limits[1] - 1)
        count, turn, sorted_end = candidates.count.get(), function.variable(0), function.variable(0)
        kept.count.set(llvm.constant(I64, 0))
        with function.forever() as done:
            function.leave_if((turn.get() >= count) | (kept.count.get() >= limit), done)
            with function.when(turn.get().equals(sorted_end.get())):
                end = function.maximum(turn.get() * _GROWTH, 2 * limit + _FIRST_STRETCH)
                sorted_end.set(function.minimum(end, count))
                candidates.sort(turn.get(), sorted_end.get())
            position = candidates.position_at(turn.get())
            box = measures_of(row, kernel, position)
            with function.when(kept.leave_clear(box, overlap)):
                row.at([(kernel.rank, kept.count.get())]).store(kernel.target, position)
                kept.add(box)
            turn.set(turn.get() + 1)
        with function.loop(kept.count.get(), limit) as rank:
            row.at([(kernel.rank, rank)]).store(kernel.target, function.constant(I64, -1))
    return candidates.built(kept.nbytes)


def _each_lane_where(vector: Renderer, holds: Value) -> contextlib.AbstractContextManager[Value]:
    function = vector.function
    holds = holds if vector.tail is None else holds & vector.tail
    return each_set_bit(function, function.convert("zext", function.bits_of(holds), I64))


class _Candidates:
    """The entries of a row that may still be wanted, at the start of the scratch memory.

    Whenever there are `most` of them, the wanted ones are selected. The worst of these is the
    bound for all further keys, so that nearly every vector of keys is dismissed as a whole.
    """

    def __init__(self, frame: Frame, kernel: SelectionKernel, most: Size | None) -> None:
        self._frame, self._kernel, self._most = frame, kernel, most
        self._entries = Entries(frame.function, kernel.value.dtype)
        self._lanes = lanes_for(kernel.position, frame.lanes, [kernel.value])
        self.count, length = frame.function.variable(0), kernel.position.extent
        room = length if most is None else sizes.minimum(length, most + self._lanes)
        self.nbytes = (room + SLACK) * self._entries.itemsize

    def gather(self, row: Renderer, largest_key: int) -> None:
        function, kernel, lanes = row.function, self._kernel, self._lanes
        key_type = llvm.type_of(kernel.value.dtype)
        bound = function.variable(llvm.constant(key_type, largest_key))
        spilled = function.stack(key_type, lanes)

        def emit_vector(vector: Renderer, first: Value) -> None:
            keys = vector.vector(kernel.value)
            qualifies = keys <= function.splat(bound.get(), lanes)
            with function.when(function.any_lane(qualifies)):
                function.store(keys, spilled)
                with _each_lane_where(vector, qualifies) as lane:
                    entry = self._entries.of(function.load(key_type, spilled, lane), first + lane)
                    function.store(entry, self._frame.scratch, self.count.get())
                    self.count.set(self.count.get() + 1)
                if self._most is not None:
                    with function.when(self.count.get() >= row.size(self._most)):
                        bound.set(self._keep_the_best(row.size(kernel.rank.extent)))

        self.count.set(llvm.constant(I64, 0))
        row.hoist(kernel.value)
        for_each_vector(row, kernel.position, lanes, emit_vector, streams=True)

    def _keep_the_best(self, wanted: Value) -> Value:
        """Returns the largest key that can still displace one of them."""
        function, type, scratch = self._frame.function, self._entries.type, self._frame.scratch
        sort_ranks(function, type, scratch, self.count.get(), wanted - 1, wanted)
        self.count.set(wanted)
        worst = self._entries.key(function.load(type, scratch, wanted - 1))
        return function.maximum(worst, self._kernel.value.dtype.limits[0] + 1) - 1

    def sort(self, first: Value, end: Value) -> None:
        """Sorts the ranks up to `end`. Those before `first` are sorted already."""
        function, type = self._frame.function, self._entries.type
        rest = function.offset(self._frame.scratch, type, first)
        sort_ranks(function, type, rest, self.count.get() - first, 0, end - first)

    def position_at(self, rank: Value) -> Value:
        frame = self._frame
        return self._entries.position(frame.function.load(self._entries.type, frame.scratch, rank))

    def built(self, more_scratch: Size, *helpers: Source) -> Built:
        kernel, wanted = self._kernel, self._kernel.rank.extent
        work = volume(kernel.rows) * (2 * kernel.position.extent + 64 * wanted)
        scratch, sorter = self.nbytes + more_scratch, quicksort(self._entries.type)
        return self._frame.built(work, scratch, sorter, *helpers, chosen=sizes.minimum(wanted, 1))


class _KeptBoxes:
    """The boxes kept so far, a vector for each measure. Unused lanes are 0, and overlap none."""

    def __init__(self, frame: Frame, kernel: SuppressKernel, memory: Value) -> None:
        dtype = kernel.box.dtype
        self._function, self._memory = frame.function, memory
        self._lanes = lanes_of(frame.target, dtype)
        self._vector = llvm.type_of(dtype).times(self._lanes)
        self.count = frame.function.variable(0)
        self.nbytes = (kernel.rank.extent + self._lanes) * MEASURES * dtype.itemsize

    def _vectors_of(self, number: Value) -> list[Value]:
        first = number // self._lanes * (MEASURES * self._lanes)
        starts = [first + measure * self._lanes for measure in range(MEASURES)]
        return [self._function.offset(self._memory, self._vector, start) for start in starts]

    def add(self, box: list[Value]) -> None:
        function, number = self._function, self.count.get()
        vectors, lane = self._vectors_of(number), number % self._lanes
        with function.when(lane.equals(0)):
            for vector in vectors:
                function.store(llvm.constant(self._vector, 0), vector)
        for measure, vector in zip(box, vectors, strict=True):
            function.store(measure, vector, lane)
        self.count.set(number + 1)

    def leave_clear(self, box: list[Value], overlap: Value) -> Value:
        """Whether none of them overlaps this one by too much."""
        function, first = self._function, self._function.variable(0)
        *own, limit = [function.splat(x, self._lanes) for x in (*box, overlap)]
        with function.forever() as decided:
            function.leave_if(first.get() >= self.count.get(), decided)
            rivals = [function.load(self._vector, x) for x in self._vectors_of(first.get())]
            shared = Intersection(function, rivals, own)
            function.leave_if(function.any_lane(shared.exists & shared.exceeds(limit)), decided)
            first.set(first.get() + self._lanes)
        return first.get() >= self.count.get()
