"""Convolutions whose groups have too few filters to fill a vector or a tile."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.lookups import inline_channels_last
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget, Target

# With the channels first, each filter of a group stages all of the group's channels anew.
_DEEPEST_IN_ANY_LAYOUT = 4
# A filter of an image, such as a blur, takes and gives at most so many channels.
_MOST_COLOURS = 4


def as_window(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites it as a depthwise convolution, with a group's channels as taps, to fill all lanes.

    Block-diagonal weights would fill them too, but carry an infinity from one group to the next.
    """
    filters, depth, *window = step.weights.shape
    width = filters // step.groups
    if not (isinstance(width, int) and isinstance(depth, int)) or 0 in (depth, *step.image.shape):
        return None
    if step.output.dtype is not DType.FLOAT32 or not _is_thin(step, width, depth, drafts.target):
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


def _is_thin(step: prim.Conv, width: int, depth: int, target: Target) -> bool:
    if 0 < width <= _MOST_COLOURS and depth <= _MOST_COLOURS:
        return True
    if not isinstance(target, CpuTarget) or step.groups == 1:
        return False
    return depth <= width and lanes_of(target, DType.FLOAT32) % width == 0
