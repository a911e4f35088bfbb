"""Split-K for a product with few results and a long sum, such as a Gram matrix.

Whole chunks of the depth become a batch of products, whose results a reduction adds up.
"""

from __future__ import annotations

import math

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size, loop_indices
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.target import CudaTarget

_TILE_SIDE = 64
# More tiles than these keep a device busy by themselves.
_MOST_TILES_ON_A_CPU, _MOST_TILES_ON_A_GPU = 4, 32
_LONGEST_WHOLE_SUM, _LONGEST_WHOLE_SUM_OF_WEIGHTS = 4096, 16384
# The partial sums of a chunk are few beside its operands.
_SHORT_CHUNK, _LONG_CHUNK = 256, 1024
_MOST_COLUMNS_OF_WEIGHTS = _LONG_CHUNK // 8


def in_chunks(step: prim.MatMul, drafts: Drafts) -> list[prim.Compute] | None:
    """Where the sizes of a run do not call for it, there are no chunks, and the tail is all."""
    is_split = _is_worth_splitting(step, drafts)
    if is_split == 0 or not drafts.ledger.allow("split_depth", step.origins):
        return None
    *leading, rows, columns = shape = step.output.shape
    depth, dtype = _depth_of(step), step.output.dtype.computed
    length = _SHORT_CHUNK if sizes.high(rows * columns) <= _TILE_SIDE**2 else _LONG_CHUNK
    chunks, parts = depth // length * is_split, list[prim.Compute]()

    def product(name: str, start: Size, count: Size, length: Size) -> Tensor:
        sums = Tensor(f"{step.output}.{name}", dtype, (*leading, count, rows, columns))
        left, right = (
            _chunked(x, axis, (start, count, length), parts, step.origins)
            for x, axis in ((step.left, 1), (step.right, 0))
        )
        parts.append(prim.MatMul(sums, left, right, origins=step.origins))
        drafts.unsplit.add(sums)
        return sums

    partial = product("chunks", 0, chunks, length)
    # This stands in for the compensation between the blocks of the whole sum.
    wide = dtype if isinstance(drafts.target, CudaTarget) else DType.FLOAT64
    # Without a chunk it is empty, which spares a launch.
    total = Tensor(f"{step.output}.total", wide, (sizes.minimum(chunks, 1), *shape))
    term = partial[_in_chunk(loop_indices(total.shape)[1:], *loop_indices([chunks], "r"))]
    parts.append(prim.Reduce(total, "add", (chunks,), ex.cast(term, wide), origins=step.origins))
    at = loop_indices(shape)
    result: Expr = ex.cast(ex.load(total, (0, *at), ex.less(0, chunks)), dtype)
    if (rest := sizes.maximum(depth - chunks * length, 0)) != 0:
        result += product("tail", chunks * length, 1, rest)[_in_chunk(at, 0)]
    return [*parts, prim.Map(step.output, result, origins=step.origins)]


def _depth_of(step: prim.MatMul) -> Size:
    """Both operands have it, but one may know it only by a check, as after a Flatten."""
    return min(step.left.shape[-1], step.right.shape[-2], key=lambda x: not isinstance(x, int))


def _is_worth_splitting(step: prim.MatMul, drafts: Drafts) -> Size:
    """1 or 0. Weights are packed in one way, so for them it never depends on a run."""
    *leading, rows, columns = step.output.shape
    depth, on_gpu = _depth_of(step), isinstance(drafts.target, CudaTarget)
    if not step.output.dtype.is_float or step.output in drafts.unsplit:
        return 0
    if step.right.data is not None:
        is_deep = sizes.high(depth) > _LONGEST_WHOLE_SUM_OF_WEIGHTS
        return int(is_deep and sizes.high(columns) <= _MOST_COLUMNS_OF_WEIGHTS)
    # With both free, as in attention, the kernels would mostly be compiled in vain.
    is_one_fixed = isinstance(depth, int) or isinstance(rows * columns, int)
    if not is_one_fixed or drafts.picks_weights(step.right):
        return 0
    tiles = sizes.product([*leading, *(sizes.ceil_divide(x, _TILE_SIDE) for x in (rows, columns))])
    most = _MOST_TILES_ON_A_GPU if on_gpu else _MOST_TILES_ON_A_CPU
    if math.prod(-(-max(sizes.low(x), 1) // _TILE_SIDE) for x in (rows, columns)) > most:
        return 0
    suits = sizes.clamp(depth - _LONGEST_WHOLE_SUM, 0, 1) * sizes.clamp(most + 1 - tiles, 0, 1)
    return suits if step.left.data is None or isinstance(suits, int) else 0


def _in_chunk(at: Shape, chunk: Size) -> Shape:
    return (*at[:-2], chunk, *at[-2:])


def _chunked(
    x: Tensor,
    axis: int,
    cuts: tuple[Size, Size, Size],
    parts: list[prim.Compute],
    origins: frozenset[int],
) -> Tensor:
    """A view of so many chunks of this length from a start on, along an `axis` of the matrices."""
    start, count, length = cuts
    matrix = (length, x.shape[-1]) if axis == 0 else (x.shape[-2], length)
    view = Tensor(f"{x}.chunks{len(parts)}", x.dtype, (*x.shape[:-2], count, *matrix))
    if x.data is not None:
        first, chunks, step = map(sizes.high, cuts)
        taken = x.data.take(range(first, first + chunks * step), x.rank - 2 + axis)
        split = (chunks, step, -1) if axis == 0 else (-1, chunks, step)
        taken = taken.reshape(*x.data.shape[:-2], *split)
        view.data = taken if axis == 0 else taken.swapaxes(-3, -2).copy()
        return view
    *leading, chunk, row, column = loop_indices(view.shape)
    offset = start + chunk * length
    at = (row + offset, column) if axis == 0 else (row, column + offset)
    parts.append(prim.Map(view, x[*leading, *at], origins=origins))
    return view
