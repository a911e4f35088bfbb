"""One row times a large matrix that no other kernel streams, as a reduction for each column."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.geometry import exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.teams import build_teams
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import replace
from lockstep.compiler.schedule import kernels
from lockstep.dtypes import DType

# A smaller matrix takes no longer in a tile that is mostly padding.
_FEWEST_ELEMENTS = {DType.FLOAT32: 1 << 20, DType.FLOAT64: 1 << 14}


def is_row_product(kernel: kernels.ContractionKernel) -> Size:
    """1 or 0."""
    right, depth = kernel.right.loads[0], kernel.depth.extent
    dtype = kernel.product.accumulator
    is_plain = not (kernel.batch or kernel.taps) and dtype in _FEWEST_ELEMENTS
    if not (is_plain and isinstance(depth, int) and isinstance(right, ex.Load)):
        return 0
    if dtype is DType.FLOAT32 and not _lies_row_by_row(kernel):
        return 0
    is_large = exceeds(depth * kernel.column.extent, _FEWEST_ELEMENTS[dtype])
    return is_large * (1 - kernels.has_many_rows(kernel, 1))


def _lies_row_by_row(kernel: kernels.ContractionKernel) -> bool:
    return sizes.stride_along(kernel.right.planes[0].at[0], kernel.column) == 1


def build_row_product(
    request: Request, kernel: kernels.ContractionKernel, chosen: Size
) -> list[Built]:
    sums = ex.fold("add", (kernel.depth,), legalize(kernel.left.element * kernel.right.element))
    value = replace(kernel.value, {ex.Accumulator(sums.dtype): sums})
    reduction = kernels.LoopKernel(
        kernel.place, value, (kernel.column,), across_rows=_lies_row_by_row(kernel)
    )
    reduction = kernels.substitute_in(reduction, dict.fromkeys(kernel.rows, 0))
    return build_teams(request, reduction, sizes.if_nonempty(chosen, kernels.volume(kernel.rows)))
