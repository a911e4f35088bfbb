"""Products, windows and sums of dequantized operands, as exact sums of their codes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Apply, Expr, Load, Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood, whole
from lockstep.compiler.rewrite.quantized.codes import LARGEST_CODE, Decoding, decoding_behind
from lockstep.compiler.rewrite.quantized.lattices import Lattice, lattice_of
from lockstep.dtypes import Array, DType

_LARGEST_SUM = DType.INT32.limits[1]
# Up to this depth, float32 holds any sum of products of codes, and so every device has a fast way.
_DEEPEST_VARIABLE_PRODUCT = 2**24 // LARGEST_CODE**2


def multiply_codes(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """A convolution or a matrix product."""
    if not isinstance(step, prim.Conv | prim.MatMul) or step.output.dtype is not DType.FLOAT32:
        return None
    (left, right), at = step.inputs, loop_indices(step.output.shape)
    if (image := decoding_behind(graph, whole(left))) is None:
        return None
    steps = [_centered(image, left, f"{step.output}.left", step)]
    if right.data is not None:
        axis = 0 if isinstance(step, prim.Conv) else right.rank - 1
        codes, scales = _weight_codes(right.data, axis)
        operand = _constant(f"{step.output}.right", codes.astype(np.int32))
        unit = units_of(step, image.scale * scales)[at[1 if isinstance(step, prim.Conv) else -1]]
    elif isinstance(step, prim.MatMul) and (other := decoding_behind(graph, whole(right))):
        if sizes.high(left.shape[-1]) > _DEEPEST_VARIABLE_PRODUCT:
            raise Decline(f"its sums may have over {_DEEPEST_VARIABLE_PRODUCT} variable weights")
        steps.append(_centered(other, right, f"{step.output}.right", step))
        operand, unit = steps[1].output, units_of(step, np.array([image.scale * other.scale]))[0]
    else:
        return None
    sums = Tensor(f"{step.output}.sums", DType.INT32, step.output.shape)
    product: prim.Primitive
    if isinstance(step, prim.Conv):
        product = replace(step, output=sums, image=steps[0].output, weights=operand)
    else:
        product = replace(step, output=sums, left=steps[0].output, right=operand)
    return [*steps, product, scaled(step, whole(sums), unit)]


def slide_over_codes(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """A depthwise convolution. It reads the bytes themselves, padded with their zero point."""
    match step:
        case prim.Reduce(
            is_convolution=True, body=Apply(name="mul", operands=(pixel, Load() as weight))
        ) if step.output.dtype in (DType.FLOAT32, DType.INT32):
            image, values = decoding_behind(graph, pixel), weight.tensor.data
        case _:
            return None
    channel = loop_indices(step.output.shape)[1]
    if image is None or values is None or weight.at != (channel, 0, *step.over):
        return None
    is_real = step.output.dtype.is_float
    codes, scales = _weight_codes(values, 0) if is_real else (values, None)
    if np.abs(codes).max(initial=0) > LARGEST_CODE:
        return None
    name, offsets = step.output.name, codes.reshape(len(codes), -1).sum(axis=1) * image.zero
    stored = np.int8 if np.array_equal(codes.astype(np.int8), codes) else np.int16
    factor = _constant(f"{name}.codes", codes.astype(stored))[weight.at]
    term = ex.cast(image.padded, DType.INT32) * ex.cast(factor, DType.INT32)
    sums = Tensor(f"{name}.sums", DType.INT32, step.output.shape)
    total = whole(sums)
    if image.zero:
        total -= _constant(f"{name}.offsets", offsets.astype(np.int32))[channel]
    window = replace(step, output=sums, body=term)
    if scales is None:
        return [window, prim.Map(step.output, total, origins=step.origins)]
    return [window, scaled(step, total, units_of(step, image.scale * scales)[channel])]


def add_codes(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """The sum of an average pool or a mean."""
    if not isinstance(step, prim.Reduce) or step.operation != "add":
        return None
    terms = decoding_behind(graph, step.body) if step.output.dtype is DType.FLOAT32 else None
    if terms is None:
        return None
    count = sizes.product(step.extents)
    dtype = DType.INT32 if sizes.high(count) * LARGEST_CODE <= _LARGEST_SUM else DType.INT64
    sums = Tensor(f"{step.output}.sums", dtype, step.output.shape)
    total = whole(sums) - ex.scalar(count * terms.zero, dtype)
    return [
        replace(step, output=sums, body=ex.cast(terms.padded, dtype)),
        scaled(step, total, ex.const(terms.scale, DType.FLOAT32)),
    ]


def _weight_codes(weights: Array, axis: int) -> tuple[Array, Array]:
    """With the scale of each slice along the axis."""
    slices = np.moveaxis(weights, axis, 0)
    lattice = lattice_of(slices.reshape(len(slices), -1)) if slices.size else None
    if lattice is None:
        raise Decline("its weights are not 8-bit codes with one scale for each output channel")
    if _may_overflow(lattice):
        raise Decline("its sums may not fit into 32 bits")
    return np.moveaxis(lattice.codes.reshape(slices.shape), 0, axis), lattice.scales


def _may_overflow(lattice: Lattice) -> bool:
    is_long = lattice.codes.shape[1] * LARGEST_CODE**2 > _LARGEST_SUM
    return is_long and int(np.abs(lattice.codes).sum(axis=1).max()) * LARGEST_CODE > _LARGEST_SUM


def _constant(name: str, values: Array) -> Tensor:
    return Tensor(name, DType.of(values.dtype), values.shape, values)


def units_of(step: prim.Compute, units: Array) -> Tensor:
    """What one unit of each channel's sum is worth."""
    limits = np.finfo(np.float32)
    if np.any((units != 0) & ((units < limits.tiny) | (units > limits.max))):
        raise Decline("the product of its scales is beyond the range of float32")
    return _constant(f"{step.output}.units", units.astype(np.float32))


def _centered(decoding: Decoding, like: Tensor, name: str, step: prim.Compute) -> prim.Map:
    return prim.Map(Tensor(name, DType.INT32, like.shape), decoding.centered, origins=step.origins)


def scaled(step: prim.Compute, total: Expr, unit: Expr) -> prim.Map:
    return prim.Map(step.output, ex.cast(total, DType.FLOAT32) * unit, origins=step.origins)
