"""Rearrangements that many lowerings share. Each is a map that fusion folds into its reader."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.contents import as_static, is_static
from lockstep.dtypes import DType

_MOST_PIECES = 16


def replaced(items: Sequence[Size], axis: int, *new: Size) -> Shape:
    """`items` with the one at `axis` replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])


def converted(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    """`x` as another type that arithmetic takes."""
    return x if x.dtype is dtype else b.map(dtype, x.shape, lambda *at: ex.cast(x[at], dtype))


def transpose(b: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    sources = [list(order).index(axis) for axis in range(x.rank)]
    shape = [x.shape[axis] for axis in order]
    return b.map(x.dtype, shape, lambda *at: x[tuple(at[axis] for axis in sources)])


def swap_last_axes(b: Builder, x: Tensor) -> Tensor:
    return transpose(b, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def drop_axes(b: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    """`x` without some axes, which have one element each."""
    kept = [axis for axis in range(x.rank) if axis not in axes]

    def body(*at: Size) -> Expr:
        return x[tuple(0 if axis in axes else at[kept.index(axis)] for axis in range(x.rank))]

    return b.map(x.dtype, [x.shape[axis] for axis in kept], body) if axes else x


def reshape(b: Builder, x: Tensor, shape: Iterable[Size]) -> Tensor:
    """`x` in another shape, which the caller has made sure has as many elements."""
    target = tuple(shape)
    if target == x.shape:
        return x
    if x.data is not None and is_static(target) and not x.dtype.is_handle:
        return b.constant(x.data.reshape(as_static(target)), x.dtype)
    if 0 in target or 0 in x.shape:
        return b.map(x.dtype, target, lambda *at: 0)

    def body(*at: Size) -> Expr:
        source: list[Size] = []
        for old, new in _matching_axes(x.shape, target):
            position = sizes.flatten_index(at[new], target[new])
            source += sizes.unflatten_index(position, x.shape[old])
        return x[tuple(source)]

    return b.map(x.dtype, target, body)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut both shapes wherever their leading or their trailing products provably agree."""
    heads = {sizes.product(new[:cut]): cut for cut in range(len(new) + 1)}
    tails = {sizes.product(new[cut:]): cut for cut in range(len(new) + 1)}
    groups, old_start, new_start = [], 0, 0
    for cut in range(1, len(old)):
        match = heads.get(sizes.product(old[:cut]), tails.get(sizes.product(old[cut:])))
        if match is not None and match >= new_start:
            groups.append((slice(old_start, cut), slice(new_start, match)))
            old_start, new_start = cut, match
    return [*groups, (slice(old_start, None), slice(new_start, None))]


def take_range(
    b: Builder, x: Tensor, axis: int, start: Size, count: Size, step: Size = 1
) -> Tensor:
    """`count` elements along `axis`, all of which exist."""
    shape = replaced(x.shape, axis, count)
    return b.map(x.dtype, shape, lambda *at: x[replaced(at, axis, start + at[axis] * step)])


def split(b: Builder, x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    parts, whole = tuple(lengths), x.shape[axis]
    fits = ex.all_of(ex.at_most(0, part) for part in parts) & ex.equal(sizes.total(parts), whole)
    b.require(fits, "an axis of length {} cannot be split into {}", whole, parts)
    starts = itertools.accumulate(parts, initial=0)
    return [take_range(b, x, axis, start, n) for start, n in zip(starts, parts, strict=False)]


def concatenate(b: Builder, pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors along an axis. The caller has made sure that the other axes agree."""
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    if len(pieces) > _MOST_PIECES:
        starts = range(0, len(pieces), _MOST_PIECES)
        return concatenate(
            b, [concatenate(b, pieces[i : i + _MOST_PIECES], axis) for i in starts], axis
        )
    length = sizes.total(piece.shape[axis] for piece in pieces)

    def body(*at: Size) -> Expr:
        result, end = None, length
        for piece in reversed(pieces):
            start, before_end = end - piece.shape[axis], ex.less(at[axis], end)
            inside = ex.at_most(start, at[axis]) & before_end
            element = ex.load(piece, replaced(at, axis, at[axis] - start), inside)
            result, end = (
                element if result is None else ex.select(before_end, element, result),
                start,
            )
        assert result is not None
        return result

    return b.map(pieces[0].dtype, replaced(pieces[0].shape, axis, length), body)
