"""Reductions whose rows are long, so that a team of threads shares each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, choose_by, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.vectors import in_vectors, lanes_for, over_lanes
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Type, Value
from lockstep.compiler.codegen.llvm.folds import Running, at_position, running_fold
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder
from lockstep.compiler.schedule.addressing import run_as_one
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, substitute_in, volume

_BLOCK, _LARGEST_BLOCK = 256, 1024
# So many steps of a member keep their loads in registers, or have them in flight at once.
_MOST_STEPS, _MOST_UNROLLED_INSTRUCTIONS = 8, 1024
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class _Team:
    """The numbers of its `members` within a block are `spacing` apart."""

    members: int
    spacing: int = 1
    threads: int = _BLOCK


_ONE_WARP, _WHOLE_BLOCK = _Team(WARP, threads=128), _Team(_BLOCK)
_ACROSS_WARPS = _Team(_BLOCK // WARP, WARP)


def _loops_within_a_row(kernel: LoopKernel) -> list[Axes]:
    return [fold.over for fold in kernel.folds] + [kernel.inner] * bool(kernel.inner)


def longest_loop(kernel: LoopKernel) -> Size:
    return functools.reduce(sizes.maximum, map(volume, [(), *_loops_within_a_row(kernel)]))


def _common_loops(kernel: LoopKernel) -> Axes | None:
    loops = set(_loops_within_a_row(kernel))
    return loops.pop() if len(loops) == 1 else None


def build_teams(request: Request, kernel: LoopKernel, chosen: Size) -> list[Built]:
    kernel = _with_common_loops(kernel)
    is_across = kernel.across_rows and bool(kernel.rows)
    axes = kernel.rows[-1:] if is_across else (_common_loops(kernel) or ())[-1:]
    lane, length = Index("lane", lanes_for(request, kernel, axes)), longest_loop(kernel)
    is_uniform, kernel = _common_loops(kernel) is not None, in_vectors(kernel, axes, lane)
    if is_across:
        teams = _teams_across_rows(request, kernel, lane)
    else:
        for_a_warp = WARP * _MOST_STEPS * sizes.high(lane.extent)
        teams = choose_by(length, [(for_a_warp, _ONE_WARP)], _WHOLE_BLOCK)
    built = []
    for is_best, team in teams:
        frame = Frame(request, team.threads)
        pieces = _Teamwork(frame, kernel, team, lane, is_across, is_uniform).emit()
        built.append(frame.built(pieces * is_best * chosen))
    return built


def _teams_across_rows(
    request: Request, kernel: LoopKernel, lane: Index
) -> list[tuple[Size, _Team]]:
    """With few rows, a block takes only as many as fill the smallest unit that memory delivers."""
    itemsize = min((load.tensor.dtype.itemsize for load in kernel.reads()), default=4)
    spacing = max(_SECTOR_BYTES // (itemsize * sizes.high(lane.extent)), 1)
    small, large = (_Team(x // spacing, spacing, x) for x in (_BLOCK, _LARGEST_BLOCK))
    narrow = choose_by(longest_loop(kernel), [(2 * small.members * _MOST_STEPS, small)], large)
    is_wide = exceeds(volume(kernel.rows), WARP * request.target.multiprocessors // 2)
    teams = [(is_wide, _ACROSS_WARPS), *(((1 - is_wide) * chosen, x) for chosen, x in narrow)]
    return [(chosen, team) for chosen, team in teams if chosen != 0]


def _with_common_loops(kernel: LoopKernel) -> LoopKernel:
    """If all loops within a row have one shape, they get the same variables, merged if possible.

    Equal loads of different passes are then one expression, which is rendered once.
    """
    loops = _loops_within_a_row(kernel)
    if len({tuple(axis.extent for axis in loop) for loop in loops}) != 1:
        return kernel
    common = tuple(Index(f"column{i}", axis.extent) for i, axis in enumerate(loops[0]))
    names: dict[Leaf, Size] = {}
    for loop in loops:
        if any(names.setdefault(x, y) is not y for x, y in zip(loop, common, strict=True)):
            return kernel
    kernel = substitute_in(kernel, names)
    while len(common) > 1:
        *others, outer, inner = common
        merged = Index(outer.name, outer.extent * inner.extent)
        if merged is outer or not run_as_one(kernel, outer, inner, merged):
            break
        kernel, common = substitute_in(kernel, {outer: 0, inner: merged}), (*others, merged)
    return dataclasses.replace(kernel, inner=common if kernel.inner else ())


# A point of some loops, and whether it exists, or None if it surely does.
_Point = tuple[Renderer, Value | None]


class _Teamwork:
    """The lanes of a vector are neighbouring rows if `is_across`, and else steps of the loops.

    In a kernel that `is_uniform` no loop is empty, so each load may come before its loop.
    """

    def __init__(
        self,
        frame: Frame,
        kernel: LoopKernel,
        team: _Team,
        lane: Index,
        is_across: bool,
        is_uniform: bool,
    ) -> None:
        self._frame, self._function, self._kernel, self._team = frame, frame.function, kernel, team
        self._lane, self._is_across, self._is_uniform = lane, is_across, is_uniform
        period = team.spacing if is_across else team.members
        parts = (
            frame.thread // period,
            frame.thread & (period - 1),
        )
        self._member, self._row = parts if is_across else parts[::-1]
        instructions = max(cost_of(kernel.value), 1) * sizes.high(lane.extent)
        self._steps = min(max(_MOST_UNROLLED_INSTRUCTIONS // instructions, 1), _MOST_STEPS)
        self._kept: list[_Point] = []
        self._totals: dict[Type, Value] = {}

    def emit(self) -> Size:
        frame, function, kernel = self._frame, self._function, self._kernel
        rows_in_a_block = frame.threads // self._team.members
        pieces = sizes.ceil_divide(volume(kernel.rows), rows_in_a_block)
        rows = frame.scope.size(volume(kernel.rows))
        with frame.pieces(pieces) as piece:
            # Threads past the last row repeat it, because every thread has to reach the barriers.
            position = piece * rows_in_a_block + self._row
            last = rows - 1
            row = at_position(frame.scope, kernel.rows, function.minimum(position, last))
            self._emit_row(row, position < rows)
        return pieces

    def _emit_row(self, row: Renderer, exists: Value) -> None:
        function, kernel = self._function, self._kernel
        if self._is_across:
            row = over_lanes(row, self._lane)
        if self._is_uniform:
            self._load_ahead(row)
        for fold in kernel.folds:
            result = self._fold(row, fold)
            for scope in (row, *(point for point, _ in self._kept)):
                scope.define(fold, result)
        if not kernel.inner:
            with function.when(exists & self._member.equals(0)):
                row.at([]).store(kernel.target, row.value(kernel.value))
            return
        row.hoist(kernel.value)
        with self._share(row, kernel.inner) as points:
            values = [point.value(kernel.value) for point, _ in points]
            for (point, is_inside), value in zip(points, values, strict=True):
                with function.when(exists if is_inside is None else exists & is_inside):
                    point.at([]).store(kernel.target, value)

    def _load_ahead(self, row: Renderer) -> None:
        """A row that fits into the team's registers is read once, before any sum holds it up."""
        kernel, members = self._kernel, self._team.members
        count = volume(kernel.inner)
        if not (kernel.inner and isinstance(count, int) and 0 < count <= members * self._steps):
            return
        steps, all_exist = math.ceil(count / members), count % members == 0
        self._kept = self._points(row, kernel.inner, self._member, steps, all_exist)
        for load in loads_in(kernel.value):
            if not any(isinstance(node, ex.Fold) for node in postorder([load])):
                for point, _ in self._kept:
                    point.value(load)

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
            points.append((point if self._is_across else over_lanes(point, self._lane), exists))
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
        with self._function.loop(self._member, row.size(count), members * steps) as first:
            yield self._points(row, axes, first, steps, all_exist)

    def _fold(self, row: Renderer, node: ex.Fold) -> Value:
        function, lanes = self._function, sizes.high(self._lane.extent)
        running = running_fold(row, node, lanes)
        if self._is_uniform:
            row.hoist(node.body)
        neutral = llvm.constant(
            llvm.type_of(node.dtype).times(lanes), neutral_element(node.operation, node.dtype)
        )
        with self._share(row, tuple(x for x in node.over if x is not self._lane)) as points:
            terms = [(point.vector(node.body), exists) for point, exists in points]
            running.include_all(
                [
                    x if exists is None else function.select(exists, x, neutral)
                    for x, exists in terms
                ]
            )
        totals = [function.lane(running.total.get(), lane) for lane in range(lanes)]
        if not self._is_across:
            totals = [functools.reduce(running.merge, totals)]
        elif row.width_of(node) == 1:
            totals = totals[:1]
        for distance in (x for x in (16, 8, 4, 2, 1) if x >= self._team.spacing):
            totals = [running.merge(x, self._frame.exchange(x, distance)) for x in totals]
        if self._team.members * self._team.spacing > WARP:
            totals = self._merge_warps(running, totals)
        return running.result(function.joined(totals))

    def _merge_warps(self, running: Running, totals: list[Value]) -> list[Value]:
        """The first warp merges what each has left in shared memory, and all read the result."""
        frame, function, type = self._frame, self._function, totals[0].type
        if type not in self._totals:
            count = sizes.high(self._lane.extent) * frame.threads
            self._totals[type] = frame.shared(type if type.bits > 1 else llvm.I8, count)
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
