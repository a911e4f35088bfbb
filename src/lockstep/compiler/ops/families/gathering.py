"""Operators that read elements at indices which come from data."""

from __future__ import annotations

from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.indexing import index_reader, require_within, take, tuple_reader
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
)
from lockstep.compiler.ops.shared.views import replaced


@operator("Gather")
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take(b, x, indices, b.axis(axis, x.rank))


@operator("GatherElements")
def gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = b.axis(axis, x.rank)
    require_within(b, indices, x, axis)
    index = index_reader(b, indices, x.shape[axis])
    return b.map(x.dtype, indices.shape, lambda *at: x[replaced(at, axis, index(at))])


@operator("GatherND")
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_rank(b, indices, batch_dims + 1, "indices", or_more=True)
    for own, other in zip(x.shape[:batch_dims], indices.shape, strict=False):
        b.require_equal(own, other, "the batch sizes of the data and the indices")
    depth, position = tuple_reader(b, indices, x.shape[batch_dims:])
    outer = indices.rank - 1

    def body(*at: Size) -> Expr:
        return x[(*at[:batch_dims], *position(at[:outer]), *at[outer:])]

    return b.map(x.dtype, indices.shape[:-1] + x.shape[batch_dims + depth :], body)
