"""Grouped convolutions whose groups have fewer filters than a vector has lanes."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.lookups import inline_channels_last
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# With the channels first, each filter of a group stages all of the group's channels anew.
_DEEPEST_IN_ANY_LAYOUT = 4


def as_window(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites it as a depthwise convolution, with a group's channels as taps, to fill all lanes.

    Block-diagonal weights would fill them too, but carry an infinity from one group to the next.
    """
    target, (filters, depth, *window) = drafts.target, step.weights.shape
    if not isinstance(target, CpuTarget) or step.output.dtype is not DType.FLOAT32:
        return None
    width = filters // step.groups
    if step.groups == 1 or not isinstance(width, int) or not isinstance(depth, int):
        return None
    if not 0 < depth <= width or lanes_of(target, DType.FLOAT32) % width or 0 in step.image.shape:
        return None
    if not drafts.ledger.allow("thin_groups", step.origins):
        return None
    sample, output, *position = loop_indices(step.output.shape)
    channel, *taps = loop_indices((depth, *window), "r")
    axes = zip(position, taps, step.strides, step.dilations, step.pads, strict=True)
    source = [p * stride + tap * dilation - pad for p, tap, stride, dilation, pad in axes]
    inside = ex.all_of(map(ex.within, source, step.image.shape[2:]))
    pixel = ex.load(step.image, (sample, output // width * depth + channel, *source), inside)
    if depth > _DEEPEST_IN_ANY_LAYOUT:
        pixel = inline_channels_last(pixel, step.image, drafts, step.origins)
    product = pixel * step.weights[output, channel, *taps]
    extents = (depth, *window)
    return [
        prim.Reduce(step.output, "add", extents, product, is_convolution=True, origins=step.origins)
    ]
