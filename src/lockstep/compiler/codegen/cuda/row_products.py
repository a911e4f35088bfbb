"""A matrix times a vector, on either side, as a reduction for each result."""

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
from lockstep.compiler.schedule.formats import FLOAT32
from lockstep.dtypes import DType

# A smaller matrix takes no longer in a tile that is mostly padding.
_FEWEST_ELEMENTS = {DType.FLOAT32: 1 << 20, DType.FLOAT64: 1 << 14}
_FEW_COLUMNS, _SHORTEST_ROW = 4, 64
# Batches of shorter ones are mostly attention's, for which these kernels would be compiled in vain.
_SHORTEST_ROW_IN_A_BATCH = 257


def is_row_product(kernel: kernels.ContractionKernel) -> Size:
    """1 where one row meets a large matrix that no other kernel streams, and otherwise 0."""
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


def has_few_columns(kernel: kernels.ContractionKernel) -> Size:
    """1 where free columns turn out so few that a tile is mostly padding, and otherwise 0."""
    depth, columns = kernel.depth.extent, kernel.column.extent
    is_plain = not kernel.taps and kernel.product.left is FLOAT32
    shortest = _SHORTEST_ROW_IN_A_BATCH if kernel.batch else _SHORTEST_ROW
    if not (is_plain and isinstance(depth, int) and depth >= shortest):
        return 0
    return 0 if isinstance(columns, int) else 1 - exceeds(columns, _FEW_COLUMNS)


def build_row_product(
    request: Request, kernel: kernels.ContractionKernel, chosen: Size
) -> list[Built]:
    reduction = _as_reduction(kernel, (kernel.column,), across_rows=_lies_row_by_row(kernel))
    reduction = kernels.substitute_in(reduction, dict.fromkeys(kernel.rows, 0))
    return build_teams(request, reduction, sizes.if_nonempty(chosen, kernels.volume(kernel.rows)))


def build_few_columns(
    request: Request, kernel: kernels.ContractionKernel, chosen: Size
) -> list[Built]:
    return build_teams(request, _as_reduction(kernel, kernel.axes, across_rows=False), chosen)


def _as_reduction(
    kernel: kernels.ContractionKernel, results: kernels.Axes, *, across_rows: bool
) -> kernels.LoopKernel:
    sums = ex.fold("add", (kernel.depth,), legalize(kernel.left.element * kernel.right.element))
    value = replace(kernel.value, {ex.Accumulator(sums.dtype): sums})
    return kernels.LoopKernel(kernel.place, value, results, across_rows=across_rows)
