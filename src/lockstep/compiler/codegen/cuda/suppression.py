"""Non-maximum suppression: a sort of the candidates, then a block for each class of each image."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.merge_sort import MergeSort
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.boxes import MEASURES, Intersection, measures_of
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import SuppressKernel, volume

_THREADS = WARP * WARP
# The candidates whose boxes are in shared memory at a time.
_STAGED = 512


def build_suppress(request: Request, kernel: SuppressKernel) -> list[Built]:
    is_candidate = kernel.value < kernel.value.dtype.limits[1]
    sort = MergeSort(
        request=request,
        rows=kernel.rows,
        steps=(kernel.position,),
        key=kernel.value,
        wanted=kernel.position.extent,
        chosen=sizes.minimum(kernel.rank.extent, 1),
        sieve=lambda point: point.value(is_candidate),
    )
    return [*sort.passes(), _Greedy(request, kernel, sort).build()]


class _Greedy:
    """Takes 32 candidates at a time, one in each lane of every warp.

    Each warp tests them against its share of the boxes kept so far, and against one of themselves.
    What is left is a walk over the bits of 32 words.
    """

    def __init__(self, request: Request, kernel: SuppressKernel, sort: MergeSort) -> None:
        self._frame = frame = Frame(request, _THREADS, is_pass=True)
        self._function, self._kernel, self._sort = frame.function, kernel, sort
        self._type = llvm.type_of(kernel.box.dtype)
        self._staged = frame.shared(self._type, _STAGED * MEASURES)
        self._positions = frame.shared(I64, _STAGED)
        self._victims, self._beaten = frame.shared(I32, WARP), frame.shared(I32, WARP)
        self._chosen = frame.shared(I32, 1)
        self._lane, self._warp = frame.thread % WARP, frame.thread // WARP
        self._limit, self._count = frame.scope.size(kernel.rank.extent), frame.function.variable(0)

    def build(self) -> Built:
        frame, kernel, rows = self._frame, self._kernel, volume(self._kernel.rows)
        row_bytes = kernel.rank.extent * MEASURES * kernel.box.dtype.itemsize
        with frame.pieces(rows) as number:
            size = frame.scope.size
            kept = frame.scratch + (size(self._sort.nbytes) + number * size(row_bytes))
            row = at_position(frame.scope, kernel.rows, number)
            self._suppress(row, *self._sort.result(frame, number), kept)
        scratch = self._sort.nbytes + rows * row_bytes
        return frame.built(sizes.if_nonempty(rows, kernel.rank.extent), scratch=scratch)

    def _suppress(self, row: Renderer, entries: Value, candidates: Value, kept: Value) -> None:
        frame, function, kernel = self._frame, self._function, self._kernel
        first, overlap = function.variable(0), row.value(kernel.overlap)
        self._count.set(llvm.constant(I64, 0))
        with function.forever() as done:
            left, offset = candidates - first.get(), first.get() % _STAGED
            function.leave_if((left <= 0) | (self._count.get() >= self._limit), done)
            with function.when(offset.equals(0)):
                self._stage(row, entries, first.get(), candidates)
            box = self._load(self._staged, offset + self._lane)
            self._compare(box, self._load(self._staged, offset + self._warp), kept, overlap)
            frame.barrier()
            with function.when(self._warp.equals(0)):
                self._choose(row, box, offset, left, kept)
            frame.barrier()
            self._count.set(self._count.get() + self._bits_in(function.load(I32, self._chosen)))
            first.set(first.get() + WARP)
        with function.loop(self._count.get() + frame.thread, self._limit, _THREADS) as rank:
            row.at([(kernel.rank, rank)]).store(kernel.target, function.constant(I64, -1))

    def _stage(self, row: Renderer, entries: Value, first: Value, candidates: Value) -> None:
        """Past the end, the last candidate is repeated."""
        function, thread = self._function, self._frame.thread
        packing = Entries(function, self._kernel.value.dtype)
        with function.when(thread < _STAGED):
            turn = function.minimum(first + thread, candidates - 1)
            position = packing.position(function.load(packing.type, entries, turn))
            function.store(position, self._positions, thread)
            self._store(measures_of(row, self._kernel, position), self._staged, thread)
        self._frame.barrier()

    def _compare(
        self, box: Sequence[Value], peer: Sequence[Value], kept: Value, overlap: Value
    ) -> None:
        frame, function = self._frame, self._function
        is_beaten, is_victim = (function.variable(llvm.constant(llvm.I1, 0)) for _ in range(2))

        def note_overlap(outcome: llvm.Variable, rival: Sequence[Value]) -> None:
            shared = Intersection(function, rival, box)
            with function.when(shared.exists):
                outcome.set(outcome.get() | shared.exceeds(overlap))

        with function.loop(self._warp, self._count.get(), WARP) as number:
            note_overlap(is_beaten, self._load(kept, number))
        note_overlap(is_victim, peer)
        beaten, victims = frame.ballot(is_beaten.get()), frame.ballot(is_victim.get())
        with function.when(self._lane.equals(0)):
            function.store(beaten, self._beaten, self._warp)
            function.store(victims, self._victims, self._warp)

    def _choose(
        self, row: Renderer, box: Sequence[Value], offset: Value, left: Value, kept: Value
    ) -> None:
        """The work of the first warp, all of whose threads come to the same choice."""
        frame, function, one = self._frame, self._function, self._function.constant(I32, 1)
        beaten = frame.warp_reduce(function.load(I32, self._beaten, self._lane), operator.or_)
        alive = function.variable(frame.ballot(self._lane < left) & ~beaten)
        chosen = function.variable(llvm.constant(I32, 0))
        with function.forever() as done:
            function.leave_if(alive.get().equals(0), done)
            best = function.intrinsic("cttz", alive.get(), llvm.constant(llvm.I1, 1))
            chosen.set(chosen.get() | one << best)
            alive.set(alive.get() & (alive.get() - 1) & ~function.load(I32, self._victims, best))
        own = one << function.convert("trunc", self._lane, I32)
        rank = self._count.get() + self._bits_in(chosen.get() & own - 1)
        with function.when((chosen.get() & own).differs_from(0) & (rank < self._limit)):
            self._store(box, kept, rank)
            position = function.load(I64, self._positions, offset + self._lane)
            row.at([(self._kernel.rank, rank)]).store(self._kernel.target, position)
        with function.when(self._lane.equals(0)):
            function.store(chosen.get(), self._chosen)

    def _bits_in(self, word: Value) -> Value:
        return self._function.convert("zext", self._function.intrinsic("ctpop", word), I64)

    def _load(self, boxes: Value, number: Value) -> list[Value]:
        first = self._function.offset(boxes, self._type, number * MEASURES)
        return [self._function.load(self._type, first, measure) for measure in range(MEASURES)]

    def _store(self, box: Sequence[Value], boxes: Value, number: Value) -> None:
        first = self._function.offset(boxes, self._type, number * MEASURES)
        for measure, value in enumerate(box):
            self._function.store(value, first, measure)
