"""Convolutions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.attributes import require_choice, require_known
from lockstep.compiler.ops.shared.broadcasting import elementwise, stretch
from lockstep.compiler.ops.shared.reduction import operation_for
from lockstep.compiler.ops.shared.requirements import extents_in, require_shape
from lockstep.compiler.ops.shared.windows import Window, sliding_window

# The attributes of Conv, which the operators that are built on it pass on.
GEOMETRY = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def correlate(b: Builder, image: Tensor, weights: Tensor, window: Window, groups: int) -> Tensor:
    """The sums of products, in the computed type of the operands."""
    filters, depth = b.fixed(weights.shape[0]), b.fixed(weights.shape[1])
    problem = f"the input's shape {{}} does not fit weights of shape {{}} in {groups} group(s)"
    if groups < 1 or filters % groups:
        raise b.invalid(f"{filters} filters cannot be divided into {groups} groups")
    b.require(ex.equal(image.shape[1], depth * groups), problem, image.shape, weights.shape)
    dtype, shape = image.dtype.computed, (image.shape[0], filters, *window.output)
    if depth == 1 and groups > 1:
        # With one channel in a group there is no matrix to multiply, only a window to sum.
        def product(at: Shape, tap: Shape) -> Expr:
            source = window.source(at[2:], tap)
            channel = at[1] // (filters // groups)
            pixel = ex.load(image, (at[0], channel, *source), window.inside(source))
            return pixel * weights[at[1], 0, *tap]

        return b.reduce("add", dtype, shape, window.taps, product, is_convolution=True)
    weights = views.reshape(b, weights, (filters, depth, *window.taps))
    geometry = window.strides, window.dilations, window.before
    return b.compute(prim.Conv(b.tensor(dtype, shape), image, weights, *geometry, groups))


def add_channel_bias(b: Builder, sums: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    """`sums` plus a value for each channel, with the type of `like`."""
    if bias is None:
        return b.map(like.dtype, sums.shape, lambda *at: sums[at])
    fits = ex.equal(bias.size, sums.shape[1]) & ex.equal(bias.rank, 1)
    b.require(fits, "a bias of shape {} does not fit {} channels", bias.shape, sums.shape[1])
    return b.map(like.dtype, sums.shape, lambda *at: sums[at] + bias[at[1]])


def kernel_taps(
    b: Builder, image: Tensor, weights: Tensor, kernel_shape: Sequence[int] | None
) -> list[int]:
    """The extents of the weights' window, which `kernel_shape` may repeat."""
    if image.rank < 3 or (image.rank, image.dtype) != (weights.rank, weights.dtype):
        raise ex.TypeMismatch(
            "the input and the weights must have one type and one rank, at least 3"
        )
    taps = [b.fixed(extent) for extent in weights.shape[2:]]
    if kernel_shape and list(kernel_shape) != taps:
        raise b.invalid(f"kernel_shape is {list(kernel_shape)}, but the weights' window is {taps}")
    return taps


@operator("Conv")
def conv(
    b: Builder,
    image: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    taps = kernel_taps(b, image, weights, kernel_shape)
    window = sliding_window(
        b, image.shape[2:], taps, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    return add_channel_bias(b, correlate(b, image, weights, window, group), bias, image)


_ONLY_FUSED: dict[str, Callable[..., Expr]] = {"": lambda x: x, "Clip": activations.clip}
_FUSED_ACTIVATIONS = activations.BY_OPERATOR | _ONLY_FUSED


@operator("FusedConv", domain="com.microsoft")
def fused_conv(
    b: Builder,
    image: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    require_choice(b, "activation", activation, _FUSED_ACTIVATIONS)
    require_known(b, geometry, *GEOMETRY)
    function = _FUSED_ACTIVATIONS[activation]
    count = len(inspect.signature(function).parameters) - 1
    if len(activation_params) < count:
        raise b.invalid(f"{activation} takes {count} parameters, but has {len(activation_params)}")
    result = conv(b, image, weights, bias, **geometry)
    if residual is not None:
        result = elementwise(b, Expr.__add__, result, stretch(b, residual, result.shape))
    return elementwise(b, lambda x: function(x, *activation_params[:count]), result)


@operator("Col2Im")
def col2im(
    b: Builder,
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Each pixel sums what the blocks that cover it hold for it."""
    if columns.rank != 3:
        raise ex.TypeMismatch("its input must have rank 3")
    image, taps = extents_in(b, image_shape), b.integers(block_shape)
    window = sliding_window(b, image, taps, dilations=dilations, pads=pads, strides=strides)
    batch, area = columns.shape[0], sizes.product(taps)
    channels = columns.shape[1] // area
    require_shape(b, columns, (batch, channels * area, sizes.product(window.output)), "the input")

    # Without a dilation, only every `stride`-th tap can reach a pixel.
    periods = [s if d == 1 else 1 for s, d in zip(window.strides, window.dilations, strict=True)]

    def contribution(at: Shape, step: Shape) -> Expr:
        tap = tuple(
            (index + pad) % period + number * period
            for index, pad, period, number in zip(at[2:], window.before, periods, step, strict=True)
        )
        block, covers = [], ex.all_of(map(ex.less, tap, taps))
        for axis, start in enumerate(window.source((0,) * len(taps), tap)):
            distance, stride = at[2 + axis] - start, window.strides[axis]
            if periods[axis] == 1:
                block.append(distance // stride)
                covers &= ex.equal(distance % stride, 0)
            else:
                block.append((at[2 + axis] + window.before[axis]) // stride - step[axis])
            covers &= ex.within(block[-1], window.output[axis])
        row = at[1] * area + sizes.flatten_index(tap, taps)
        return ex.load(columns, (at[0], row, sizes.flatten_index(block, window.output)), covers)

    operation = operation_for("add", columns.dtype)
    if columns.dtype.is_handle:
        raise ex.TypeMismatch("strings cannot be summed")
    steps = map(sizes.ceil_divide, taps, periods)
    return b.reduce(operation, columns.dtype, (batch, channels, *image), steps, contribution)
