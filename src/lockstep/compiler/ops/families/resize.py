"""Resize and Upsample."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import resampling
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.interpolation import Filter, interpolate
from lockstep.compiler.ops.shared.requirements import distinct_axes, extents_in
from lockstep.compiler.ops.shared.resampling import Ratio, Real, ResizedAxis
from lockstep.dtypes import DType

_LARGEST_DENOMINATOR = 1024

Targets = dict[int, tuple[Size, Ratio | Real]]
"""The new extent and the scale of each axis that is named."""


@operator("Resize", since=11)
def resize(
    b: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    extents: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = coordinate_transformation_mode
    require_choice(b, "coordinate_transformation_mode", transform, resampling.TRANSFORMS)
    require_choice(b, "mode", mode, ("nearest", "linear", "cubic"))
    named = distinct_axes(b, axes or range(x.rank), x.rank)
    if extents is not None and b.fixed(extents.size):
        targets = _sized(b, x, named, extents_in(b, extents, "sizes"), keep_aspect_ratio_policy)
    elif scales is not None:
        targets = _scaled(b, x, named, b.scalars(scales))
    else:
        raise b.invalid("it needs either scales or sizes")
    crops = _crops(b, roi, named) if transform == "tf_crop_and_resize" else {}
    changed = _changed_axes(b, x, targets, transform, crops)
    if mode == "nearest":
        require_choice(b, "nearest_mode", nearest_mode, resampling.ROUNDINGS)
        result = _nearest(b, x, changed, lambda axis, at: axis.position(at).rounded(nearest_mode))
    else:
        cubic = functools.partial(resampling.cubic_filter, sharpness=cubic_coeff_a)
        radius, weight = (2, cubic) if mode == "cubic" else (1, resampling.linear_filter)
        result = interpolate(
            b, x, changed, Filter(radius, weight, bool(antialias), bool(exclude_outside))
        )
    if not crops:
        return result

    def extrapolated(*at: Size) -> Expr:
        covered = ex.all_of(axis.covers(at[number]) for number, axis in changed.items())
        filler = "" if x.dtype is DType.STRING else extrapolation_value
        return ex.select(covered, result[at], b.constant(filler, x.dtype)[()])

    return b.map(x.dtype, result.shape, extrapolated)


@operator("Resize", since=10)
@operator("Upsample", since=9)
def resize_from_corner(b: Builder, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    require_choice(b, "mode", mode, ("nearest", "linear", "bilinear"))
    targets = _scaled(b, x, range(x.rank), b.scalars(scales))
    changed = _changed_axes(b, x, targets, "asymmetric", {})
    if mode != "nearest":
        return interpolate(b, x, changed, Filter(1, resampling.linear_filter))

    def source(axis: ResizedAxis, index: Size) -> Size:
        """These opsets leave rounding open. As in onnxruntime, it is upwards when shrinking."""
        position, shrinks = axis.position(index), axis.scale.value(DType.FLOAT32) < 1
        return ex.to_size(ex.select(shrinks, position.rounded("ceil"), position.rounded("floor")))

    return _nearest(b, x, changed, source)


@operator("Upsample", since=7)
def upsample(b: Builder, x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return resize_from_corner(b, x, b.constant(scales, DType.FLOAT32), mode=mode)


def _usually_kept(b: Builder, x: Tensor, axis: int, unchanged: Expr) -> bool:
    """Assumes that values from a run leave the batch and the channels of an image alone."""
    is_leading = axis == 0 or (axis == 1 and isinstance(x.shape[1], int))
    return is_leading and x.rank >= 4 and not b.scope.repeats and b.assume(unchanged)


def _scaled(b: Builder, x: Tensor, axes: Sequence[int], scales: Sequence[Expr]) -> Targets:
    b.require_equal(len(scales), len(axes), "the numbers of scales and of axes")
    targets: Targets = {}
    for axis, scale in zip(axes, scales, strict=True):
        b.require((scale > 0) & (scale < np.inf), f"the scale of axis {axis} must be above 0")
        extent, scale = x.shape[axis], ex.cast(scale, DType.FLOAT32)
        ratio = Fraction(1) if _usually_kept(b, x, axis, ex.equal(scale, 1)) else _meant(scale)
        exact = None if ratio is None else Ratio(ratio.numerator, ratio.denominator)
        if exact is not None and sizes.content(exact.denominator).bit_count() == 1:
            targets[axis] = extent * exact.numerator // exact.denominator, exact
        else:
            # The product is rounded to float32 first, as shape inference does.
            resized = sizes.maximum(Real(scale * extent).rounded("floor"), 0)
            targets[axis] = resized, exact or Real(scale)
    return targets


def _meant(scale: Expr) -> Fraction | None:
    """The simple fraction, if any, that a constant scale is the nearest float32 to."""
    if not isinstance(scale, ex.Const):
        return None
    fraction = Fraction(scale.value).limit_denominator(_LARGEST_DENOMINATOR)
    return fraction if np.float32(fraction) == scale.array else None


def _sized(
    b: Builder, x: Tensor, axes: Sequence[int], extents: Sequence[Size], policy: str
) -> Targets:
    require_choice(b, "keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    b.require_equal(len(extents), len(axes), "the numbers of sizes and of axes")
    wanted = {}
    for axis, extent in zip(axes, extents, strict=True):
        is_open = not (isinstance(extent, int) and isinstance(x.shape[axis], int))
        if is_open and _usually_kept(b, x, axis, ex.equal(extent, x.shape[axis])):
            extent = x.shape[axis]
        wanted[axis] = sizes.maximum(extent, 0)
    ratios = {axis: Ratio.reduced(extent, x.shape[axis]) for axis, extent in wanted.items()}
    if policy == "stretch":
        return {axis: (wanted[axis], ratios[axis]) for axis in axes}
    common = functools.reduce(functools.partial(_tighter, policy), ratios.values())
    lengths = {axis: Ratio(x.shape[axis] * common.numerator, common.denominator) for axis in axes}
    return {axis: (lengths[axis].rounded("round_prefer_ceil"), common) for axis in axes}


def _tighter(policy: str, one: Ratio, other: Ratio) -> Ratio:
    """The smaller or the larger of two scales, as the policy asks."""
    excess = one.numerator * other.denominator - other.numerator * one.denominator
    takes_one = sizes.if_negative(excess if policy == "not_larger" else -excess)
    return Ratio(
        sizes.maximum(takes_one * one.numerator, (1 - takes_one) * other.numerator),
        sizes.maximum(takes_one * one.denominator, (1 - takes_one) * other.denominator),
    )


def _crops(b: Builder, roi: Tensor | None, axes: Sequence[int]) -> dict[int, tuple[Expr, Expr]]:
    if roi is None or roi.rank != 1:
        raise b.invalid("tf_crop_and_resize needs a region of interest of rank 1")
    b.require_equal(roi.size, 2 * len(axes), "the length of roi and twice the number of axes")
    return {axis: (roi[i], roi[len(axes) + i]) for i, axis in enumerate(axes)}


def _changed_axes(
    b: Builder, x: Tensor, targets: Targets, transform: str, crops: Mapping[int, tuple[Expr, Expr]]
) -> dict[int, ResizedAxis]:
    changed = {}
    for number, (extent, scale) in sorted(targets.items()):
        axis = ResizedAxis(x.shape[number], extent, scale, transform, crops.get(number))
        is_whole = [getattr(end, "value", None) for end in axis.crop or ()] == [0, 1]
        if not (dataclasses.replace(axis, crop=None) if is_whole else axis).is_unchanged:
            has_source = ex.less(0, axis.original) | ex.equal(extent, 0)
            b.require(has_source, f"the empty axis {number} cannot be resized to {{}}", extent)
            changed[number] = axis
    return changed


def _nearest(
    b: Builder,
    x: Tensor,
    changed: Mapping[int, ResizedAxis],
    source: Callable[[ResizedAxis, Size], Size],
) -> Tensor:
    def body(*at: Size) -> Expr:
        moved = {n: axis.clamped(source(axis, at[n])) for n, axis in changed.items()}
        return x[tuple(moved.get(n, index) for n, index in enumerate(at))]

    shape = [changed[n].resized if n in changed else extent for n, extent in enumerate(x.shape)]
    return b.map(x.dtype, shape, body)
