"""The float32 tensors that a narrow mode keeps in the form that its products read."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import AmxKernel, Kernel, LoopKernel, SerialKernel
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.splitting import HALF_TF32_PLACE
from lockstep.dtypes import Array, DType
from lockstep.errors import UnsupportedModel
from lockstep.program.target import CudaTarget

NARROW_TYPES = {"fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}
_LARGEST_HALF = 65504.0


def narrowed_tensors(
    kernels: Sequence[Kernel], drafts: Drafts, boundary: Collection[Tensor]
) -> set[Tensor]:
    """What a product reads is rounded anyway, and a convolution's result is an activation.

    Everything else stays wide, such as masks with huge values, coordinates, and sums before a norm.
    So does all that a kernel with one of the `wide` nodes reads and writes.
    """
    target, precision = drafts.target, drafts.context.precision
    if drafts.rounds_for_amx:
        candidates = _narrowed_for_amx(kernels, drafts)
    elif not isinstance(target, CudaTarget) or precision == "fp32":
        return set()
    elif precision != "tf32":
        candidates = drafts.operands | {x.output for x in kernels if _is_convolution(x, drafts)}
    elif target.triton is None:
        return set()
    else:
        candidates = drafts.operands - {x.output for x in kernels if isinstance(x, SerialKernel)}
    for kernel in (kernel for kernel in kernels if kernel.origins & drafts.context.wide):
        candidates -= {kernel.output, *(load.tensor for load in kernel.reads())}
    narrowed = {x for x in candidates if x.dtype is DType.FLOAT32 and x not in boundary}
    if precision == "fp16":
        _require_halves([x.data for x in narrowed if x.data is not None and x.data.size])
    return narrowed


def _narrowed_for_amx(kernels: Sequence[Kernel], drafts: Drafts) -> set[Tensor]:
    """What only the matrix unit multiplies, and what one convolution passes to another on it.

    The latter halves the traffic of a residual. Rounding the inputs of depthwise convolutions and
    norms too would add up to half to a network's error.
    """
    read_beside_amx, read_exactly, must_be_wide = set[Tensor](), set[Tensor](), set[Tensor]()
    for kernel in kernels:
        reads = {load.tensor for load in kernel.reads()}
        if isinstance(kernel, AmxKernel):
            read_beside_amx |= reads
            read_exactly.update(
                load.tensor for load in loads_in(kernel.value, *kernel.left.children)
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


def nudged(value: Expr) -> Expr:
    """How `tf32` stores an operand: half a place of TF32 further from zero.

    Tensor cores cut off the low bits, which then rounds to the nearest. Any other reader takes the
    nudge back, and loses nothing. A NaN with every bit set would overflow, so it is replaced.
    """
    bits = ex.bitcast(ex.select(ex.is_nan(value), np.nan, value), DType.INT32)
    return ex.bitcast(bits + HALF_TF32_PLACE, DType.FLOAT32)


def nudged_values(values: Array) -> Array:
    plain = np.where(np.isnan(values), np.nan, values).astype(np.float32)
    nudged_bits: Array = np.asarray(plain.view(np.int32) + np.int32(HALF_TF32_PLACE))
    return nudged_bits.view(np.float32)


def without_nudge(load: Load) -> Expr:
    exact = ex.bitcast(ex.bitcast(load, DType.INT32) - HALF_TF32_PLACE, DType.FLOAT32)
    return ex.select(load.guard, exact, 0)


def nudged_load_in(operand: Expr) -> Load | None:
    """The load, if the operand is nothing but the exact value of a nudged one."""
    floats = [load for load in loads_in(operand) if load.dtype is DType.FLOAT32]
    return next((load for load in floats if without_nudge(load) is operand), None)
