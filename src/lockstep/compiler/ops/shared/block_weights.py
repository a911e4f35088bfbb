"""Products with constant weights that are quantized in blocks, which stay packed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import (
    LONGEST_BLOCK,
    SHORTEST_BLOCK,
    BlockMatrix,
    pack_fields,
    unpack_fields,
)
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import Array, DType

_FEWEST_PACKED_WEIGHTS = 1 << 12


def packed_field(packed: Tensor, at: Shape, bits: int) -> Expr:
    """An element of a tensor whose last axis has several in each byte, the first one lowest."""
    count = 8 // bits
    byte = packed[(*at[:-1], at[-1] // count)]
    return byte if count == 1 else (byte >> at[-1] % count * bits) & (1 << bits) - 1


def block_matrix(
    codes: Array,
    bits: int,
    block: int,
    scales: Array,
    zero_points: Array | int = 0,
    *,
    offsets: Array | None = None,
    codebook: tuple[float, ...] | None = None,
) -> BlockMatrix | None:
    """Blocks of any length are cut into equal ones that the kernels take, if there are such.

    A kernel scales a block's sum, so a scale that is not finite would give other infinities and
    NaNs than it does for each weight.
    """
    length = math.gcd(block, LONGEST_BLOCK)
    if length < SHORTEST_BLOCK or codes.size == 0 or scales.dtype == np.float64:
        return None
    if not np.isfinite(scales).all():
        return None
    if isinstance(zero_points, np.ndarray) and not DType.of(zero_points.dtype).is_integer:
        offsets, zero_points = -zero_points.astype(np.float32) * scales.astype(np.float32), 0

    def for_each_part(values: Array) -> Array:
        return values if length == block else np.repeat(values, block // length, axis=1)

    return BlockMatrix(
        codes=codes,
        bits=bits,
        block=length,
        scales=for_each_part(scales),
        zero_points=zero_points if isinstance(zero_points, int) else for_each_part(zero_points),
        offsets=None if offsets is None else for_each_part(offsets),
        codebook=None if codebook is None else tuple(np.array(codebook, np.float32).tolist()),
    )


def decoded_when_used(b: Builder, dtype: DType, shape: Shape, body: Callable[..., Expr]) -> Tensor:
    """A map that is not folded if it is large, so that its readers can keep the codes packed."""
    if sizes.high(sizes.product(shape)) < _FEWEST_PACKED_WEIGHTS:
        return b.map(dtype, shape, body)
    output = b.tensor(dtype, shape)
    b.emit(prim.Map(output, body(*sizes.loop_indices(shape))))
    return output


def block_product(
    b: Builder,
    x: Tensor,
    weights: BlockMatrix,
    depth: int,
    *,
    may_quantize: bool = False,
    order: Array | None = None,
) -> Tensor:
    """`x` times the first `depth` weights of each row, in float32.

    If the codes of a block are scattered over a row, `order` lists their positions block by block.
    """
    if x.rank == 0 or x.dtype.computed is not DType.FLOAT32:
        raise ex.TypeMismatch("a matrix product needs operands of one type and of rank 1 or more")
    (columns, padded_depth), rows = weights.shape, x.shape[:-1]
    problem = "the inner sizes of the shapes {} and {} differ"
    b.require(ex.equal(x.shape[-1], depth), problem, x.shape, (depth, columns))
    if order is not None and not np.array_equal(order, np.arange(depth)):
        x, weights = _reordered(b, x, weights, order)

    def padded(*at: Size) -> Expr:
        return ex.load(x, at, ex.less(at[-1], depth))

    is_whole = x.shape[-1] == padded_depth == depth
    left = x if is_whole else b.map(x.dtype, (*rows, padded_depth), padded)
    output = b.tensor(DType.FLOAT32, (*rows, columns))
    is_integer = weights.offsets is None and weights.codebook is None
    b.emit(prim.BlockMatMul(output, left, weights, may_quantize and is_integer))
    return output


def _reordered(
    b: Builder, x: Tensor, weights: BlockMatrix, order: Array
) -> tuple[Tensor, BlockMatrix]:
    codes, places, depth = unpack_fields(weights.codes, weights.bits), b.constant(order), len(order)
    codes[:, :depth] = codes[:, order]

    def element(*at: Size) -> Expr:
        return x[*at[:-1], sizes.clamp(ex.to_size(places[at[-1]]), 0, depth - 1)]

    packed = replace(weights, codes=pack_fields(codes, weights.bits))
    return b.map(x.dtype, (*x.shape[:-1], depth), element), packed
