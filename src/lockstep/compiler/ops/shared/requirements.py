"""What operators require of the ranks, shapes and axes that they are given."""

from __future__ import annotations

from collections.abc import Iterable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder


def extents_in(b: Builder, tensor: Tensor, name: str = "the shape") -> Shape:
    """The elements of an integer tensor, none of which may be negative."""
    extents = tuple(b.sizes(tensor))
    nonnegative = ex.all_of(ex.at_most(0, extent) for extent in extents)
    b.require(nonnegative, f"{name} {{}} has a negative entry", extents)
    return extents


def distinct_axes(b: Builder, axes: Iterable[int], rank: int) -> list[int]:
    """Axes counted from the front, in the order given."""
    given = list(axes)
    counted = [b.axis(axis, rank) for axis in given]
    if len(set(counted)) < len(counted):
        raise b.invalid(f"the axes {given} name one axis twice")
    return counted


def require_shape(b: Builder, tensor: Tensor | None, shape: Shape, name: str) -> None:
    """Checks an input's shape. One that is left out passes."""
    if tensor is None:
        return
    problem = f"{name} must have the shape {{}}, but has {{}}"
    if tensor.rank != len(shape):
        raise b.invalid(problem.format(list(shape), list(tensor.shape)))
    for extent, expected in zip(tensor.shape, shape, strict=True):
        b.require(ex.equal(extent, expected), problem, shape, tensor.shape)


def require_rank(b: Builder, tensor: Tensor, rank: int, name: str, or_more: bool = False) -> None:
    if tensor.rank < rank or (tensor.rank > rank and not or_more):
        wanted = f"{rank} or more" if or_more else rank
        raise b.invalid(f"{name} must have rank {wanted}, but has the shape {list(tensor.shape)}")
