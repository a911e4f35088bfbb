"""Decision nodes in one form, `key > bound`, and the walk down them.

A key is a feature as an unsigned integer of the same order, in which a missing value is the lowest
or the highest. A node's two children lie side by side. So a step takes three loads, a comparison
and an addition, whatever tests the forest has.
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

# The fields of a node's record. `DOWN` and `UP` hold the numbers of the next records.
_COLUMN, _BOUND, _DOWN, _UP = range(4)
_LARGEST_NARROW_ENTRY = DType.UINT32.limits[1]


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


def descend(b: Builder, x: Tensor, nodes: Nodes, roots: Array) -> tuple[Tensor, Array]:
    """The place that each row reaches in each tree, and the node at each place that is a leaf.

    No path may have a cycle.
    """
    used, shape = nodes.features[~nodes.is_leaf], (x.shape[0], len(roots))
    if used.min(initial=0) < 0:
        raise b.invalid("one of its nodes tests a negative feature")
    highest = int(used.max(initial=-1))
    problem = f"its trees test feature {highest}, but its input has only {{}} features"
    b.require(ex.less(highest, x.shape[1]), problem, x.shape[1])
    if not len(used):
        return b.map(DType.INT32, shape, lambda _, tree: ex.scalar(tree, DType.INT32)), roots
    whole, unsigned = (integer_type(x.dtype.bits, signed=sign) for sign in (True, False))
    records = _records(nodes, x.dtype, whole)
    columns, records[:, _COLUMN] = np.unique(records[:, _COLUMN], return_inverse=True)
    column_bits = len(columns).bit_length()
    entries, occupants = _in_pairs(records, nodes.is_leaf, roots, whole, column_bits)
    is_narrow = entries.max() <= _LARGEST_NARROW_ENTRY
    table = b.constant(entries, DType.UINT32 if is_narrow and whole.bits <= 32 else DType.UINT64)
    keys = _keys(b, x, columns, whole, unsigned)
    (row, tree), place = sizes.loop_indices(shape), Index("place", len(entries))
    bound, link = ex.cast(table[place, 0], unsigned), table[place, 1]
    column = ex.to_size(ex.cast(link & (1 << column_bits) - 1, DType.INT64))
    step = ex.cast(link >> column_bits, DType.INT32) + ex.cast(
        keys[row, column] > bound, DType.INT32
    )
    walk = prim.Walk(b.tensor(DType.INT32, shape), ex.scalar(tree, DType.INT32), place, step)
    return b.compute(walk), np.minimum(occupants, len(nodes.is_leaf) - 1)


def _in_pairs(
    records: Array, is_leaf: Array, roots: Array, whole: DType, column_bits: int
) -> tuple[Array, Array]:
    """The entry and the record at each place: the roots, and then the children of each branch.

    An entry is a bound and a link, which has the place of the first child above the column. A leaf
    links to itself, and no key is above its bound.
    """
    branches = np.append(~is_leaf, np.ones(len(records) - len(is_leaf), bool))
    occupants = np.concatenate([roots, records[branches, _DOWN:].ravel()])
    first_children, goes_on = len(roots) + 2 * (branches.cumsum() - 1), branches[occupants]
    targets = np.where(goes_on, first_children[occupants], np.arange(len(occupants)))
    bounds = np.where(goes_on, records[occupants, _BOUND], whole.limits[1])
    # The difference from the lowest key may wrap around, and is right as an unsigned number.
    entries = [bounds - whole.limits[0], targets << column_bits | records[occupants, _COLUMN]]
    return np.stack(entries, axis=1).view(np.uint64), occupants


def _keys(b: Builder, x: Tensor, columns: Array, whole: DType, unsigned: DType) -> Tensor:
    """A column's number is twice its feature, plus one if a missing value is the highest."""
    features = b.constant(columns // 2, DType.INT64)
    missing = b.constant(np.array(whole.limits)[columns % 2], whole)

    def key(row: Size, column: Size) -> Expr:
        value = x[row, ex.to_size(features[column])]
        magnitude = ex.bitcast(abs(value), whole)
        is_negative = ex.bitcast(value, whole) < 0
        present = ex.select(is_negative, -magnitude, magnitude)
        signed = ex.select(ex.is_nan(value), missing[column], present)
        return ex.bitcast(signed ^ whole.limits[0], unsigned)

    return b.map(unsigned, (x.shape[0], len(columns)), key)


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

    return np.concatenate([records, seconds, present])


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
