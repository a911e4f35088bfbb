"""Transposes a large fed matrix ahead of its product, where many rows share it."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import substitute
from lockstep.compiler.schedule.formats import FLOAT32, TF32, Operand
from lockstep.compiler.schedule.kernels import (
    ContractionKernel,
    RowMajorKernel,
    estimate,
    has_many_rows,
    volume,
)
from lockstep.compiler.schedule.operands import Drafts

_FEW_ROWS, _FEWEST_ELEMENTS = 48, 1 << 18
_LANES = 4


def with_transposed_copy(kernel: ContractionKernel, drafts: Drafts) -> ContractionKernel:
    """Hopper's large tiles would otherwise transpose each step, which takes eight times as long."""
    right, column, depth = kernel.right.element, kernel.column, kernel.depth
    takes_tf32 = kernel.product.unit == "tensor cores" and kernel.product.left in (FLOAT32, TF32)
    if not (takes_tf32 and drafts.target.has("wgmma") and kernel.right.format is FLOAT32):
        return kernel
    source = drafts.input_behind(right) if kernel.name == "matmul" else None
    if source is None or sizes.stride_along(drafts.layouts.offset(source), depth) == 1:
        return kernel
    # Tiles load lines of an odd length one element at a time, so their whole batch counts.
    is_odd = isinstance(column.extent, int) and column.extent % _LANES != 0
    matrices = volume(kernel.batch) if is_odd and sizes.modulo(depth.extent, _LANES) == 0 else 1
    is_large = estimate(matrices * column.extent * depth.extent) >= _FEWEST_ELEMENTS
    if not (is_large and drafts.ledger.allow("transpose_operand", kernel.origins)):
        return kernel
    is_many = has_many_rows(kernel, _FEW_ROWS)
    axes = (*kernel.batch, column, depth)
    in_place = kernel.right

    def element(*at: Size) -> Expr:
        return substitute(right, sizes.bind_indices(axes, at))

    if is_many != 0:
        # It is empty for few rows.
        shape = (*(axis.extent for axis in kernel.batch), column.extent * is_many, depth.extent)
        copy = drafts.define(source.tensor.name, source.dtype, shape, element, kernel.origins)
        drafts.operands.add(copy)
        kernel = replace(kernel, right=Operand.of(copy[axes]))
    if is_many == 1:
        return kernel
    return RowMajorKernel(**vars(kernel), in_place=in_place, few_rows=_FEW_ROWS)
