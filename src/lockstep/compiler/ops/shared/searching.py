"""Looks keys up in a constant table, in generated code."""

from __future__ import annotations

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import Array, DType

# Integer keys are positions in a table if that has so many entries for each, or is small anyway.
_MOST_ENTRIES_FOR_A_KEY, _SMALL_TABLE = 8, 4096


def look_up(b: Builder, x: Tensor, keys: Array, numbers: Array, absent: int) -> Tensor:
    """For each element, the number of the last key that equals it. `keys` ascend, without NaN."""
    if not len(keys):
        return b.map(DType.INT64, x.shape, lambda *_: absent)
    most = max(_MOST_ENTRIES_FOR_A_KEY * len(keys), _SMALL_TABLE)
    if x.dtype.computed.is_integer and int(keys[-1]) - int(keys[0]) < most:
        return _by_position(b, x, keys, numbers, absent)
    return _by_halving(b, x, keys, numbers, absent)


def _entry(table: Tensor, position: Expr) -> Expr:
    return table[sizes.clamp(ex.to_size(position), 0, table.shape[0] - 1)]


def _by_position(b: Builder, x: Tensor, keys: Array, numbers: Array, absent: int) -> Tensor:
    """A look-up by index, without a search.

    Categories are mostly counted off, and so are the handles of a model's strings.
    """
    lowest, highest = int(keys[0]), int(keys[-1])
    is_last = np.append(keys[1:] != keys[:-1], True)
    entries = np.full(highest - lowest + 1, absent, np.int64)
    entries[[key - lowest for key in keys[is_last].tolist()]] = numbers[is_last]
    table, wide = b.constant(entries), DType.UINT64 if x.dtype is DType.UINT64 else DType.INT64

    def number(key: Expr) -> Expr:
        inside = ex.apply("min", ex.apply("max", key, lowest), highest)
        found = _entry(table, ex.cast(inside - lowest, DType.INT64))
        return ex.select(ex.equal(inside, key), found, absent)

    return b.map(DType.INT64, x.shape, lambda *at: number(ex.cast(x[at], wide)))


def _by_halving(b: Builder, x: Tensor, keys: Array, numbers: Array, absent: int) -> Tensor:
    """A binary search without branches."""
    ordered, table = b.constant(keys, x.dtype.computed), b.constant(numbers, DType.INT64)

    def number(key: Expr) -> Expr:
        remaining = len(keys)
        position: Expr = ex.const(0, DType.INT64)
        while remaining > 1:
            middle = position + remaining // 2
            position = ex.select(_entry(ordered, middle) <= key, middle, position)
            remaining -= remaining // 2
        return ex.select(ex.equal(_entry(ordered, position), key), _entry(table, position), absent)

    return b.map(DType.INT64, x.shape, lambda *at: number(x[at]))
