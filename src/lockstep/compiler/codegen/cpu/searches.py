"""Folds that find the first or the last position at which a test holds, as in an ArgMax.

The position comes from the bits of the test, which spares vectors of 64-bit indices.
"""

from __future__ import annotations

from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.dtypes import DType


def searched_for(node: ex.Fold) -> ex.Expr | None:
    """The test, if a term is its position where that holds, and elsewhere loses to all those."""
    if len(node.over) != 1 or node.dtype is not DType.INT64:
        return None
    (axis,) = node.over
    beyond = {"min": axis.extent, "max": -1}.get(node.operation)
    match node.body:
        case ex.Apply(name="select", operands=(test, position, other)) if beyond is not None:
            is_search = position is ex.scalar(axis) and other is ex.scalar(beyond)
            return test if is_search and sizes.high(axis.extent) > 0 else None
    return None


def find_position(scope: Renderer, node: ex.Fold, test: ex.Expr, native: int) -> Value:
    function, (axis,), is_first = scope.function, node.over, node.operation == "min"
    lanes = lanes_for(axis, native, [test], registers=4)
    scope.hoist(test, only_folds=True)
    length = scope.size(axis.extent)
    neutral = function.constant(I64, DType.INT64.limits[is_first])
    best = function.variable(function.select(length > 0, length if is_first else -1, neutral))

    def emit_vector(vector: Renderer, first: Value) -> None:
        holds = vector.vector(test) if vector.tail is None else vector.vector(test) & vector.tail
        bits = function.convert("zext", function.bits_of(holds), I64)
        zeros = function.intrinsic("cttz" if is_first else "ctlz", bits, llvm.constant(llvm.I1, 0))
        position = first + (zeros if is_first else I64.bits - 1 - zeros)
        better = function.minimum(position, best.get()) if is_first else position
        best.set(function.select(bits.equals(0), best.get(), better))

    for_each_vector(scope, axis, lanes, emit_vector, streams=True)
    return best.get()
