"""Scaling, filling in, selecting and joining features."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size, product
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ml import DOMAIN
from lockstep.compiler.ops.families.ml.scores import feature_rows
from lockstep.compiler.ops.shared import indexing, views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.reduction import reduce_axes
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.dtypes import DType


def _per_feature(b: Builder, x: Tensor, values: Sequence[float], dtype: DType, name: str) -> Tensor:
    """An attribute with one value, or with one for each position along the last axis."""
    require_rank(b, x, 1, "the input", or_more=True)
    if len(values) != 1:
        problem = f"{name} has {len(values)} values, but the input has {{}} features"
        b.require(ex.equal(x.shape[-1], len(values)), problem, x.shape[-1])
    return b.constant(values, dtype)


@operator("Scaler", domain=DOMAIN)
def scaler(
    b: Builder, x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)
) -> Tensor:
    wide = DType.FLOAT64 if x.dtype is DType.FLOAT64 else DType.FLOAT32
    offsets = _per_feature(b, x, offset, wide, "offset")
    scales = _per_feature(b, x, scale, wide, "scale")

    def body(*at: Size) -> Expr:
        return ex.cast((ex.cast(x[at], wide) - offsets[at[-1]]) * scales[at[-1]], DType.FLOAT32)

    return b.map(DType.FLOAT32, x.shape, body)


@operator("Normalizer", domain=DOMAIN)
def normalizer(b: Builder, x: Tensor, *, norm: str = "MAX") -> Tensor:
    require_choice(b, "norm", norm, ("MAX", "L1", "L2"))
    rows = feature_rows(b, x)

    def term(at: Shape) -> Expr:
        return {"MAX": rows[at], "L1": abs(rows[at]), "L2": rows[at] * rows[at]}[norm]

    totals = reduce_axes(b, "max" if norm == "MAX" else "add", rows.dtype, rows.shape, [1], term)

    def body(row: Size, column: Size) -> Expr:
        length = ex.apply("sqrt", totals[row, 0]) if norm == "L2" else totals[row, 0]
        return ex.cast(rows[row, column] / ex.select(ex.equal(length, 0), 1, length), DType.FLOAT32)

    return views.reshape(b, b.map(DType.FLOAT32, rows.shape, body), x.shape)


@operator("Binarizer", domain=DOMAIN)
def binarizer(b: Builder, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    wide = x.dtype if x.dtype.is_float else DType.FLOAT64

    def body(*at: Size) -> Expr:
        is_nan = ex.is_nan(x[at]) if x.dtype.is_float else ex.FALSE
        value = b.checked_value(x[at], is_nan, "a value is NaN")
        return ex.cast(ex.cast(value, wide) > threshold, x.dtype)

    return b.map(x.dtype, x.shape, body)


@operator("Imputer", domain=DOMAIN)
def imputer(
    b: Builder,
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    marker = replaced_value_float if x.dtype.is_float else replaced_value_int64
    fillers = _per_feature(b, x, values, x.dtype, f"the attribute of imputed {x.dtype} values")

    def body(*at: Size) -> Expr:
        is_missing = ex.is_nan(x[at]) if math.isnan(marker) else ex.equal(x[at], marker)
        return ex.select(is_missing, fillers[at[-1]], x[at])

    return b.map(x.dtype, x.shape, body)


def _as_rows(b: Builder, x: Tensor) -> Tensor:
    require_rank(b, x, 1, "an input", or_more=True)
    return views.reshape(b, x, (1, *x.shape)) if x.rank == 1 else x


@operator("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    x = _as_rows(b, x)
    return indexing.take(
        b, x, views.reshape(b, indices, [indices.size]), x.rank - 1, from_end=False
    )


@operator("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(b: Builder, *inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    if not inputs or len(inputs) != len(inputdimensions) or min(inputdimensions) < 0:
        raise b.invalid(f"{list(inputdimensions)} are not the widths of {len(inputs)} inputs")
    rows = _as_rows(b, inputs[0]).shape[0]

    def fitted(x: Tensor, width: int) -> Tensor:
        x = _as_rows(b, x)
        b.require_equal(x.shape[0], rows, "the inputs' numbers of rows")
        flat = views.reshape(b, x, (x.shape[0], product(x.shape[1:])))

        def body(*at: Size) -> Expr:
            return ex.cast(ex.load(flat, at, ex.less(at[1], flat.shape[1])), DType.FLOAT32)

        return b.map(DType.FLOAT32, (rows, width), body)

    return views.concatenate(b, list(map(fitted, inputs, inputdimensions)), 1)
