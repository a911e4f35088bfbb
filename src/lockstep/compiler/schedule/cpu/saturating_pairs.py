"""Exact sums from vpmaddubsw, which adds two products of bytes in 16 bits with saturation.

Which pairs of weights can saturate is known at compile time, and trained weights have few. The
second weight of such a pair leaves its panel for a list behind it, which takes a few more steps.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from lockstep.compiler.schedule.formats import INT8, Contents, Format
from lockstep.dtypes import Array

# Beside activations of up to 255.
LARGEST_PAIR = (2**15 - 1) // 255
# With more steps in the lists than this share, products of words take less time.
_MOST_LISTED_STEPS = 0.5
_PAIRS_IN_A_LANE = 2
# Panels start at whole cache lines.
_LINE = 64


def with_few_large_pairs(lanes: int) -> Format:
    """int8 weights, for vectors of so many lanes."""

    def holds(x: Contents) -> bool:
        if not INT8.holds(x) or x.values is None:
            return INT8.holds(x)
        return bool(_can_saturate(x.values).mean() * lanes * _PAIRS_IN_A_LANE <= _MOST_LISTED_STEPS)

    return dataclasses.replace(INT8, name=f"int8, few large pairs in {lanes} lanes", holds=holds)


def _can_saturate(weights: Array) -> Array:
    """For each pair along the last axis."""
    return np.asarray(np.abs(weights[..., ::2] + weights[..., 1::2]) > LARGEST_PAIR)


def with_lists(panels: Array, lanes: int) -> Array:
    """The bytes of each of the `[panels, taps, steps, columns, 4]`, followed by its lists.

    Each vector of columns has a list: its length, and then entries of a tap's number, a step's
    number and a vector of weights. The numbers are int32.
    """
    is_listed = np.zeros(panels.shape, np.bool_)
    is_listed[..., 1::2] = _can_saturate(panels)
    weights = np.ascontiguousarray(panels, np.int8)
    excess = weights * is_listed
    lists = [_lists(x.view(np.int32)[..., 0], lanes).view(np.int8) for x in excess]
    size, room = weights[0].size, -(-max(map(len, lists)) // _LINE) * _LINE
    packed = np.zeros((len(panels), size + room), np.int8)
    packed[:, :size] = (weights - excess).reshape(len(panels), size)
    for panel, listed in zip(packed, lists, strict=True):
        panel[size : size + len(listed)] = listed
    return packed


def _lists(excess: Array, lanes: int) -> Array:
    words = []
    for first in range(0, excess.shape[-1], lanes):
        vectors = excess[..., first : first + lanes]
        taps, steps = np.nonzero(vectors.any(axis=-1))
        words += [np.array([len(taps)]), np.column_stack([taps, steps, vectors[taps, steps]])]
    return np.concatenate([x.ravel() for x in words]).astype(np.int32)
