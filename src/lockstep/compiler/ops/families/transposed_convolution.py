"""ConvTranspose, as an ordinary convolution that computes each stride phase as its own channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.convolution import add_channel_bias, correlate, kernel_taps
from lockstep.compiler.ops.shared.windows import Window, sliding_window


@dataclass(frozen=True)
class _Axis:
    """One spatial axis of a transposed convolution, split into phases.

    Tap `k` of pixel `i` adds to the output at `i * stride + k * dilation - cropped`. Taps that are
    `period` apart reach the same outputs, and form a phase. The sum of phase `p` at `row` is the
    output at `row * stride + p * dilation - cropped`.
    """

    taps: int
    stride: int
    dilation: int
    cropped: Size
    output: Size

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        return min(self.period, self.taps)

    @property
    def phase_taps(self) -> int:
        return -(-self.taps // self.period)

    @property
    def phase_dilation(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def reach(self) -> int:
        return (self.phase_taps - 1) * self.phase_dilation

    @property
    def first_row(self) -> Size:
        """The first row that is computed. Those before it would only be cropped."""
        earliest = self.cropped - (self.phases - 1) * self.dilation
        return sizes.clamp(sizes.ceil_divide(earliest, self.stride), 0, self.reach)

    @property
    def rows(self) -> Size:
        end = (self.cropped + self.output - 1) // self.stride + 1
        return sizes.maximum(end - self.first_row, 0)

    def original_tap(self, phase: Size, tap: Size) -> Size:
        return phase + (self.phase_taps - 1 - tap) * self.period

    def locate(self, index: Size) -> tuple[Size, Size, Expr]:
        """The phase and the computed row of an output, and whether any tap reaches it."""
        spacing = self.stride // self.period
        step, offset = (index + self.cropped) // spacing, (index + self.cropped) % spacing
        phase = step * pow(self.phase_dilation, -1, self.period) % self.period
        row = step // self.period - phase * self.phase_dilation // self.period - self.first_row
        reached = ex.equal(offset, 0) & ex.less(phase, self.phases) & ex.at_most(0, row)
        if self.taps == 1:
            return 0, step // self.period, reached
        return phase, row, reached


@operator("ConvTranspose")
def conv_transpose(
    b: Builder,
    image: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    taps = kernel_taps(b, image, weights, kernel_shape)
    rank = len(taps)
    # The convolution that this one transposes, over an image so large that any window fits.
    forward = sliding_window(
        b,
        (sizes.LARGEST_EXTENT,) * rank,
        taps,
        auto_pad=auto_pad,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    extra = output_padding or [0] * rank
    if len(extra) != rank or len(output_shape or ()) not in (0, rank, rank + 2):
        raise b.invalid(f"its output_padding and output_shape must cover {rank} spatial axes")
    axes = []
    for axis, extent in enumerate(image.shape[2:]):
        stride, dilation = forward.strides[axis], forward.dilations[axis]
        full = (extent - 1) * stride + (taps[axis] - 1) * dilation + 1 + extra[axis]
        cropped = forward.before[axis]
        output = full - cropped - forward.after[axis]
        if output_shape or auto_pad.startswith("SAME"):
            output = output_shape[axis - rank] if output_shape else extent * stride
            cropped = (sizes.maximum(full - output, 0) + (auto_pad != "SAME_UPPER")) // 2
        problem = "an input of shape {} would give an output axis of length {}"
        b.require(ex.at_most(0, output), problem, image.shape, output)
        if extent == 1:
            # With any stride the same. This one makes each tap a phase, and none meets padding.
            stride = taps[axis] * dilation
        axes.append(_Axis(taps[axis], stride, dilation, cropped, output))
    return add_channel_bias(b, _transposed(b, image, weights, axes, group), bias, image)


def _transposed(
    b: Builder, image: Tensor, weights: Tensor, axes: Sequence[_Axis], groups: int
) -> Tensor:
    channels, filters = b.fixed(weights.shape[0]), b.fixed(weights.shape[1])
    if groups < 1 or channels % groups:
        raise b.invalid(f"{channels} channels cannot be divided into {groups} groups")
    problem = "the input's shape {} does not fit weights of shape {}"
    b.require(ex.equal(image.shape[1], channels), problem, image.shape, weights.shape)
    depth = channels // groups
    # With the filters innermost, the channels of one output pixel lie side by side.
    layout = (groups, *[axis.phases for axis in axes], filters)

    def phase_weight(channel: Size, source: Size, *tap: Size) -> Expr:
        group, *phases, filter_ = sizes.unflatten_index(channel, layout)
        original = tuple(map(_Axis.original_tap, axes, phases, tap))
        exists = ex.all_of(map(ex.less, original, weights.shape[2:]))
        return ex.load(weights, (group * depth + source, filter_, *original), exists)

    window = Window(
        image.shape[2:],
        taps=tuple(axis.phase_taps for axis in axes),
        strides=(1,) * len(axes),
        dilations=tuple(axis.phase_dilation for axis in axes),
        before=tuple(axis.reach - axis.first_row for axis in axes),
        after=tuple(axis.reach for axis in axes),
        output=tuple(axis.rows for axis in axes),
        overhangs=True,
    )
    split = b.map(weights.dtype, (math.prod(layout), depth, *window.taps), phase_weight)
    sums = correlate(b, image, split, window, groups)

    def interleaved(batch: Size, channel: Size, *position: Size) -> Expr:
        phases, rows, reached = zip(*map(_Axis.locate, axes, position), strict=True)
        source = sizes.flatten_index((channel // filters, *phases, channel % filters), layout)
        # With a single tap, every output has a row, so lanes need no guards of their own.
        guard = ex.all_of(x for x, axis in zip(reached, axes, strict=True) if axis.taps > 1)
        element = ex.load(sums, (batch, source, *rows), guard)
        single = ex.all_of(x for x, axis in zip(reached, axes, strict=True) if axis.taps == 1)
        return ex.select(single, element, 0)

    shape = (image.shape[0], groups * filters, *[axis.output for axis in axes])
    return b.map(sums.dtype, shape, interleaved)
