"""Conversions between element types."""

from __future__ import annotations

from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.operands import numeric
from lockstep.dtypes import DType


def convert(
    b: Builder, x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up"
) -> Tensor:
    """What Cast does. It rounds in its body, as fusion leaves out the rounding of a store."""
    require_choice(b, "round_mode", round_mode, narrow.ROUND_MODES)
    if x.dtype is dtype:
        return x
    if dtype is DType.STRING:
        function = "format_floats" if x.dtype.is_float else "format_integers"
        return b.host(function, [x], [(dtype, x.shape)])[0]
    if x.dtype is DType.STRING:
        parsed = DType.INT64 if dtype.is_integer else DType.FLOAT64
        [x] = b.host("parse_numbers", [x], [(parsed, x.shape)], whole=dtype.is_integer)

    def rounded(value: Expr) -> Expr:
        return narrow.round_to(value, dtype, saturate=saturate, round_mode=round_mode)

    return numeric(b, rounded, x, dtype=dtype)


@operator("Cast")
def cast(b: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(b, x, element_type(to, b.label), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(
    b: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return convert(b, x, like.dtype, bool(saturate), round_mode)


def bits_of(value: Expr, dtype: DType) -> Expr:
    """The unsigned integer that stores an element of any numeric type."""
    if narrow.is_narrow(dtype):
        return narrow.to_bits(value, dtype)
    reinterpret = ex.bitcast if dtype.is_float else ex.cast
    return reinterpret(value, narrow.storage_type(dtype))


def value_of(bits: Expr, dtype: DType) -> Expr:
    """The inverse of `bits_of`."""
    if narrow.is_narrow(dtype):
        return narrow.from_bits(bits, dtype)
    return ex.bitcast(bits, dtype) if dtype.is_float else ex.cast(bits, dtype)


@operator("BitCast")
def bit_cast(b: Builder, x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to, b.label)
    widths = {8 if side is DType.BOOL else side.bits for side in (x.dtype, dtype)}
    if len(widths) > 1 or dtype.is_handle:
        raise b.invalid(f"the bits of {x.dtype} cannot be read as {dtype}")
    return numeric(b, lambda value: value_of(bits_of(value, x.dtype), dtype), x, dtype=dtype)
