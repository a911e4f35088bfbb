"""Loads and stores of one element or one vector, masked or not, contiguous or scattered."""

from __future__ import annotations

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Function, Type, Value
from lockstep.dtypes import DType


def stored_type(dtype: DType) -> Type:
    """An element's type in memory. Halves are integers, for which every target has masked moves."""
    return Type(f"i{8 * dtype.itemsize}") if dtype.bits < 32 else llvm.type_of(dtype)


def read(
    function: Function,
    dtype: DType,
    address: Value,
    lanes: int,
    mask: Value | None,
    aligned: int = 1,
) -> Value:
    """Elements in their computed type, zero where masked. `address` may have one for each lane.

    A single address is a multiple of so many elements as `aligned`.
    """
    return decoded(function, dtype, read_stored(function, dtype, address, lanes, mask, aligned))


def read_stored(
    function: Function,
    dtype: DType,
    address: Value,
    lanes: int,
    mask: Value | None,
    aligned: int = 1,
) -> Value:
    """Likewise in their `stored_type`."""
    type, alignment = stored_type(dtype).times(lanes), llvm.constant(llvm.I32, dtype.itemsize)
    zero = llvm.constant(type, 0)
    if mask is None and address.type.lanes == 1:
        return function.load(type, address, aligned=aligned)
    if mask is not None and mask.type.lanes == address.type.lanes == 1:
        result = function.variable(zero)
        with function.when(mask):
            result.set(function.load(type, address, aligned=aligned))
        return result.get()
    name = _masked("load" if address.type.lanes == 1 else "gather", type, address)
    return function.call(type, name, address, alignment, _all_lanes(function, mask, lanes), zero)


def decoded(function: Function, dtype: DType, raw: Value) -> Value:
    """Converts a value from the `stored_type` to the computed one."""
    if dtype is DType.FLOAT16:
        return function.convert("fpext", function.convert("bitcast", raw, llvm.HALF), llvm.FLOAT)
    if dtype is DType.BFLOAT16:
        bits = function.convert("zext", raw, llvm.I32) << 16
        return function.convert("bitcast", bits, llvm.FLOAT)
    return raw.differs_from(0) if dtype is DType.BOOL else raw


def write(
    function: Function,
    dtype: DType,
    address: Value,
    value: Value,
    mask: Value | None,
    aligned: int = 1,
) -> None:
    value = encoded(function, dtype, value)
    lanes, alignment = value.type.lanes, llvm.constant(llvm.I32, dtype.itemsize)
    if mask is None and address.type.lanes == 1:
        function.store(value, address, aligned=aligned)
    elif mask is not None and mask.type.lanes == address.type.lanes == 1:
        with function.when(mask):
            function.store(value, address, aligned=aligned)
    else:
        name = _masked("store" if address.type.lanes == 1 else "scatter", value.type, address)
        function.call(llvm.VOID, name, value, address, alignment, _all_lanes(function, mask, lanes))


def encoded(function: Function, dtype: DType, value: Value) -> Value:
    """Converts a value from the computed type to the `stored_type`."""
    if dtype is DType.FLOAT16:
        value = function.convert(
            "bitcast", function.convert("fptrunc", value, llvm.HALF), stored_type(dtype)
        )
    elif dtype is DType.BFLOAT16:
        value = _rounded_to_bfloat16(function, value)
    elif dtype is DType.BOOL:
        value = function.convert("zext", value, llvm.I8)
    return value


def atomic(function: Function, operation: str, address: Value, value: Value) -> Value:
    """Combines an integer into the memory of a GPU, and returns what was there."""
    instruction = f'atomicrmw {operation} {address}, {value} syncscope("device") monotonic'
    return function.emit(value.type, instruction)


def _rounded_to_bfloat16(function: Function, value: Value) -> Value:
    """The bits of the nearest bfloat16, ties to even. x86's instruction flushes subnormals."""
    if function.module.rounds_to_bfloat16:
        narrow = function.convert("fptrunc", value, Type("bfloat"))
        return function.convert("bitcast", narrow, stored_type(DType.BFLOAT16))
    bits = function.convert("bitcast", value, llvm.I32)
    is_odd = (bits >> 16) & 1
    rounded = (bits + 0x7FFF + is_odd) >> 16
    rounded = function.select(function.compare("uno", value, value), 0x7FC0, rounded)
    return function.convert("trunc", rounded, stored_type(DType.BFLOAT16))


def _masked(name: str, type: Type, address: Value) -> str:
    return f"llvm.masked.{name}.{type.suffix}.{address.type.suffix}"


def _all_lanes(function: Function, mask: Value | None, lanes: int) -> Value:
    return llvm.constant(llvm.I1.times(lanes), 1) if mask is None else function.splat(mask, lanes)
