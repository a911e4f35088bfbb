"""The instruction for each scalar operation that legalization leaves."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.codegen.llvm.builder import FLOAT, HALF, I8, Function, Type, Value, type_of
from lockstep.compiler.ir.expressions import Apply
from lockstep.dtypes import DType

# The opcodes for floats, for signed integers, and for unsigned integers and booleans.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "shr": ("", "ashr", "lshr"),
    **{name: ("", name, name) for name in ("and", "or", "xor", "shl")},
}
_COMPARISONS = {
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
}
_INTRINSICS = {"abs": "fabs", **{x: x for x in ("fma", "sqrt", "floor", "ceil", "trunc", "rint")}}
_GPU_INSTRUCTIONS = {
    "rough_exp2": "llvm.nvvm.ex2.approx.ftz.f",
    "rough_inverse": "llvm.nvvm.rcp.approx.ftz.f",
}


def emit_operation(function: Function, node: Apply, operands: Sequence[Value]) -> Value:
    name, source, first = node.name, node.operands[0].dtype, operands[0]
    column = 0 if source.is_float else 1 if source.is_signed else 2
    if name in _BINARY:
        return function.binary(_BINARY[name][column], *operands)
    if name in _COMPARISONS:
        return function.compare(_COMPARISONS[name][column], *operands)
    if name in _INTRINSICS:
        return function.intrinsic(_INTRINSICS[name], *operands)
    if name in _GPU_INSTRUCTIONS:
        lanes = function.scalars(first)
        return function.joined([function.call(FLOAT, _GPU_INSTRUCTIONS[name], x) for x in lanes])
    match name:
        case "select":
            return function.select(*operands)
        case "neg" if source.is_float:
            return function.emit(first.type, f"fneg {first}")
        case "neg":
            return 0 - first
        case "not":
            return ~first
        case "round_half":
            return function.convert("fpext", function.convert("fptrunc", first, HALF), FLOAT)
        case "nearest_byte":
            byte, nearest = I8.times(first.type.lanes), function.intrinsic("rint", first)
            return function.call(
                byte, f"llvm.fptoui.sat.{byte.suffix}.{first.type.suffix}", nearest
            )
        case "byte_range":
            low, high = (function.constant(first.type, x) for x in DType.UINT8.limits)
            return function.intrinsic("minnum", function.intrinsic("maxnum", first, low), high)
        case "nearest_e4m3":
            return _nearest_e4m3(function, first)
        case "bitcast":
            return function.convert("bitcast", first, type_of(node.dtype))
    assert name == "cast", name
    return function.convert(_cast_opcode(source, node.dtype), first, type_of(node.dtype))


def _nearest_e4m3(function: Function, values: Value) -> Value:
    """The GPU converts two at a time."""
    lanes = function.scalars(values)
    pairs = [
        function.call(Type("i16"), "llvm.nvvm.ff.to.e4m3x2.rn", high, low)
        for low, high in zip(lanes[::2], lanes[1::2] or lanes, strict=True)
    ]
    if len(lanes) == 1:
        return function.convert("trunc", pairs[0], I8)
    return function.reinterpret(function.joined(pairs), I8.times(len(lanes)))


def _cast_opcode(source: DType, target: DType) -> str:
    if source.is_float and target.is_float:
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if target.is_signed else "fptoui"
    if target.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    return "trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext"
