"""Chooses the convolutions that use Winograd's method, and their tiles.

Each output errs in proportion to the whole patch and the whole filter. So the method takes only
dense filters, and its kernel leaves a tile to the direct method unless its windows are alike.
"""

from __future__ import annotations

import math

import numpy as np

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.minimal_filtering import Method, Tiling
from lockstep.dtypes import Array, DType
from lockstep.program.target import CpuTarget, Target

# Eight points err twice as much as six. The errors of two axes multiply, and all grow with the root
# of the channels, so only a short sum on a single axis can afford eight.
_POINTS, _MOST_POINTS, _MOST_CHANNELS_FOR_MOST_POINTS = 6, 8, 128
_LONGEST_WINDOW = {1: 16, 2: 5}
_LONGEST_TILE = {1: 6, 2: 4}
_FEWEST_CHANNELS = 16
# Larger filters come late in a network, where images are small and weights stream from memory.
_MOST_FILTERS_FOR_LARGE_TILES = 256 * 256
# In a dense filter, each tap has this share of weights that are not far below the filter's mean.
_DENSE_SHARE, _FAR_BELOW = 0.75, 2.0**-7
# Weights that are whole multiples of a power of two, in up to so many bits, count as integers do.
_INTEGER_BITS = 8
_LEAST_IMPORTANCE = 2.0**-60


def sliding_axes(step: prim.Conv) -> list[int]:
    """The spatial axes on which the window is longer than 1."""
    return [axis for axis, window in enumerate(step.weights.shape[2:]) if window != 1]


def method_for(step: prim.Conv, target: Target) -> Method | None:
    weights, axes = step.weights.data, sliding_axes(step)
    if not isinstance(target, CpuTarget) or weights is None or len(axes) not in _LONGEST_WINDOW:
        return None
    filters, channels, *window = weights.shape
    extents = tuple(step.output.shape[2 + axis] for axis in axes)
    is_plain = step.groups == 1 and all(step.strides[axis] == 1 for axis in axes)
    is_wide = (
        channels % lanes_of(target, DType.FLOAT32) == 0
        and min(filters, channels) >= _FEWEST_CHANNELS
    )
    fits = max(window) <= _LONGEST_WINDOW[len(axes)] and 1 not in extents
    is_single = step.output.dtype is DType.FLOAT32
    if not (is_plain and is_wide and fits and is_single) or 0 in (*step.image.shape, *window):
        return None
    is_heavy = len(axes) > 1 and filters * channels > _MOST_FILTERS_FOR_LARGE_TILES
    longest = 2 if is_heavy else _LONGEST_TILE[len(axes)]
    is_short = len(axes) == 1 and channels <= _MOST_CHANNELS_FOR_MOST_POINTS
    limits = len(axes), longest, _MOST_POINTS if is_short else _POINTS
    method = Method(tuple(_tiling(window[x], step.dilations[x], *limits) for x in axes))
    return None if method.suits(extents) == 0 else method


def channel_importance(step: prim.Conv) -> Array | None:
    """Each channel's typical weight beside the largest, or None if the weights do not suit.

    They do not if a filter ignores part of its window, as a masked or a pruned one does, or if its
    sums of integers are exact in the direct method.
    """
    weights = step.weights.data
    assert weights is not None
    magnitudes = np.abs(weights, dtype=np.float32).reshape(*weights.shape[:2], -1)
    peaks = magnitudes.max(axis=(1, 2))
    if not (np.isfinite(peaks).all() and peaks.any()):
        return None
    if not peaks.all():
        magnitudes, peaks = magnitudes[peaks > 0], peaks[peaks > 0]
    if _has_integer_filter(magnitudes.reshape(len(peaks), -1), peaks):
        return None
    magnitudes /= peaks[:, None, None]
    magnitudes /= magnitudes.mean(axis=(1, 2), keepdims=True)
    typical = magnitudes.mean(axis=0).mean(axis=1)
    is_used = magnitudes >= _FAR_BELOW * typical[:, None]
    if np.count_nonzero(is_used, axis=1).min() < _DENSE_SHARE * len(typical):
        return None
    return np.asarray(np.maximum(typical / typical.max(), _LEAST_IMPORTANCE), np.float32)


def _has_integer_filter(filters: Array, peaks: Array) -> bool:
    """A few weights clear most filters."""
    shifts = np.maximum(_INTEGER_BITS - np.frexp(peaks)[1], 0)[:, None]

    def are_whole(values: Array, shifts: Array) -> Array:
        scaled = np.ldexp(values, shifts)
        return np.asarray((scaled == np.rint(scaled)).all(axis=1))

    suspects = are_whole(filters[:, :_FEWEST_CHANNELS], shifts)
    return bool(are_whole(filters[suspects], shifts[suspects]).any())


def _tiling(window: int, dilation: int, axes: int, longest_tile: int, most_points: int) -> Tiling:
    """The one with the fewest products for an output. On two axes, runs take too much memory."""
    choices = [
        Tiling(tile, window, dilation, runs)
        for runs in range(1, window // 2 + 1 if axes == 1 else 2)
        for tile in range(2, longest_tile + 1)
        if tile + math.ceil(window / runs) - 1 <= most_points
    ]
    return min(choices, key=lambda tiling: tiling.points / tiling.tile)
