"""Operators that pad, repeat, mask or reorder elements."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.requirements import (
    distinct_axes,
    extents_in,
    require_rank,
    require_shape,
)
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


@operator("Pad")
def pad_by_attributes(
    b: Builder, x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(b, x, range(x.rank), pads, mode, ex.const(value, x.dtype))


@operator("Pad", since=11)
def pad(
    b: Builder,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = distinct_axes(b, b.integers(axes), x.rank) if axes else range(x.rank)
    fill = b.single_value(value, "constant_value") if value and value.size != 0 else 0
    return _pad(b, x, chosen, b.sizes(pads), mode, fill)


def _pad(
    b: Builder, x: Tensor, axes: Sequence[int], pads: Sequence[Size], mode: str, fill: Operand
) -> Tensor:
    if len(pads) != 2 * len(axes):
        raise b.invalid(f"{len(axes)} axes need {2 * len(axes)} pads, but there are {len(pads)}")
    require_choice(b, "mode", mode, ("constant", "edge", "reflect", "wrap"))
    given = {axis: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    margins = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    shape = [n + before + after for n, (before, after) in zip(x.shape, margins, strict=True)]
    fits = ex.all_of(ex.at_most(0, extent) for extent in shape)
    b.require(fits, "the pads {} remove more than the shape {} has", tuple(pads), x.shape)
    if mode == "wrap" and x.rank and _wraps_once(b, x.shape[-1], *margins[-1]):
        x, margins = _with_wrapped_lines(b, x, *margins[-1]), [*margins[:-1], (0, 0)]

    def constant(*at: Size) -> Expr:
        source = tuple(index - before for index, (before, _) in zip(at, margins, strict=True))
        inside = ex.all_of(map(ex.within, source, x.shape))
        return ex.select(inside, ex.load(x, source, inside), fill)

    def continued(*at: Size) -> Expr:
        axes = zip(at, x.shape, margins, strict=True)
        return x[tuple([_continued_index(b, mode, i, n, *margin) for i, n, margin in axes])]

    extents = [sizes.maximum(extent, 0) for extent in shape]
    return b.map(x.dtype, extents, constant if mode == "constant" else continued)


def _wraps_once(b: Builder, length: Size, before: Size, after: Size) -> bool:
    """Only asked of a free length, by which a division is slow."""
    if isinstance(length, int) or not (isinstance(before, int) and isinstance(after, int)):
        return False
    if min(before, after) < 0 or before + after == 0 or b.varies(length):
        return False
    return b.assume(ex.at_most(max(before, after), length))


def _with_wrapped_lines(b: Builder, x: Tensor, before: Size, after: Size) -> Tensor:
    axis = x.rank - 1
    end = views.take_range(b, x, axis, x.shape[axis] - before, before)
    return views.concatenate(b, [end, x, views.take_range(b, x, axis, 0, after)], axis)


def _continued_index(
    b: Builder, mode: str, index: Size, extent: Size, before: Size, after: Size
) -> Size:
    """Where an element of the padded axis comes from. Negative pads crop first."""
    widest = sizes.maximum(before, after)
    if sizes.high(widest) <= 0:
        return index - before
    first = sizes.maximum(-before, 0)
    length = extent - first - sizes.maximum(-after, 0)
    possible = ex.less(0, length) | ex.at_most(widest, 0)
    b.require(possible, f"the mode {mode!r} cannot pad an axis that has {{}} elements", length)
    position, last = index - before - first, length - 1
    if mode == "edge":
        return first + sizes.clamp(position, 0, last)
    if mode == "wrap":
        return first + position % length
    if not b.varies(widest, last) and b.assume(ex.at_most(widest, last)):
        position = sizes.maximum(position, -position)
    else:
        position = position % sizes.maximum(2 * last, 1)
    return first + sizes.minimum(position, 2 * last - position)


@operator("Tile", since=6)
def tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    counts = extents_in(b, repeats, "repeats")
    if len(counts) != x.rank:
        raise b.invalid(f"repeats has {len(counts)} entries for a tensor of rank {x.rank}")
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return b.map(x.dtype, shape, lambda *at: x[tuple(map(sizes.modulo, at, x.shape))])


@operator("Trilu")
@operator("Trilu", domain="com.microsoft")
def trilu(b: Builder, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require_rank(b, x, 2, "its input", or_more=True)
    limit = b.single_value(k, "k") if k else 0

    def body(*at: Size) -> Expr:
        diagonal = at[-1] - at[-2]
        kept = ex.at_most(limit, diagonal) if upper else ex.at_most(diagonal, limit)
        return ex.select(kept, x[at], 0)

    return b.map(x.dtype, x.shape, body)


@operator("OneHot")
def one_hot(
    b: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    axis = b.axis(axis, indices.rank + 1)
    b.single_value(depth, "depth")
    require_shape(b, values, (2,), "values")
    [classes] = extents_in(b, depth, "depth")

    def body(*at: Size) -> Expr:
        index = ex.cast(indices[replaced(at, axis)], DType.INT64)
        is_hot = ex.equal(index, at[axis]) | ex.equal(index, at[axis] - classes)
        return ex.select(is_hot, values[1], values[0])

    return b.map(values.dtype, (*indices.shape[:axis], classes, *indices.shape[axis:]), body)


@operator("ReverseSequence")
def reverse_sequence(
    b: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_rank(b, x, 2, "its input", or_more=True)
    if {batch_axis, time_axis} != {0, 1}:
        raise b.invalid("batch_axis and time_axis must be 0 and 1, in either order")
    require_shape(b, lengths, (x.shape[batch_axis],), "sequence_lens")

    def body(*at: Size) -> Expr:
        time, steps = at[time_axis], x.shape[time_axis]
        length = b.checked_position(lengths[at[batch_axis]], steps + 1, "the sequence length")
        source = ex.select(ex.less(time, length), length - 1 - time, time)
        return x[replaced(at, time_axis, ex.to_size(source))]

    return b.map(x.dtype, x.shape, body)


def _block_layout(b: Builder, x: Tensor, blocksize: int, mode: str) -> str:
    """The order in which depth holds the block's row `i`, its column `j` and the channel `c`."""
    require_rank(b, x, 4, "its input")
    require_choice(b, "mode", mode, ("DCR", "CRD"))
    b.require(ex.less(0, blocksize), "blocksize must be positive, but is {}", blocksize)
    return "ijc" if mode == "DCR" else "cij"


def _regroup(
    b: Builder, x: Tensor, old: Sequence[str], new: Sequence[str], **extents: Size
) -> Tensor:
    """Split each axis into the factors that `old` names, and merge those as `new` names them."""
    old_order, new_order = "".join(old), "".join(new)
    expected = tuple(sizes.product(extents[name] for name in group) for group in old)
    fits = ex.all_of(map(ex.equal, expected, x.shape))
    b.require(fits, "the shape {} cannot be divided into blocks of size {}", x.shape, extents["i"])
    split = views.reshape(b, x, [extents[name] for name in old_order])
    moved = views.transpose(b, split, [old_order.index(name) for name in new_order])
    return views.reshape(
        b, moved, [sizes.product(extents[name] for name in group) for group in new]
    )


@operator("DepthToSpace")
def depth_to_space(b: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    deep, wide = ["n", _block_layout(b, x, blocksize, mode), "h", "w"], ["n", "c", "hi", "wj"]
    n, depth, h, w = x.shape
    c = depth // blocksize**2
    return _regroup(b, x, deep, wide, n=n, c=c, h=h, w=w, i=blocksize, j=blocksize)


@operator("SpaceToDepth")
def space_to_depth(b: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    deep, wide = ["n", _block_layout(b, x, blocksize, mode), "h", "w"], ["n", "c", "hi", "wj"]
    n, c, height, width = x.shape
    h, w = height // blocksize, width // blocksize
    return _regroup(b, x, wide, deep, n=n, c=c, h=h, w=w, i=blocksize, j=blocksize)
