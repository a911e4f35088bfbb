"""Chooses distinct slices, which takes steps that depend on the data."""

from __future__ import annotations

import math

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function


@host_function
def unique_slices(x: Array, *, axis: int, by_value: bool) -> tuple[Array, Array]:
    """A table of each distinct slice's first index and count, and each slice's column in it."""
    slices = x
    if x.ndim > 1:
        # Big-endian ranks make a slice one string of bytes, which sorts as its elements do.
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        width = math.prod(x.shape[:axis] + x.shape[axis + 1 :])
        table = np.zeros((x.shape[axis], max(width, 1)), ">u8")
        table[:, :width] = np.moveaxis(ranks, axis, 0).reshape(len(table), width)
        slices = table.view(f"V{table.shape[1] * table.itemsize}")
    _, firsts, inverse, counts = np.unique(slices, True, True, True)
    order = np.arange(len(firsts)) if by_value else np.argsort(firsts)
    return np.stack([firsts, counts])[:, order], np.argsort(order)[inverse.ravel()]
