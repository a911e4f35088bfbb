"""Conversions between real values and quantized codes."""

from __future__ import annotations

from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.quantization import (
    Quantized,
    dequantize,
    quantize,
    quantize_by_range,
)
from lockstep.dtypes import DType

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else DType.UINT8
    if output_dtype:
        dtype = element_type(output_dtype, b.label)
        if zero_point and zero_point.dtype is not dtype:
            raise b.invalid(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    # Opset 23 made the division as coarse as the scale.
    implied = scale.dtype if b.opset >= 23 and scale.dtype in _HALVES else DType.FLOAT32
    return quantize(
        b,
        x,
        scale,
        zero_point,
        dtype,
        axis=axis,
        block_size=block_size,
        saturate=bool(saturate),
        precision=element_type(precision, b.label) if precision else implied,
    )


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    implied = scale.dtype if scale.dtype in _HALVES else DType.FLOAT32
    dtype = element_type(output_dtype, b.label) if output_dtype else implied
    return dequantize(b, Quantized(x, scale, zero_point, axis, block_size), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Builder, x: Tensor) -> list[Tensor | None]:
    result = quantize_by_range(b, x)
    return [result.codes, result.scale, result.zero_point]
