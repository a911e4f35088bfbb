"""The NumPy reference of `Eliminate`. Both functions take `[count, order, order]` in float64."""

from __future__ import annotations

import numpy as np

from lockstep.dtypes import Array


def determinants(matrices: Array) -> Array:
    matrices, products = matrices.copy(), np.ones(len(matrices))
    for k in range(matrices.shape[-1]):
        rows, pivots = _raise_pivots(matrices, k), matrices[:, k, k, None]
        products *= np.where(rows == k, 1, -1) * pivots[:, 0]
        factors = np.where(pivots == 0, 0, matrices[:, k + 1 :, k] / pivots)
        matrices[:, k + 1 :] -= factors[..., None] * matrices[:, k, None]
    return products


def inverses(matrices: Array) -> Array:
    matrices, places = matrices.copy(), np.indices(matrices.shape[:2])[1]
    for k in range(matrices.shape[-1]):
        rows = _raise_pivots(matrices, k)[:, None]
        places = np.where(places == k, rows, np.where(places == rows, k, places))
        column = matrices[:, :, k, None].copy()
        matrices[:, :, k], matrices[:, k, k] = 0, 1
        scaled = matrices[:, k] / column[:, k]
        matrices -= column * scaled[:, None]
        matrices[:, k] = scaled
    return np.take_along_axis(matrices, places[:, None], axis=2)


def _raise_pivots(matrices: Array, k: int) -> Array:
    """Swaps row `k` with the later one whose entry in column `k` is largest, and gives that."""
    each, rows = np.arange(len(matrices)), k + np.abs(matrices[:, k:, k]).argmax(axis=1)
    matrices[each, k], matrices[each, rows] = matrices[each, rows], matrices[each, k]
    return np.asarray(rows)
