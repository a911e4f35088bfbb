"""The GPU's own instructions for codes of one byte. Each gives the bits of what it replaces."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.byte_rounding import ROUNDER, rounded_from
from lockstep.compiler.ir.expressions import Apply, Expr
from lockstep.compiler.ir.traversal import transform
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.kernels import (
    Kernel,
    LoopKernel,
    ProductKernel,
    map_expressions,
    volume,
)
from lockstep.dtypes import DType


def with_conversions(kernel: Kernel, context: Context) -> Kernel:
    """For a kernel over flat buffers, whose value is what it stores."""
    native = kernel
    if context.target.has("fp8") and any(x.dtype is DType.UINT8 for x in kernel.outputs):
        native = map_expressions(native, _as_e4m3)
    # Other kernels wait for memory, and not for these instructions.
    if isinstance(kernel, ProductKernel) and kernel.product.unit == "tensor cores":
        native = replace(native, value=transform(transform(native.value, _as_float), _as_byte))
    if isinstance(native, LoopKernel) and kernel.output.dtype is DType.UINT8:
        native = replace(native, value=transform(native.value, _in_whole_registers))
    is_wanted = native != kernel and context.ledger.allow("native_codes", kernel.origins)
    return native if is_wanted else kernel


def _as_e4m3(stored: Expr) -> Expr:
    steps = narrow.saturated_from(stored) if stored.dtype is DType.UINT8 else None
    return stored if steps is None else ex.apply("nearest_e4m3", steps)


def _as_byte(node: Expr) -> Expr:
    if (found := rounded_from(node)) is None:
        return node
    steps, zero = found
    return ex.apply("nearest_byte", _rounded(steps, zero) if zero else steps)


def _as_float(node: Expr) -> Expr:
    """A code that is dequantized at once, as before a residual's sum, never becomes an integer."""
    match node:
        case Apply(name="cast", dtype=DType.FLOAT32, operands=(Apply(name="cast") as whole,)):
            if found := rounded_from(whole.operands[0] if whole.dtype is DType.INT32 else whole):
                return ex.apply("byte_range", _rounded(*found))
    return node


def _in_whole_registers(node: Expr) -> Expr:
    """A window's maximum of bytes would be packed and unpacked again at each step."""
    match node:
        case ex.Fold(operation="max", dtype=DType.UINT8) if isinstance(volume(node.over), int):
            return ex.cast(ex.Fold("max", node.over, ex.cast(node.body, DType.UINT32)), node.dtype)
    return node


def _rounded(steps: Expr, zero: int) -> Expr:
    """Exact near the range of a byte. Adding the zero point first would round twice."""
    return steps + ROUNDER - (ROUNDER - zero)
