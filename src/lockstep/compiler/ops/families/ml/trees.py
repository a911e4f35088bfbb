"""Tree ensembles: reads the attributes of the three operators into a `Forest`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ml import DOMAIN
from lockstep.compiler.ops.families.ml.descent import Outcome
from lockstep.compiler.ops.families.ml.forest import TESTS, Forest, forest_scores
from lockstep.compiler.ops.families.ml.scores import (
    TRANSFORMS,
    best_label,
    both_classes,
    either_list,
    feature_rows,
    transformed,
)
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.dtypes import Array

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MEMBER_MODE = len(TESTS)

_Branch = tuple[int, float, int, int, int]
"""A feature, a threshold, a test, and the next nodes if it fails and if it passes."""


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """A list of floats, which may also be given as a tensor of doubles."""
    values = attributes.get(f"{name}_as_tensor", attributes.get(name, ()))
    return np.asarray(values, np.float64).ravel()


def _columns(b: Builder, attributes: Mapping[str, Any], prefix: str, *names: str) -> list[Array]:
    """Attributes that together make a table."""
    columns = []
    for name in (f"{prefix}_{name}" for name in names):
        if name.endswith(("values", "weights", "splits")):
            columns.append(_numbers(attributes, name))
        else:
            columns.append(np.asarray(attributes.get(name, np.zeros(0, np.int64))).ravel())
    if len(set(lengths := list(map(len, columns)))) > 1:
        raise b.invalid(
            f"its attributes {prefix}_{{{', '.join(names)}}} have the lengths {lengths}"
        )
    return columns


def _missing_outcomes(b: Builder, attributes: Mapping[str, Any], count: int) -> Array:
    passes = np.asarray(attributes.get("nodes_missing_value_tracks_true") or [0] * count, bool)
    b.require_equal(len(passes), count, "the numbers of missing-value flags and of nodes")
    return np.where(passes, int(Outcome.MISSING), 0)


def _forest_by_ids(b: Builder, attributes: Mapping[str, Any], prefix: str) -> Forest:
    """The older encoding, in which nodes and votes refer to a tree's id and a node's id."""
    names = "treeids", "nodeids", "modes", "featureids", "values", "falsenodeids", "truenodeids"
    trees, ids, modes, features, thresholds, *branches = _columns(b, attributes, "nodes", *names)
    *voters, targets, weights = _columns(
        b, attributes, prefix, "treeids", "nodeids", "ids", "weights"
    )
    positions = {key: i for i, key in enumerate(zip(trees.tolist(), ids.tolist(), strict=True))}

    def find(tree_ids: Array, node_ids: Array) -> Array:
        keys = zip(tree_ids.tolist(), node_ids.tolist(), strict=True)
        try:
            return np.array([positions[key] for key in keys], np.int64)
        except KeyError as error:
            raise b.invalid("tree {} has no node {}".format(*error.args[0])) from None

    for mode in set(modes.tolist()):
        require_choice(b, "a node's mode", mode, [*TESTS, "LEAF"])
    is_leaf = np.array([mode == "LEAF" for mode in modes.tolist()], bool)
    tests = np.array([TESTS.get(mode, 0) for mode in modes.tolist()], np.int64)
    tests |= _missing_outcomes(b, attributes, len(tests))
    children = np.stack([find(trees, np.where(is_leaf, ids, other)) for other in branches], axis=1)
    roots = np.sort(np.unique(trees, return_index=True)[1])
    return Forest(
        is_leaf, features, thresholds, tests, children, roots, find(*voters), targets, weights
    )


def _with_base(b: Builder, scores: Tensor, base: Array) -> Tensor:
    if len(base) not in (0, 1, scores.shape[1]):
        raise b.invalid(f"it has {len(base)} base values for {scores.shape[1]} scores")
    if not len(base):
        return scores
    addends = b.constant(base, scores.dtype)
    return b.map(scores.dtype, scores.shape, lambda row, k: scores[row, k] + addends[k])


@operator("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(
    b: Builder,
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 1,
    post_transform: str = "NONE",
    **tables: Any,
) -> Tensor:
    require_choice(b, "aggregate_function", aggregate_function, _AGGREGATES)
    forest = _forest_by_ids(b, tables, "target")
    scores = forest_scores(b, feature_rows(b, x), forest, n_targets, aggregate_function)
    return transformed(b, _with_base(b, scores, _numbers(tables, "base_values")), post_transform)


@operator("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(
    b: Builder,
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Tensor]:
    labels = either_list(b, "labels", classlabels_int64s, classlabels_strings)
    forest, base = _forest_by_ids(b, tables, "class"), _numbers(tables, "base_values")
    # Exporters store only the positive one of two classes, and call it class 0.
    is_binary = labels.size == 2 and not forest.targets.any()
    columns = 1 if is_binary else b.fixed(labels.size)
    scores = forest_scores(b, feature_rows(b, x), forest, columns, "SUM")
    scores = _with_base(b, scores, base[:1] if is_binary else base)
    if is_binary:
        is_probability = post_transform in ("NONE", "PROBIT") and np.all(forest.weights >= 0)
        scores = both_classes(b, scores, 1 if is_probability else 0)
    return [best_label(b, labels, scores), transformed(b, scores, post_transform)]


@operator("TreeEnsemble", domain=DOMAIN)
def tree_ensemble(
    b: Builder,
    x: Tensor,
    *,
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    n_targets: int = 1,
    post_transform: int = 0,
    **tables: Any,
) -> Tensor:
    require_choice(b, "aggregate_function", aggregate_function, range(len(_AGGREGATES)))
    require_choice(b, "post_transform", post_transform, range(len(TRANSFORMS)))
    forest, aggregate = _forest_by_positions(b, tables, tree_roots), _AGGREGATES[aggregate_function]
    scores = forest_scores(b, feature_rows(b, x), forest, n_targets, aggregate)
    return transformed(b, scores, TRANSFORMS[post_transform], x.dtype)


def _forest_by_positions(b: Builder, attributes: Mapping[str, Any], roots: Sequence[int]) -> Forest:
    """The encoding with separate tables of branches and of leaves. The leaves go first."""
    targets, weights = _columns(b, attributes, "leaf", "targetids", "weights")
    names = (
        "modes",
        "featureids",
        "splits",
        "falsenodeids",
        "falseleafs",
        "truenodeids",
        "trueleafs",
    )
    modes, features, thresholds, *links = _columns(b, attributes, "nodes", *names)
    leaves, missing = len(targets), _missing_outcomes(b, attributes, len(modes))

    def position(index: int, is_leaf: int) -> int:
        if not 0 <= index < (leaves if is_leaf else len(modes)):
            raise b.invalid(f"it has no {'leaf' if is_leaf else 'node'} {index}")
        return index if is_leaf else leaves + index

    members = _numbers(attributes, "membership_values")
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members))))
    tests = list(TESTS.values())
    nodes: list[_Branch] = [(0, 0.0, 0, leaf, leaf) for leaf in range(leaves + len(modes))]
    for i, link in enumerate(np.stack(links, axis=1).tolist()):
        require_choice(b, "a node's mode", int(modes[i]), range(_MEMBER_MODE + 1))
        children = position(*link[:2]), position(*link[2:])
        if modes[i] == _MEMBER_MODE:
            values = next(sets, members[:0])
            values = np.unique(values[~np.isnan(values)])
            nodes[leaves + i] = _search(nodes, values, features[i], missing[i], children)
        else:
            nodes[leaves + i] = (
                features[i],
                thresholds[i],
                tests[modes[i]] | missing[i],
                *children,
            )
    table = np.array(nodes, np.float64).reshape(-1, 5)
    whole = table[:, [0, 2, 3, 4]].astype(np.int64)
    starts = np.array([position(root, False) for root in roots], np.int64)
    is_leaf = np.arange(len(nodes)) < leaves
    branches = whole[:, 0], table[:, 1], whole[:, 1], whole[:, 2:]
    return Forest(is_leaf, *branches, starts, np.arange(leaves), targets, weights)


def _search(
    nodes: list[_Branch], values: Array, feature: int, missing: int, children: tuple[int, int]
) -> _Branch:
    """A test for membership in sorted `values`, as the root of a binary search added to `nodes`."""
    if len(values) <= 1:
        return feature, values[0] if len(values) else np.nan, Outcome.EQUAL | missing, *children
    middle = len(values) // 2
    halves = values[middle:], values[:middle]
    nodes.extend([_search(nodes, half, feature, missing, children) for half in halves])
    return feature, values[middle], Outcome.BELOW, len(nodes) - 2, len(nodes) - 1
