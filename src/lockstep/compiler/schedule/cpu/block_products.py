"""The CPU's products with block-quantized weights, and the panels in which those lie."""

from __future__ import annotations

import functools
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import BlockMatrix
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.block_formats import planes_of
from lockstep.compiler.schedule.cpu.tiles import lanes_of, panel_width
from lockstep.compiler.schedule.formats import INT8, UINT8, Operand
from lockstep.compiler.schedule.kernels import ContractionKernel
from lockstep.compiler.schedule.operands import Drafts, padded
from lockstep.compiler.schedule.products import Product
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget, Target

# Each block has integer sums beside the float totals, and each word of codes is split in two.
_INTEGER_PANEL_VECTORS = 2

_in_blocks = functools.partial(Product, left=INT8, right=UINT8, accumulator=DType.FLOAT32)

# For activations that may be quantized, the best first.
INTEGER_PRODUCTS = [
    _in_blocks(name="vnni-blocks", instruction="vpdpbusd", needs=("avx512vnni", "avxvnni")),
    _in_blocks(name="avx2-blocks", instruction="vpmaddubsw", needs=("avx2",)),
]


def integer_product(target: Target) -> Product | None:
    return next((product for product in INTEGER_PRODUCTS if product.runs_on(target)), None)


def with_weights(
    kernel: ContractionKernel, stack: BlockMatrix, matrix: Size, drafts: Drafts
) -> ContractionKernel:
    """The kernel with its weights packed: each plane in panels, with columns side by side.

    `matrix` is the number of the kernel's weights in the stack.
    """
    target, column = drafts.target, kernel.column
    assert isinstance(target, CpuTarget)
    panel = panel_width(target, DType.FLOAT32, column.extent)
    if kernel.product in INTEGER_PRODUCTS:
        panel = _INTEGER_PANEL_VECTORS * lanes_of(target, DType.FLOAT32)
    format, planes = planes_of(stack)
    loads = []
    for plane, position in zip(planes, format.positions(kernel.depth), strict=True):
        matrices = padded(plane.reshape(-1, sizes.high(column.extent), plane.shape[1]), 1, panel)
        panels = matrices.reshape(len(matrices), -1, panel, plane.shape[1]).swapaxes(2, 3)
        at = matrix, column // panel, position, column % panel
        loads.append(ex.Load(drafts.weights(panels), at, ex.TRUE))
    left = drafts.strided(kernel.left.element, kernel.walk, kernel.origins)
    return replace(kernel, left=Operand.of(left), right=Operand(format, tuple(loads)), panel=panel)
