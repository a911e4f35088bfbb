"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

from typing import Any

from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.requirements import (
    extents_in,
)
from lockstep.dtypes import Array, DType

# Integers up to this one, and the differences between them, are float32 values.
_EXACT_IN_FLOAT32 = 1 << 23

_CONSTANT_FORMS: dict[str, DType | None] = {
    **dict.fromkeys(["value", "sparse_value"]),
    **dict.fromkeys(["value_float", "value_floats"], DType.FLOAT32),
    **dict.fromkeys(["value_int", "value_ints"], DType.INT64),
    **dict.fromkeys(["value_string", "value_strings"], DType.STRING),
}


@operator("Constant")
def constant(b: Builder, **attributes: Any) -> Tensor:
    if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_FORMS.keys():
        raise b.invalid(f"it needs exactly one of the attributes {', '.join(_CONSTANT_FORMS)}")
    [(form, value)] = attributes.items()
    return b.constant(value, _CONSTANT_FORMS[form])


@operator("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = b.constant(0, DType.FLOAT32) if value is None else b.constant(value)
    element = b.single_value(fill, "value")
    return b.map(fill.dtype, extents_in(b, shape), lambda *at: element)


@operator("EyeLike")
def eye_like(b: Builder, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ex.TypeMismatch("its input must be a matrix")
    result = x.dtype if dtype is None else element_type(dtype, b.label)
    top, left = max(-k, 0), max(k, 0)
    length = sizes.maximum(sizes.minimum(x.shape[0] - top, x.shape[1] - left), 0)
    (step,), zeros = sizes.loop_indices([length], "r"), b.map(result, x.shape, lambda *_: 0)
    diagonal, one = (top + step, left + step), ex.const(1, result.computed)
    ones = prim.Scatter(
        b.tensor(result, x.shape), zeros, (length,), diagonal, one, ex.TRUE, None, is_injective=True
    )
    return b.compute(ones)


@operator("Range")
def range_(
    b: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    for name, tensor in (("start", start), ("limit", limit), ("delta", delta)):
        b.single_value(tensor, name)
    first, last, step = (b.scalars(tensor)[0] for tensor in (start, limit, delta))
    b.require(ex.apply("ne", step, 0), "delta is 0")
    if start.dtype.is_float:
        count = _count_floats(b, first, last, step)
        return b.map(start.dtype, [count], lambda i: first + step * i)
    origin, stride = ex.to_size(first), ex.to_size(step)
    count = _count_integers(b, ex.to_size(last) - origin, stride)
    return b.map(start.dtype, [count], lambda i: origin + stride * i)


def _count_integers(b: Builder, distance: Size, step: Size) -> Size:
    if not b.assume(ex.less(0, step)):
        distance, step = -distance, -step
    return sizes.ceil_divide(sizes.maximum(distance, 0), sizes.maximum(step, 1))


def _whole(b: Builder, value: Expr) -> Size | None:
    """The integer that a float plainly is, if it is small enough for exact arithmetic."""
    size: Size | None = None
    if isinstance(value, ex.Const) and value.value.is_integer():
        size = int(value.value)
    elif isinstance(value, ex.Apply) and value.name == "cast":
        size = ex.exact_size(value.operands[0])
    if size is None or b.varies(size) or max(-sizes.low(size), sizes.high(size)) > sizes.INT64_MAX:
        return None
    is_exact = ex.at_most(-_EXACT_IN_FLOAT32, size) & ex.at_most(size, _EXACT_IN_FLOAT32)
    return size if b.assume(is_exact) else None


def _count_floats(b: Builder, first: Expr, last: Expr, step: Expr) -> Size:
    # Exporters cast an extent to float for its range, whose length then is provably that extent.
    origin, end, stride = (_whole(b, value) for value in (first, last, step))
    if origin is not None and end is not None and stride is not None:
        return _count_integers(b, end - origin, stride)
    count = ex.apply("ceil", ex.cast(last - first, DType.FLOAT64) / ex.cast(step, DType.FLOAT64))
    b.require(count <= sizes.LARGEST_EXTENT, "the range is endless, or a bound is NaN")
    return sizes.clamp(ex.to_size(count), 0, sizes.LARGEST_EXTENT)
