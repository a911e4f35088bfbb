"""NumPy-style broadcasting over symbolic shapes."""

from __future__ import annotations

import math
from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import DType


def broadcast_shapes(b: Builder, *shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        rank = max(len(result), len(shape))
        pairs = zip(_with_rank(result, rank), _with_rank(shape, rank), strict=True)
        result = tuple([_broadcast_extents(b, *pair, (result, shape)) for pair in pairs])
    return result


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_extents(b: Builder, left: Size, right: Size, shapes: tuple[Shape, Shape]) -> Size:
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    same = _same(left, right)
    compatible = same | ex.equal(left, 1) | ex.equal(right, 1)
    b.require(compatible, "the shapes {} and {} do not broadcast", *shapes)
    if b.varies(left, right):
        # No guard can hold for all iterations of a loop, so the choice is made while running.
        if isinstance(left, int) or isinstance(right, int):
            return left if isinstance(left, int) else right
        return sizes.maximum(left, right) * sizes.minimum(sizes.minimum(left, right), 1)
    if b.assume(same):
        return min(left, right, key=_complexity)
    return right if b.assume(ex.equal(left, 1)) else left


def _complexity(size: Size) -> int:
    """How involved a size is. Of two equal ones, the simpler lets more be proved later."""
    return sum(
        1 + _complexity(atom.left) + _complexity(atom.right)
        if isinstance(atom, sizes.Operation)
        else 1
        for atom in sizes.atoms_of(size)
    )


def _same(left: Size, right: Size) -> Expr:
    """The equality of two sizes, as one expression for either order, so a guard is stated once."""
    first, second = sorted((left, right), key=lambda size: getattr(size, "digest", math.inf))
    return ex.equal(first, second)


def read_broadcast(b: Builder, tensor: Tensor, at: Shape, shape: Shape) -> Expr:
    """The element at `at` of `tensor`, stretched to a `shape` that `broadcast_shapes` gave."""
    skipped = len(shape) - tensor.rank
    axes = zip(at[skipped:], tensor.shape, shape[skipped:], strict=True)
    return tensor[tuple([_source_index(b, *axis) for axis in axes])]


def _source_index(b: Builder, index: Size, extent: Size, stretched: Size) -> Size:
    if isinstance(extent, int) or extent == stretched:
        return index
    if b.varies(extent, stretched):
        return index * sizes.clamp(extent - 1, 0, 1)
    return index if b.assume(_same(extent, stretched)) else 0


def elementwise(
    b: Builder, function: Callable[..., Operand], *tensors: Tensor, dtype: DType | None = None
) -> Tensor:
    """`function` of the broadcast tensors' elements. The default type is the first tensor's."""
    shape = broadcast_shapes(b, *[tensor.shape for tensor in tensors])

    def body(*at: Size) -> Operand:
        return function(*[read_broadcast(b, tensor, at, shape) for tensor in tensors])

    return b.map(dtype or tensors[0].dtype, shape, body)


def require_stretchable(b: Builder, tensor: Tensor, shape: Shape) -> None:
    """One-way broadcasting: `tensor` may be stretched to `shape`, but may not enlarge it."""
    problem = "the shape {} does not broadcast to {}"
    b.require(ex.at_most(tensor.rank, len(shape)), problem, tensor.shape, shape)
    for extent, target in zip(reversed(tensor.shape), reversed(shape), strict=False):
        b.require(ex.equal(extent, target) | ex.equal(extent, 1), problem, tensor.shape, shape)


def stretch(b: Builder, tensor: Tensor, shape: Shape) -> Tensor:
    """`tensor` broadcast to exactly `shape`."""
    if tensor.shape == shape:
        return tensor
    require_stretchable(b, tensor, shape)
    return b.map(tensor.dtype, shape, lambda *at: read_broadcast(b, tensor, at, shape))
