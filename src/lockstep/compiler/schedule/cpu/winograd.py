"""Winograd's minimal filtering, which does a convolution in two to four times fewer products.

Along one axis, a tile of outputs is `A (G g * B d)`, with a filter `g` and a patch `d`. Each
output errs in proportion to the whole patch and the whole filter. So the method takes only dense
filters, and its kernel leaves a tile to the direct method unless its windows are alike in size.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.dtypes import Array, DType
from lockstep.program.target import CpuTarget, Target

# Points come in pairs of opposite signs, beside infinity and perhaps zero. Two pairs have half the
# error of the usual 1 and 2.
_PAIRS = {1: (1,), 2: (0.625, 1.5), 3: (0.5, 1, 2)}
# Eight points err twice as much as six. The errors of two axes multiply, and all grow with the root
# of the channels, so only a short sum on a single axis can afford eight.
_POINTS, _MOST_POINTS, _MOST_CHANNELS_FOR_MOST_POINTS = 6, 8, 128
_LONGEST_WINDOW = {1: 16, 2: 5}
_LONGEST_TILE = {1: 6, 2: 4}
_FEWEST_CHANNELS = 16
# Larger filters come late in a network, where images are small and weights stream from memory.
_MOST_FILTERS_FOR_LARGE_TILES = 256 * 256
# With fewer tiles than this on a single axis, reading the larger filters takes more than it saves.
_FEWEST_TILES = 4
# In a dense filter, each tap has this share of weights that are not far below the filter's mean.
_DENSE_SHARE, _FAR_BELOW = 0.75, 2.0**-7
# Weights that are whole multiples of a power of two, in up to so many bits, count as integers do.
_INTEGER_BITS = 8
_LEAST_IMPORTANCE = 2.0**-60


@dataclass(frozen=True)
class Transforms:
    patch: Array
    filter: Array
    result: Array


@dataclass(frozen=True)
class Tiling:
    """The outputs of a tile lie `dilation` apart. A long window is cut into several `runs`."""

    tile: int
    window: int
    dilation: int = 1
    runs: int = 1

    @property
    def side(self) -> int:
        """Of a patch."""
        return self.tile + self.window - 1

    @property
    def points(self) -> int:
        return self.runs * (self.tile - 1) + self.window

    def tiles_in(self, extent: Size) -> Size:
        return sizes.ceil_divide(extent, self.tile * self.dilation) * self.dilation

    def reach(self, extent: Size) -> Size:
        """How much of the padded image the patches cover."""
        return self.tiles_in(extent) * self.tile + (self.window - 1) * self.dilation

    @functools.cached_property
    def transforms(self) -> Transforms:
        patches, filters, results = [], [], []
        for taps in np.array_split(range(self.window), self.runs):
            run = _interpolation(self.tile, len(taps))
            margins = (0, 0), (taps[0], self.window - 1 - taps[-1])
            patches.append(np.pad(run.patch, margins))
            filters.append(np.pad(run.filter, margins))
            results.append(run.result)
        return Transforms(np.vstack(patches), np.vstack(filters), np.hstack(results))


@dataclass(frozen=True)
class Method:
    """A tiling for each axis whose window is longer than one."""

    tilings: tuple[Tiling, ...]

    @property
    def points(self) -> int:
        return math.prod(tiling.points for tiling in self.tilings)

    def suits(self, extents: Shape) -> Size:
        """1 if outputs of these extents fill enough of the tiles, and otherwise 0."""
        if len(self.tilings) > 1 and all(tiling.dilation == 1 for tiling in self.tilings):
            return 1
        tiles = _FEWEST_TILES if len(self.tilings) == 1 else 1
        return sizes.product(
            sizes.clamp(extent + 1 - tiles * tiling.tile * tiling.dilation, 0, 1)
            for tiling, extent in zip(self.tilings, extents, strict=True)
        )

    def transformed(self, weights: Array) -> Array:
        """As `[filter][point][channel]`."""
        matrix = functools.reduce(np.kron, [tiling.transforms.filter for tiling in self.tilings])
        taps = weights.astype(np.float32, copy=False).reshape(*weights.shape[:2], -1)
        with np.errstate(all="ignore"):
            return np.asarray(matrix.astype(np.float32) @ taps.transpose(0, 2, 1))


@functools.cache
def _interpolation(tile: int, window: int) -> Transforms:
    """B, G and A, by Lagrange's formula."""
    pairs, has_zero = divmod(tile + window - 2, 2)
    points = np.array([0.0] * has_zero + [sign * x for x in _PAIRS[pairs] for sign in (1, -1)])
    others = [np.delete(points, i) for i in range(len(points))]
    bases = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    patch = np.vstack([*bases, polynomial.polyfromroots(points)])
    return Transforms(patch, evaluation(window) / np.c_[[*scales, 1]], evaluation(tile).T)


def sliding_axes(step: prim.Conv) -> list[int]:
    """Among the spatial ones."""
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
