"""Convolutions whose groups have too few filters or channels for the usual tiles."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import estimate
from lockstep.compiler.schedule.lookups import inline_channels_last
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget, Target

# With the channels first, a window stages all channels of its group for each band of lines.
_DEEPEST_IN_ANY_LAYOUT = 4
# Without another convolution, that also spares it a copy with the channels last.
_DEEPEST_ALONE, _WIDEST_ALONE, _DEEPEST_IF_WIDE = 48, 8, 16
# Beyond these, staging takes longer than the products, or most lanes are idle.
_LONGEST_STRIDE, _MOST_LINES_OF_A_FILTER, _SHORTEST_LINE = 2, 448, 12
# A filter of an image, such as a blur, takes and gives at most so many channels.
_MOST_COLOURS = 4
# In a shorter sum, two changes of layout take as long as the products.
_DEEPEST_ON_PLANES, _FEWEST_PIXELS = 128, 256
# More fill the vectors of the usual kernel, whose epilogue interleaves them at no cost.
_MOST_INTERLEAVED_FILTERS = 32


def as_window(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites it as a depthwise convolution, with a group's channels as taps, to fill all lanes.

    Block-diagonal weights would fill them too, but carry an infinity from one group to the next.
    """
    filters, depth, *window = step.weights.shape
    width = filters // step.groups
    if not (isinstance(width, int) and isinstance(depth, int)) or 0 in (depth, *step.image.shape):
        return None
    is_planar = _is_alone(drafts) and _suits_planes(step, width, depth)
    if step.output.dtype is not DType.FLOAT32 or not (
        is_planar or _is_thin(step, width, depth, drafts.target)
    ):
        return None
    if not drafts.ledger.allow("thin_groups", step.origins):
        return None
    _keep_from_interleaving(step, drafts)
    sample, output, *position = loop_indices(step.output.shape)
    channel, *taps = loop_indices((depth, *window), "r")
    axes = zip(position, taps, step.strides, step.dilations, step.pads, strict=True)
    source = [p * stride + tap * dilation - pad for p, tap, stride, dilation, pad in axes]
    inside = ex.all_of(map(ex.within, source, step.image.shape[2:]))
    pixel = ex.load(step.image, (sample, output // width * depth + channel, *source), inside)
    if depth > _DEEPEST_IN_ANY_LAYOUT and not is_planar:
        pixel = inline_channels_last(pixel, step.image, drafts, step.origins)
    product = pixel * step.weights[output, channel, *taps]
    extents = (depth, *window)
    return [
        prim.Reduce(step.output, "add", extents, product, is_convolution=True, origins=step.origins)
    ]


def on_planes(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites a shallow pointwise convolution as its weights times a matrix of whole planes.

    That keeps the channels first, which is best where no other convolution wants them last.
    """
    (filters, depth, *window), (count, _, *plane) = step.weights.shape, step.image.shape
    is_pointwise = {*window, *step.strides} == {1} and set(step.pads) == {0}
    is_pointwise &= step.output.shape[2:] == tuple(plane) and step.output.dtype is DType.FLOAT32
    pixels, width = sizes.product(plane), filters // step.groups
    is_shallow = 0 < sizes.high(depth) <= _DEEPEST_ON_PLANES and estimate(pixels) >= _FEWEST_PIXELS
    if not (is_pointwise and is_shallow and _is_alone(drafts) and step.weights.data is not None):
        return None
    if step.output in drafts.rearranged and sizes.high(filters) > _MOST_INTERLEAVED_FILTERS:
        return None
    if not drafts.ledger.allow("planar_product", step.origins):
        return None
    _keep_from_interleaving(step, drafts)
    weights = step.weights.data.reshape(1, step.groups, -1, sizes.high(depth))
    left = Tensor(f"{step.output}.weights", step.weights.dtype, weights.shape, weights)
    right = Tensor(f"{step.output}.planes", step.image.dtype, (count, step.groups, depth, pixels))
    sums = Tensor(f"{step.output}.sums", DType.FLOAT32, (count, step.groups, width, pixels))
    sample, group, channel, pixel = loop_indices(right.shape)
    source = step.image[
        sample, group * depth + channel, *sizes.unflatten_index(pixel, tuple(plane))
    ]
    sample, output, *position = loop_indices(step.output.shape)
    result = sums[sample, output // width, output % width, sizes.flatten_index(position, plane)]
    parts = prim.Map(right, source), prim.MatMul(sums, left, right), prim.Map(step.output, result)
    return [replace(part, origins=step.origins) for part in parts]


def _keep_from_interleaving(step: prim.Conv, drafts: Drafts) -> None:
    """Fused with a reader such as a ConvTranspose's, its vectors along lines would fall apart."""
    if step.output in drafts.rearranged and isinstance(drafts.target, CpuTarget):
        drafts.kept.add(step.output)


def _is_alone(drafts: Drafts) -> bool:
    return drafts.has_one_convolution and isinstance(drafts.target, CpuTarget)


def _suits_planes(step: prim.Conv, width: int, depth: int) -> bool:
    lines = sizes.high(sizes.product(step.weights.shape[1:-1]))
    if max(step.strides) > _LONGEST_STRIDE or lines > _MOST_LINES_OF_A_FILTER:
        return False
    if sizes.high(step.output.shape[-1]) < _SHORTEST_LINE:
        return False
    if width <= _MOST_COLOURS:
        return depth <= _DEEPEST_ALONE
    return step.groups == 1 and width <= _WIDEST_ALONE and depth <= _DEEPEST_IF_WIDE


def _is_thin(step: prim.Conv, width: int, depth: int, target: Target) -> bool:
    if 0 < width <= _MOST_COLOURS and depth <= _MOST_COLOURS:
        return True
    if not isinstance(target, CpuTarget) or step.groups == 1:
        return False
    return depth <= width and lanes_of(target, DType.FLOAT32) % width == 0
