"""Lets each thread take a short vector of neighbours, which one instruction loads or stores."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder, transform
from lockstep.compiler.schedule.kernels import (
    Axes,
    LoopKernel,
    QuantizingKernel,
    map_axes,
    map_expressions,
    substitute_in,
)
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES

# Longer code would only cost compile time and registers.
_MOST_INSTRUCTIONS = 512
# A kernel with a fold gains more from many threads than from long vectors.
_FOLDING_LANES = 4
# A free length that is a multiple of this gets a kernel of its own.
FREE_LANES = 4


def lanes_for(request: Request, kernel: LoopKernel, axes: Sequence[Index]) -> int:
    """For vectors along each of these axes."""
    weights, roots = dict(request.template.weights), kernel.expressions()
    moving = [x for x in postorder(roots) if not x.indices.isdisjoint(axes)]
    streams = [x for x in loads_in(*roots) if x in moving and x.tensor not in weights]
    if not any(sizes.stride_along(x.at[0], axis) == 1 for x in streams for axis in axes):
        return 1
    if any(map(_needs_scalars, moving)):
        return 1
    # Lanes share the words of packed codes, in a row that data picks.
    packed = [x for x in streams if x.computed and sizes.stride_along(x.at[0], axes[-1]) is None]
    lanes = VECTOR_BYTES // max(
        x.tensor.dtype.itemsize for x in streams if x not in packed or len(axes) > 1
    )
    lanes = min(lanes, _FOLDING_LANES) if kernel.folds else lanes
    cost = _cost_of_a_lane(kernel.value, axes)
    while lanes > 1 and (
        any(sizes.modulo(axis.extent, lanes) != 0 for axis in axes)
        or lanes * cost > _MOST_INSTRUCTIONS
    ):
        lanes //= 2
    return lanes


def with_whole_vectors(
    request: Request, kernel: LoopKernel, axis: Index
) -> tuple[Size, LoopKernel]:
    """1 where an axis of a free length is whole vectors, and the kernel that knows it."""
    if not isinstance(length := axis.extent, sizes.Symbol):
        return 0, kernel
    whole = Index(axis.name, length // FREE_LANES * FREE_LANES)
    aligned = substitute_in(kernel, {length: whole.extent, axis: whole})
    aligned = map_axes(aligned, lambda x: whole if x is axis else x)
    if lanes_for(request, aligned, [whole]) != FREE_LANES:
        return 0, kernel
    return 1 - sizes.minimum(length % FREE_LANES, 1), aligned


def _cost_of_a_lane(value: Expr, axes: Sequence[Index]) -> int:
    """Without what all lanes share, such as the position of a sample."""
    varying: set[Expr] = set()
    for node in postorder([value]):
        if not (node.indices.isdisjoint(axes) and varying.isdisjoint(node.children)):
            varying.add(node)
    return cost_of(value, skip=lambda node: node not in varying)


def _needs_scalars(node: Expr) -> bool:
    """The GPU has no registers for 16-bit integers, and a fault is reported for one index."""
    if isinstance(node, ex.Load) and node.tensor.dtype is DType.BOOL:
        return True
    return isinstance(node, ex.Checked) or (node.dtype.is_integer and node.dtype.bits == 16)


def in_vectors(kernel: LoopKernel, axes: Sequence[Index], lane: Index) -> LoopKernel:
    """The `axes` then count vectors. A fold over one of them ends in a loop over the lane."""
    if lane.extent == 1:
        return kernel
    coarse = {axis: Index(axis.name, axis.extent // lane.extent) for axis in axes}
    positions: dict[Leaf, Size] = {x: y * lane.extent + lane for x, y in coarse.items()}

    def renamed(loops: Axes) -> Axes:
        return tuple(coarse.get(axis, axis) for axis in loops)

    def rename_loops(node: Expr) -> Expr:
        if isinstance(node, ex.Fold) and node.over[-1] in coarse:
            return ex.Fold(node.operation, (*renamed(node.over), lane), node.body)
        return node

    def split(root: Expr) -> Expr:
        return transform(transform(root, rename_loops), lambda x: _shared_test(x, lane), positions)

    kernel = map_expressions(kernel, split)
    return dataclasses.replace(kernel, rows=renamed(kernel.rows), inner=renamed(kernel.inner))


def _shared_test(node: Expr, lane: Index) -> Expr:
    """A test of indices without the lane, if it has one outcome for a whole vector."""
    if lane not in node.indices or (slack := ex.slack_of(node)) is None:
        return node
    is_shared = sizes.fits(slack, 64) and lane not in sizes.indices_of(slack // lane.extent)
    return ex.at_most(0, slack // lane.extent) if is_shared else node


def store_result(scope: Renderer, kernel: LoopKernel, value: Value) -> None:
    scope.store(kernel.target, value)
    if isinstance(kernel, QuantizingKernel):
        assert isinstance(kernel.code_place, ex.Load)
        scope.store(kernel.code_place, scope.given(value, kernel.value.dtype).value(kernel.code))


def over_lanes(scope: Renderer, lane: Index) -> Renderer:
    return scope.across(Lanes(lane, scope.size(0), sizes.high(lane.extent)))
