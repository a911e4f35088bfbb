"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import Step, loop
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ml import DOMAIN
from lockstep.compiler.ops.families.ml.distances import squared_distances
from lockstep.compiler.ops.families.ml.scores import (
    attribute_matrix,
    best_label,
    both_classes,
    either_list,
    feature_rows,
    transformed,
)
from lockstep.compiler.ops.shared import activations
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.dtypes import Array, DType

_COUPLING_SWEEPS, _COUPLING_TOLERANCE, _LEAST_PROBABILITY = 100, 0.005, 1e-7


def _affine(b: Builder, x: Tensor, weights: Array, offsets: Sequence[float]) -> Tensor:
    """`x @ weights.T + offsets`. There is an offset for each row of `weights`, or one, or none."""
    _require_features(b, x, weights)
    if len(offsets) not in (0, 1, len(weights)):
        raise b.invalid(f"it has {len(offsets)} intercepts for {len(weights)} scores")
    products = matrix_product(b, x, b.constant(weights.T, x.dtype))
    addends = b.constant(offsets or [0], x.dtype)
    return b.map(x.dtype, products.shape, lambda row, k: products[row, k] + addends[k])


def _require_features(b: Builder, x: Tensor, vectors: Array) -> None:
    problem = f"it takes {vectors.shape[1]} features, but its input has {{}}"
    b.require(ex.equal(x.shape[1], vectors.shape[1]), problem, x.shape[1])


@operator("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    weights = attribute_matrix(b, "coefficients", coefficients, targets)
    return transformed(b, _affine(b, feature_rows(b, x), weights, intercepts), post_transform)


@operator("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels, x = either_list(b, "labels", classlabels_ints, classlabels_strings), feature_rows(b, x)
    columns = len(intercepts) or len(coefficients) // max(b.fixed(x.shape[1]), 1)
    weights = attribute_matrix(b, "coefficients", coefficients, columns)
    scores = ranked = _affine(b, x, weights, intercepts)
    if columns == 1 and labels.size == 2:
        ranked = both_classes(b, scores)
        # onnxruntime reports a lone untransformed score as though it were a probability.
        scores = both_classes(b, scores, 1) if post_transform == "NONE" else ranked
    return [best_label(b, labels, ranked), transformed(b, scores, post_transform)]


def _kernel_values(
    b: Builder, x: Tensor, vectors: Array, kernel: str, parameters: Sequence[float]
) -> Tensor:
    """The kernel function of each row of `x` with each support vector."""
    require_choice(b, "kernel_type", kernel, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if len(parameters) not in (0, 3):
        raise b.invalid("kernel_params must hold gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    shape = (x.shape[0], len(vectors))
    if kernel == "RBF":
        _require_features(b, x, vectors)
        distances = squared_distances(b, x, b.constant(vectors.T, x.dtype))
        return b.map(x.dtype, shape, lambda *at: ex.apply("exp", distances[at] * -gamma))
    products = _affine(b, x, vectors, ())

    def body(*at: Size) -> Expr:
        inner = products[at] * gamma + offset
        return ex.apply("pow", inner, degree) if kernel == "POLY" else activations.tanh(inner)

    return products if kernel == "LINEAR" else b.map(x.dtype, shape, body)


@operator("SVMRegressor", domain=DOMAIN)
def svm_regressor(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    x = feature_rows(b, x)
    if n_supports > 0:
        vectors = attribute_matrix(b, "support_vectors", support_vectors, n_supports)
        x = _kernel_values(b, x, vectors, kernel_type, kernel_params)
    scores = _affine(b, x, attribute_matrix(b, "coefficients", coefficients, 1), rho[:1])
    if not one_class:
        return transformed(b, scores, post_transform)
    inlier = ex.const(1, DType.FLOAT32)
    return b.map(inlier.dtype, scores.shape, lambda *at: ex.select(scores[at] > 0, inlier, -1))


@operator("SVMClassifier", domain=DOMAIN)
def svm_classifier(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Tensor]:
    """With support vectors, there is one machine for each pair of classes, and they vote."""
    labels, x = either_list(b, "labels", classlabels_ints, classlabels_strings), feature_rows(b, x)
    classes = b.fixed(labels.size)
    if not any(vectors_per_class):
        scores = _affine(b, x, attribute_matrix(b, "coefficients", coefficients, classes), rho[:1])
        return [best_label(b, labels, scores), transformed(b, scores, post_transform)]
    weights = _pair_weights(b, coefficients, vectors_per_class, classes)
    vectors = attribute_matrix(b, "support_vectors", support_vectors, weights.shape[1])
    scores = _affine(b, _kernel_values(b, x, vectors, kernel_type, kernel_params), weights, rho)
    wins = b.map(x.dtype, scores.shape, lambda *at: ex.cast(scores[at] > 0, x.dtype))
    duels = _duels(b, wins, classes)
    votes = b.reduce(
        "add", x.dtype, duels.shape[:2], [classes], lambda at, rival: duels[at + rival]
    )
    if prob_a:
        scores = _coupled(b, _duels(b, _calibrated(b, scores, prob_a, prob_b), classes))
    elif classes == 2:
        scores = both_classes(b, scores)
    return [best_label(b, labels, votes), transformed(b, scores, post_transform)]


def _pair_weights(
    b: Builder, coefficients: Sequence[float], counts: Sequence[int], classes: int
) -> Array:
    """A row for each pair of classes, with the weight of each support vector."""
    if (
        len(counts) != classes
        or min(counts) < 0
        or len(coefficients) != sum(counts) * (classes - 1)
    ):
        raise b.invalid(f"its coefficients and vectors_per_class do not fit {classes} classes")
    packed = attribute_matrix(b, "coefficients", coefficients, classes - 1)
    own = list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(counts)])))
    weights = np.zeros((classes * (classes - 1) // 2, sum(counts)))
    for row, (first, second) in zip(
        weights, itertools.combinations(range(classes), 2), strict=True
    ):
        row[own[first]] = packed[second - 1, own[first]]
        row[own[second]] = packed[first, own[second]]
    return weights


def _duels(b: Builder, first_wins: Tensor, classes: int) -> Tensor:
    """`[rows, class, rival]`, from the chances of the first class of each pair."""
    numbers = np.zeros((classes, classes), np.int64)
    numbers[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    pairs = b.constant(numbers + numbers.T)

    def chance(row: Size, own: Size, rival: Size) -> Expr:
        first = first_wins[row, ex.to_size(pairs[own, rival])]
        return ex.select(ex.less(own, rival), first, ex.select(ex.less(rival, own), 1 - first, 0))

    return b.map(first_wins.dtype, (first_wins.shape[0], classes, classes), chance)


def _calibrated(
    b: Builder, scores: Tensor, slopes: Sequence[float], offsets: Sequence[float]
) -> Tensor:
    """Platt scaling."""
    if {len(slopes), len(offsets)} != {scores.shape[1]}:
        raise b.invalid(f"prob_a and prob_b must have {scores.shape[1]} values each")
    terms = b.constant([slopes, offsets], scores.dtype)

    def body(row: Size, pair: Size) -> Expr:
        chance = activations.sigmoid(-(scores[row, pair] * terms[0, pair] + terms[1, pair]))
        return activations.clip(chance, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    return b.map(scores.dtype, scores.shape, body)


def _coupled(b: Builder, duels: Tensor) -> Tensor:
    """Class probabilities `p` from pairwise ones, by Wu, Lin and Weng's descent on `p' Q p`.

    Each iteration updates one class. A row stops where LIBSVM's would, which decides its digits.
    """
    dtype, rows, classes = duels.dtype, duels.shape[0], b.fixed(duels.shape[1])
    shape = (rows, classes)

    def loss(at: Shape, rival: Shape) -> Expr:
        return duels[at[0], rival[0], at[1]] * duels[at[0], rival[0], at[1]]

    diagonal = b.reduce("add", dtype, shape, [classes], loss)

    def entry(row: Size, i: Size, j: Size) -> Expr:
        return ex.select(ex.equal(i, j), diagonal[row, i], -duels[row, i, j] * duels[row, j, i])

    q = b.map(dtype, duels.shape, entry)

    def step(iteration: Size, carried: list[Tensor]) -> Step:
        (p, was_moving), turn = carried, iteration % classes
        qp = b.reduce("add", dtype, shape, [classes], lambda at, j: q[at + j] * p[at[0], j[0]])
        pqp = b.reduce("add", dtype, [rows], [classes], lambda at, j: p[at + j] * qp[at + j])
        error = b.reduce("max", dtype, [rows], [classes], lambda at, j: abs(qp[at + j] - pqp[at]))

        def moves(row: Size) -> Expr:
            return was_moving[row] & (
                ex.less(0, turn) | (error[row] >= _COUPLING_TOLERANCE / classes)
            )

        def updated(row: Size, i: Size) -> Expr:
            change = ex.select(moves(row), (pqp[row] - qp[row, turn]) / diagonal[row, turn], 0)
            return (p[row, i] + ex.select(ex.equal(i, turn), change, 0)) / (1 + change)

        moving = b.map(DType.BOOL, [rows], moves)
        proceed = b.reduce("or", DType.BOOL, (), [rows], lambda _, row: moving[row])
        return Step([b.map(dtype, shape, updated), moving], proceed=proceed)

    start = [b.map(dtype, shape, lambda *_: 1 / classes), b.map(DType.BOOL, [rows], lambda _: True)]
    return loop(b, _COUPLING_SWEEPS * classes, start, step)[0][0]
