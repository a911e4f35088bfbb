"""The GPU's products with block-quantized weights."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import BlockMatrix
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.block_formats import BlockFormat, Planes, planes_of
from lockstep.compiler.schedule.cuda.matvec import few_rows
from lockstep.compiler.schedule.cuda.products import with_product_as_stored
from lockstep.compiler.schedule.formats import Operand
from lockstep.compiler.schedule.kernels import ContractionKernel, MatVecKernel, has_many_rows
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType


def with_weights(
    kernel: ContractionKernel, stack: BlockMatrix, matrix: Size, drafts: Drafts
) -> MatVecKernel:
    """Few rows read the codes as the file has them. Many read floats that a kernel unpacks.

    `matrix` is the number of the kernel's weights in the stack.
    """
    format, planes = planes_of(stack)
    tensors, origins = [drafts.weights(plane) for plane in planes], kernel.origins

    def loads(column: Size, depth: Size) -> tuple[Expr, ...]:
        positions = zip(tensors, format.positions(depth), strict=True)
        return tuple(Load(tensor, (column, at), ex.TRUE) for tensor, at in positions)

    left = Operand.of(drafts.strided(kernel.left.element, kernel.walk, origins))
    row = matrix * kernel.column.extent + kernel.column
    streamed = Operand(format, loads(row, kernel.depth))
    kernel = replace(kernel, left=left, right=streamed)
    few = few_rows(kernel, streamed, drafts.target)
    if (is_unpacked := has_many_rows(kernel, few)) != 0:
        unpacked = drafts.define(
            "unpacked",
            left.format.planes[0],
            (stack.shape[0] * is_unpacked, kernel.depth.extent),
            lambda column, k: _weight(format, format.named(loads(column, k)), k, drafts),
            origins,
        )
        drafts.operands.add(unpacked)
        right = Operand.of(Load(unpacked, (row, kernel.depth), ex.TRUE))
        kernel = with_product_as_stored(replace(kernel, right=right), drafts.context)
    return MatVecKernel(**vars(kernel), streamed=streamed, few_rows=few)


def _weight(format: BlockFormat, loads: Planes[Expr], depth: Size, drafts: Drafts) -> Expr:
    code = (loads.words >> depth % format.codes_in_a_word * format.bits) & (1 << format.bits) - 1
    if format.codebook is not None:
        codebook = drafts.weights(np.array(format.codebook, np.float32))
        level = codebook[sizes.clamp(ex.to_size(code), 0, len(format.codebook) - 1)]
    else:
        zero_point = format.zero_point if loads.zero_points is None else loads.zero_points
        assert zero_point is not None
        level = ex.cast(code, DType.FLOAT32) - zero_point
    weight = level * loads.scales
    return weight if loads.offsets is None else weight + loads.offsets
