"""Linear quantization: `real = (code - zero_point) * scale`, shared by the quantized families."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow, sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.activations import clip
from lockstep.compiler.ops.shared.block_weights import decoded_when_used
from lockstep.compiler.ops.shared.broadcasting import read_broadcast, require_stretchable
from lockstep.compiler.ops.shared.reduction import reduce_axes
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


def parameter_reader(
    b: Builder, parameter: Tensor | None, shape: Shape, axis: int, block_size: int = 0
) -> Callable[[Shape], Expr]:
    """The scale or zero point that belongs to each position in `shape`.

    There is one for all elements, for each slice or each block along `axis`, or one that is
    broadcast. A missing zero point is zero.
    """
    if block_size < 0:
        raise b.invalid(f"block_size must not be negative, but is {block_size}")
    if parameter is None:
        return lambda at: ex.const(0, DType.INT32)
    if parameter.size == 1:
        return lambda at: parameter[(0,) * parameter.rank]
    if block_size:
        axis = b.axis(axis, len(shape))
        blocks = replaced(shape, axis, sizes.ceil_divide(shape[axis], block_size))
        require_shape(b, parameter, blocks, f"for blocks of {block_size}, a scale or zero point")
        return lambda at: parameter[replaced(at, axis, at[axis] // block_size)]
    if parameter.rank > 1:
        require_stretchable(b, parameter, shape)
        return lambda at: read_broadcast(b, parameter, at, shape)
    count = parameter.size
    if not isinstance(count, int) and not b.assume(ex.less(1, count) | ex.equal(count, 0)):
        return lambda at: parameter[0]
    axis = b.axis(axis, len(shape))
    problem = f"it has {{}} scales or zero points for the {{}} slices along axis {axis}"
    b.require(ex.equal(count, shape[axis]), problem, count, shape[axis])
    return lambda at: parameter[at[axis]]


def less_zero_point(code: Expr, zero_point: Expr) -> Expr:
    """A code less its zero point, exactly: in int32, or in float32 if either is a float."""
    dtype = DType.FLOAT32 if code.dtype.is_float or zero_point.dtype.is_float else DType.INT32
    if isinstance(zero_point, ex.Const) and zero_point.value == 0:
        return ex.cast(code, dtype)
    return ex.cast(code, dtype) - ex.cast(zero_point, dtype)


def as_real(value: Operand) -> Expr:
    return ex.cast(ex.scalar(value, DType.FLOAT32), DType.FLOAT32)


def real_value(code: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return as_real(less_zero_point(code, zero_point)) * as_real(scale)


def nearest_code(steps: Expr, zero_point: Expr, dtype: DType, saturate: bool = True) -> Expr:
    """The code of a value that has been divided by its scale."""
    zero_point = ex.cast(zero_point, steps.dtype)
    if dtype.is_float:
        shifted = ex.select(ex.equal(zero_point, 0), steps, steps + zero_point)
        return narrow.round_to(shifted, dtype, saturate=saturate)
    code = ex.apply("rint", steps) + zero_point
    # A cast saturates, but only to the limits of the computed type.
    return ex.cast(code if dtype is dtype.computed else clip(code, *dtype.limits), dtype)


@dataclass(frozen=True)
class Quantized:
    """A tensor of codes. `axis` and `block_size` say how its parameters are spread over it."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    axis: int = 1
    block_size: int = 0


def dequantize(b: Builder, x: Quantized, dtype: DType = DType.FLOAT32) -> Tensor:
    scale, zero_point = (
        parameter_reader(b, parameter, x.codes.shape, x.axis, x.block_size)
        for parameter in (x.scale, x.zero_point)
    )

    def element(*at: Size) -> Expr:
        return real_value(x.codes[at], scale(at), zero_point(at))

    if x.block_size and x.codes.rank == 2 and dtype.computed is DType.FLOAT32:
        return decoded_when_used(b, dtype, x.codes.shape, element)
    return b.map(dtype, x.codes.shape, element)


def quantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: DType,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    precision: DType = DType.FLOAT32,
) -> Tensor:
    """The codes of real values. `precision` is the float type of the division."""
    read_scale, read_zero_point = (
        parameter_reader(b, parameter, x.shape, axis, block_size)
        for parameter in (scale, zero_point)
    )

    def code(*at: Size) -> Expr:
        value, step = (narrow.round_to(v, precision) for v in (x[at], read_scale(at)))
        steps = narrow.round_to(value / step, precision)
        return nearest_code(steps, read_zero_point(at), dtype, saturate)

    return b.map(dtype, x.shape, code)


def quantize_by_range(b: Builder, x: Tensor) -> Quantized:
    """Dynamic quantization to uint8, with a range that just covers the values and zero."""

    def extreme(operation: str) -> Expr:
        found = reduce_axes(b, operation, DType.FLOAT32, x.shape, range(x.rank), x.__getitem__)
        return ex.apply(operation, found[(0,) * x.rank], 0)

    lowest, highest = extreme("min"), extreme("max")
    step = ex.select(ex.equal(lowest, highest), 1, (highest - lowest) / 255)
    scale = b.map(DType.FLOAT32, (), lambda: step)
    zero_point = b.map(
        DType.UINT8, (), lambda: nearest_code(-lowest / scale[()], as_real(0), DType.UINT8)
    )
    return Quantized(quantize(b, x, scale, zero_point, DType.UINT8), scale, zero_point)


def centered(b: Builder, codes: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """The codes less their zero points, as operands of a contraction."""
    read = parameter_reader(b, zero_point, codes.shape, axis)
    dtype = DType.FLOAT32 if codes.dtype.is_float else DType.INT32
    return b.map(dtype, codes.shape, lambda *at: less_zero_point(codes[at], read(at)))
