"""Pooling over a sliding window, and its inverse."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_known
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.compiler.ops.shared.windows import Window, sliding_window
from lockstep.dtypes import DType


def pooling_window(
    b: Builder, x: Tensor, *, kernel_shape: Sequence[int] = (), **geometry: Any
) -> Window:
    """The window that the attributes shared by all pooling operators describe."""
    require_known(b, geometry, "auto_pad", "ceil_mode", "dilations", "pads", "strides")
    if x.rank < 3:
        raise ex.TypeMismatch("the input must have a batch, a channel and a spatial axis")
    window = sliding_window(b, x.shape[2:], kernel_shape, **geometry)
    if geometry.get("ceil_mode") or geometry.get("auto_pad", "").startswith("SAME"):
        return window
    counts = tuple([_with_partial_window(b, window, axis) for axis in range(x.rank - 2)])
    return dataclasses.replace(window, output=counts, overhangs=counts != window.output)


def _with_partial_window(b: Builder, window: Window, axis: int) -> Size:
    """The outputs along an axis: one even for an image that is too small by less than a stride.

    The standard's formula gives none, but models rely on onnxruntime's rounding towards zero.
    """
    count, extent, stride = window.output[axis], window.image[axis], window.strides[axis]
    span = (window.taps[axis] - 1) * window.dilations[axis] + 1
    shortest = span - window.before[axis] - window.after[axis]
    if stride == 1 or sizes.high(shortest) <= 1 or b.assume(ex.at_most(shortest, extent)):
        return count
    return sizes.maximum(count, sizes.minimum(sizes.minimum(extent - shortest + stride, extent), 1))


def _pool(
    b: Builder,
    operation: str,
    dtype: DType,
    x: Tensor,
    window: Window,
    term: Callable[[Expr], Expr] = lambda pixel: pixel,
) -> Tensor:
    """Combine `term` of the pixels under each window. Padding takes no part."""

    def body(at: Shape, step: Shape) -> Expr:
        source, inside = window.visit(at[2:], step)
        pixel = term(ex.load(x, (*at[:2], *source), inside))
        return ex.select(inside, pixel, neutral_element(operation, pixel.dtype))

    return b.reduce(operation, dtype, (*x.shape[:2], *window.output), window.steps, body)


@operator("AveragePool")
def average_pool(b: Builder, x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    """The mean under each window. What hangs over the padding never counts in the divisor."""
    window = pooling_window(b, x, **geometry)
    sums = _pool(b, "add", x.dtype.computed, x, window)

    def taps_counted(axis: int, position: Size) -> Size:
        is_padded = (window.before[axis], window.after[axis]) != (0, 0)
        if not window.overhangs and (count_include_pad or not is_padded):
            return window.taps[axis]
        start = position * window.strides[axis] - window.before[axis]
        first: Size = 0
        end = window.image[axis]
        if count_include_pad:
            first, end = -window.before[axis], end + window.after[axis]
        dilation = window.dilations[axis]
        skipped = sizes.maximum(sizes.ceil_divide(first - start, dilation), 0)
        return sizes.minimum(sizes.ceil_divide(end - start, dilation), window.taps[axis]) - skipped

    def mean(*at: Size) -> Expr:
        counts = [sizes.maximum(taps_counted(*entry), 1) for entry in enumerate(at[2:])]
        # As floats, the factors that depend on no inner loop are computed outside it.
        return sums[at] / math.prod(ex.scalar(count, sums.dtype) for count in counts)

    return b.map(x.dtype, sums.shape, mean)


@operator("LpPool")
def lp_pool(b: Builder, x: Tensor, *, p: float = 2, **geometry: Any) -> Tensor:
    if p <= 0:
        raise b.invalid(f"p must be positive, but is {p}")
    window = pooling_window(b, x, **geometry)
    sums = _pool(b, "add", x.dtype.computed, x, window, lambda pixel: _power(abs(pixel), p))
    return b.map(x.dtype, sums.shape, lambda *at: _power(sums[at], 1 / p))


def _power(base: Expr, exponent: float) -> Expr:
    if exponent in (1, 2):
        return base if exponent == 1 else base * base
    return ex.apply("sqrt", base) if exponent == 0.5 else ex.apply("pow", base, exponent)


@operator("MaxPool")
def max_pool(b: Builder, x: Tensor, *, storage_order: int = 0, **geometry: Any) -> list[Tensor]:
    window = pooling_window(b, x, **geometry)
    peaks = _pool(b, "max", x.dtype, x, window)
    if not b.wants(1):
        return [peaks]

    def matching_step(at: Shape, step: Shape) -> Expr:
        source, inside = window.visit(at[2:], step)
        pixel = ex.load(x, (*at[:2], *source), inside)
        is_peak = inside & (ex.equal(pixel, peaks[at]) | ex.is_nan(pixel))
        last = sizes.product(window.steps) - 1
        return ex.select(is_peak, sizes.flatten_index(step, window.steps), last)

    first_steps = b.reduce("min", DType.INT64, peaks.shape, window.steps, matching_step)
    order = -1 if storage_order else 1

    def flat_position(*at: Size) -> Size:
        step = sizes.unflatten_index(ex.to_size(first_steps[at]), window.steps)
        source, _ = window.visit(at[2:], step)
        return sizes.flatten_index(at[:2] + source[::order], x.shape[:2] + window.image[::order])

    return [peaks, b.map(DType.INT64, peaks.shape, flat_position)]


@operator("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Tensor,
    positions: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = x.rank - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if {len(kernel_shape), len(strides), len(pads) / 2} != {rank}:
        raise b.invalid(f"its window, strides and pads must cover {rank} spatial axes")
    require_shape(b, positions, x.shape, "the indices")
    if output_shape is None:
        shape = x.shape[:2] + tuple(
            (extent - 1) * strides[axis] + kernel_shape[axis] - pads[axis] - pads[rank + axis]
            for axis, extent in enumerate(x.shape[2:])
        )
    else:
        shape = tuple(b.sizes(output_shape))
        b.require_equal(len(shape), x.rank, "the ranks of the output and the input")
    b.require(ex.all_of(ex.at_most(0, n) for n in shape), "the shape {} is negative", shape)
    shape = tuple(sizes.maximum(extent, 0) for extent in shape)
    count, source = sizes.product(shape), sizes.loop_indices(x.shape, "r")
    zeros = b.map(x.dtype, [count], lambda i: 0)
    target = (b.checked_position(positions[source], count),)
    output = b.tensor(x.dtype, [count])
    b.emit(prim.Scatter(output, zeros, x.shape, target, x[source], ex.less(0, count), None))
    return views.reshape(b, output, shape)
