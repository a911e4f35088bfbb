"""Convolutions whose groups have too few filters or channels for the usual tiles."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size, loop_indices
from lockstep.compiler.schedule.cpu.tiles import lanes_of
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
_TINY_GROUP = 8
# In a shorter sum or with fewer filters, two changes of layout take as long as the products.
_DEEPEST_ON_PLANES, _WIDEST_ON_PLANES, _FEWEST_PIXELS = 128, 64, 256
# More fill the vectors of the usual kernel, whose epilogue interleaves them at no cost.
_MOST_INTERLEAVED_FILTERS = 32
# So many filters of a signal repay a copy of it for each tap. A longer sum takes one for a term.
_FEWEST_IN_A_BANK, _TERMS_FOR_THE_FEWEST = 16, 32
# Taps become filters where those fill a quarter of a vector, or more if that keeps the channels
# first. The terms must not be much larger than the image.
_QUARTERS_ALONE, _FEWEST_CHANNELS, _MOST_TERMS_FOR_A_CHANNEL = 3, 16, 4


def as_window(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites it as a depthwise convolution, with a group's channels as taps, to fill all lanes.

    Block-diagonal weights would fill them too, but carry an infinity from one group to the next.
    """
    filters, depth, *window = step.weights.shape
    width = filters // step.groups
    if not (isinstance(width, int) and isinstance(depth, int)) or 0 in (depth, *step.image.shape):
        return None
    is_thin = _is_thin(step, width, depth, drafts.target)
    # Groups that fill their vectors with the channels last are faster so.
    prefers_last = is_thin and width > _MOST_COLOURS
    is_planar = _is_alone(drafts) and _suits_planes(step, width, depth) and not prefers_last
    if step.output.dtype is not DType.FLOAT32 or not (is_planar or is_thin):
        return None
    if not drafts.ledger.allow("thin_groups", step.origins):
        return None
    _keep_from_interleaving(step, drafts)
    sample, output, *position = loop_indices(step.output.shape)
    tap = loop_indices((depth, *window), "r")
    pixel = _pixel_under(step, sample, output // width, tuple(position), tap)
    on_cpu = isinstance(drafts.target, CpuTarget)
    if on_cpu and depth > _DEEPEST_IN_ANY_LAYOUT and not is_planar:
        pixel = inline_channels_last(pixel, step.image, drafts, step.origins)
    product = pixel * step.weights[output, *tap]
    extents = (depth, *window)
    return [
        prim.Reduce(step.output, "add", extents, product, is_convolution=True, origins=step.origins)
    ]


def keep_a_lone_window(step: prim.Reduce, drafts: Drafts) -> None:
    """For a depthwise convolution, whose channels stay first unless another wants them last."""
    if _is_alone(drafts):
        _keep_from_interleaving(step, drafts)


def on_planes(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites a shallow convolution as its weights times a matrix of planes (im2col).

    That keeps the channels first, which is best where no other convolution wants them last.
    """
    if step.weights.data is None or not (_is_alone(drafts) and _is_shallow(step, drafts)):
        return None
    if not drafts.ledger.allow("planar_product", step.origins):
        return None
    _keep_from_interleaving(step, drafts)
    (count, filters, *plane), taps = step.output.shape, step.weights.shape[1:]
    pixels, width, terms = sizes.product(plane), filters // step.groups, sizes.product(taps)
    weights = step.weights.data.reshape(1, step.groups, -1, sizes.high(terms))
    left = Tensor(f"{step.output}.weights", step.weights.dtype, weights.shape, weights)
    right = Tensor(f"{step.output}.planes", step.image.dtype, (count, step.groups, terms, pixels))
    sums = Tensor(f"{step.output}.sums", DType.FLOAT32, (count, step.groups, width, pixels))
    sample, group, term, pixel = loop_indices(right.shape)
    position, tap = sizes.unflatten_index(pixel, tuple(plane)), sizes.unflatten_index(term, taps)
    source = _pixel_under(step, sample, group, position, tap)
    sample, output, *place = loop_indices(step.output.shape)
    result = sums[sample, output // width, output % width, sizes.flatten_index(place, plane)]
    parts = prim.Map(right, source), prim.MatMul(sums, left, right), prim.Map(step.output, result)
    return [replace(part, origins=step.origins) for part in parts]


def on_a_subsample(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Takes the stride out of a pointwise convolution, which then lays out no pixel in vain."""
    is_pointwise = _has_one_tap(step) and set(step.pads) == {0}
    if not (is_pointwise and max(step.strides) > 1 and _is_alone(drafts)):
        return None
    if step.image.data is not None or step.output.dtype is not DType.FLOAT32:
        return None
    if not drafts.ledger.allow("subsample_first", step.origins):
        return None
    shape = (*step.image.shape[:2], *step.output.shape[2:])
    subsample = Tensor(f"{step.output}.subsample", step.image.dtype, shape)
    sample, channel, *position = loop_indices(shape)
    corner = (0,) * len(position)
    pixel = _read_under(step, step.image, (sample, channel), tuple(position), corner)
    drafts.kept.add(subsample)
    return [
        prim.Map(subsample, pixel, origins=step.origins),
        replace(step, image=subsample, strides=(1,) * len(position)),
    ]


def with_taps_as_filters(step: prim.Conv, drafts: Drafts) -> list[prim.Compute] | None:
    """Rewrites it as a pointwise convolution with a filter for each tap, and a sum (kn2row).

    A few filters alone would leave most lanes idle.
    """
    if not _has_few_deep_filters(step, drafts):
        return None
    if not drafts.ledger.allow("taps_as_filters", step.origins):
        return None
    assert step.weights.data is not None
    (filters, depth, *window), (count, _, *plane) = step.weights.shape, step.image.shape
    data = np.moveaxis(step.weights.data, 1, -1).reshape(-1, sizes.high(depth), *[1] * len(plane))
    weights = Tensor(f"{step.output}.taps", step.weights.dtype, data.shape, data)
    terms = Tensor(f"{step.output}.terms", DType.FLOAT32, (count, len(data), *plane))
    ones, zeros = (1,) * len(plane), (0,) * len(plane)
    sample, output, *position = loop_indices(step.output.shape)
    tap = loop_indices(window, "r")
    channel = sizes.flatten_index((output, *tap), (filters, *window))
    term = _read_under(step, terms, (sample, channel), tuple(position), tap)
    _keep_from_interleaving(step, drafts)
    return [
        prim.Conv(terms, step.image, weights, ones, ones, zeros, 1, origins=step.origins),
        prim.Reduce(step.output, "add", tuple(window), term, origins=step.origins),
    ]


def _has_few_deep_filters(step: prim.Conv, drafts: Drafts) -> bool:
    """An infinite weight would have to meet the zeros of the padding."""
    data, target = step.weights.data, drafts.target
    if not isinstance(target, CpuTarget) or data is None or step.output.dtype is not DType.FLOAT32:
        return False
    filters, depth, *window = data.shape
    if step.groups != 1 or set(step.strides) != {1} or 0 in step.image.shape:
        return False
    quarters = _QUARTERS_ALONE if _is_alone(drafts) else 1
    is_thin = 0 < filters <= lanes_of(target, DType.FLOAT32) * quarters // 4
    is_deep = 1 < math.prod(window) <= _MOST_TERMS_FOR_A_CHANNEL * depth // max(filters, 1)
    return is_thin and is_deep and depth >= _FEWEST_CHANNELS and bool(np.isfinite(data).all())


def _is_shallow(step: prim.Conv, drafts: Drafts) -> bool:
    """A plane of a window's tap is contiguous only along one axis, or where it is the image's."""
    filters, terms = (
        sizes.high(step.weights.shape[0]),
        sizes.high(step.weights.size // step.weights.shape[0]),
    )
    plane = step.output.shape[2:]
    is_pointwise = _has_one_tap(step) and max(step.strides) == 1 and plane == step.image.shape[2:]
    fewest = _FEWEST_IN_A_BANK if terms <= _TERMS_FOR_THE_FEWEST else terms
    is_bank = len(plane) == 1 and filters // step.groups >= fewest
    if not (is_pointwise or is_bank) or step.output.dtype is not DType.FLOAT32:
        return False
    # With the channels last, all lanes share such a position.
    if is_pointwise and step.image in drafts.gathered:
        return False
    if step.output in drafts.rearranged and filters > _MOST_INTERLEAVED_FILTERS:
        return False
    is_small = terms <= _DEEPEST_ON_PLANES or filters <= _WIDEST_ON_PLANES
    return terms > 0 and is_small and sizes.high(sizes.product(plane)) >= _FEWEST_PIXELS


def _pixel_under(step: prim.Conv, sample: Size, group: Size, position: Shape, tap: Shape) -> Expr:
    """A `tap` starts with a channel of the group."""
    channel = group * step.weights.shape[1] + tap[0]
    return _read_under(step, step.image, (sample, channel), position, tap[1:])


def _read_under(step: prim.Conv, image: Tensor, plane: Shape, position: Shape, tap: Shape) -> Expr:
    axes = zip(position, tap, step.strides, step.dilations, step.pads, strict=True)
    source = [p * stride + t * dilation - pad for p, t, stride, dilation, pad in axes]
    inside = ex.all_of(map(ex.within, source, image.shape[2:]))
    return ex.load(image, (*plane, *source), inside)


def _keep_from_interleaving(step: prim.Conv | prim.Reduce, drafts: Drafts) -> None:
    """Fused with a reader such as a ConvTranspose's, its vectors along lines would fall apart."""
    if isinstance(drafts.target, CpuTarget) and step.output in drafts.rearranged:
        drafts.kept.add(step.output)


def _is_alone(drafts: Drafts) -> bool:
    return isinstance(drafts.target, CpuTarget) and drafts.has_one_convolution


def _suits_planes(step: prim.Conv, width: int, depth: int) -> bool:
    lines = sizes.high(sizes.product(step.weights.shape[1:-1]))
    if max(step.strides) > _LONGEST_STRIDE or lines > _MOST_LINES_OF_A_FILTER:
        return False
    if sizes.high(step.output.shape[-1]) < _SHORTEST_LINE:
        return False
    if width <= _MOST_COLOURS:
        return depth <= _DEEPEST_ALONE
    return width <= _WIDEST_ALONE and depth <= _DEEPEST_IF_WIDE


def _has_one_tap(step: prim.Conv) -> bool:
    return set(step.weights.shape[2:]) == {1}


def _has_tiny_groups(step: prim.Conv, width: int, depth: int) -> bool:
    """Whether it is pointwise, with groups that would fill a small corner of a GPU's tile."""
    return _has_one_tap(step) and 0 < width <= _TINY_GROUP and depth <= _TINY_GROUP


def _is_thin(step: prim.Conv, width: int, depth: int, target: Target) -> bool:
    if 0 < width <= _MOST_COLOURS and depth <= _MOST_COLOURS:
        return True
    if step.groups == 1:
        return False
    if not isinstance(target, CpuTarget):
        return _has_tiny_groups(step, width, depth)
    return depth <= width and lanes_of(target, DType.FLOAT32) % width == 0
