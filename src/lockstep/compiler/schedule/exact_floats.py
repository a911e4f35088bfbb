"""Products of small integers on float hardware, whose sums are exact for as long as they are small.

A sum that could pass 2²⁴ is cut into parts along its depth, which are added as integers.
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size, loop_indices
from lockstep.compiler.schedule.half_codes import stored_as_halves
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.ranges import limits_of
from lockstep.dtypes import Array, DType
from lockstep.program.target import CudaTarget

_LARGEST_SUM = 1 << 24
# Those of bytes less their zero point. Every float format of the GPU holds them.
_LARGEST_OPERAND = 255
_MOST_PARTS = 8
# A part starts at a whole step of the tensor cores.
_DEPTH_MULTIPLE = 32

_Product = prim.Conv | prim.MatMul
_Limits = tuple[int, int]


def in_exact_floats(step: _Product, drafts: Drafts) -> list[prim.Compute] | None:
    limits = [limits_of(x[loop_indices(x.shape)], drafts) for x in step.inputs]
    if max(map(abs, itertools.chain(*limits))) > _LARGEST_OPERAND:
        return None
    cuts = _cuts(step, *limits)
    if cuts is None or not drafts.ledger.allow("exact_floats", step.origins):
        return None
    dtype = DType.FLOAT16 if isinstance(drafts.target, CudaTarget) else DType.FLOAT32
    at, parts = loop_indices(step.output.shape), list[prim.Compute]()
    operands = [
        (stored_as_halves(x, drafts, step.origins) if dtype is DType.FLOAT16 else None)
        or _converted(x, dtype, step, parts)
        for x in step.inputs
    ]
    total = ex.scalar(0, DType.INT32)
    for number, span in enumerate(itertools.pairwise(cuts)):
        sums = Tensor(f"{step.output}.part{number}", DType.FLOAT32, step.output.shape)
        left, right = (
            x if len(cuts) == 2 else _sliced(x, axis, span, step, parts)
            for x, axis in zip(operands, _depth_axes(step), strict=True)
        )
        if isinstance(step, prim.Conv):
            parts.append(dataclasses.replace(step, output=sums, image=left, weights=right))
        else:
            parts.append(dataclasses.replace(step, output=sums, left=left, right=right))
        drafts.exact.add(sums)
        total += ex.cast(sums[at], DType.INT32)
    return [*parts, prim.Map(step.output, total, origins=step.origins)]


def _depth_axes(step: _Product) -> tuple[int, int]:
    return (1, 1) if isinstance(step, prim.Conv) else (step.left.rank - 1, step.right.rank - 2)


def _cuts(step: _Product, left: _Limits, right: _Limits) -> list[Size] | None:
    """The ends of the fewest parts whose sums are exact, in any order of their terms."""
    weights, axis = step.inputs[1], _depth_axes(step)[1]
    depth, window = weights.shape[axis], weights.shape[2:] if isinstance(step, prim.Conv) else ()
    largest_term = max(map(abs, left)) * max(map(abs, right))
    if sizes.high(depth * sizes.product(window)) * largest_term <= _LARGEST_SUM:
        return [0, depth]
    if weights.data is None:
        return None
    values, length = np.moveaxis(weights.data, axis, -1), weights.data.shape[axis]
    if isinstance(step, prim.Conv):
        values = values.reshape(len(values), -1, length)
    else:
        values = values.reshape(-1, 1, length)
    is_grouped = isinstance(step, prim.Conv) and step.groups > 1
    for count in range(1, 2 if is_grouped else _MOST_PARTS + 1):
        stride = sizes.high(sizes.round_up(-(-length // count), _DEPTH_MULTIPLE))
        starts = range(0, length, stride)
        if all(_largest_sum(values[..., x : x + stride], left) <= _LARGEST_SUM for x in starts):
            return [*starts, length]
    return None


def _largest_sum(weights: Array, left: _Limits) -> int:
    """Of any of the terms of one of the columns, which lie along the first axis."""
    rising = np.maximum(weights, 0).sum(axis=(1, 2), dtype=np.int64)
    falling = rising - weights.sum(axis=(1, 2), dtype=np.int64)
    below, above = -left[0], left[1]
    return int(
        max((rising * above + falling * below).max(), (rising * below + falling * above).max())
    )


def _converted(x: Tensor, dtype: DType, step: _Product, parts: list[prim.Compute]) -> Tensor:
    copy = Tensor(f"{step.output}.{len(parts)}.{x}", dtype, x.shape)
    if x.data is None:
        element = ex.cast(x[loop_indices(x.shape)], dtype)
        parts.append(prim.Map(copy, element, origins=step.origins))
    else:
        copy.data = x.data.astype(dtype.numpy)
    return copy


def _sliced(
    x: Tensor, axis: int, span: tuple[Size, Size], step: _Product, parts: list[prim.Compute]
) -> Tensor:
    start, stop = span
    piece = Tensor(f"{x}.{start}", x.dtype, (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))
    if x.data is None:
        at = loop_indices(piece.shape)
        element = x[*at[:axis], start + at[axis], *at[axis + 1 :]]
        parts.append(prim.Map(piece, element, origins=step.origins))
    else:
        piece.data = x.data.take(range(sizes.high(start), sizes.high(stop)), axis)
    return piece
