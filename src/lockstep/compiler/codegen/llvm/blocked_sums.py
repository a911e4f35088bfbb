"""Blocked summation, which keeps the rounding error of a contraction from growing with its length.

Terms are added up in registers a block at a time, and each block's sum is carried into a total.
"""

from __future__ import annotations

import math

from lockstep.compiler.codegen.llvm.builder import Function, Value
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size

BLOCK_TERMS = 128
# onnxruntime sums a matmul in blocks of 256 terms, and a convolution in blocks of about this many.
BLOCK_TERMS_UNDER_A_WINDOW = 64
# With more blocks than this, adding them up would err more than onnxruntime's fewer ones do.
_LONGEST_UNCOMPENSATED_SUM = 24 * BLOCK_TERMS


def needs_compensation(terms: Size) -> bool:
    return sizes.high(terms) > _LONGEST_UNCOMPENSATED_SUM


def carry(
    function: Function, total: Value, block: Value, *, is_compensated: bool
) -> tuple[Value, Value]:
    """The new total, and what the next block starts from.

    In Kahan's compensated summation, that is the part of this block that rounding has lost.
    """
    result, zero = total + block, function.constant(total.type, 0)
    if not is_compensated:
        return result, zero
    is_finite = abs(result) < function.constant(total.type, math.inf)
    return result, function.select(is_finite, block - (result - total), zero)
