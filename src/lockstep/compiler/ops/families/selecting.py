"""Operators whose result has as many elements as the data decides."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.ir.traversal import guarded, transform
from lockstep.compiler.lowering import contents
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
    require_shape,
)
from lockstep.compiler.ops.shared.sorting import key_type, require_sortable, sort_key
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


def _positions_where(b: Builder, length: Size, holds: Callable[[Size], Expr]) -> Tensor:
    """The indices below `length` for which a condition holds. Only their number is read back."""
    [source] = sizes.loop_indices([length], "r")
    # Exporters repeat NonZero for each use of a mask, and each read-back would end a segment.
    return b.shared(_compacted, length, holds(source))


def _compacted(b: Builder, length: Size, flag: Expr) -> Tensor:
    def holds(position: Size) -> Expr:
        return transform(flag, None, dict.fromkeys(flag.indices, position))

    if (known := b.map(DType.BOOL, [length], holds).data) is not None:
        return b.constant(np.flatnonzero(known), DType.INT64)
    width = min(sizes.high(length), prim.COMPACTED_CHUNK)
    chunks = sizes.ceil_divide(length, prim.COMPACTED_CHUNK)

    def one(chunk: Shape, offset: Shape) -> Expr:
        position = chunk[0] * width + offset[0]
        return ex.cast(guarded(holds(position), ex.less(position, length)), DType.INT32)

    own = views.converted(b, b.reduce("add", DType.INT32, [chunks], [width], one), DType.INT64)
    counts = own
    if chunks != 1:
        counts = b.compute(prim.Scan(b.tensor(DType.INT64, [chunks]), "add", own, 0))
    total = b.map(DType.INT64, (), lambda: ex.load(counts, (chunks - 1,), ex.less(0, chunks)))
    output = b.tensor(DType.INT64, [sizes.clamp(b.sizes(total)[0], 0, length)])
    return b.compute(prim.Compact(output, length, flag, counts))


def _flattened(b: Builder, x: Tensor) -> Tensor:
    return views.reshape(b, x, [x.size])


def _select_along(b: Builder, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`x` at a vector of `positions` along an axis, which are known to be in range."""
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
    if x.rank == 1 and not x.dtype.is_handle:
        firsts, inverse, counts = _unique_numbers(b, x, bool(sorted))
    else:
        firsts, inverse, counts = _unique_slices(b, x, axis, bool(sorted))
    return [_select_along(b, x, axis, firsts), firsts, inverse, counts]


def _unique_slices(b: Builder, x: Tensor, axis: int, by_value: bool) -> list[Tensor]:
    comparable = x if x.dtype.is_handle else views.converted(b, x, x.dtype.computed)
    results: list[tuple[DType, list[Size | None]]]
    results = [(DType.INT64, [2, None]), (DType.INT64, [x.shape[axis]])]
    table, inverse = b.host("unique_slices", [comparable], results, axis=axis, by_value=by_value)
    firsts = b.map(DType.INT64, table.shape[1:], lambda i: table[0, i])
    return [firsts, inverse, b.map(DType.INT64, table.shape[1:], lambda i: table[1, i])]


def _unique_numbers(b: Builder, x: Tensor, by_value: bool) -> list[Tensor]:
    """Unique by a stable sort, which puts equal numbers into a run that starts with the first."""
    (length,) = x.shape
    require_sortable(b, length)
    keys = b.map(key_type(x.dtype), x.shape, lambda i: sort_key(x[i]))
    order = _order_of(b, keys)
    ordered = _select_along(b, keys, 0, order)

    def starts_run(i: Size) -> Expr:
        return ex.equal(i, 0) | ~ex.equal(ordered[i], ordered[sizes.maximum(i - 1, 0)])

    starts = _positions_where(b, length, starts_run)

    def run_length(run: Size) -> Expr:
        has_next = ex.less(run + 1, starts.size)
        return ex.select(has_next, ex.load(starts, (run + 1,), has_next), length) - starts[run]

    steps = b.map(
        DType.INT64, x.shape, lambda i: ex.cast(starts_run(i) & ex.less(0, i), DType.INT64)
    )
    runs = b.compute(prim.Scan(b.tensor(DType.INT64, x.shape), "add", steps, 0))
    firsts, counts = (
        _select_along(b, order, 0, starts),
        b.map(DType.INT64, starts.shape, run_length),
    )
    if not by_value:
        appearance = _order_of(b, firsts)
        firsts, counts = (_select_along(b, y, 0, appearance) for y in (firsts, counts))
        numbers = _unsorted(b, b.map(DType.INT64, starts.shape, lambda i: i), appearance)
        runs = _select_along(b, numbers, 0, runs)
    return [firsts, _unsorted(b, runs, order), counts]


def _order_of(b: Builder, keys: Tensor) -> Tensor:
    return b.compute(prim.Sort(b.tensor(DType.INT64, keys.shape), keys))


def _unsorted(b: Builder, values: Tensor, order: Tensor) -> Tensor:
    """Each of the values at the position that `order` has beside it."""
    (rank,) = sizes.loop_indices(order.shape, "r")
    output, zeros = (
        b.tensor(values.dtype, order.shape),
        b.map(values.dtype, order.shape, lambda i: 0),
    )
    placement = order.shape, (ex.to_size(order[rank]),), values[rank], ex.TRUE
    return b.compute(prim.Scatter(output, zeros, *placement, operation=None, is_injective=True))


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
    require_sortable(b, scores.shape[2])
    limit = sizes.clamp(b.sizes(most)[0], 0, scores.shape[2]) if most and most.size != 0 else 0
    corners = _corners(b, boxes, bool(center_point_box))
    overlap = _threshold(b, iou_threshold, "iou_threshold")
    overlap = ex.const(0, corners.dtype) if overlap is None else ex.cast(overlap, corners.dtype)
    is_bad = ~((overlap >= 0) & (overlap <= 1))
    overlap = b.checked_value(overlap, is_bad, "iou_threshold must be from 0 to 1")
    keys = _candidate_keys(b, scores, _threshold(b, score_threshold, "score_threshold"))
    kept = b.tensor(DType.INT64, (*scores.shape[:2], limit))
    b.emit(prim.Suppress(kept, keys, corners, b.map(corners.dtype, (), lambda: overlap)))
    flat = _flattened(b, kept)
    places = _positions_where(b, flat.size, lambda i: flat[i] >= 0)

    def body(row: Size, column: Size) -> Expr:
        place = ex.to_size(places[row])
        image, label, _ = sizes.unflatten_index(place, kept.shape)
        return contents.pick([ex.scalar(image), ex.scalar(label), flat[place]], column)

    return b.map(DType.INT64, (*places.shape, 3), body)


def _threshold(b: Builder, given: Tensor | None, name: str) -> Expr | None:
    """A threshold's value, or None if it is left out or, as some exporters write it, empty."""
    return None if given is None or given.size == 0 else b.single_value(given, name)


def _corners(b: Builder, boxes: Tensor, are_centered: bool) -> Tensor:
    """The two lower coordinates of each box, then the two upper ones."""

    def body(image: Size, box: Size, coordinate: Size) -> Expr:
        first, second = (boxes[image, box, coordinate % 2 + half] for half in (0, 2))
        if are_centered:
            lower, upper = first - second / 2, first + second / 2
        else:
            lower, upper = ex.apply("min", first, second), ex.apply("max", first, second)
        return ex.select(ex.less(coordinate, 2), lower, upper)

    return b.map(boxes.dtype.computed, (*boxes.shape[:2], 4), body)


def _candidate_keys(b: Builder, scores: Tensor, threshold: Expr | None) -> Tensor:
    dtype = key_type(scores.dtype)

    def body(*at: Size) -> Expr:
        score = scores[at]
        if threshold is None:
            counts = ~ex.is_nan(score)
        else:
            wider = max(score.dtype, threshold.dtype, key=lambda x: x.bits)
            counts = ex.cast(score, wider) > ex.cast(threshold, wider)
        return ex.select(counts, ~sort_key(score), dtype.limits[1])

    return b.map(dtype, scores.shape, body)
