"""Which kernels gain from lanes across their planes, and up to which size of a plane."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.across_planes import (
    AcrossPlanes,
    Plane,
    accesses_along,
    plane_of,
)
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.loops import built_loops
from lockstep.compiler.codegen.cpu.sliding import window_moving_with
from lockstep.compiler.codegen.cpu.transposing import QUAD, crossing_axis
from lockstep.compiler.codegen.cpu.ways import Way, may_be_short
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, is_at_most, volume
from lockstep.dtypes import DType

_LARGEST_PLANE, _TINY_PLANE = 6400, 64
# Vectors along a line share their loads. So the more taps meet a pixel, the smaller its plane.
_LARGEST_BY_TAPS = {3: _LARGEST_PLANE, 7: 4096, 13: 2048, 25: 256}
# Such wide vectors have cheap masks, and their planes outgrow the first-level cache sooner.
_WIDE_LANES, _LARGEST_BY_TAPS_IF_WIDE = 16, {4: 512, 9: 128}
# With fewer planes, lanes are idle, which only a tiny plane repays.
_FEWEST_PLANES, _LARGEST_OF_FEW = 16, 256
_LONGEST_STEP, _MOST_PIXELS_FOR_A_READ, _MOST_STAGED = 8, 8, 8
_MOST_CHANNELS, _FEWEST_PIXELS, _VECTORS_OF_PIXELS = 32, 16, 32


def ways_for_small_planes(kernel: LoopKernel, lanes: int) -> Iterator[Way]:
    if not (axes := kernel.rows[: kernel.plane_rank]):
        return
    largest = (_largest_under_a_window if kernel.folds else _largest_of_a_map)(kernel, lanes)
    moving = accesses_along(kernel, axes[-1])
    planes = list(dict.fromkeys(plane_of(x, axes) for x in moving))
    if not (largest and _can_stage(moving, planes)):
        return
    taps = volume(kernel.folds[0].over) if kernel.folds else len(moving) - 1
    worth_staging = _MOST_PIXELS_FOR_A_READ * taps * volume(kernel.rows[len(axes) :])
    longest = functools.reduce(sizes.maximum, [*(x.length for x in planes), 1])
    limit = _LARGEST_OF_FEW + largest * _has_many_planes(kernel, axes[-1])
    limit = functools.reduce(sizes.minimum, (limit, largest, worth_staging))
    suits = sizes.clamp(limit + 1 - longest, 0, 1)
    yield suits, _builder(kernel, axes, planes, largest, vectors=1)


def _has_many_planes(kernel: LoopKernel, axis: Index) -> Size:
    """1 or 0. The size of a run's batch must not change the order of a sum."""
    if any(fold.operation != "max" for fold in kernel.folds):
        return int(sizes.content(axis.extent) >= _FEWEST_PLANES)
    return 1 - is_at_most(axis, _FEWEST_PLANES - 1)


def _largest_under_a_window(kernel: LoopKernel, lanes: int) -> int:
    """Zero, unless the window slides along the lines in memory."""
    column = kernel.rows[-1]
    if (window := window_moving_with(kernel, column)) is None:
        return 0
    stride, dilation = (
        sizes.stride_along(window.pixel.at[0], x) for x in (column, window.fold.over[-1])
    )
    if not (isinstance(stride, int) and isinstance(dilation, int)):
        return 0
    if not (0 < stride <= _LONGEST_STEP and 0 < dilation <= _LONGEST_STEP):
        return 0
    taps = sizes.high(volume(window.fold.over)) / stride ** len(window.fold.over)
    return _largest_for(taps, lanes)


def _largest_for(taps: float, lanes: int) -> int:
    by_taps = _LARGEST_BY_TAPS_IF_WIDE if lanes >= _WIDE_LANES else _LARGEST_BY_TAPS
    return next((largest for most, largest in by_taps.items() if taps <= most), _TINY_PLANE)


def _largest_of_a_map(kernel: LoopKernel, lanes: int) -> int:
    """Zero, unless it picks among the columns of its lines, as a Resize does."""
    if len(kernel.rows) < kernel.plane_rank + 2 or crossing_axis(kernel, lanes) is not None:
        return 0
    loads = accesses_along(kernel, kernel.rows[kernel.plane_rank - 1])
    strides = {sizes.stride_along(x.at[0], kernel.rows[-1]) for x in loads}
    if None in strides:
        return _LARGEST_PLANE
    return _largest_for(1, lanes) if strides - {0, 1} else 0


def ways_for_few_channels(kernel: LoopKernel, lanes: int) -> Iterator[Way]:
    """A transposition's square tiles would be mostly masked."""
    if kernel.folds or kernel.inner or not kernel.rows:
        return
    if (crossing := crossing_axis(kernel, lanes, shortest=QUAD + 1)) is None:
        return
    for channel, pixel in ((crossing, kernel.rows[-1]), (kernel.rows[-1], crossing)):
        is_ragged = isinstance(channel.extent, int) and channel.extent % lanes != 0
        if not (may_be_short(channel) or is_ragged) or sizes.high(channel.extent) < QUAD:
            continue
        axes = (*[x for x in kernel.rows if x not in (channel, pixel)], pixel)
        apart = [
            x for x in accesses_along(kernel, pixel) if sizes.stride_along(x.at[0], pixel) != 1
        ]
        if not all(_is_a_pixel(x, channel, axes) for x in apart):
            continue
        planes = list(dict.fromkeys(plane_of(x, axes) for x in apart))
        if _can_stage(apart, planes):
            suits = is_at_most(channel, _MOST_CHANNELS) * (
                1 - is_at_most(pixel, _FEWEST_PIXELS - 1)
            )
            yield suits, _builder(kernel, axes, planes, _MOST_CHANNELS, _VECTORS_OF_PIXELS)


def _is_a_pixel(access: ex.Load, channel: Index, axes: Axes) -> bool:
    """Whether it takes all the channels of each pixel, which lie side by side."""
    if access.guard is not ex.TRUE or access.computed:
        return False
    if sizes.stride_along(access.at[0], axes[-1]) != channel.extent:
        return False
    return access.at[0] - plane_of(access, axes).start == channel


def _can_stage(accesses: Sequence[ex.Load], planes: Sequence[Plane]) -> bool:
    return len(planes) <= _MOST_STAGED and all(x.dtype is DType.FLOAT32 for x in accesses)


def _builder(
    kernel: LoopKernel, axes: Axes, planes: Sequence[Plane], longest: int, vectors: int
) -> Callable[[Frame], Built]:
    def build(frame: Frame) -> Built:
        across = AcrossPlanes(frame, kernel, axes, planes, longest)
        across.emit(vectors)
        return built_loops(frame, kernel, across.nbytes)

    return build
