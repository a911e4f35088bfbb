"""onnxruntime's operators on weights that are quantized in blocks, often several to a byte."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.block_matrix import BlockMatrix, unpack_fields
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.block_weights import block_matrix, block_product, packed_field
from lockstep.compiler.ops.shared.broadcasting import elementwise, require_stretchable
from lockstep.compiler.ops.shared.indexing import index_reader
from lockstep.compiler.ops.shared.prepacked import from_mixed_gemm
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.quantization import real_value
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import Array, DType

_INT8_ACCURACY = 4
_FOR_AMPERE, _FOR_HOPPER = 1, 2
_FLOAT4 = tuple(x / 12 for x in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
# bitsandbytes' FP4, and the quantiles of a normal distribution that it calls NF4.
_BNB4_CODEBOOKS = {
    0: (*_FLOAT4, *(-x for x in _FLOAT4)),
    1: (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}


def _in_rows(b: Builder, x: Tensor, shape: Shape, name: str) -> Tensor:
    """Older files store these flat."""
    problem = f"{name} must have the shape {{}}, but has {{}}"
    b.require(ex.equal(x.size, sizes.product(shape)), problem, shape, x.shape)
    return views.reshape(b, x, shape)


@operator("MatMulNBits", domain="com.microsoft")
def matmul_nbits(
    b: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    block_of: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """An `accuracy_level` of 4 permits 8-bit activations. The other levels stay exact."""
    require_choice(b, "bits", bits, (2, 4, 8))
    require_choice(b, "weight_prepacked", weight_prepacked, (0, _FOR_AMPERE, _FOR_HOPPER))
    if block_size < 1 or block_size * bits % 8:
        raise b.invalid(f"a block of {block_size} codes of {bits} bits does not fill whole bytes")
    if x.dtype is not scales.dtype:
        raise ex.TypeMismatch("its input and its scales must have one type")
    if weight_prepacked:
        is_for_hopper = weight_prepacked == _FOR_HOPPER
        packed = from_mixed_gemm(b, packed, (N, K), bits, is_for_hopper=is_for_hopper)
    if b.assume(ex.less(0, packed.size)):
        weights = _Weights.in_rows(b, packed, scales, zero_points, (N, K), block_size, bits)
        product = _product(b, x, weights, block_of, accuracy_level == _INT8_ACCURACY)
    else:
        product = matrix_product(b, x, b.map(x.dtype, (K, N), lambda *at: 0), x.dtype.computed)
    if bias is None:
        return views.converted(b, product, x.dtype)
    require_stretchable(b, bias, product.shape)
    return elementwise(b, Expr.__add__, product, bias, dtype=x.dtype)


@dataclass(frozen=True, kw_only=True)
class _Weights:
    """The inputs of MatMulNBits, with one row for each output."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor | None
    shape: tuple[int, int]
    block_size: int
    bits: int

    @staticmethod
    def in_rows(
        b: Builder,
        packed: Tensor,
        scales: Tensor,
        zero_points: Tensor | None,
        shape: tuple[int, int],
        block_size: int,
        bits: int,
    ) -> _Weights:
        rows, blocks = shape[0], sizes.ceil_divide(shape[1], block_size)
        packed = _in_rows(b, packed, (rows, blocks * block_size * bits // 8), "B")
        scales = _in_rows(b, scales, (rows, blocks), "scales")
        if zero_points:
            length = sizes.ceil_divide(blocks * _zero_point_bits(zero_points, bits), 8)
            zero_points = _in_rows(b, zero_points, (rows, length), "zero_points")
        return _Weights(
            packed=packed,
            scales=scales,
            zero_points=zero_points,
            shape=shape,
            block_size=block_size,
            bits=bits,
        )

    def as_matrix(self) -> BlockMatrix | None:
        """None unless all is constant, and in blocks that the kernels take."""
        codes, scales, given = self.packed.data, self.scales.data, self.zero_points
        if codes is None or scales is None or self.packed.dtype is not DType.UINT8:
            return None
        zero_points: Array | int = 1 << self.bits - 1
        if given is not None:
            if given.data is None:
                return None
            zero_points = given.data
            if given.dtype is DType.UINT8:
                zero_points = unpack_fields(given.data, self.bits)[:, : scales.shape[1]]
        return block_matrix(codes, self.bits, self.block_size, scales, zero_points)

    def unpacked(self, b: Builder, block_of: Tensor | None) -> Tensor:
        scales, zeros, bits = self.scales, self.zero_points, self.bits
        listed = block_of and index_reader(b, block_of, scales.shape[1], from_end=False)

        def weight(row: Size, column: Size) -> Expr:
            block = row, listed((column,)) if listed else column // self.block_size
            zero = (
                packed_field(zeros, block, _zero_point_bits(zeros, bits))
                if zeros
                else _middle(bits)
            )
            return real_value(packed_field(self.packed, (row, column), bits), scales[block], zero)

        return b.map(scales.dtype, self.shape, weight)


def _zero_point_bits(zero_points: Tensor, bits: int) -> int:
    return bits if zero_points.dtype is DType.UINT8 else 8


def _product(
    b: Builder, x: Tensor, weights: _Weights, block_of: Tensor | None, may_quantize: bool
) -> Tensor:
    depth, matrix = weights.shape[1], weights.as_matrix()
    if block_of:
        require_rank(b, block_of, 1, "g_idx")
        b.require(ex.at_most(depth, block_of.size), "g_idx has only {} entries", block_of.size)
    if matrix and not block_of:
        return block_product(b, x, matrix, depth, may_quantize=may_quantize)
    if matrix and block_of and block_of.data is not None:
        order = np.argsort(block_of.data[:depth], kind="stable")
        if np.array_equal(block_of.data[order], np.arange(depth) // weights.block_size):
            return block_product(b, x, matrix, depth, may_quantize=may_quantize, order=order)
    unpacked = views.swap_last_axes(b, weights.unpacked(b, block_of))
    return matrix_product(b, x, unpacked, x.dtype.computed)


def _middle(bits: int) -> Expr:
    """The zero point of codes packed into uint8, unless one is given."""
    return ex.const(1 << bits - 1, DType.INT32)


@operator("MatMulBnb4", domain="com.microsoft")
def matmul_bnb4(
    b: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """Blocks run on across the ends of rows, and the first code of a byte is its upper half."""
    require_choice(b, "quant_type", quant_type, _BNB4_CODEBOOKS)
    if block_size < 1 or min(K, N) < 0:
        raise b.invalid(f"K, N and block_size cannot be {K}, {N} and {block_size}")
    if packed.dtype is not DType.UINT8 or x.dtype is not scales.dtype:
        raise ex.TypeMismatch("B must be uint8, and absmax must have the type of its input")
    codebook, shared = _BNB4_CODEBOOKS[quant_type], math.gcd(K, block_size)
    packed = _in_rows(b, packed, (sizes.ceil_divide(N * K, 2),), "B")
    scales = _in_rows(b, scales, (sizes.ceil_divide(N * K, block_size),), "absmax")
    if transB and shared % 2 == 0 and packed.data is not None and scales.data is not None:
        codes = (packed.data >> 4 | packed.data << 4).reshape(N, K // 2)
        each = scales.data[np.arange(0, N * K, shared) // block_size].reshape(N, K // shared)
        if matrix := block_matrix(codes, 4, shared, each, codebook=codebook):
            return views.converted(b, block_product(b, x, matrix, K), x.dtype)
    levels = b.constant(codebook, x.dtype.computed)

    def weight(row: Size, column: Size) -> Expr:
        position = row * K + column
        code = packed[position // 2] >> 4 - position % 2 * 4 & 15
        return levels[sizes.clamp(ex.to_size(code), 0, 15)] * scales[position // block_size]

    weights = b.map(x.dtype, (N, K), weight)
    return matrix_product(b, x, views.swap_last_axes(b, weights) if transB else weights)


@operator("GatherBlockQuantized", domain="com.microsoft")
def gather_block_quantized(
    b: Builder,
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require_choice(b, "bits", bits, (2, 4, 8))
    is_packed = codes.dtype is DType.UINT8
    width = bits if is_packed else 8
    gathered, blocked = b.axis(gather_axis, codes.rank), b.axis(quantize_axis, codes.rank)
    shape = (*codes.shape[:-1], codes.shape[-1] * (8 // width))
    blocks = sizes.ceil_divide(shape[blocked], block_size) if block_size > 0 else 1
    require_rank(b, scales, codes.rank, "scales")
    require_stretchable(b, scales, replaced(shape, blocked, blocks))
    if zero_points:
        length = sizes.ceil_divide(scales.shape[-1] * width, 8)
        require_shape(b, zero_points, (*scales.shape[:-1], length), "zero_points")
    index, end = index_reader(b, indices, shape[gathered]), gathered + indices.rank
    default = _middle(bits) if is_packed else ex.const(0, DType.INT32)

    def element(*at: Size) -> Expr:
        source = (*at[:gathered], index(at[gathered:end]), *at[end:])
        block = replaced(source, blocked, source[blocked] // block_size if block_size > 0 else 0)
        block = tuple(sizes.minimum(i, n - 1) for i, n in zip(block, scales.shape, strict=True))
        zero_point = packed_field(zero_points, block, width) if zero_points else default
        return real_value(packed_field(codes, source, width), scales[block], zero_point)

    return b.map(scales.dtype, replaced(shape, gathered, *indices.shape), element)
