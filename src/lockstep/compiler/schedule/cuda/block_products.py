"""The GPU's products with block-quantized weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import BlockMatrix
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.block_formats import BlockFormat, Planes, planes_of
from lockstep.compiler.schedule.cuda.matvec import MMA_ROWS, few_rows, suits_tiles
from lockstep.compiler.schedule.cuda.products import with_product_as_stored
from lockstep.compiler.schedule.formats import Operand
from lockstep.compiler.schedule.kernels import (
    ContractionKernel,
    Kernel,
    MatVecKernel,
    has_many_rows,
    substitute_in,
)
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType

# Two panels are alive at a time. Each may take this much, or this share of all packed weights.
PANEL_BYTES, _PANELS_IN_THE_MODEL = 32 << 20, 24
# The columns of the widest tile.
_PANEL_MULTIPLE = 256


def with_weights(
    kernel: ContractionKernel, stack: BlockMatrix, matrix: Size, drafts: Drafts
) -> MatVecKernel:
    """Few rows read the codes as the file has them, and so do many of float16 on tensor cores.

    Others read floats that a kernel unpacks. `matrix` numbers the kernel's weights in the stack.
    """
    format, planes = planes_of(stack)
    tensors, origins = [drafts.weights(plane) for plane in planes], kernel.origins

    row = matrix * kernel.column.extent + kernel.column
    positions = zip(tensors, format.positions(kernel.depth), strict=True)
    streamed = Operand(format, tuple(Load(x, (row, at), ex.TRUE) for x, at in positions))
    left = Operand.of(drafts.strided(kernel.left.element, kernel.walk, origins))
    kernel = replace(kernel, left=left, right=streamed)
    may_tile = suits_tiles(kernel, streamed, drafts.target) and has_many_rows(kernel, MMA_ROWS) != 0
    if may_tile and drafts.ledger.allow("decode_tiles", origins):
        tiled = MatVecKernel(
            **vars(kernel), streamed=streamed, few_rows=MMA_ROWS, decodes_tiles=True
        )
        return with_product_as_stored(tiled, drafts.context)
    few = few_rows(kernel, streamed, drafts.target)
    product = MatVecKernel(**vars(kernel), streamed=streamed, few_rows=few)
    if has_many_rows(product, few) == 0:
        return product
    unpacked = _unpack(product, 0, stack.shape[0], drafts)
    right = Operand.of(Load(unpacked, (row, kernel.depth), ex.TRUE))
    return with_product_as_stored(replace(product, right=right), drafts.context)


def _unpack(kernel: MatVecKernel, first: Size, count: int, drafts: Drafts) -> Tensor:
    """Floats for `count` rows of the planes, from the `first` on. It is empty for few rows."""
    format = kernel.streamed.format
    assert isinstance(format, BlockFormat)

    def weight(column: Size, depth: Size) -> Expr:
        positions = zip(kernel.streamed.planes, format.positions(depth), strict=True)
        loads = [Load(plane.tensor, (first + column, at), ex.TRUE) for plane, at in positions]
        return _weight(format, format.named(loads), depth, drafts)

    shape = count * has_many_rows(kernel, kernel.few_rows), kernel.depth.extent
    unpacked = drafts.define(
        "unpacked", kernel.left.format.planes[0], shape, weight, kernel.origins
    )
    drafts.operands.add(unpacked)
    return unpacked


def unpack_in_panels(kernels: Sequence[Kernel], drafts: Drafts) -> list[Kernel]:
    """A matrix whose floats would take too much memory is multiplied a panel at a time."""
    products = [
        x
        for x in kernels
        if isinstance(x, MatVecKernel) and isinstance(x.streamed.format, BlockFormat)
    ]
    planes = {plane.tensor for x in products for plane in x.streamed.planes}
    packed = sum(x.data.nbytes for x in planes if x.data is not None)
    most_bytes = max(packed // _PANELS_IN_THE_MODEL, PANEL_BYTES)
    # A product may share its output with a scatter that follows, so kernels go by their identity.
    replacements: dict[int, list[Kernel]] = {}
    unneeded: set[Tensor] = set()
    for kernel in products:
        if kernel.right.format is kernel.streamed.format or kernel.streamed.load.computed:
            continue
        column_bytes = sizes.high(kernel.depth.extent) * kernel.right.format.itemsize
        most = max(most_bytes // column_bytes // _PANEL_MULTIPLE, 1) * _PANEL_MULTIPLE
        is_large = sizes.high(kernel.column.extent) > most and not kernel.batch
        if is_large and drafts.ledger.allow("unpack_in_panels", kernel.origins):
            unneeded.add(kernel.right.load.tensor)
            replacements[id(kernel)] = _in_panels(kernel, most, drafts)
    needed = [kernel for kernel in kernels if kernel.output not in unneeded]
    return [x for kernel in needed for x in replacements.get(id(kernel), [kernel])]


def _in_panels(kernel: MatVecKernel, most_columns: int, drafts: Drafts) -> list[Kernel]:
    """All panels share their code: they are equally wide, and read from memory where they start.

    The last one repeats some columns of the one before it.
    """
    columns, is_many = sizes.high(kernel.column.extent), has_many_rows(kernel, kernel.few_rows)
    share = math.ceil(columns / math.ceil(columns / most_columns))
    width = math.ceil(share / _PANEL_MULTIPLE) * _PANEL_MULTIPLE
    column, unit = Index(kernel.column.name, width), math.gcd(columns, _PANEL_MULTIPLE)
    whole = ContractionKernel(
        **{x.name: getattr(kernel, x.name) for x in fields(ContractionKernel)}
    )
    kernels: list[Kernel] = [] if is_many == 1 else [replace(kernel, right=kernel.streamed)]
    for start in range(0, columns, width):
        starts = drafts.weights(np.array([0, min(start, columns - width) // unit], np.int64))
        first = unit * sizes.clamp(ex.to_size(starts[is_many]), 0, (columns - width) // unit)
        panel = _unpack(kernel, first, width, drafts)
        part = substitute_in(whole, {kernel.column: first + column})
        right = Operand.of(Load(panel, (column, kernel.depth), ex.TRUE))
        kernels += [
            drafts.definitions[panel],
            replace(part, column=column, right=right, chosen=is_many),
        ]
    return kernels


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
