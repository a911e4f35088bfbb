"""Reading images between their pixels, at positions that come from data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.convolution import add_channel_bias, correlate, kernel_taps
from lockstep.compiler.ops.shared import resampling, views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.requirements import extents_in, require_shape
from lockstep.compiler.ops.shared.resampling import Real
from lockstep.compiler.ops.shared.windows import sliding_window


@dataclass(frozen=True)
class Tap:
    """A pixel along one axis, which may lie outside it, and its share in a sample."""

    index: Size
    weight: Expr


def linear_taps(position: Expr) -> list[Tap]:
    first, fraction = Real(position).rounded("floor"), Real(position).fraction(position.dtype)
    return [Tap(first, 1 - fraction), Tap(first + 1, fraction)]


def _cubic_taps(position: Expr) -> list[Tap]:
    first, fraction = Real(position).rounded("floor"), Real(position).fraction(position.dtype)
    return [Tap(first + step, resampling.cubic_filter(fraction - step)) for step in range(-1, 3)]


def _nearest_tap(position: Expr) -> list[Tap]:
    return [Tap(Real(position).rounded("rint"), ex.const(1, position.dtype))]


def weighted_pixels(
    image: Tensor, plane: Shape, taps: Sequence[Sequence[Tap]], guard: Expr = ex.TRUE
) -> list[Expr]:
    """The terms of a sample, one for each choice of a tap on every axis. Outside, pixels are 0."""
    terms = []
    for corner in itertools.product(*taps):
        at = tuple(tap.index for tap in corner)
        pixel = ex.load(image, plane + at, guard & ex.all_of(map(ex.within, at, image.shape[2:])))
        weight = functools.reduce(Expr.__mul__, [tap.weight for tap in corner])
        terms.append(ex.cast(pixel, weight.dtype) * weight)
    return terms


_TAPS: dict[str, Callable[[Expr], list[Tap]]] = {
    "nearest": _nearest_tap,
    "linear": linear_taps,
    "bilinear": linear_taps,
    "cubic": _cubic_taps,
    "bicubic": _cubic_taps,
}


@operator("GridSample")
@operator("GridSample", domain="com.microsoft")
def grid_sample(
    b: Builder,
    image: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_choice(b, "mode", mode, _TAPS)
    require_choice(b, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    rank = image.rank - 2
    if rank < 1 or grid.rank != image.rank or not grid.dtype.is_float:
        raise ex.TypeMismatch("the grid must hold floats and have the image's rank, at least 3")
    require_shape(b, grid, (image.shape[0], *grid.shape[1:-1], rank), "the grid")
    wide = resampling.interpolation_type(image.dtype)

    def taps(point: Shape, axis: int) -> list[Tap]:
        extent, shifted = image.shape[2 + axis], grid[*point, rank - 1 - axis] + 1
        position = shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2
        return [
            Tap(_padded(tap.index, extent, padding_mode, align_corners), ex.cast(tap.weight, wide))
            for tap in _TAPS[mode](position)
        ]

    def sample(batch: Size, channel: Size, *point: Size) -> Expr:
        axes = [taps((batch, *point), axis) for axis in range(rank)]
        if mode != "nearest":
            terms = weighted_pixels(image, (batch, channel), axes)
            return ex.cast(resampling.sum_of(terms), image.dtype)
        at = [tap.index for (tap,) in axes]
        inside = ex.all_of(map(ex.within, at, image.shape[2:]))
        return ex.load(image, (batch, channel, *at), inside)

    if mode != "nearest" and image.dtype.is_handle:
        raise ex.TypeMismatch("only numbers can be interpolated")
    return b.map(image.dtype, (*image.shape[:2], *grid.shape[1:-1]), sample)


def _padded(index: Size, extent: Size, padding: str, align_corners: int) -> Size:
    """The pixel that stands in for one outside the axis."""
    if padding != "reflection":
        return sizes.clamp(index, 0, extent - 1) if padding == "border" else index
    period = sizes.maximum(2 * (extent - 1) if align_corners else 2 * extent, 1)
    forwards = index % period
    return sizes.minimum(forwards, period - forwards - (0 if align_corners else 1))


@operator("AffineGrid")
def affine_grid(b: Builder, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    extents = extents_in(b, size, "the size")
    rank = len(extents) - 2
    if rank not in (2, 3):
        raise b.invalid(f"its size must have 4 or 5 elements, but has {len(extents)}")
    require_shape(b, theta, (extents[0], rank, rank + 1), "theta")
    spatial = extents[2:]

    def centre(index: Size, extent: Size) -> Expr:
        if align_corners:
            return resampling.Ratio(2 * index, extent - 1).value(theta.dtype) - 1
        return resampling.Ratio(2 * index + 1, extent).value(theta.dtype) - 1

    def transformed(batch: Size, *at: Size) -> Expr:
        point, row = list(map(centre, at[:-1], spatial))[::-1], at[-1]
        terms = [theta[batch, row, column] * value for column, value in enumerate(point)]
        return resampling.sum_of([*terms, theta[batch, row, rank]])

    return b.map(theta.dtype, (theta.shape[0], *spatial, rank), transformed)


@operator("DeformConv")
def deform_conv(
    b: Builder,
    image: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Samples every tap into a channel of its own, which leaves a pointwise convolution."""
    taps = kernel_taps(b, image, weights, kernel_shape)
    geometry: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    window = sliding_window(b, image.shape[2:], taps, **geometry)
    batch, depth = image.shape[0], b.fixed(weights.shape[1])
    channels = depth * group
    rank, area = len(taps), sizes.product(taps)
    require_shape(b, image, (batch, channels, *window.image), "the input")
    if offset_group < 1 or channels % offset_group:
        raise b.invalid(f"{channels} channels cannot be divided into {offset_group} offset groups")
    require_shape(b, offsets, (batch, offset_group * area * rank, *window.output), "the offset")
    require_shape(b, mask, (batch, offset_group * area, *window.output), "the mask")

    def sample(n: Size, part: Size, *at: Size) -> Expr:
        tap, channel, point = at[:rank], part * depth + at[rank], at[rank + 1 :]
        slot = channel // (channels // offset_group) * area + sizes.flatten_index(tap, taps)
        axes = [
            linear_taps(offsets[n, slot * rank + axis, *point] + regular)
            for axis, regular in enumerate(window.source(point, tap))
        ]
        value = resampling.sum_of(weighted_pixels(image, (n, channel), axes))
        return value if mask is None else value * mask[n, slot, *point]

    # The channels come after the taps, so that one sample of a pixel is one run of memory.
    columns = b.map(image.dtype, (batch, group, *taps, depth, *window.output), sample)
    columns = views.reshape(b, columns, (batch, channels * area, *window.output))
    flat = views.transpose(b, weights, [0, *range(2, rank + 2), 1])
    flat = views.reshape(b, flat, (weights.shape[0], depth * area, *[1] * rank))
    pointwise = sliding_window(b, window.output, [1] * rank)
    return add_channel_bias(b, correlate(b, columns, flat, pointwise, group), bias, image)
