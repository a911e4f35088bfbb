"""Tests and conversions of the lanes' own index, without vectors of 64-bit integers.

AVX2 compares those in halves, whose masks it then has to pack, and converts them one at a time.
"""

from __future__ import annotations

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import DOUBLE, I32, Value
from lockstep.compiler.codegen.llvm.operations import emit_operation
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.dtypes import DType

_LONGEST_STRIDE, _FAR, _EXACT_IN_A_DOUBLE = 1 << 16, 1 << 30, 1 << 52


def from_the_first_lane(scope: Renderer, node: ex.Expr) -> Value | None:
    """The node's value, if it compares or converts a size that grows evenly with the lanes."""
    match node:
        case ex.Apply(name="lt" | "le" | "eq" | "ne", operands=(left, right)):
            is_left_moving = scope.width_of(left) > 1
            return _compared(scope, node, *((left, right) if is_left_moving else (right, left)))
        case ex.Apply(name="cast", operands=(index,)) if node.dtype.is_float:
            return _converted(scope, index, node.dtype)
    return None


def _progression(scope: Renderer, node: ex.Expr) -> tuple[Value, Value] | None:
    """Its value in the first lane, and how far each lane is from that."""
    lanes = scope.lanes
    if not (lanes and isinstance(node, ex.SizeValue) and node.dtype is DType.INT64):
        return None
    stride = sizes.stride_along(node.size, lanes.index)
    if node.computed or not isinstance(stride, int) or not 0 < abs(stride) <= _LONGEST_STRIDE:
        return None
    first = scope.size(node.size - stride * lanes.index) + lanes.first * stride
    return first, llvm.vector_of(I32, [stride * lane for lane in range(lanes.count)])


def _compared(scope: Renderer, node: ex.Apply, moving: ex.Expr, other: ex.Expr) -> Value | None:
    if scope.value(other).type.lanes > 1 or (progression := _progression(scope, moving)) is None:
        return None
    function, (first, steps) = scope.function, progression
    gap = function.intrinsic("ssub.sat", scope.value(other), first)
    near = function.convert("trunc", function.minimum(function.maximum(gap, -_FAR), _FAR), I32)
    words = {moving: steps, other: function.splat(near, steps.type.lanes)}
    return emit_operation(function, node, [words[x] for x in node.operands])


def _converted(scope: Renderer, index: ex.Expr, dtype: DType) -> Value | None:
    if (progression := _progression(scope, index)) is None:
        return None
    assert isinstance(index, ex.SizeValue)
    if max(-sizes.low(index.size), sizes.high(index.size)) > _EXACT_IN_A_DOUBLE:
        return None
    function = scope.function
    first, steps = (function.convert("sitofp", x, DOUBLE) for x in progression)
    exact = function.splat(first, steps.type.lanes) + steps
    return function.convert("fptrunc", exact, llvm.type_of(dtype))
