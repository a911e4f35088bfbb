"""Matrix products and convolutions of quantized operands. Integer sums are exact, in int32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.convolution import GEOMETRY, conv
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_known
from lockstep.compiler.ops.shared.broadcasting import elementwise, require_stretchable
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.quantization import (
    Quantized,
    as_real,
    centered,
    nearest_code,
    parameter_reader,
    quantize_by_range,
)
from lockstep.dtypes import DType

_ROWS, _COLUMNS = -2, -1


@dataclass(frozen=True)
class _Sums:
    """Sums of products of codes, and what one unit of the sum at a position is worth."""

    values: Tensor
    unit: Callable[[Shape], Expr]

    def real(self, b: Builder, dtype: DType = DType.FLOAT32) -> Tensor:
        values = self.values
        return b.map(dtype, values.shape, lambda *at: as_real(values[at]) * self.unit(at))

    def requantized(self, b: Builder, scale: Tensor, zero_point: Tensor) -> Tensor:
        """The sums as codes. The scales are combined first, which decides how ties fall."""
        shape, dtype = self.values.shape, zero_point.dtype
        read_scale, read_zero_point = (
            parameter_reader(b, parameter, shape, _ROWS) for parameter in (scale, zero_point)
        )

        def code(*at: Size) -> Expr:
            steps = as_real(self.values[at]) * (self.unit(at) / read_scale(at))
            return nearest_code(steps, read_zero_point(at), dtype)

        return b.map(dtype, shape, code)


def _plus(b: Builder, x: Tensor, addend: Tensor | None, dtype: DType) -> Tensor:
    if addend is None:
        return views.converted(b, x, dtype)
    require_stretchable(b, addend, x.shape)
    return elementwise(b, Expr.__add__, x, addend, dtype=dtype)


@operator("MatMulInteger")
def matmul_integer(
    b: Builder,
    left: Tensor,
    right: Tensor,
    left_zero_point: Tensor | None = None,
    right_zero_point: Tensor | None = None,
) -> Tensor:
    operands = [
        centered(b, left, left_zero_point, _ROWS),
        centered(b, right, right_zero_point, _COLUMNS),
    ]
    if any(operand.dtype.is_float for operand in operands):
        operands = [views.converted(b, operand, DType.FLOAT32) for operand in operands]
    return matrix_product(b, operands[0], operands[1])


def _product(b: Builder, left: Quantized, right: Quantized) -> _Sums:
    sums = matmul_integer(b, left.codes, right.codes, left.zero_point, right.zero_point)
    rows = parameter_reader(b, left.scale, sums.shape, _ROWS if right.codes.rank > 1 else -1)
    columns = parameter_reader(b, right.scale, sums.shape, _COLUMNS)
    return _Sums(sums, lambda at: rows(at) * columns(at))


def _real_product(
    b: Builder, left: Quantized, right: Quantized, bias: Tensor | None, dtype: DType
) -> Tensor:
    """The product of the real values that two matrices of codes stand for, plus a real bias."""
    return _plus(b, _product(b, left, right).real(b), bias, dtype)


@operator("QLinearMatMul")
def qlinear_matmul(
    b: Builder,
    left: Tensor,
    left_scale: Tensor,
    left_zero_point: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero_point: Tensor,
    scale: Tensor,
    zero_point: Tensor,
) -> Tensor:
    operands = (
        Quantized(left, left_scale, left_zero_point),
        Quantized(right, right_scale, right_zero_point),
    )
    return _product(b, *operands).requantized(b, scale, zero_point)


@operator("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
    b: Builder,
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_zero_point: Tensor | None = None,
    right_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    rows = Quantized(left, left_scale, left_zero_point)
    return _real_product(
        b, rows, Quantized(right, right_scale, right_zero_point), bias, left_scale.dtype
    )


@operator("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    b: Builder,
    left: Tensor,
    right: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    weights = Quantized(right, scale, zero_point)
    return _real_product(b, quantize_by_range(b, left), weights, bias, left.dtype)


@operator("QGemm", domain="com.microsoft")
def quantized_gemm(
    b: Builder,
    left: Tensor,
    left_scale: Tensor,
    left_zero_point: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero_point: Tensor | None = None,
    addend: Tensor | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if (left.rank, right.rank) != (2, 2):
        raise ex.TypeMismatch("its operands must be matrices")
    left = views.swap_last_axes(b, left) if transA else left
    right = views.swap_last_axes(b, right) if transB else right
    rows = Quantized(left, left_scale, left_zero_point)
    product = _product(b, rows, Quantized(right, right_scale, right_zero_point))
    sums = _Sums(_plus(b, product.values, addend, DType.INT32), lambda at: product.unit(at) * alpha)
    return sums.requantized(b, scale, zero_point) if scale and zero_point else sums.real(b)


@operator("ConvInteger")
def conv_integer(
    b: Builder,
    image: Tensor,
    weights: Tensor,
    image_zero_point: Tensor | None = None,
    weights_zero_point: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    return _convolved(b, (image, image_zero_point), (weights, weights_zero_point), None, geometry)


def _convolved(
    b: Builder,
    image: tuple[Tensor, Tensor | None],
    weights: tuple[Tensor, Tensor | None],
    bias: Tensor | None,
    geometry: dict[str, Any],
) -> Tensor:
    """Convolves codes less their zero points, which are subtracted before the image is padded."""
    require_known(b, geometry, *GEOMETRY)
    return conv(b, centered(b, *image, 1), centered(b, *weights, 0), bias, **geometry)


def channels_to_front(b: Builder, x: Tensor) -> Tensor:
    return views.transpose(b, x, [0, x.rank - 1, *range(1, x.rank - 1)])


def channels_to_back(b: Builder, x: Tensor) -> Tensor:
    return views.transpose(b, x, [0, *range(2, x.rank), 1])


@operator("QLinearConv")
@operator("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    b: Builder,
    image: Tensor,
    image_scale: Tensor,
    image_zero_point: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero_point: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **geometry: Any,
) -> Tensor:
    image = channels_to_front(b, image) if channels_last else image
    sums = _convolved(b, (image, image_zero_point), (weights, weights_zero_point), bias, geometry)
    pixel = b.single_value(image_scale, "the input's scale")
    filters = parameter_reader(b, weights_scale, sums.shape, 1)
    result = _Sums(sums, lambda at: pixel * filters(at)).requantized(b, scale, zero_point)
    return channels_to_back(b, result) if channels_last else result
