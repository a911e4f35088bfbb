"""Marks the products that may run as warp-specialized kernels, where their sizes make that pay."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.kernels import ContractionKernel, Kernel


def with_specialized_warps(kernel: Kernel, context: Context) -> Kernel:
    if not (isinstance(kernel, ContractionKernel) and context.target.has("wgmma")):
        return kernel
    is_plain = kernel.product.unit == "tensor cores" and not (kernel.batch or kernel.taps)
    if is_plain and context.ledger.allow("specialize_warps", kernel.origins):
        return replace(kernel, may_specialize=True)
    return kernel
