"""Operators that rearrange elements or report shapes."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering import contents
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import broadcast_shapes, read_broadcast
from lockstep.compiler.ops.shared.requirements import (
    distinct_axes,
    extents_in,
)
from lockstep.dtypes import DType


@operator("Identity")
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape_of(b: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return b.vector(x.shape[start:end])


@operator("Size")
def size_of(b: Builder, x: Tensor) -> Tensor:
    return b.map(DType.INT64, (), lambda: x.size)


@operator("Transpose")
def transpose(b: Builder, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = range(x.rank)[::-1] if perm is None else perm
    if sorted(order) != list(range(x.rank)):
        raise b.invalid(f"perm {list(order)} is no permutation of {x.rank} axes")
    return views.transpose(b, x, order)


@operator("Reshape", since=5)
def reshape(b: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = tuple(b.sizes(shape))
    target = [
        _reshaped_extent(b, x, axis, size, bool(allowzero)) for axis, size in enumerate(asked)
    ]
    problem = "a tensor of shape {} cannot take the shape {}"
    b.require(ex.at_most(target.count(-1), 1), problem, x.shape, asked)
    if -1 in target:
        others = sizes.product(extent for extent in target if extent != -1)
        target[target.index(-1)] = sizes.maximum(sizes.floor_divide(x.size, others), 0)
    b.require(ex.equal(x.size, sizes.product(target)), problem, x.shape, asked)
    return views.reshape(b, x, target)


def _reshaped_extent(b: Builder, x: Tensor, axis: int, asked: Size, allow_zero: bool) -> Size:
    """The extent that an entry of the shape asks for, or -1 for the rest."""
    b.require(ex.at_most(-1, asked), "the shape has the entry {}, which is below -1", asked)
    if not b.assume(ex.at_most(0, asked)):
        return -1
    if allow_zero or axis >= x.rank or asked == x.shape[axis] or b.assume(ex.less(0, asked)):
        return asked
    return x.shape[axis]


@operator("Flatten")
def flatten(b: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    cut = axis if axis == x.rank else b.axis(axis, x.rank)
    return views.reshape(b, x, [sizes.product(x.shape[:cut]), sizes.product(x.shape[cut:])])


@operator("Squeeze")
def squeeze_by_attribute(b: Builder, x: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    if not axes:
        axes = [axis for axis, n in enumerate(x.shape) if not b.guard(ex.apply("ne", n, 1))]
    dropped = {b.axis(axis, x.rank) for axis in axes}
    for axis in sorted(dropped):
        problem = f"axis {axis} of the shape {{}} cannot be squeezed, as its size is not 1"
        b.require(ex.equal(x.shape[axis], 1), problem, x.shape)
    return views.drop_axes(b, x, dropped)


@operator("Squeeze", since=13)
def squeeze(b: Builder, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attribute(b, x, axes=b.integers(axes) if axes else None)


@operator("Unsqueeze")
def unsqueeze_by_attribute(b: Builder, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    rank = x.rank + len(axes)
    added = distinct_axes(b, axes, rank)
    kept = [axis for axis in range(rank) if axis not in added]
    shape = [1 if axis in added else x.shape[kept.index(axis)] for axis in range(rank)]
    return b.map(x.dtype, shape, lambda *at: x[tuple(at[axis] for axis in kept)])


@operator("Unsqueeze", since=13)
def unsqueeze(b: Builder, x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze_by_attribute(b, x, axes=b.integers(axes))


@operator("Expand")
def expand(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    result = broadcast_shapes(b, x.shape, extents_in(b, shape))
    if result == x.shape:
        return x
    return b.map(x.dtype, result, lambda *at: read_broadcast(b, x, at, result))


@operator("Concat")
def concat(b: Builder, first: Tensor, *others: Tensor, axis: int = 1) -> Tensor:
    if any((other.rank, other.dtype) != (first.rank, first.dtype) for other in others):
        raise ex.TypeMismatch("its inputs must have one type and one rank")
    axis = b.axis(axis, first.rank)
    # Like onnxruntime, ignore the other extents of a placeholder that adds nothing to the axis.
    first, *rest = [x for x in (first, *others) if x.shape[axis] != 0] or [first]
    problem = f"the shapes {{}} and {{}} must agree except on axis {axis}"
    for other in rest:
        for position in (position for position in range(first.rank) if position != axis):
            same = ex.equal(first.shape[position], other.shape[position])
            b.require(same, problem, first.shape, other.shape)
    return views.concatenate(b, [first, *rest], axis)


@operator("Split")
def split_by_attribute(
    b: Builder, x: Tensor, *, axis: int = 0, split: Sequence[Size] | None = None
) -> list[Tensor]:
    axis, count = b.axis(axis, x.rank), len(b.node.outputs)
    return views.split(b, x, axis, split or [x.shape[axis] // count] * count)


@operator("Split", since=13)
def split(
    b: Builder, x: Tensor, parts: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    lengths = b.sizes(parts) if parts else None
    if not lengths and num_outputs:
        length = x.shape[b.axis(axis, x.rank)]
        chunk = sizes.ceil_divide(length, num_outputs)
        lengths = [chunk] * (num_outputs - 1) + [length - chunk * (num_outputs - 1)]
    return split_by_attribute(b, x, axis=axis, split=lengths)


@operator("Slice")
def slice_by_attributes(
    b: Builder,
    x: Tensor,
    *,
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: Sequence[int] | None = None,
    steps: Sequence[Size] | None = None,
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise b.invalid("starts, ends, axes and steps must have one length")
    axes = distinct_axes(b, axes, x.rank)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, count, stride = _slice_range(b, x.shape[axis], start, end, step)
        if _picks_one(b, start, end, step) and not b.varies(count) and b.assume(ex.equal(count, 1)):
            count = 1
        x = views.take_range(b, x, axis, first, count, stride)
    return x


@operator("Slice", since=10)
def slice_(
    b: Builder,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    first, last, strides = b.sizes(starts), b.sizes(ends), b.sizes(steps) if steps else None
    chosen = b.integers(axes) if axes else None
    return slice_by_attributes(b, x, starts=first, ends=last, axes=chosen, steps=strides)


def _picks_one(b: Builder, *bounds: Size) -> bool:
    """Whether this is a slice like `[-1:]`, which broadcasts unless the axis is too short."""
    # Exporters write an open end as the largest int32 too, so this length stays below that.
    return contents.is_static(bounds) and _slice_range(b, 1 << 30, *bounds)[1] == 1


def _slice_range(
    b: Builder, length: Size, start: Size, end: Size, step: Size
) -> tuple[Size, Size, Size]:
    """The first index, the count and the step."""
    b.require(ex.apply("ne", step, 0), "a step is 0")
    start, end = (bound + length * sizes.if_negative(bound) for bound in (start, end))
    # No axis is longer than this, and a smaller step keeps the arithmetic from overflowing.
    longest = sizes.LARGEST_EXTENT
    if b.assume(ex.less(0, step)):
        step = sizes.clamp(step, 1, longest)
        start, end = sizes.clamp(start, 0, length), sizes.clamp(end, 0, length)
        return start, sizes.ceil_divide(sizes.maximum(end - start, 0), step), step
    step = sizes.clamp(step, -longest, -1)
    start, end = sizes.clamp(start, 0, length - 1), sizes.clamp(end, -1, length - 1)
    return start, sizes.ceil_divide(sizes.maximum(start - end, 0), -step), step
