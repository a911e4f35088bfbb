"""Scatters that combine many updates in order, by sorting them into a run for each target.

A thread takes a short run, and a block a long one. Those are found at the milestones: evenly
spaced ranks, of which a long run covers at least two.
"""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda import long_runs
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.radix_sort import RadixSort
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, thread_for_each
from lockstep.compiler.codegen.llvm.builder import I64, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.folds import at_position, each_set_bit
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_MILESTONE_SPACING = 32
# For each multiprocessor.
_LONG_RUN_BLOCKS = 4
# A thread takes so many of the rows that share a run.
_MOST_SHARERS = 4
_RANKS_AT_ONCE, _UPDATES_AT_ONCE, _REGISTERS = 4, 16, 80


def build_sorted_runs(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """Needs over a milestone of updates, as only the launch for long runs waits for the sort."""
    sort = RadixSort(request, kernel, chosen)
    long = Frame(request, long_runs.THREADS, is_pass=True)
    short = Frame(request, is_pass=True, runs_beside=True)
    return [
        *sort.passes(),
        long.built(_long_runs(request, long, kernel, sort) * chosen),
        short.built(_short_runs(short, kernel, sort) * chosen),
    ]


class _Sorted:
    """A row's updates in the order of their slots. A rank beyond either end reads that end."""

    def __init__(self, frame: Frame, kernel: ScatterKernel, sort: RadixSort, row: Renderer) -> None:
        self._frame, self._function, self._address = frame, frame.function, sort.result(frame, row)
        self._entries = Entries(frame.function, DType.INT32)
        self._slots = row.size(kernel.slots.extent)
        self.count = row.size(volume(kernel.steps))

    def _entry_at(self, rank: Value) -> Value:
        function = self._function
        rank = function.maximum(function.minimum(rank, self.count - 1), 0)
        return function.load(self._entries.type, self._address, rank)

    def slot_at(self, rank: Value) -> Value:
        return self._function.convert("zext", self._entries.key(self._entry_at(rank)), I64)

    def step_at(self, rank: Value) -> Value:
        return self._entries.position(self._entry_at(rank))

    def has(self, slot: Value, rank: Value) -> Value:
        """Never for the updates that are left out."""
        is_inside = (rank >= 0) & (rank < self.count) & (slot < self._slots)
        return is_inside & self.slot_at(rank).equals(slot)

    def starts_a_short_run(self, rank: Value) -> Value:
        slot = self.slot_at(rank)
        number = self._function.ceil_divide(rank, _MILESTONE_SPACING) + 1
        second_milestone = number * _MILESTONE_SPACING
        return self.has(slot, rank) & ~self.has(slot, rank - 1) & ~self.has(slot, second_milestone)

    def run_at(self, milestone: Value) -> long_runs.Run:
        """The one that starts after the milestone before this one."""
        slot = self.slot_at(milestone)
        before = self._function.maximum(milestone - _MILESTONE_SPACING, 0)
        start = self._first_from(slot, before, milestone)
        length = self._first_from(slot + 1, milestone, self.count) - start
        return long_runs.Run(length=length, step_at=lambda turn: self.step_at(start + turn))

    def _first_from(self, slot: Value, lowest: Value, highest: Value) -> Value:
        """The first rank whose slot is not less. A warp searches between the bounds together."""
        function, lane = self._function, self._frame.thread % WARP
        low, high = function.variable(lowest), function.variable(highest)
        with function.forever() as done:
            function.leave_if(low.get() >= high.get(), done)
            stride = function.ceil_divide(high.get() - low.get(), WARP)
            probe = low.get() + (lane + 1) * stride - 1
            below = self._frame.ballot((probe < high.get()) & (self.slot_at(probe) < slot))
            start = low.get()
            passed = function.convert("zext", function.intrinsic("ctpop", below), I64)
            low.set(start + passed * stride)
            high.set(function.minimum(high.get(), low.get() + stride - 1))
        return low.get()


def _long_runs(request: Request, frame: Frame, kernel: ScatterKernel, sort: RadixSort) -> Size:
    """A block takes the run that covers its milestone and the next, but not the one before.

    Few do, so each lane of a warp tests another. They lie far apart, which spreads the runs.
    """
    function, runs = frame.function, long_runs.LongRuns(frame, kernel)
    milestone = Index("milestone", volume(kernel.steps) // _MILESTONE_SPACING)
    axes = (*kernel.owners, milestone, runs.group)
    most = _LONG_RUN_BLOCKS * request.target.multiprocessors
    pieces = sizes.maximum(sizes.ceil_divide(volume(axes), WARP), sizes.minimum(volume(axes), most))

    def milestone_at(number: Value) -> tuple[Renderer, _Sorted, Value]:
        row = at_position(frame.scope, axes, number)
        return row, _Sorted(frame, kernel, sort, row), row.size(milestone) * _MILESTONE_SPACING

    with frame.pieces(pieces) as piece:
        spacing, count = frame.scope.size(pieces), frame.scope.size(volume(axes))
        own = piece + frame.thread % WARP * spacing
        _, updates, rank = milestone_at(function.minimum(own, count - 1))
        before, after = (
            updates.has(updates.slot_at(rank), rank + x * _MILESTONE_SPACING) for x in (-1, 1)
        )
        found = frame.ballot((own < count) & after & ~before)
        with each_set_bit(function, function.convert("zext", found, I64)) as lane:
            row, updates, rank = milestone_at(piece + lane * spacing)
            runs.combine(row, updates.run_at(rank))
    return pieces


def _short_runs(frame: Frame, kernel: ScatterKernel, sort: RadixSort) -> Size:
    """Where many rows share a run, a thread looks at several ranks, so that few warps find none."""
    function, sharers = frame.function, volume(kernel.sharers)
    share = min(sizes.high(sharers), _MOST_SHARERS) or 1
    ranks = _RANKS_AT_ONCE if sizes.high(sharers) >= WARP else 1
    group = Index("group", sizes.ceil_divide(volume(kernel.steps), ranks))
    sharer = Index("sharer", sizes.ceil_divide(sharers, share))
    function.allow_registers(_REGISTERS)

    def emit(owner: Renderer) -> None:
        updates, first = _Sorted(frame, kernel, sort, owner), owner.size(group * ranks)
        starts = [
            function.select(updates.starts_a_short_run(first + x), 1 << x, 0) for x in range(ranks)
        ]
        rows = _rows_of(owner, kernel, sharer, share)
        with each_set_bit(function, sum(starts[1:], starts[0])) as number:
            _combine(kernel, rows, updates, first + number)

    return thread_for_each(frame, (*kernel.owners, group, sharer), emit)


def _rows_of(owner: Renderer, kernel: ScatterKernel, sharer: Index, share: int) -> list[Renderer]:
    """A thread's rows: one vector if they are plain neighbours, or else each by itself."""
    sharers = owner.size(volume(kernel.sharers))
    if _has_whole_vectors(kernel):
        first = at_position(owner, kernel.sharers, owner.size(sharer * share))
        last = kernel.sharers[-1]
        return [first.across(Lanes(last, first.size(last), share))]
    numbers = [owner.size(sharer + x * sharer.extent) for x in range(share)]
    # One past the end repeats the thread's first.
    numbers = [owner.function.select(x < sharers, x, numbers[0]) for x in numbers]
    return [at_position(owner, kernel.sharers, x) for x in numbers]


def _has_whole_vectors(kernel: ScatterKernel) -> bool:
    if not kernel.sharers or kernel.value.may_fault or kernel.value.dtype is not DType.FLOAT32:
        return False
    last = kernel.sharers[-1]
    accesses = [kernel.target, *loads_in(kernel.value)]
    return sizes.modulo(last.extent, _MOST_SHARERS) == 0 and all(
        sizes.stride_along(x.at[0], last) == 1 and x.tensor.dtype.is_float for x in accesses
    )


def _combine(kernel: ScatterKernel, rows: list[Renderer], updates: _Sorted, start: Value) -> None:
    """The run from this rank on, in each of some rows that share it."""
    function, operation = rows[0].function, kernel.operation
    assert operation is not None
    slot, first_step = updates.slot_at(start), updates.step_at(start)
    firsts = [at_position(row, kernel.steps, first_step) for row in rows]
    # Only updates that apply have a run, and their slot need not be loaded and checked again.
    place = ex.Load(kernel.output, kernel.target.at, ex.TRUE)
    for point in firsts:
        point.define(kernel.slot, slot)
    totals = [function.variable(point.load(place)) for point in firsts]
    first = function.variable(start)
    elements = len(rows) * rows[0].width()
    at_once = loads_at_once(kernel.value, volume(kernel.steps), _UPDATES_AT_ONCE // elements)
    with function.forever() as done:
        ranks = [first.get() + turn for turn in range(at_once + 1)]
        *belong, goes_on = (updates.has(slot, rank) for rank in ranks)
        for belongs, rank in zip(belong, ranks, strict=False):
            step = function.select(belongs, updates.step_at(rank), first_step)
            for row, total in zip(rows, totals, strict=True):
                update = at_position(row, kernel.steps, step).vector(kernel.value)
                combined = row.combine(operation, total.get(), update, kernel.value.dtype)
                total.set(function.select(belongs, combined, total.get()))
        function.leave_if(~goes_on, done)
        first.set(ranks[-1])
    for point, total in zip(firsts, totals, strict=True):
        point.store(place, total.get())
