"""Chooses the teams of threads that share the rows of a reduction."""

from __future__ import annotations

import dataclasses
import functools

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, choose_by, exceeds, power_of_two_above
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.split_reductions import build_split, is_worth_splitting
from lockstep.compiler.codegen.cuda.teamwork import MOST_STEPS, Reduction, Team, Teamwork
from lockstep.compiler.codegen.cuda.vectors import (
    FREE_LANES,
    in_vectors,
    lanes_for,
    with_whole_vectors,
)
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.schedule.addressing import run_as_one
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, substitute_in, volume

_SMALL_BLOCK, _BLOCK, _LARGEST_BLOCK = 128, 256, 1024
_SECTOR_BYTES = 32
# So many warps keep a multiprocessor busy.
_WARPS = 16
_STEPS_OF_A_MEMBER = 4
# For rows of unknown length. With few steps at a time, few of them fall past a row's end.
_QUARTER_WARP = Team(members=WARP // 4, threads=_SMALL_BLOCK, most_steps=4)
_ONE_WARP = Team(members=WARP, threads=_SMALL_BLOCK, most_steps=4)
_WHOLE_BLOCK = Team(members=_BLOCK, threads=_BLOCK)
_HOLDING_WARP = Team(members=WARP, threads=_SMALL_BLOCK, most_steps=4, holds_row=True)
# A row that fills less of its registers is sooner read in each pass.
_LEAST_EIGHTHS = 3
_ACROSS_WARPS = Team(members=_BLOCK // WARP, threads=_BLOCK, spacing=WARP)


def _loops_within_a_row(kernel: LoopKernel) -> list[Axes]:
    return [fold.over for fold in kernel.folds] + [kernel.inner] * bool(kernel.inner)


def longest_loop(kernel: LoopKernel) -> Size:
    return functools.reduce(sizes.maximum, map(volume, [(), *_loops_within_a_row(kernel)]))


def _common_loops(kernel: LoopKernel) -> Axes | None:
    loops = set(_loops_within_a_row(kernel))
    return loops.pop() if len(loops) == 1 else None


def build_teams(request: Request, kernel: LoopKernel, chosen: Size) -> list[Built]:
    kernel = _with_common_loops(kernel)
    is_held, aligned = _fills_registers(request, kernel)
    built = _build_for_any_length(request, kernel, chosen * (1 - is_held))
    if is_held != 0:
        frame = Frame(request, _HOLDING_WARP.threads)
        pieces = Teamwork(frame, _reduction_of(request, aligned), _HOLDING_WARP).emit()
        built.append(frame.built(pieces * is_held * chosen))
    return built


def _fills_registers(request: Request, kernel: LoopKernel) -> tuple[Size, LoopKernel]:
    """1 where a row of a free length is whole vectors that a warp holds, and the kernel for it."""
    if kernel.across_rows or len(kernel.inner) != 1 or _common_loops(kernel) is None:
        return 0, kernel
    (column,), most = kernel.inner, WARP * _HOLDING_WARP.most_steps * FREE_LANES
    is_whole, aligned = with_whole_vectors(request, kernel, column)
    fits = exceeds(column.extent, most * _LEAST_EIGHTHS // 8) - exceeds(column.extent, most)
    return is_whole * fits, aligned


def _reduction_of(request: Request, kernel: LoopKernel) -> Reduction:
    is_across = kernel.across_rows and bool(kernel.rows)
    axes = kernel.rows[-1:] if is_across else (_common_loops(kernel) or ())[-1:]
    lane = Index("lane", lanes_for(request, kernel, axes))
    return Reduction(
        kernel=in_vectors(kernel, axes, lane),
        lane=lane,
        is_across=is_across,
        is_uniform=_common_loops(kernel) is not None,
    )


def _build_for_any_length(request: Request, kernel: LoopKernel, chosen: Size) -> list[Built]:
    reduction = _reduction_of(request, kernel)
    steps = longest_loop(kernel) // (1 if reduction.is_across else reduction.lanes)
    is_split, built = is_worth_splitting(request, reduction, steps), []
    if is_split != 0:
        built += build_split(request, reduction, steps, is_split * chosen)
    if is_split != 1:
        choose = _teams_across_rows if reduction.is_across else _teams_along_rows
        teams = choose(request, reduction, steps)
        for is_best, team in teams:
            frame = Frame(request, team.threads)
            pieces = Teamwork(frame, reduction, team).emit()
            built.append(frame.built(pieces * is_best * (1 - is_split) * chosen))
    return built


def _teams_along_rows(
    request: Request, reduction: Reduction, steps: Size
) -> list[tuple[Size, Team]]:
    """Short rows share a warp, with a few steps for each thread."""
    if isinstance(steps, int) or sizes.high(steps) <= WARP * MOST_STEPS:
        members = min(power_of_two_above(-(-sizes.high(steps) // _STEPS_OF_A_MEMBER)), WARP)
        in_a_warp = Team(members=members, threads=_SMALL_BLOCK)
        return choose_by(steps, [(WARP * MOST_STEPS, in_a_warp)], _WHOLE_BLOCK)
    # A row of unknown length stays in no registers, so a larger team only helps to fill the GPU.
    are_many = exceeds(volume(reduction.kernel.rows), _WARPS * request.target.multiprocessors)
    is_short = 1 - exceeds(steps, _QUARTER_WARP.members * MOST_STEPS)
    is_long = exceeds(steps, WARP * MOST_STEPS) * (1 - are_many)
    teams = [
        (is_short, _QUARTER_WARP),
        (1 - is_short - is_long, _ONE_WARP),
        (is_long, _WHOLE_BLOCK),
    ]
    return [(chosen, team) for chosen, team in teams if chosen != 0]


def _teams_across_rows(
    request: Request, reduction: Reduction, steps: Size
) -> list[tuple[Size, Team]]:
    """With few rows, a block takes only as many as fill the smallest unit that memory delivers."""
    kernel = reduction.kernel
    itemsize = min((load.tensor.dtype.itemsize for load in kernel.reads()), default=4)
    spacing = max(_SECTOR_BYTES // (itemsize * reduction.lanes), 1)
    small, large = (
        Team(members=x // spacing, threads=x, spacing=spacing) for x in (_BLOCK, _LARGEST_BLOCK)
    )
    narrow = choose_by(steps, [(2 * small.members * MOST_STEPS, small)], large)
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
