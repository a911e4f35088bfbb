"""Matrix products whose tiles would be mostly padding, as maps and reductions."""

from __future__ import annotations

import functools

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size, loop_indices
from lockstep.compiler.schedule.kernels import estimate
from lockstep.compiler.schedule.operands import Drafts, as_stored
from lockstep.program.target import CudaTarget

# Those of a transformation of points or of colours.
_FEW_COORDINATES = 4
# With so few columns, a tile's addresses and stores outweigh a longer sum too.
_FEW_FEATURES, _FEW_COLUMNS_ON_THE_CPU, _FEW_COLUMNS_ON_THE_GPU = 8, 3, 16
_MOST_TINY_RESULTS, _LONGEST_TINY_SUM = 256, 32
# A single tile takes no time in any form.
_FEWEST_RESULTS = 256
_LONG_SIDE = 16


def without_tiles(step: prim.MatMul, drafts: Drafts) -> list[prim.Compute] | None:
    if not step.output.dtype.is_float or any(0 in x.shape for x in step.inputs):
        return None
    if estimate(step.output.size) < _FEWEST_RESULTS:
        return None
    depth, columns = step.right.shape[-2:]
    on_cpu = not isinstance(drafts.target, CudaTarget)
    few = _FEW_COLUMNS_ON_THE_CPU if on_cpu else _FEW_COLUMNS_ON_THE_GPU
    longest = _FEW_FEATURES if sizes.high(columns) <= few else _FEW_COORDINATES
    is_short = isinstance(depth, int) and depth <= longest
    # The GPU has a kernel of its own for one column.
    if not (is_short or (on_cpu and columns == 1) or _is_a_thin_batch(step, drafts)):
        return None
    if not drafts.ledger.allow("thin_products", step.origins):
        return None
    if is_short:
        if on_cpu:
            _store_shared_lines(step, drafts)
        terms = (_term(step, k) for k in range(sizes.high(depth)))
        return [prim.Map(step.output, functools.reduce(Expr.__add__, terms), origins=step.origins)]
    term = _term(step, *loop_indices([depth], "r"))
    return [prim.Reduce(step.output, "add", (depth,), term, origins=step.origins)]


def _store_shared_lines(step: prim.MatMul, drafts: Drafts) -> None:
    """Each row would otherwise gather them anew through a view, such as a transposition."""
    is_shared = min(map(estimate, step.output.shape[-2:])) >= _LONG_SIDE
    if is_shared and step.right in drafts.definitions and step.right not in drafts.layouts:
        drafts.layouts.fix_row_major(step.right)
        drafts.kept.add(step.right)


def _is_a_thin_batch(step: prim.MatMul, drafts: Drafts) -> bool:
    """Whether each product has a right operand of its own, which few results share."""
    *batch, depth, columns = step.right.shape
    rows = step.left.shape[-2]
    if all(extent == 1 for extent in batch) or drafts.picks_weights(step.right):
        return False
    # The CPU has a kernel of its own for few rows.
    if columns == 1 or (rows == 1 and isinstance(drafts.target, CudaTarget)):
        return True
    is_tiny = sizes.high(rows) * sizes.high(columns) <= _MOST_TINY_RESULTS
    return is_tiny and sizes.high(depth) <= _LONGEST_TINY_SUM


def _term(step: prim.MatMul, depth: Size) -> Expr:
    *leading, row, column = loop_indices(step.output.shape)
    left = _broadcast(step.left, (*leading, row, depth))
    return left * _broadcast(step.right, (*leading, depth, column))


def _broadcast(tensor: Tensor, at: Shape) -> Expr:
    pairs = zip(tensor.shape, at, strict=True)
    return as_stored(tensor[tuple(0 if extent == 1 else index for extent, index in pairs)])
