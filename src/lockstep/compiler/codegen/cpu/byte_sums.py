"""Sums of a row of bytes, as in a quantized mean. x86 adds eight in one step (`vpsadbw`)."""

from __future__ import annotations

from lockstep.compiler.codegen.cpu.vectors import for_each_vector, is_plain
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_LANES = 32


def summed_bytes(node: ex.Fold, target: CpuTarget) -> ex.Load | None:
    if node.operation != "add" or not node.dtype.is_integer or not target.has("avx2"):
        return None
    match node.over, node.body:
        case (axis,), ex.Apply(name="cast", operands=(ex.Load(dtype=DType.UINT8) as codes,)):
            is_row = axis in codes.indices and is_plain([codes], axis, _LANES)
            return codes if is_row and sizes.high(axis.extent) >= _LANES else None
    return None


def sum_bytes(scope: Renderer, node: ex.Fold, codes: ex.Load) -> Value:
    function, sums = scope.function, I64.times(_LANES // 8)
    scope.hoist(codes, only_folds=True)
    total = function.variable(llvm.constant(sums, 0))

    def emit_vector(vector: Renderer, first: Value) -> None:
        row = vector.vector(codes)
        # A table has an entry for the lanes past the end too.
        row = row if vector.tail is None else function.select(vector.tail, row, 0)
        eights = function.call(sums, "llvm.x86.avx2.psad.bw", row, llvm.constant(row.type, 0))
        total.set(total.get() + eights)

    for_each_vector(scope, node.over[0], _LANES, emit_vector, streams=True)
    whole = function.reduce_lanes(total.get(), Value.__add__)
    return function.convert("trunc", whole, llvm.type_of(node.dtype))
