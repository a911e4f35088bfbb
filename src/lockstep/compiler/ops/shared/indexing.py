"""Turns tensors of indices into positions that are safe to load from and to store to."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
)
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


def index_reader(
    b: Builder, indices: Tensor, extent: Size, *, from_end: bool = True
) -> Callable[[Shape], Size]:
    """The element of `indices` at a position, as an index into an axis of length `extent`.

    A negative one counts `from_end`, or else fails the run.
    """
    _require_usable(b, indices, extent)
    if 0 in indices.shape:
        return lambda at: 0
    known = indices.data
    if known is not None and isinstance(extent, int):
        known = known.astype(np.int64)
        if np.all((known >= (-extent if from_end else 0)) & (known < extent)):
            # Checked once and for all, so shape arithmetic can see through the look-up.
            positions = b.constant(known % extent, DType.INT64)
            return lambda at: ex.to_size(positions[at])
    check = b.checked_index if from_end else b.checked_position
    return lambda at: check(indices[at], extent)


def tuple_reader(b: Builder, indices: Tensor, shape: Shape) -> tuple[int, Callable[[Shape], Shape]]:
    """Reads indices into leading axes of `shape` from the last axis of `indices`.

    Gives their number, and the indices that belong to a position in the other axes.
    """
    depth = b.fixed(indices.shape[-1])
    if depth > len(shape):
        raise b.invalid(f"its indices address {depth} axes, but there are only {len(shape)}")
    for extent in shape[:depth]:
        _require_usable(b, indices, extent)

    def position(at: Shape) -> Shape:
        if 0 in indices.shape:
            return (0,) * depth
        return tuple(b.checked_index(indices[(*at, axis)], shape[axis]) for axis in range(depth))

    return depth, position


def _require_usable(b: Builder, indices: Tensor, extent: Size) -> None:
    """Checks that indices are integers, and that the axis has the 0 which replaces a bad one."""
    if not indices.dtype.is_integer:
        raise ex.TypeMismatch("its indices must be integers")
    usable = ex.less(0, extent) | ex.equal(indices.size, 0)
    b.require(usable, "it has {} indices into an axis that is empty", indices.size)


def require_within(b: Builder, indices: Tensor, x: Tensor, axis: int) -> None:
    """Checks that, apart from `axis`, each position in `indices` is one in `x`."""
    require_rank(b, indices, x.rank, "indices")
    problem = f"the indices' shape {{}} may exceed the data's shape {{}} only on axis {axis}"
    for other in (other for other in range(x.rank) if other != axis):
        b.require(ex.at_most(indices.shape[other], x.shape[other]), problem, indices.shape, x.shape)


def take(b: Builder, x: Tensor, indices: Tensor, axis: int, *, from_end: bool = True) -> Tensor:
    """NumPy's `take`. See `index_reader`."""
    index, end = index_reader(b, indices, x.shape[axis], from_end=from_end), axis + indices.rank

    def body(*at: Size) -> Expr:
        return x[(*at[:axis], index(at[axis:end]), *at[end:])]

    return b.map(x.dtype, replaced(x.shape, axis, *indices.shape), body)
