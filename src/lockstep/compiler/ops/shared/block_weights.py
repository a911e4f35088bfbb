"""Products with constant weights that are quantized in blocks, which stay packed."""

from __future__ import annotations

import math

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.block_matrix import LONGEST_BLOCK, SHORTEST_BLOCK, BlockMatrix
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import Array, DType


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
        zero_points, offsets = 0, -zero_points.astype(np.float32) * scales.astype(np.float32)

    def for_each_part(values: Array) -> Array:
        return values if length == block else np.repeat(values, block // length, axis=1)

    return BlockMatrix(
        codes=codes,
        bits=bits,
        block=length,
        scales=for_each_part(scales),
        zero_points=zero_points if isinstance(zero_points, int) else for_each_part(zero_points),
        offsets=None if offsets is None else for_each_part(offsets),
        codebook=codebook,
    )


def block_product(
    b: Builder, x: Tensor, weights: BlockMatrix, depth: int, *, may_quantize: bool = False
) -> Tensor:
    """`x` times the first `depth` weights of each row, in float32."""
    if x.rank == 0 or x.dtype.computed is not DType.FLOAT32:
        raise ex.TypeMismatch("a matrix product needs operands of one type and of rank 1 or more")
    (columns, padded_depth), rows = weights.shape, x.shape[:-1]
    problem = "the inner sizes of the shapes {} and {} differ"
    b.require(ex.equal(x.shape[-1], depth), problem, x.shape, (depth, columns))

    def padded(*at: Size) -> Expr:
        return ex.load(x, at, ex.less(at[-1], depth))

    left = (
        x if x.shape[-1] == padded_depth == depth else b.map(x.dtype, (*rows, padded_depth), padded)
    )
    output = b.tensor(DType.FLOAT32, (*rows, columns))
    is_integer = weights.offsets is None and weights.codebook is None
    b.emit(prim.BlockMatMul(output, left, weights, may_quantize and is_integer))
    return output
