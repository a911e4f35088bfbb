"""Results whose layout is fixed against a kernel's lanes, as a convolution's last output is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.kernels import (
    ContractionKernel,
    Kernel,
    LoopKernel,
    estimate,
    variables,
)
from lockstep.compiler.schedule.layouts import order_loops
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# Smaller results stay in the cache, where storing one element at a time costs less than a pass.
_FEWEST_ELEMENTS = 1 << 15
_FEWEST_LANES, _SHORTEST_STRIDE = 12, 16
# An epilogue for so few columns leaves most lanes empty.
_THIN_COLUMNS, _CHEAP_EPILOGUE = 4, 8


def thin_sums(kernels: Sequence[Kernel]) -> set[Tensor]:
    """The results of contractions with few columns, whose epilogue is faster as its own pass."""
    thin = {
        kernel.output
        for kernel in kernels
        if isinstance(kernel, ContractionKernel)
        and sizes.high(kernel.column.extent) <= _THIN_COLUMNS
        and estimate(kernel.output.size) >= _FEWEST_ELEMENTS
    }
    costly = [x for x in kernels if cost_of(x.value) > _CHEAP_EPILOGUE] if thin else []
    return thin & {load.tensor for kernel in costly for load in kernel.reads()}


def with_staged_store(kernel: Kernel, drafts: Drafts) -> list[Kernel]:
    """Splits a kernel whose lanes would scatter: one stores vectors, and a second transposes.

    A plain contraction transposes each block by itself. On the GPU, this is for windows of
    looked-up pixels. Other kernels transpose in their tiles.
    """
    on_cpu = isinstance(drafts.target, CpuTarget)
    match kernel:
        case ContractionKernel() if on_cpu:
            lanes = kernel.column
        case LoopKernel(across_rows=True, inner=(), rows=(*_, lanes)) if on_cpu or _pools(kernel):
            pass
        case _:
            return [kernel]
    place, output, layouts = kernel.target, kernel.output, drafts.layouts
    is_large = estimate(output.size) >= _FEWEST_ELEMENTS and estimate(lanes.extent) >= _FEWEST_LANES
    if (
        not is_large
        or layouts.stride(place, lanes) < _SHORTEST_STRIDE
        or place.guard is not ex.TRUE
    ):
        return [kernel]
    at = sizes.loop_indices(output.shape)
    runs = [x for x, index in zip(at, place.at, strict=True) if _steps_with(index, lanes)]
    if len(runs) != 1 or not drafts.ledger.allow("stage_store", kernel.origins):
        return [kernel]
    if isinstance(kernel, ContractionKernel) and _can_transpose(kernel, drafts):
        return [dataclasses.replace(kernel, transposes=True)]
    staged = ex.Load(Tensor(f"{output}.staged", output.dtype, output.shape), place.at, ex.TRUE)
    order = [at[axis] for axis in layouts.order_of(output) if at[axis] is not runs[0]]
    layouts.fix_for(ex.Load(staged.tensor, at, ex.TRUE), variables((*order, *runs)))
    copy = LoopKernel(output[at], staged.tensor[at], variables(at), origins=kernel.origins)
    return [dataclasses.replace(kernel, place=staged), order_loops(copy, layouts)]


def _can_transpose(kernel: ContractionKernel, drafts: Drafts) -> bool:
    """Whether it is a plain product of floats, whose result has long runs along its rows."""
    is_plain = type(kernel) is ContractionKernel and kernel.product.unit != "amx"
    is_plain &= not isinstance(kernel.right.format, BlockFormat)
    are_floats = kernel.product.accumulator is DType.FLOAT32 and kernel.value.dtype is DType.FLOAT32
    if not (is_plain and are_floats and kernel.rows):
        return False
    last, offset = kernel.rows[-1], drafts.layouts.offset(kernel.target)
    return sizes.stride_along(offset, last) == 1 and estimate(last.extent) >= _FEWEST_LANES


def _pools(kernel: LoopKernel) -> bool:
    return any(load.computed for load in loads_in(*kernel.folds))


def _steps_with(index: Size, lanes: Index) -> bool:
    """Whether the first lanes are neighbours along this index."""
    return estimate(index, {lanes: _FEWEST_LANES - 1}) - estimate(index) == _FEWEST_LANES - 1
