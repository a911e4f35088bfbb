"""Codes that are dequantized as soon as they are rounded, and so never need to be integers."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.ir.byte_rounding import float_by_addition, rounded_from
from lockstep.compiler.ir.expressions import Apply, Const, Expr
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.traversal import postorder, transform
from lockstep.compiler.schedule.kernels import Kernel
from lockstep.dtypes import DType


def with_float_codes(kernel: Kernel, ledger: Ledger) -> Kernel:
    """Keeps a code within an epilogue a float: the same bits, in three instructions less."""
    if not any(x.dtype is DType.UINT8 for x in postorder([kernel.value])):
        return kernel
    shorter = replace(kernel, value=transform(kernel.value, _as_float))
    is_wanted = shorter.value is not kernel.value and ledger.allow("float_codes", kernel.origins)
    return shorter if is_wanted else kernel


def _as_float(node: Expr) -> Expr:
    """A code less a zero point, if it is that."""
    match node:
        case Apply(name="sub", operands=(Apply(name="cast") as real, Const() as zero)):
            whole, largest = real.operands[0], DType.UINT8.limits[1]
            is_code = isinstance(whole, Apply) and whole.name == "cast"
            is_code &= (real.dtype, whole.dtype) == (DType.FLOAT32, DType.INT32)
            is_zero_point = zero.value in range(largest + 1)
            if is_code and is_zero_point and (found := rounded_from(whole.operands[0])):
                return float_by_addition(*found, less=int(zero.value))
    return node
