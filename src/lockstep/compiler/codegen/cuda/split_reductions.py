"""Reductions of a few long rows, each of which is split into parts for many blocks.

A pass leaves each part's partial result in scratch memory, and the blocks of the next pass merge
them in a fixed order. There are no atomics, so every run gives the same bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, power_of_two_above
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.teamwork import MOST_STEPS, Reduction, Team, Teamwork
from lockstep.compiler.codegen.llvm.builder import I64, Value
from lockstep.compiler.codegen.llvm.folds import Running
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import postorder
from lockstep.compiler.schedule.kernels import volume

# Up to so many steps, one block is through a row before the further launches would be.
_LONGEST_WHOLE_ALONG, _LONGEST_WHOLE_ACROSS = 8192, 4096
# For each multiprocessor: the most rows that are split, and the blocks that they are split into.
_MOST_ROWS, _BLOCKS = 2, 4
_THREADS_ALONG, _THREADS_ACROSS, _WIDEST_SPACING = 256, 512, 8
# Every block merges all parts of its rows, so their number counts twice.
_PARTS_FOR_EACH_MEMBER = 2
_SLOT_BYTES = 8


def is_worth_splitting(request: Request, reduction: Reduction, steps: Size) -> Size:
    """1 where whole rows of so many `steps` would leave most of the GPU idle, otherwise 0."""
    longest = _LONGEST_WHOLE_ACROSS if reduction.is_across else _LONGEST_WHOLE_ALONG
    has_many = exceeds(volume(reduction.kernel.rows), _MOST_ROWS * request.target.multiprocessors)
    return exceeds(steps, longest) * (1 - has_many) if reduction.kernel.folds else 0


def build_split(request: Request, reduction: Reduction, steps: Size, chosen: Size) -> list[Built]:
    """A pass for each depth of folds within folds, and one that stores the results."""
    team = _team_for(reduction)
    blocks, most = reduction.blocks_for(team), _BLOCKS * request.target.multiprocessors
    parts = sizes.minimum(
        sizes.ceil_divide(steps, team.members * MOST_STEPS),
        sizes.ceil_divide(most, sizes.maximum(blocks, 1)),
    )
    parts = sizes.clamp(parts, 1, _PARTS_FOR_EACH_MEMBER * team.members)
    slots = blocks * parts * len(reduction.kernel.folds) * team.rows_in_a_block * reduction.lanes
    built: list[Built] = []
    for folds in [*_by_depth(reduction.kernel.folds), []]:
        frame = Frame(request, team.threads, is_pass=bool(built))
        pieces = _Pass(frame, reduction, team, parts).emit_pass(folds)
        built.append(frame.built(pieces * chosen, scratch=slots * _SLOT_BYTES * chosen))
    return built


def _team_for(reduction: Reduction) -> Team:
    if not reduction.is_across:
        return Team(members=_THREADS_ALONG, threads=_THREADS_ALONG)
    spacing = min(power_of_two_above(sizes.high(reduction.kernel.rows[-1].extent)), _WIDEST_SPACING)
    return Team(members=_THREADS_ACROSS // spacing, threads=_THREADS_ACROSS, spacing=spacing)


def _outermost_folds(*roots: Expr) -> list[ex.Fold]:
    nodes = postorder(roots, stop=lambda node: isinstance(node, ex.Fold))
    return [node for node in nodes if isinstance(node, ex.Fold)]


def _by_depth(folds: Sequence[ex.Fold]) -> list[list[ex.Fold]]:
    """Each needs only those of earlier lists. The `folds` come after those that they contain."""
    depths: dict[ex.Fold, int] = {}
    for fold in folds:
        depths[fold] = max((depths[x] + 1 for x in _outermost_folds(fold.body)), default=0)
    return [[x for x in folds if depths[x] == depth] for depth in sorted(set(depths.values()))]


class _Pass(Teamwork):
    """A team takes every `parts`-th chunk of its row."""

    def __init__(self, frame: Frame, reduction: Reduction, team: Team, parts: Size) -> None:
        super().__init__(frame, reduction, team)
        self._parts, self._part_count = parts, frame.scope.size(parts)
        self._block = self._part = self._function.constant(I64, 0)

    def emit_pass(self, folds: Sequence[ex.Fold]) -> Size:
        """Takes the partial results of some folds, or with none stores the kernel's results."""
        frame, kernel = self._frame, self._kernel
        teams = self._parts if folds or kernel.inner else 1
        pieces, divisor = self._reduction.blocks_for(self._team) * teams, frame.scope.size(teams)
        with frame.pieces(pieces) as piece:
            self._block, self._part = piece // divisor, piece % divisor
            row, exists = self._row_of(self._block)
            for fold in _outermost_folds(*([x.body for x in folds] or [kernel.value])):
                row.define(fold, self._whole(row, fold))
            for fold in folds:
                self._leave(fold, self._merged(row, fold, self._own_share(row, fold)))
            if not folds:
                self._store_row(row, exists)
        return pieces

    def _chunks(self, count: Value, chunk: int) -> contextlib.AbstractContextManager[Value]:
        first = self._part * chunk + self._member
        return self._function.loop(first, count, self._part_count * chunk)

    def _slot(self, fold: ex.Fold, part: Value, lane: int) -> Value:
        """Rows past the last one have slots too."""
        folds, lanes = self._kernel.folds, self._reduction.lanes
        line = (self._block * len(folds) + folds.index(fold)) * self._part_count + part
        row = line * self._team.rows_in_a_block + self._row
        return self._frame.scratch + (row * lanes + lane) * _SLOT_BYTES

    def _leave(self, fold: ex.Fold, totals: Sequence[Value]) -> None:
        with self._function.when(self._member.equals(0)):
            for lane, total in enumerate(totals):
                self._function.store(total, self._slot(fold, self._part, lane))

    def _whole(self, row: Renderer, fold: ex.Fold) -> Value:
        """Merges what an earlier pass has left."""
        function, members = self._function, self._team.members
        lanes = row.width_of(fold)
        running = Running(row, fold.operation, fold.dtype, volume(fold.over), lanes)
        element = running.neutral.type.times(1)
        for first in range(0, sizes.high(self._parts), members):
            part = self._member + first
            existing = function.minimum(part, self._part_count - 1)
            partial = function.joined(
                [function.load(element, self._slot(fold, existing, x)) for x in range(lanes)]
            )
            partial = function.select(part < self._part_count, partial, running.neutral)
            running.total.set(running.merge(running.total.get(), partial))
        return running.result(function.joined(self._merged(row, fold, running)))
