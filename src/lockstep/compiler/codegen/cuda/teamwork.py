"""The code of a cooperative reduction, in which a team of threads shares each row."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.vectors import over_lanes, store_result
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Type, Value
from lockstep.compiler.codegen.llvm.folds import Running, at_position, running_fold
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, volume

# So many steps of a member keep their loads in registers, or have them in flight at once.
MOST_STEPS = 8
_MOST_UNROLLED_INSTRUCTIONS = 1024


@dataclass(frozen=True)
class Team:
    """The numbers of its `members` within a block of `threads` are `spacing` apart.

    One that `holds_row` is launched only for rows that its `most_steps` cover.
    """

    members: int
    threads: int
    spacing: int = 1
    most_steps: int = MOST_STEPS
    holds_row: bool = False

    @property
    def rows_in_a_block(self) -> int:
        return self.threads // self.members


@dataclass(frozen=True)
class Reduction:
    """A kernel in vectors, whose lanes are neighbouring rows if `is_across`, and else steps.

    In one that `is_uniform` no loop is empty, so each load may come before its loop.
    """

    kernel: LoopKernel
    lane: Index
    is_across: bool
    is_uniform: bool

    @property
    def lanes(self) -> int:
        return sizes.high(self.lane.extent)

    def blocks_for(self, team: Team) -> Size:
        return sizes.ceil_divide(volume(self.kernel.rows), team.rows_in_a_block)


# A point of some loops, and whether it exists, or None if it surely does.
_Point = tuple[Renderer, Value | None]


class Teamwork:
    """Emits a kernel in which one team takes a whole row."""

    def __init__(self, frame: Frame, reduction: Reduction, team: Team) -> None:
        self._frame, self._function, self._team = frame, frame.function, team
        self._reduction, self._kernel = reduction, reduction.kernel
        period = team.spacing if reduction.is_across else team.members
        digits = frame.thread // period, frame.thread & (period - 1)
        self._member, self._row = digits if reduction.is_across else digits[::-1]
        instructions = max(cost_of(self._kernel.value), 1) * reduction.lanes
        self._steps = min(max(_MOST_UNROLLED_INSTRUCTIONS // instructions, 1), team.most_steps)
        self._kept: list[_Point] = []
        self._totals: dict[Type, Value] = {}

    def emit(self) -> Size:
        pieces = self._reduction.blocks_for(self._team)
        with self._frame.pieces(pieces) as piece:
            row, exists = self._row_of(piece)
            if self._reduction.is_uniform:
                self._load_ahead(row)
            for fold in self._kernel.folds:
                running = self._own_share(row, fold)
                result = running.result(self._function.joined(self._merged(row, fold, running)))
                for scope in (row, *(point for point, _ in self._kept)):
                    scope.define(fold, result)
            self._store_row(row, exists)
        return pieces

    def _row_of(self, block: Value) -> tuple[Renderer, Value]:
        """Threads past the last row repeat it, because every thread has to reach the barriers."""
        scope, axes = self._frame.scope, self._kernel.rows
        position, count = block * self._team.rows_in_a_block + self._row, scope.size(volume(axes))
        row = at_position(scope, axes, self._function.minimum(position, count - 1))
        if self._reduction.is_across:
            row = over_lanes(row, self._reduction.lane)
        return row, position < count

    def _store_row(self, row: Renderer, exists: Value) -> None:
        function, kernel = self._function, self._kernel
        if not kernel.inner:
            with function.when(exists & self._member.equals(0)):
                row.at([]).store(kernel.target, row.value(kernel.value))
            return
        row.hoist(kernel.value)
        with self._share(row, kernel.inner) as points:
            values = [point.value(kernel.value) for point, _ in points]
            for (point, is_inside), value in zip(points, values, strict=True):
                with function.when(exists if is_inside is None else exists & is_inside):
                    store_result(point.at([]), kernel, value)

    def _load_ahead(self, row: Renderer) -> None:
        """A row that fits into the team's registers is read once, before any sum holds it up."""
        kernel, members = self._kernel, self._team.members
        axes = kernel.inner or self._steps_of(kernel.folds[0])
        count = volume(axes)
        if self._team.holds_row:
            steps, all_exist = self._team.most_steps, False
        elif isinstance(count, int) and 0 < count <= members * self._steps:
            steps, all_exist = math.ceil(count / members), count % members == 0
        else:
            return
        self._kept = self._points(row, axes, self._member, steps, all_exist)
        for load in loads_in(kernel.value):
            if not any(isinstance(node, ex.Fold) for node in postorder([load])):
                for point, _ in self._kept:
                    point.value(load)

    def _steps_of(self, node: ex.Fold) -> Axes:
        return tuple(x for x in node.over if x is not self._reduction.lane)

    def _points(
        self, row: Renderer, axes: Axes, first: Value, steps: int, all_exist: bool
    ) -> list[_Point]:
        """Those past the end repeat the last one."""
        function, count, points = self._function, row.size(volume(axes)), []
        for step in range(steps):
            position, exists = first + step * self._team.members, None
            if not all_exist:
                exists = position < count
                position = function.minimum(position, count - 1)
            point = at_position(row, axes, position)
            if not self._reduction.is_across:
                point = over_lanes(point, self._reduction.lane)
            points.append((point, exists))
        return points

    @contextlib.contextmanager
    def _share(self, row: Renderer, axes: Axes) -> Iterator[list[_Point]]:
        """A loop that deals the points of some loops to the members, several to each at a time."""
        if self._kept:
            yield self._kept
            return
        count, members = volume(axes), self._team.members
        steps = min(self._steps, max(math.ceil(sizes.high(count) / members), 1))
        all_exist = steps == 1 or sizes.modulo(count, members * steps) == 0
        with self._chunks(row.size(count), members * steps) as first:
            yield self._points(row, axes, first, steps, all_exist)

    def _chunks(self, count: Value, chunk: int) -> contextlib.AbstractContextManager[Value]:
        """Loops over this member's first point in each chunk that its team takes."""
        return self._function.loop(self._member, count, chunk)

    def _own_share(self, row: Renderer, node: ex.Fold) -> Running:
        function, lanes = self._function, self._reduction.lanes
        running = running_fold(row, node, lanes)
        if self._reduction.is_uniform:
            row.hoist(node.body)
        neutral = llvm.constant(
            llvm.type_of(node.dtype).times(lanes), neutral_element(node.operation, node.dtype)
        )
        with self._share(row, self._steps_of(node)) as points:
            terms = [(point.vector(node.body), exists) for point, exists in points]
            running.include_all(
                [
                    x if exists is None else function.select(exists, x, neutral)
                    for x, exists in terms
                ]
            )
        return running

    def _merged(self, row: Renderer, node: ex.Fold, running: Running) -> list[Value]:
        """The team's total for each of the vector's rows, or one if they do not differ."""
        totals = self._function.scalars(running.total.get())
        if not self._reduction.is_across:
            totals = [functools.reduce(running.merge, totals)]
        elif row.width_of(node) == 1:
            totals = totals[:1]
        span = self._team.members * self._team.spacing
        for distance in (x for x in (16, 8, 4, 2, 1) if self._team.spacing <= x < span):
            totals = [running.merge(x, self._frame.exchange(x, distance)) for x in totals]
        return self._merge_warps(running, totals) if span > WARP else totals

    def _merge_warps(self, running: Running, totals: list[Value]) -> list[Value]:
        """The first warp merges what each has left in shared memory, and all read the result."""
        frame, function, type = self._frame, self._function, totals[0].type
        if type not in self._totals:
            self._totals[type] = frame.shared(type, self._reduction.lanes * frame.threads)
        memory, in_warp = self._totals[type], frame.thread & (WARP - 1)
        starts = range(0, len(totals) * frame.threads, frame.threads)
        for start, total in zip(starts, totals, strict=True):
            function.store(total, memory, frame.thread + start)
        frame.barrier()
        with function.when(frame.thread < WARP):
            for start in starts:
                places = [in_warp + (start + x) for x in range(0, frame.threads, WARP)]
                parts = [function.load(type, memory, place) for place in places]
                function.store(functools.reduce(running.merge, parts), memory, places[0])
        frame.barrier()
        merged = [function.load(type, memory, in_warp + start) for start in starts]
        frame.barrier()
        return merged
