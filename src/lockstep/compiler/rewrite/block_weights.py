"""Finds block-quantized weights in the map that decodes them for a matrix product.

Any format will do whose element is `level * scale + offset`, where the level is an integer and
the others are the same for a block of the depth. Its levels are packed anew, in the fewest bits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.block_matrix import (
    LONGEST_BLOCK,
    SHORTEST_BLOCK,
    BlockMatrix,
    pack_fields,
)
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.interpreter import fold_constant
from lockstep.compiler.ir.sizes import Index, Symbol, ceil_divide, high, loop_indices, minimum
from lockstep.compiler.ir.traversal import inline, substitute, tensors_in
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood, whole
from lockstep.dtypes import Array

_BLOCKS = [1 << x for x in range(LONGEST_BLOCK.bit_length()) if 1 << x >= SHORTEST_BLOCK][::-1]
# So many weights are decoded at a time, which keeps NumPy's temporaries in the cache.
_STRETCH = 1 << 17
_MOST_PADDING = 1 / 8
_LARGEST_LEVEL, _CODEBOOK_ENTRIES = 255, 16


def keep_packed(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """Keeps a product's quantized weights packed. Those without blocks are decoded once, now."""
    if not isinstance(step, prim.MatMul) or (weight := _decoded_weight(graph, step.right)) is None:
        return None
    *_, depth, column = loop_indices(step.right.shape)
    is_plain = step.left.shape[-1] == step.right.shape[-2] and step.left.dtype.bits <= 32
    if is_plain and isinstance(depth, Index) and isinstance(column, Index):
        blocks = _blocks_for(high(depth.extent))
        terms = next(filter(None, (_in_blocks(weight, column, depth, x) for x in blocks)), None)
        if terms and (matrix := terms.packed()):
            return _product_with(step, matrix)
    decoded = Tensor(f"{step.right}.decoded", step.right.dtype, step.right.shape)
    decoded.data = fold_constant(prim.Map(decoded, weight))
    return [replace(step, right=decoded)]


def _blocks_for(depth: int) -> list[int]:
    """The lengths to try: those that divide the depth, then those that need little padding."""
    fitting = [block for block in _BLOCKS if -depth % block <= _MOST_PADDING * depth]
    return sorted(fitting, key=lambda block: depth % block != 0)


def _product_with(step: prim.MatMul, matrix: BlockMatrix) -> list[prim.Primitive]:
    """Zeros fill the left operand up to whole blocks."""
    (*rows, depth), origins = step.left.shape, step.origins
    if depth == matrix.shape[1]:
        return [prim.BlockMatMul(step.output, step.left, matrix, origins=origins)]
    padded = Tensor(f"{step.output}.padded", step.left.dtype, (*rows, matrix.shape[1]))
    at = loop_indices(padded.shape)
    return [
        prim.Map(padded, ex.load(step.left, at, ex.less(at[-1], depth)), origins=origins),
        prim.BlockMatMul(step.output, padded, matrix, origins=origins),
    ]


def _decoded_weight(graph: Neighbourhood, right: Tensor) -> Expr | None:
    """An element of a float matrix that a map makes of constants with a bit or more for each."""
    *leading, depth, columns = right.shape
    if set(leading) - {1} or not (isinstance(depth, int) and isinstance(columns, int)):
        return None
    source = graph.through_views(whole(right))
    if not isinstance(source, Load) or (body := graph.body_of(source.tensor)) is None:
        return None
    arrays = [tensor.data for tensor in tensors_in(body)]
    if any(x is None for x in arrays) or not right.dtype.is_float:
        return None
    weight, stored = inline(source, body), sum(x.nbytes for x in arrays if x is not None)
    return weight if 0 < depth * columns <= 8 * stored and not symbols_in(weight) else None


@dataclass(frozen=True, kw_only=True)
class _Terms:
    """The parts of a weight, over its column, its block and its place `within` that."""

    axes: tuple[Index, Index, Index]
    level: Expr
    scale: Expr
    offset: Expr | None

    def packed(self) -> BlockMatrix | None:
        scales = self._for_each_block(self.scale)
        offsets = None if self.offset is None else self._for_each_block(self.offset)
        if not np.isfinite(scales).all() or (levels := self._levels()) is None:
            return None
        return _in_fewest_bits(levels, scales, offsets)

    def _for_each_block(self, value: Expr) -> Array:
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(Grid(self.axes[:2], {}, {}).full(value))

    def _levels(self) -> Array | None:
        column, *others = self.axes
        levels = np.empty(Grid(self.axes, {}, {}).shape, np.int16)
        height = math.ceil(_STRETCH / levels[0].size)
        for first in range(0, len(levels), height):
            part = levels[first : first + height]
            row, start = Index("row", len(part)), Symbol("start", 0, len(levels) - len(part))
            level = substitute(self.level, {column: start + row})
            with np.errstate(all="ignore"):
                values = Grid((row, *others), {start.name: first}, {}).full(level)
                part[...] = values
            if not np.array_equal(part, values):
                return None
        return levels


def _in_blocks(weight: Expr, column: Index, depth: Index, block: int) -> _Terms | None:
    number, within = Index("block", ceil_divide(depth.extent, block)), Index("within", block)
    weight = substitute(weight, {depth: number * block + within})
    offset = None
    match weight:
        case ex.Apply(name="round_half", operands=(exact,)):
            weight = exact
    match weight:
        case ex.Apply(name="add", operands=(scaled, shift)) if within not in shift.indices:
            weight, offset = scaled, shift
        case ex.Apply(name="sub", operands=(scaled, shift)) if within not in shift.indices:
            weight, offset = scaled, -shift
    if not (isinstance(weight, ex.Apply) and weight.name == "mul"):
        return None
    scale, level = sorted(weight.operands, key=lambda x: within in x.indices)
    if within in scale.indices:
        return None
    # A last block that is not full repeats its last weight.
    level = substitute(level, {within: minimum(within, depth.extent - 1 - number * block)})
    return _Terms(axes=(column, number, within), level=level, scale=scale, offset=offset)


def _in_fewest_bits(levels: Array, scales: Array, offsets: Array | None) -> BlockMatrix | None:
    """The smallest packing: with one zero point, else one for each block, else a codebook."""
    lowest, highest = levels.min(axis=-1), levels.max(axis=-1)
    low, high = int(lowest.min()), int(highest.max())
    if max(-low, high) > _LARGEST_LEVEL or (bits := _bits_for((highest - lowest).max())) is None:
        return None
    zero_points: Array | int = -low if _bits_for(high - low) == bits else -lowest
    codebook = _codebook(levels) if bits > 4 else None
    if codebook is None:
        levels += np.asarray(zero_points, np.int16)[..., None]
    else:
        codes = np.zeros(2 * _LARGEST_LEVEL + 1, np.uint8)
        codes[codebook] = np.arange(len(codebook))
        levels, bits, zero_points = np.array([codes[row] for row in levels]), 4, 0
    return BlockMatrix(
        codes=pack_fields(levels.reshape(len(levels), -1), bits),
        bits=bits,
        block=levels.shape[-1],
        scales=scales,
        zero_points=zero_points,
        offsets=offsets,
        codebook=None if codebook is None else tuple(map(float, codebook)),
    )


def _bits_for(span: int) -> int | None:
    return next((bits for bits in (2, 4, 8) if span < 1 << bits), None)


def _codebook(levels: Array) -> Array | None:
    entries = np.unique(levels[0])
    for row in levels[1:]:
        if len(entries) > _CODEBOOK_ENTRIES:
            break
        entries = np.union1d(entries, row[~np.isin(row, entries, kind="table")])
    return np.resize(entries, _CODEBOOK_ENTRIES) if len(entries) <= _CODEBOOK_ENTRIES else None
