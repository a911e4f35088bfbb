"""A layer of all the experts, in which each tile of inputs meets the weights of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import BlockMatrix, unpack_fields
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.block_weights import block_matrix, packed_field
from lockstep.compiler.ops.shared.quantization import real_value
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.routing import position_in
from lockstep.dtypes import Array, DType


def with_bias(b: Builder, x: Tensor, bias: Tensor | None, chosen: Tensor, experts: int) -> Tensor:
    if bias is None:
        return x
    require_shape(b, bias, (experts, x.shape[2]), "a bias")
    return b.map(
        x.dtype, x.shape, lambda *at: x[at] + bias[position_in(chosen[at[0]], experts), at[2]]
    )


def chosen_product(b: Builder, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """The scheduler reads constant weights where they lie, and gathers nothing."""
    experts, columns, depth = weights.shape
    b.require_equal(x.shape[2], depth, "the widths of an expert's weights and of its input")
    gathered = b.tensor(weights.dtype, (chosen.size, depth, columns))
    tile, k, column = sizes.loop_indices(gathered.shape)
    b.emit(prim.Map(gathered, weights[position_in(chosen[tile], experts), column, k]))
    return b.compute(prim.MatMul(b.tensor(x.dtype.computed, (*x.shape[:2], columns)), x, gathered))


@dataclass(frozen=True)
class QuantizedLayer:
    """Scales of rank 2 are one for each row, and their zero points are packed along the rows."""

    b: Builder
    experts: int
    may_quantize: bool
    bits: int
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        b, depth = self.b, self.b.fixed(x.shape[2])
        require_choice(b, "the bits of a weight", self.bits, (2, 4, 8))
        require_rank(b, self.scales, 2, "an expert's scales", or_more=True)
        rows, blocks = (
            (self.experts, self.scales.shape[1]),
            b.fixed(sizes.product(self.scales.shape[2:])),
        )
        if (
            self.codes.dtype is not DType.UINT8
            or blocks < 1
            or depth % blocks
            or depth * self.bits % 8
        ):
            raise b.invalid(f"{depth} weights do not fill bytes of uint8 and {blocks} equal blocks")
        shape = (*rows, depth * self.bits // 8)
        if shape != self.codes.shape == (self.experts, depth, rows[1] * self.bits // 8):
            raise b.invalid(
                "its codes are prepacked for onnxruntime's CUDA kernels. Export the model with "
                "the builder's option qmoe_weights_prepacked=0"
            )
        require_shape(b, self.codes, shape, "the codes")
        require_shape(b, self.scales, (*rows, blocks)[: self.scales.rank], "the scales")
        if self.zero_points:
            *leading, last = self.scales.shape
            packed = (*leading, sizes.ceil_divide(last * self.bits, 8))
            require_shape(b, self.zero_points, packed, "the zero points")
        if matrix := self._as_matrix(depth // blocks):
            output = b.tensor(DType.FLOAT32, (*x.shape[:2], rows[1]))
            product = b.compute(prim.BlockMatMul(output, x, matrix, self.may_quantize, chosen))
        else:
            product = chosen_product(b, x, self._unpacked(depth, depth // blocks, x.dtype), chosen)
        return with_bias(b, product, self.bias, chosen, self.experts)

    def _as_matrix(self, block: int) -> BlockMatrix | None:
        codes, scales, given = self.codes.data, self.scales.data, self.zero_points
        if codes is None or scales is None or codes.size == 0:
            return None
        rows = math.prod(codes.shape[:2])
        zero_points: Array | int = 1 << self.bits - 1
        if given is not None:
            if given.data is None:
                return None
            fields = unpack_fields(given.data, self.bits)[..., : scales.shape[-1]]
            zero_points = np.reshape(fields, (rows, -1))
        codes, scales = codes.reshape(rows, -1), scales.reshape(rows, -1)
        return block_matrix(codes, self.bits, block, scales, zero_points)

    def _unpacked(self, depth: int, block: int, dtype: DType) -> Tensor:
        def weight(*at: Size) -> Expr:
            own = (*at[:2], at[2] // block)[: self.scales.rank]
            zero_point: Expr = ex.const(1 << self.bits - 1, DType.INT32)
            if self.zero_points:
                zero_point = packed_field(self.zero_points, own, self.bits)
            return real_value(packed_field(self.codes, at, self.bits), self.scales[own], zero_point)

        return self.b.map(dtype, (*self.codes.shape[:2], depth), weight)
