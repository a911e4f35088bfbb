"""Experimental operators that left the standard, but that old files hold and onnxruntime runs."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.shaping import slice_
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.operands import numeric
from lockstep.compiler.ops.shared.requirements import require_rank

operator("DynamicSlice")(slice_)


@operator("Affine")
def affine(b: Builder, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return numeric(b, lambda value: value * alpha + beta, x)


@operator("Scale")
def scale_(b: Builder, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return numeric(b, lambda value: value * scale, x)


@operator("ScaledTanh")
def scaled_tanh(b: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return numeric(b, lambda value: activations.tanh(value * beta) * alpha, x)


@operator("ParametricSoftplus")
def parametric_softplus(b: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return numeric(b, lambda value: activations.softplus(value * beta) * alpha, x)


@operator("ImageScaler")
def image_scaler(b: Builder, x: Tensor, *, bias: Sequence[float], scale: float = 1.0) -> Tensor:
    require_rank(b, x, 4, "the image")
    b.require_equal(x.shape[1], len(bias), "the numbers of channels and of biases")
    biases = b.constant(bias, x.dtype.computed)
    return b.map(x.dtype, x.shape, lambda *at: x[at] * scale + biases[at[1]])


@operator("Crop")
def crop(b: Builder, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right, bottom. `scale` is the height and the width to keep."""
    require_rank(b, x, 4, "the image")
    if len(border) != 4 or len(scale) not in (0, 2) or min(border) < 0:
        raise b.invalid("border must be four numbers of 0 or more, and scale two")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        extent = x.shape[axis]
        kept = scale[axis - 2] if scale else extent - before - after
        fits = ex.at_most(0, kept) & ex.at_most(before + kept, extent)
        b.require(fits, "{} pixels from {} on do not fit into {}", kept, before, extent)
        x = views.take_range(b, x, axis, before, kept)
    return x
