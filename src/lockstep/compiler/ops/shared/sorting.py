"""The integer keys by which elements are sorted."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.primitives import MOST_SORTED
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import DType, integer_type


def key_type(dtype: DType) -> DType:
    return integer_type(max(dtype.bits, 32), signed=True)


def sort_key(value: Expr) -> Expr:
    """An int32 or int64 in the order of `value`. Both zeros are equal, and NaN is the largest."""
    dtype, keys = value.dtype, key_type(value.dtype)
    lowest, highest = keys.limits
    if dtype.is_float:
        bits = ex.bitcast(abs(value), keys)
        return ex.select(ex.is_nan(value), highest, ex.select(value < 0, -bits, bits))
    if dtype.bits == keys.bits and not dtype.is_signed:
        return ex.bitcast(value, keys) ^ lowest
    return ex.cast(value, keys)


def require_sortable(b: Builder, length: Size) -> None:
    problem = f"it would sort {{}} elements, but the limit is {MOST_SORTED:,}"
    b.require(ex.at_most(length, MOST_SORTED), problem, length)
