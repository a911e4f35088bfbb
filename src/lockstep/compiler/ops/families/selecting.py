"""Operators whose result has as many elements as the data decides."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering import contents
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
    require_shape,
)
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


def _positions_where(b: Builder, length: Size, holds: Callable[[Size], Expr]) -> Tensor:
    """The indices below `length` for which a condition holds. Only their number is read back."""
    [source] = sizes.loop_indices([length], "r")
    value, guard = ex.scalar(source), holds(source)
    # Exporters repeat NonZero for each use of a mask, and each read-back would end a segment.
    for step in b.scope.primitives if guard.indices else ():
        if isinstance(step, prim.Scatter) and step.guard is guard and step.value is value:
            return step.output
    ones = b.map(DType.INT64, [length], lambda i: ex.cast(holds(i), DType.INT64))
    if ones.data is not None:
        return b.constant(np.flatnonzero(ones.data), DType.INT64)
    running = b.compute(prim.Scan(b.tensor(DType.INT64, [length]), "add", ones, 0))
    total = b.map(DType.INT64, (), lambda: ex.load(running, (length - 1,), ex.less(0, length)))
    count = sizes.clamp(b.sizes(total)[0], 0, length)
    base, slot = b.map(DType.INT64, [count], lambda i: 0), ex.to_size(running[source]) - 1
    output = b.tensor(DType.INT64, [count])
    return b.compute(prim.Scatter(output, base, (length,), (slot,), value, guard, None))


def _flattened(b: Builder, x: Tensor) -> Tensor:
    return views.reshape(b, x, [x.size])


def _select_along(b: Builder, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`positions` is a vector of indices that are known to be in range."""
    shape = replaced(x.shape, axis, *positions.shape)
    return b.map(x.dtype, shape, lambda *at: x[replaced(at, axis, ex.to_size(positions[at[axis]]))])


@operator("NonZero")
def non_zero(b: Builder, x: Tensor) -> Tensor:
    positions = _positions_where(
        b, x.size, lambda i: ex.cast(x[sizes.unflatten_index(i, x.shape)], DType.BOOL)
    )

    def body(axis: Size, entry: Size) -> Operand:
        indices = sizes.unflatten_index(ex.to_size(positions[entry]), x.shape)
        return contents.pick([ex.scalar(index) for index in indices], axis) if indices else 0

    return b.map(DType.INT64, (x.rank, *positions.shape), body)


@operator("Compress")
def compress(b: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_rank(b, condition, 1, "the condition")
    x, axis = (_flattened(b, x), 0) if axis is None else (x, b.axis(axis, x.rank))
    length = sizes.minimum(condition.shape[0], x.shape[axis])
    positions = _positions_where(b, length, lambda i: ex.cast(condition[i], DType.BOOL))
    return _select_along(b, x, axis, positions)


@operator("Unique")
def unique(b: Builder, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = (_flattened(b, x), 0) if axis is None else (x, b.axis(axis, x.rank))
    comparable = x if x.dtype.is_handle else views.converted(b, x, x.dtype.computed)
    results: list[tuple[DType, list[Size | None]]]
    results = [(DType.INT64, [2, None]), (DType.INT64, [x.shape[axis]])]
    table, inverse = b.host(
        "unique_slices", [comparable], results, axis=axis, by_value=bool(sorted)
    )
    firsts = b.map(DType.INT64, table.shape[1:], lambda i: table[0, i])
    counts = b.map(DType.INT64, table.shape[1:], lambda i: table[1, i])
    return [_select_along(b, x, axis, firsts), firsts, inverse, counts]


@operator("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if not (boxes.dtype.is_float and scores.dtype.is_float):
        raise ex.TypeMismatch("boxes and scores must be floats")
    require_rank(b, scores, 3, "scores")
    require_shape(b, boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
    limits = [x or b.constant([], DType.FLOAT32) for x in (most, iou_threshold, score_threshold)]
    arguments = [views.converted(b, x, x.dtype.computed) for x in (boxes, scores, *limits)]
    results = [(DType.INT64, [None, 3])]
    return b.host("non_max_suppression", arguments, results, centered=bool(center_point_box))[0]
