"""Winograd's minimal filtering, which does a convolution in two to four times fewer products.

Along one axis, a tile of outputs is `A (G g * B d)`, with a filter `g` and a patch `d`.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.dtypes import Array

# Points come in pairs of opposite signs, beside infinity and perhaps zero. Two pairs have half the
# error of the usual 1 and 2.
_PAIRS = {1: (1,), 2: (0.625, 1.5), 3: (0.5, 1, 2)}
# With fewer tiles than this on a single axis, reading the larger filters takes more than it saves.
_FEWEST_TILES = 4


@dataclass(frozen=True)
class Transforms:
    patch: Array
    filter: Array
    result: Array


@dataclass(frozen=True)
class Tiling:
    """Winograd's tiles along one axis.

    The outputs of a tile lie `dilation` apart. A long window is cut into several `runs`.
    """

    tile: int
    window: int
    dilation: int = 1
    runs: int = 1

    @property
    def side(self) -> int:
        """The length of a patch."""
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
        """The transformed weights, as `[filter][point][channel]`."""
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
