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
from lockstep.compiler.codegen.llvm.memory import read, write
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_MILESTONE_SPACING = 32
# For each multiprocessor.
_LONG_RUN_BLOCKS = 4
# A thread takes so many of the rows that share a run.
_MOST_SHARERS = 4
_RANKS_AT_ONCE, _UPDATES_AT_ONCE, _REGISTERS = 4, 16, 80


def build_sorted_runs(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    sort = RadixSort(request, kernel, chosen)
    short, long = Frame(request, is_pass=True), Frame(request, long_runs.THREADS, is_pass=True)
    return [
        *sort.passes(),
        short.built(_short_runs(short, kernel, sort) * chosen),
        long.built(_long_runs(request, long, kernel, sort) * chosen),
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
        numbers = [owner.size(sharer + x * sharer.extent) for x in range(share)]
        # One past the end repeats the thread's first.
        numbers = [function.select(x < owner.size(sharers), x, numbers[0]) for x in numbers]
        rows = [at_position(owner, kernel.sharers, x) for x in numbers]
        with each_set_bit(function, sum(starts[1:], starts[0])) as number:
            _combine(kernel, rows, updates, first + number)

    return thread_for_each(frame, (*kernel.owners, group, sharer), emit)


def _combine(kernel: ScatterKernel, rows: list[Renderer], updates: _Sorted, start: Value) -> None:
    """The run from this rank on, in each of some rows that share it."""
    function, operation, dtype = rows[0].function, kernel.operation, kernel.output.dtype
    assert operation is not None
    slot, first_step = updates.slot_at(start), updates.step_at(start)
    addresses = [at_position(row, kernel.steps, first_step).address(kernel.target) for row in rows]
    totals = [function.variable(read(function, dtype, x, 1, None)) for x in addresses]
    first = function.variable(start)
    at_once = loads_at_once(kernel.value, volume(kernel.steps), _UPDATES_AT_ONCE // len(rows))
    with function.forever() as done:
        ranks = [first.get() + turn for turn in range(at_once + 1)]
        *belong, goes_on = (updates.has(slot, rank) for rank in ranks)
        for belongs, rank in zip(belong, ranks, strict=False):
            step = function.select(belongs, updates.step_at(rank), first_step)
            for row, total in zip(rows, totals, strict=True):
                update = at_position(row, kernel.steps, step).value(kernel.value)
                combined = row.combine(operation, total.get(), update, kernel.value.dtype)
                total.set(function.select(belongs, combined, total.get()))
        function.leave_if(~goes_on, done)
        first.set(ranks[-1])
    for address, total in zip(addresses, totals, strict=True):
        write(function, dtype, address, total.get(), None)
