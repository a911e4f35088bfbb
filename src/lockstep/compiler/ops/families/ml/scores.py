"""What the predictors share: their feature matrix, class labels, and transforms of scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.families.ranking import top_k_by_attribute
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.softmax import softmax_over
from lockstep.dtypes import Array, DType

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order in which TreeEnsemble numbers them."""


def feature_rows(b: Builder, x: Tensor) -> Tensor:
    """`x` as a float32 or float64 matrix. A vector is one row."""
    if x.rank not in (1, 2) or x.dtype.is_handle:
        raise ex.TypeMismatch("the features must be a vector or a matrix of numbers")
    x = views.converted(b, x, DType.FLOAT64 if x.dtype is DType.FLOAT64 else DType.FLOAT32)
    return x if x.rank == 2 else views.reshape(b, x, (1, *x.shape))


def attribute_matrix(b: Builder, name: str, values: Sequence[float], rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise b.invalid(f"its {len(values)} {name} cannot be divided into {rows} rows")
    return np.reshape(values, (rows, -1))


def either_list(b: Builder, name: str, integers: Sequence[int], strings: Sequence[str]) -> Tensor:
    """The one that is given of two attributes, as a constant."""
    if bool(integers) == bool(strings):
        raise b.invalid(f"it needs its {name} either as integers or as strings")
    return b.constant(strings, DType.STRING) if strings else b.constant(integers, DType.INT64)


def best_label(b: Builder, labels: Tensor, scores: Tensor) -> Tensor:
    """The label of the first largest score in each row."""
    b.require_equal(scores.shape[1], labels.size, "the numbers of scores and of class labels")
    _, best = top_k_by_attribute(b, scores, k=1)
    return b.map(labels.dtype, scores.shape[:1], lambda row: labels[ex.to_size(best[row, 0])])


def both_classes(b: Builder, scores: Tensor, total: float = 0) -> Tensor:
    """Two columns that add up to `total`, from the one column of the positive class."""

    def body(row: Size, column: Size) -> Expr:
        return ex.select(ex.equal(column, 0), total - scores[row, 0], scores[row, 0])

    return b.map(scores.dtype, (scores.shape[0], 2), body)


def transformed(b: Builder, scores: Tensor, transform: str, dtype: DType = DType.FLOAT32) -> Tensor:
    require_choice(b, "post_transform", transform, TRANSFORMS)
    result = scores
    if transform == "SOFTMAX":
        result = softmax_over(b, scores, [1])
    elif transform == "SOFTMAX_ZERO":
        result = _softmax_of_nonzero(b, scores)
    elif transform != "NONE":
        function = activations.sigmoid if transform == "LOGISTIC" else _probit
        result = b.map(scores.dtype, scores.shape, lambda *at: function(scores[at]))
    return views.converted(b, result, dtype)


def _softmax_of_nonzero(b: Builder, scores: Tensor) -> Tensor:
    """A score of zero means that no tree voted for the class, and stays zero."""
    dtype, shape = scores.dtype, scores.shape
    voted = b.map(dtype, shape, lambda *at: ex.select(abs(scores[at]) > 1e-7, scores[at], -np.inf))
    return softmax_over(b, voted, [1])


def _probit(probability: Expr) -> Expr:
    """By Winitzki's approximation of the inverse error function, as the standard's reference."""
    shape, centred = 0.147, 2 * probability - 1
    logarithm = ex.apply("log", (1 - centred) * (1 + centred))
    middle = 2 / (math.pi * shape) + logarithm / 2
    square = ex.apply("sqrt", middle * middle - logarithm / shape) - middle
    magnitude = ex.apply("sqrt", 2 * square)
    return ex.select(centred < 0, -magnitude, magnitude)
