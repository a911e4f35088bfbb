"""Decision trees as flat tables, and the tally of the leaves that rows reach."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.families.ml.descent import Nodes, Outcome, descend
from lockstep.dtypes import Array, DType

TESTS = {
    "BRANCH_LEQ": Outcome.BELOW | Outcome.EQUAL,
    "BRANCH_LT": Outcome.BELOW,
    "BRANCH_GTE": Outcome.ABOVE | Outcome.EQUAL,
    "BRANCH_GT": Outcome.ABOVE,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": Outcome.BELOW | Outcome.ABOVE | Outcome.MISSING,
}
"""In the order in which TreeEnsemble numbers them."""


@dataclass(frozen=True)
class Forest(Nodes):
    """The last three arrays have an entry for each leaf's vote."""

    roots: Array
    voters: Array
    targets: Array
    weights: Array

    def levels(self) -> list[Array] | None:
        """The `(tree, node)` pairs at each depth, unless some path never ends."""
        levels = [np.stack([np.arange(len(self.roots)), self.roots])]
        count = len(self.is_leaf)
        while (inner := levels[-1][:, ~self.is_leaf[levels[-1][1]]]).size:
            if len(levels) > count:
                return None
            pairs = np.unique(inner[0, :, None] * count + self.children[inner[1]])
            levels.append(np.stack(np.divmod(pairs, count)))
        return levels


def forest_scores(b: Builder, x: Tensor, forest: Forest, targets: int, aggregate: str) -> Tensor:
    """`[rows, targets]`. A target that gets no vote scores 0."""
    if np.any((forest.targets < 0) | (forest.targets >= targets)):
        raise b.invalid(f"a leaf votes for a target that is not one of its {targets}")
    levels = forest.levels()
    if levels is None:
        raise b.invalid("one of its trees has a cycle")
    operation = {"MIN": "min", "MAX": "max"}.get(aggregate, "add")
    leaves, occupants = descend(b, x, forest, forest.roots)
    sole_targets = _sole_targets(forest, np.concatenate(levels, axis=1)) if targets > 1 else None
    totals = _tally(b, leaves, occupants, forest, sole_targets, targets, operation, x.dtype)

    def score(*at: Size) -> Expr:
        if operation == "add":
            return totals[at] / (max(len(forest.roots), 1) if aggregate == "AVERAGE" else 1)
        return ex.select(ex.equal(totals[at], neutral_element(operation, x.dtype)), 0, totals[at])

    return b.map(x.dtype, totals.shape, score)


def _sole_targets(forest: Forest, members: Array) -> Array | None:
    """The target of each tree, if none has several. `members` are all `(tree, node)` pairs."""
    of_node, of_tree = np.full(len(forest.is_leaf), -1), np.full(len(forest.roots), -1)
    of_node[forest.voters] = forest.targets
    trees, nodes = members[:, of_node[members[1]] >= 0]
    of_tree[trees] = of_node[nodes]
    leaves_agree = np.array_equal(of_node[forest.voters], forest.targets)
    return of_tree if leaves_agree and np.array_equal(of_tree[trees], of_node[nodes]) else None


def _tally(
    b: Builder,
    leaves: Tensor,
    occupants: Array,
    forest: Forest,
    sole_targets: Array | None,
    targets: int,
    operation: str,
    dtype: DType,
) -> Tensor:
    """Combines the votes of `leaves`, which are positions in the nodes that are `occupants`."""
    neutral, shape = neutral_element(operation, dtype), (leaves.shape[0], targets)
    columns = targets if sole_targets is None else 1
    table = np.full((len(forest.is_leaf), columns), neutral, dtype.numpy)
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[operation]
    combine.at(table, (forest.voters, forest.targets % columns), forest.weights)
    weights = b.constant(table[occupants])

    def vote(at: Shape, tree: Shape) -> Expr:
        return weights[ex.to_size(leaves[at[0], tree[0]]), at[1]]

    if sole_targets is None:
        return b.reduce(operation, dtype, shape, leaves.shape[1:], vote)
    # Boosting grows a tree for each class, so a class need visit only its own.
    serves = sole_targets == np.arange(targets)[:, None]
    counts = serves.sum(axis=1)
    own_trees = b.constant(np.argsort(~serves, kind="stable")[:, : counts.max(initial=0)])
    own_counts = b.constant(counts, DType.INT64)

    def own_vote(at: Shape, slot: Shape) -> Expr:
        tree = ex.to_size(own_trees[at[1], slot[0]])
        return ex.select(own_counts[at[1]] > slot[0], vote(at, (tree,)), neutral)

    return b.reduce(operation, dtype, shape, own_trees.shape[1:], own_vote)
