"""Chooses the float32 tensors that a precision stores in the format that its products read."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import (
    ContractionKernel,
    Kernel,
    LoopKernel,
    QuantizingKernel,
    ScatterKernel,
    SerialKernel,
)
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import Array, DType
from lockstep.errors import UnsupportedModel
from lockstep.program.target import CudaTarget

_LARGEST_HALF = 65504.0


def rounded_tensors(
    kernels: Sequence[Kernel], drafts: Drafts, boundary: Collection[Tensor]
) -> set[Tensor]:
    """What a product reads is rounded anyway, and a convolution's result is an activation.

    Everything else stays wide, such as masks with huge values, coordinates, and sums before a norm.
    So does all that a kernel with one of the `wide` nodes reads and writes.
    """
    target, precision = drafts.target, drafts.context.precision
    if drafts.rounds_for_amx:
        candidates = _rounded_for_amx(kernels, drafts)
    elif not isinstance(target, CudaTarget) or precision == "fp32":
        return set()
    elif precision != "tf32":
        candidates = drafts.operands | {x.output for x in kernels if _is_convolution(x, drafts)}
        # Without its quantization, a product would read it.
        candidates |= {x.output for x in kernels if isinstance(x, QuantizingKernel)}
    elif target.triton is None:
        return set()
    else:
        candidates = drafts.operands - {x.output for x in kernels if isinstance(x, SerialKernel)}
    for kernel in (kernel for kernel in kernels if kernel.origins & drafts.context.wide):
        candidates -= {kernel.output, *(load.tensor for load in kernel.reads())}
    candidates -= drafts.exact
    # A scatter that combines reads its output back.
    candidates -= {x.output for x in kernels if isinstance(x, ScatterKernel) and x.operation}
    rounded = {x for x in candidates if x.dtype is DType.FLOAT32 and x not in boundary}
    if precision == "fp16":
        _require_halves([x.data for x in rounded if x.data is not None and x.data.size])
    return rounded


def _rounded_for_amx(kernels: Sequence[Kernel], drafts: Drafts) -> set[Tensor]:
    """What only the matrix unit multiplies, and what one convolution passes to another on it.

    The latter halves the traffic of a residual. Rounding the inputs of depthwise convolutions and
    norms too would add up to half to a network's error.
    """
    read_beside_amx, read_exactly, must_be_wide = set[Tensor](), set[Tensor](), set[Tensor]()
    for kernel in kernels:
        reads = {load.tensor for load in kernel.reads()}
        if isinstance(kernel, ContractionKernel) and kernel.product.unit == "amx":
            read_beside_amx |= reads
            read_exactly.update(
                load.tensor for load in loads_in(kernel.value, *kernel.left.load.children)
            )
        elif isinstance(kernel, LoopKernel):
            read_exactly |= reads
        else:
            # Products on the vector units cannot read a narrow operand.
            must_be_wide |= reads
    stored = [x for x in kernels if x.output in read_beside_amx]
    must_be_wide.update(x.output for x in stored if isinstance(x, SerialKernel))
    rounded = [x for x in stored if x.output not in read_exactly or _is_convolution(x, drafts)]
    return {kernel.output for kernel in rounded} - must_be_wide


def _is_convolution(kernel: Kernel, drafts: Drafts) -> bool:
    if isinstance(kernel, LoopKernel):
        return bool(kernel.folds and kernel.origins & drafts.depthwise_nodes)
    return kernel.kind == "conv"


def _require_halves(arrays: Sequence[Array]) -> None:
    for weights in arrays:
        largest = max(float(np.max(weights)), -float(np.min(weights)))
        if _LARGEST_HALF < largest < np.inf:
            raise UnsupportedModel(
                f"A weight of {largest:g} does not fit into float16, whose limit is "
                f"{_LARGEST_HALF:g}. Use the precision fp32 or tf32, or let `lockstep build` with "
                "--inputs keep it wide."
            )
