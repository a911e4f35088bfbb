"""The meaning of the `Suppress` primitive in plain NumPy."""

from __future__ import annotations

import numpy as np

from lockstep.dtypes import Array


def suppress(keys: Array, boxes: Array, overlap: Array, limit: int) -> Array:
    """Greedy suppression: the best box that is left removes those that it overlaps."""
    kept = np.full((*keys.shape[:2], limit), -1, np.int64)
    for image, label in np.ndindex(keys.shape[:2]):
        own = keys[image, label]
        candidates = np.flatnonzero(own < np.iinfo(own.dtype).max)
        left = candidates[np.argsort(own[candidates], kind="stable")]
        for rank in range(limit):
            if not len(left):
                break
            kept[image, label, rank], left = left[0], left[1:]
            best = boxes[image, kept[image, label, rank]]
            left = left[~_overlapping(best, boxes[image, left], overlap)]
    return kept


def _overlapping(one: Array, others: Array, overlap: Array) -> Array:
    sides = np.minimum(one[2:4], others[:, 2:4]) - np.maximum(one[:2], others[:, :2])
    shared = sides.prod(-1)
    union = _area(one) + _area(others) - shared
    exceeds: Array = (sides > 0).all(-1) & (shared / union > overlap)
    return exceeds


def _area(boxes: Array) -> Array:
    return boxes[..., 4] if boxes.shape[-1] > 4 else (boxes[..., 2:] - boxes[..., :2]).prod(-1)
