"""The ways to run a loop kernel, of which a run's sizes choose one.

Vectors lie along an axis as if a free one were long. Where it turns out short, most lanes would be
idle, so another way takes over.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.loops import (
    build_across_rows,
    build_along_rows,
    build_loops,
    built_loops,
)
from lockstep.compiler.codegen.cpu.planes import planar_window_of
from lockstep.compiler.codegen.cpu.rows import has_interleaved_rows
from lockstep.compiler.codegen.cpu.short_rows import ShortRows, longest_short_row, with_one_column
from lockstep.compiler.codegen.cpu.small_planes import ways_for_few_channels, ways_for_small_planes
from lockstep.compiler.codegen.cpu.straight_lines import ways_for_straight_lines
from lockstep.compiler.codegen.cpu.strided import emit_strided, parts_of, short_axes_of
from lockstep.compiler.codegen.cpu.vectors import FEWEST_LANES
from lockstep.compiler.codegen.cpu.ways import Way, may_be_short
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import LoopKernel, bounded, is_at_most

_FEWEST_WINDOWS, _LONGEST_SHORT_RUN = 8, 11
_SHORT_LINE, _SHORT_LINE_WITH_GAPS = 4, 7
_NARROW_PLANE, _LOW_PLANE, _SHORT_SIGNAL = 8, 5, 512
# Fewer rows fill no vector.
_FEWEST_ROWS = 16


def loop_ways(kernel: LoopKernel, lanes: int) -> Iterator[Way]:
    along = dataclasses.replace(kernel, across_rows=False)
    yield _has_few_long_windows(kernel), functools.partial(build_along_rows, kernel=along)
    yield from ways_for_small_planes(kernel, lanes)
    yield from _for_short_rows(kernel, lanes)
    yield _has_short_interleaved_rows(kernel), functools.partial(build_across_rows, kernel=kernel)
    yield _has_long_signals(kernel), functools.partial(build_across_rows, kernel=kernel)
    yield from _for_narrow_planes(kernel)
    yield from ways_for_straight_lines(kernel)
    yield from _for_short_lines(kernel)
    yield from ways_for_few_channels(kernel, lanes)
    yield 1, functools.partial(build_loops, kernel=kernel)


def _has_few_long_windows(kernel: LoopKernel) -> Size:
    """1 where too few windows for a vector lie side by side, each over a long run. Otherwise 0."""
    if not (kernel.across_rows and kernel.rows and len(kernel.folds) == 1):
        return 0
    (fold,), last = kernel.folds, kernel.rows[-1]
    tap, loads = fold.over[-1], [x for x in loads_in(fold) if last in x.indices]
    are_runs = all(sizes.stride_along(x.at[0], tap) == 1 and not x.computed for x in loads)
    if not (loads and are_runs):
        return 0
    room = sizes.minimum(_FEWEST_WINDOWS - last.extent, tap.extent - _LONGEST_SHORT_RUN)
    return sizes.clamp(room, 0, 1)


def _has_short_interleaved_rows(kernel: LoopKernel) -> Size:
    """1 where rows that alternate in memory are too short for vectors along them. Otherwise 0."""
    if not has_interleaved_rows(kernel) or not may_be_short(column := kernel.folds[0].over[-1]):
        return 0
    return is_at_most(column, _FEWEST_WINDOWS)


def _has_long_signals(kernel: LoopKernel) -> Size:
    """1 where the lines are long and share no pixel, so that staging saves nothing. Otherwise 0."""
    planar = planar_window_of(kernel)
    if planar is None or planar.across.stride > 1 or planar.down.stride < planar.down.reach(1):
        return 0
    if not planar.window.pixel.indices.issuperset(kernel.rows):
        return 0
    return 1 - is_at_most(kernel.rows[-1], _SHORT_SIGNAL)


def _for_short_rows(kernel: LoopKernel, lanes: int) -> Iterator[Way]:
    """The number of rows in a run has no say, as it must not change the order of a sum."""

    def build(frame: Frame) -> Built:
        ShortRows(frame, bounded(unified, (column,), longest)).emit()
        return built_loops(frame, kernel)

    if (found := with_one_column(kernel)) and sizes.high(kernel.rows[-1].extent) >= _FEWEST_ROWS:
        unified, column = found
        longest = longest_short_row(unified, column, lanes)
        yield is_at_most(column, longest), build


def _for_narrow_planes(kernel: LoopKernel) -> Iterator[Way]:
    """Shorter vectors and a lower band stage less in vain."""
    if planar_window_of(kernel) is None or not may_be_short(kernel.rows[-1]):
        return
    line, column = kernel.rows[-2:]
    tiny = bounded(bounded(kernel, (column,), FEWEST_LANES), (line,), _LOW_PLANE)
    is_tiny = is_at_most(column, FEWEST_LANES) * is_at_most(line, _LOW_PLANE)
    yield is_tiny, functools.partial(build_loops, kernel=tiny)
    narrow = bounded(kernel, (column,), _NARROW_PLANE)
    yield is_at_most(column, _NARROW_PLANE), functools.partial(build_loops, kernel=narrow)


def _for_short_lines(kernel: LoopKernel) -> Iterator[Way]:
    def build(frame: Frame, short: Index, along: Index) -> Built:
        emit_strided(frame, kernel, short, along)
        return built_loops(frame, kernel)

    axes = short_axes_of(kernel)
    for short, along in axes:
        if may_be_short(short):
            # Such a vector takes several masked loads.
            has_gaps = any(sizes.stride_along(x.at[0], short) not in (0, 1) for x in kernel.reads())
            longest = _SHORT_LINE_WITH_GAPS if has_gaps and len(axes) == 1 else _SHORT_LINE
            most = longest * len(parts_of(kernel, short))
            yield is_at_most(short, most), functools.partial(build, short=short, along=along)
