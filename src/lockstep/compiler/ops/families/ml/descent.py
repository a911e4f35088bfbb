"""Decision nodes in one form, `key > bound`, and the walk down them.

A key is a feature as an integer of the same order, in which a missing value is the lowest or the
highest. So a step takes four loads and one comparison, whatever tests the forest has.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import Array, DType, integer_type

# The fields of a node's record. `DOWN` and `UP` hold the places of the next records.
_COLUMN, _BOUND, _DOWN, _UP = range(4)
_RECORD = 4


class Outcome(enum.IntFlag):
    """How a feature compares with a threshold. A test is the set of outcomes that pass it."""

    BELOW = 1
    EQUAL = 2
    ABOVE = 4
    MISSING = 8


@dataclass(frozen=True)
class Nodes:
    """`children[node]` are the next nodes if the test fails and if it passes.

    Both of a leaf's are the leaf itself, so a row that arrives early waits there.
    """

    is_leaf: Array
    features: Array
    thresholds: Array
    tests: Array
    children: Array


def descend(b: Builder, x: Tensor, nodes: Nodes, roots: Array) -> Tensor:
    """The leaf that each row reaches in each tree. No path may have a cycle."""
    used, shape = nodes.features[~nodes.is_leaf], (x.shape[0], len(roots))
    if used.min(initial=0) < 0:
        raise b.invalid("one of its nodes tests a negative feature")
    highest = int(used.max(initial=-1))
    problem = f"its trees test feature {highest}, but its input has only {{}} features"
    b.require(ex.less(highest, x.shape[1]), problem, x.shape[1])
    whole = integer_type(x.dtype.bits, signed=True)
    starts = b.constant(roots * _RECORD, whole)
    if len(used):
        records = _records(nodes, x.dtype, whole)
        columns, records[:, _COLUMN] = np.unique(records[:, _COLUMN], return_inverse=True)
        keys, table = _keys(b, x, columns, whole), b.constant(records.ravel(), whole)
        (row, tree), place = sizes.loop_indices(shape), Index("place", records.size - _UP)
        is_above = keys[row, ex.to_size(table[place + _COLUMN])] > table[place + _BOUND]
        step = table[place + _DOWN + ex.to_size(is_above)]
        ends = b.compute(prim.Walk(b.tensor(whole, shape), starts[tree], place, step))
    else:
        ends = b.map(whole, shape, lambda _, tree: starts[tree])
    return b.map(whole, shape, lambda *at: ends[at] >> (_RECORD.bit_length() - 1))


def _keys(b: Builder, x: Tensor, columns: Array, whole: DType) -> Tensor:
    """A column's number is twice its feature, plus one if a missing value is the highest."""
    features = b.constant(columns // 2, DType.INT64)
    missing = b.constant(np.array(whole.limits)[columns % 2], whole)

    def key(row: Size, column: Size) -> Expr:
        value = x[row, ex.to_size(features[column])]
        magnitude = ex.bitcast(abs(value), whole)
        is_negative = ex.bitcast(value, whole) < 0
        return ex.select(
            ex.is_nan(value), missing[column], ex.select(is_negative, -magnitude, magnitude)
        )

    return b.map(whole, (x.shape[0], len(columns)), key)


def _records(nodes: Nodes, dtype: DType, whole: DType) -> Array:
    """A test with more than two ways goes on in records after those of the nodes."""
    below, equal, above, missing = _ways(nodes)
    with np.errstate(over="ignore"):
        rounded = nodes.thresholds.astype(dtype.numpy)
    key = abs(rounded).view(whole.numpy).astype(np.int64) * np.where(rounded < 0, -1, 1)
    last_below, last_equal = key - (rounded >= nodes.thresholds), key - (rounded > nodes.thresholds)
    features = np.where(nodes.is_leaf, nodes.features[~nodes.is_leaf][0], nodes.features)
    bounds = np.where(equal == below, last_equal, last_below)
    records = np.stack([2 * features, bounds, below, above], axis=1).astype(np.int64)

    splits = np.flatnonzero((equal != below) & (equal != above))
    seconds = np.stack([2 * features, last_equal, equal, above], axis=1)[splits]
    records[splits, _UP] = len(records) + np.arange(len(splits))

    goes_down, goes_up = (missing == records[:, way] for way in (_DOWN, _UP))
    records[:, _COLUMN] += goes_up & ~goes_down
    apart = np.flatnonzero(~goes_up & ~goes_down)
    present = records[apart]
    records[apart, _BOUND], records[apart, _DOWN] = whole.limits[0], missing[apart]
    records[apart, _UP] = len(records) + len(splits) + np.arange(len(apart))

    records = np.concatenate([records, seconds, present])
    records[:, _DOWN:] *= _RECORD
    return records


def _ways(nodes: Nodes) -> list[Array]:
    """The next node after each outcome. A threshold of NaN is only ever unequal."""
    ordered = Outcome.BELOW | Outcome.EQUAL | Outcome.ABOVE
    unequal = int(Outcome.BELOW | Outcome.ABOVE)
    with_nan = nodes.tests & int(Outcome.MISSING) | (nodes.tests & unequal == unequal) * int(
        ordered
    )
    tests, numbers = (
        np.where(np.isnan(nodes.thresholds), with_nan, nodes.tests),
        np.arange(len(with_nan)),
    )
    return [nodes.children[numbers, np.sign(tests & int(outcome))] for outcome in Outcome]
