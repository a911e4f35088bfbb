"""A layer of all the experts, in which each tile of inputs meets the weights of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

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
from lockstep.compiler.ops.shared.prepacked import from_columns, from_mixed_gemm
from lockstep.compiler.ops.shared.quantization import real_value
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.routing import position_in
from lockstep.dtypes import Array, DType

# The length of a block, and the type of its scale, by onnxruntime's names for MXFP4 and NVFP4.
FLOAT4_BLOCKS = {"fp4": (32, DType.FLOAT8_E8M0FNU), "nvfp4": (16, DType.FLOAT8_E4M3FN)}
_FLOAT4_LEVELS = tuple(sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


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


@dataclass(frozen=True, kw_only=True)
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
    is_prepacked: bool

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
        if self.is_prepacked:
            stored = self.experts, depth, rows[1] * self.bits // 8
            require_shape(b, self.codes, stored, "the prepacked codes")
            codes = from_mixed_gemm(b, self.codes, (b.fixed(rows[1]), depth), self.bits)
            return replace(self, codes=codes, is_prepacked=False)(x, chosen)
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


@dataclass(frozen=True, kw_only=True)
class Float4Layer:
    """Blocks of float4 with float8 scales, and one more scale for each expert.

    The codes have the shape of the transposed matrices. They lie so too, unless `are_in_rows`.
    """

    b: Builder
    experts: int
    kind: str
    codes: Tensor
    scales: Tensor
    expert_scales: Tensor
    bias: Tensor | None
    are_in_rows: bool

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        b, depth, (block, scale_type) = self.b, self.b.fixed(x.shape[2]), FLOAT4_BLOCKS[self.kind]
        require_rank(b, self.scales, 3, "an expert's scales")
        rows = b.fixed(self.scales.shape[1])
        if depth % block or rows % 2 or not rows * depth:
            raise b.invalid(f"{rows} rows of {depth} weights are no pairs of blocks of {block}")
        if (self.codes.dtype, self.scales.dtype) != (DType.UINT8, scale_type):
            raise ex.TypeMismatch(f"{self.kind} needs codes of uint8 and scales of {scale_type}")
        require_shape(b, self.codes, (self.experts, depth, rows // 2), "the codes")
        require_shape(b, self.scales, (self.experts, rows, depth // block), "the scales")
        require_shape(b, self.expert_scales, (self.experts,), "the global scales")
        codes = self.codes if self.are_in_rows else from_columns(b, self.codes, (rows, depth), 4)
        if codes.data is None or self.scales.data is None or self.expert_scales.data is None:
            raise b.unsupported("a weight in float4 that is no constant")
        factors = self.expert_scales.data.astype(np.float32)[:, None, None]
        scales = (self.scales.data.astype(np.float32) * factors).reshape(-1, depth // block)
        packed = codes.data.reshape(len(scales), -1)
        if (matrix := block_matrix(packed, 4, block, scales, codebook=_FLOAT4_LEVELS)) is None:
            raise b.invalid("the scales of its float4 weights are not all finite")
        output = b.tensor(DType.FLOAT32, (*x.shape[:2], rows))
        product = b.compute(prim.BlockMatMul(output, x, matrix, False, chosen))
        return with_bias(b, product, self.bias, chosen, self.experts)
