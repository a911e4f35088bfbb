"""Generic kernels for maps, reductions and their mixtures."""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import choose_by, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import thread_for_each
from lockstep.compiler.codegen.cuda.teams import build_teams, longest_loop
from lockstep.compiler.codegen.cuda.transposes import Transposition, build_tiles, find_transposition
from lockstep.compiler.codegen.cuda.unrolling import Unrolled, is_worth_unrolling
from lockstep.compiler.codegen.cuda.vectors import (
    in_vectors,
    lanes_for,
    over_lanes,
    store_result,
    with_whole_vectors,
)
from lockstep.compiler.codegen.cuda.windows import PIXELS, Strips, is_window
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.folds import (
    fold_in_each_lane,
    limits_from_data,
    loop_nest,
)
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import (
    ContractionKernel,
    CopiesKernel,
    LoopKernel,
    volume,
)

# Loops up to so long are left to one thread: across rows, and along them.
_SHORT_ACROSS, _SHORT_ALONG = 32, 8
# Most threads leave a ragged window well before its bound.
_SHORT_RAGGED = 100
_MOST_UNROLLED_TAPS = 25
# Small blocks spread a small tensor over more multiprocessors.
_FOLDING_THREADS = 128
# The threads for each multiprocessor from which sharing loads counts for more than their number.
_ENOUGH_THREADS = 512


def build_loops(request: Request, kernel: LoopKernel) -> list[Built]:
    if is_window(kernel):
        return _build_window(request, kernel)
    if transposition := find_transposition(kernel):
        return _build_transposition(request, transposition)
    short = _SHORT_ACROSS if kernel.across_rows and kernel.rows else _SHORT_ALONG
    shared = longest_loop(kernel) * (1 - _has_windows_for_all_threads(request, kernel))
    built = []
    for chosen, is_short in choose_by(shared, [(short, True)], False):
        chosen = sizes.if_nonempty(chosen, volume(kernel.inner))
        if is_short:
            built += _build_in_vectors_if_whole(request, kernel, chosen)
        else:
            built += build_teams(request, kernel, chosen)
    return built


def _has_windows_for_all_threads(request: Request, kernel: LoopKernel) -> Size:
    """1 or 0. A team would divide at each step, and could not stop where a ragged window ends."""
    has_window = any(len(fold.over) > 1 or limits_from_data(fold) for fold in kernel.folds)
    if kernel.inner or not kernel.across_rows or not has_window:
        return 0
    threads = volume(_with_rows_in_vectors(request, kernel)[0].rows)
    are_enough = exceeds(threads, _ENOUGH_THREADS * request.target.multiprocessors)
    if not any(map(limits_from_data, kernel.folds)):
        return are_enough
    return sizes.maximum(are_enough, 1 - exceeds(longest_loop(kernel), _SHORT_RAGGED))


def build_plain_sums(request: Request, kernel: ContractionKernel, chosen: Size) -> Built:
    """A contraction with a thread for each result. It is slow unless the sum is very short."""
    frame = Frame(request)
    frame.scope.fold = functools.partial(fold_in_each_lane, most_unrolled=0)
    sums = ex.fold(
        "add", (*kernel.taps, kernel.depth), legalize(kernel.padded_left * kernel.right.element)
    )

    def emit(result: Renderer) -> None:
        result = result.given(result.value(sums), sums.dtype)
        result.store(kernel.target, result.value(kernel.value))

    return frame.built(thread_for_each(frame, kernel.axes, emit) * chosen, is_rare=True)


def build_copies(request: Request, kernel: CopiesKernel) -> Built:
    frame, axes = Frame(request), kernel.rows[-1:]
    lane = Index("lane", min(lanes_for(request, copy, axes) for copy in kernel.copies))
    copies = [in_vectors(copy, axes, lane) for copy in kernel.copies]

    def emit(row: Renderer) -> None:
        row = over_lanes(row, lane)
        for copy, value in zip(copies, [row.value(x.value) for x in copies], strict=True):
            row.store(copy.target, value)

    return frame.built(thread_for_each(frame, copies[0].rows, emit))


def _with_rows_in_vectors(request: Request, kernel: LoopKernel) -> tuple[LoopKernel, Index]:
    axes = kernel.rows[-1:]
    lane = Index("lane", lanes_for(request, kernel, axes) if kernel.across_rows else 1)
    return in_vectors(kernel, axes, lane), lane


def _build_in_vectors_if_whole(request: Request, kernel: LoopKernel, chosen: Size) -> list[Built]:
    """A cheap map spends most of its instructions on indices, which a vector shares."""
    if not is_worth_unrolling(kernel):
        return [_build_for_single_threads(request, kernel, chosen)]
    is_whole, aligned = with_whole_vectors(request, kernel, kernel.rows[-1])
    ways = [(is_whole, aligned), (1 - is_whole, kernel)]
    return [_build_for_single_threads(request, x, chosen * fits) for fits, x in ways if fits != 0]


def _build_for_single_threads(request: Request, kernel: LoopKernel, chosen: Size) -> Built:
    frame = Frame(request, _FOLDING_THREADS) if kernel.folds else Frame(request)
    kernel, lane = _with_rows_in_vectors(request, kernel)
    if lane.extent == 1 and is_worth_unrolling(kernel):
        unrolled = Unrolled(kernel)
        return frame.built(thread_for_each(frame, unrolled.axes, unrolled.emit) * chosen)

    def emit(row: Renderer) -> None:
        row = over_lanes(row, lane)
        row.hoist(kernel.value)
        with loop_nest(row, kernel.inner) as element:
            store_result(element, kernel, element.value(kernel.value))

    frame.scope.fold = functools.partial(fold_in_each_lane, most_unrolled=_MOST_UNROLLED_TAPS)
    return frame.built(thread_for_each(frame, kernel.rows, emit) * chosen)


def _build_transposition(request: Request, transposition: Transposition) -> list[Built]:
    is_tiled, built = transposition.is_worth_tiles, []
    if is_tiled != 1:
        built.append(_build_for_single_threads(request, transposition.kernel, 1 - is_tiled))
    if is_tiled != 0:
        built.append(build_tiles(request, transposition, is_tiled))
    return built


def _build_window(request: Request, kernel: LoopKernel) -> list[Built]:
    strips = Strips(*_with_rows_in_vectors(request, kernel))
    enough = _ENOUGH_THREADS * request.target.multiprocessors
    is_large = exceeds(volume(strips.axes), enough) * exceeds(strips.width, PIXELS - 1)
    built = []
    if is_large != 1:
        built.append(_build_for_single_threads(request, kernel, 1 - is_large))
    if is_large != 0:
        frame = Frame(request, _FOLDING_THREADS)
        built.append(frame.built(thread_for_each(frame, strips.axes, strips.emit) * is_large))
    return built
