"""Pooling over regions of interest. A box is `x1, y1, x2, y2`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.sampling import Tap, linear_taps, weighted_pixels
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.compiler.ops.shared.resampling import Real, sum_of
from lockstep.dtypes import DType

_MOST_SAMPLES = 1 << 12
# Adaptive samples are over half a pixel apart, so these cover a pixel's reach to either side.
_SAMPLES_NEAR_A_PIXEL = 6


@dataclass(frozen=True)
class _SampledAxis:
    """Where RoiAlign samples along one axis. A `ratio` below 1 adapts to each box."""

    boxes: Tensor
    column: Size
    bins: Size
    extent: Size
    scale: float
    shift: float
    ratio: int

    def _start_and_bin(self, box: Size) -> tuple[Expr, Expr]:
        start, end = (self.boxes[box, self.column + x] * self.scale - self.shift for x in (0, 2))
        return start, (end - start if self.shift else ex.apply("max", end - start, 1)) / self.bins

    def samples(self, box: Size) -> Size:
        if self.ratio > 0:
            return self.ratio
        return sizes.maximum(Real(self._start_and_bin(box)[1]).rounded("ceil"), 0)

    def sample_before(self, box: Size, cell: Size, pixel: Size) -> Size:
        """The last sample of a bin that is not past this pixel, or else the first."""
        start, length = self._start_and_bin(box)
        distance = ex.scalar(pixel, length.dtype) - (start + length * cell)
        return sizes.maximum(Real(distance * self.samples(box) / length - 0.5).rounded("floor"), 0)

    def locate(self, box: Size, cell: Size, sample: Size) -> tuple[list[Tap], Expr]:
        """A sample's two pixels, and whether it is near enough to the image to count."""
        (start, length), extent = self._start_and_bin(box), self.extent
        offset = (ex.scalar(sample, length.dtype) + 0.5) * length / self.samples(box)
        position = start + length * cell + offset
        taps = linear_taps(ex.apply("min", ex.apply("max", position, 0), extent - 1))
        return taps, (position >= -1) & (position <= extent)


@dataclass(frozen=True)
class _Footprints:
    """For each axis, box and bin: the first of its pixels, their number, and their weights.

    `runs` has the first two along one more leading axis. Few tensors take few launches.
    """

    runs: Tensor
    weights: Tensor
    widths: Sequence[Size]


@operator("RoiAlign")
def roi_align(
    b: Builder,
    image: Tensor,
    boxes: Tensor,
    batches: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transforms = ("output_half_pixel", "half_pixel")
    transform = coordinate_transformation_mode or transforms[b.opset >= 16]
    require_choice(b, "coordinate_transformation_mode", transform, transforms)
    require_choice(b, "mode", mode.lower(), ("avg", "max"))
    bins, averages = (output_height, output_width), mode.lower() == "avg"
    shape = _pooled_shape(b, image, boxes, 4, bins)
    require_shape(b, batches, shape[:1], "batch_indices")

    def axis_at(number: Size) -> _SampledAxis:
        return _SampledAxis(
            boxes=boxes,
            column=1 - number,
            bins=bins[0] + number * (bins[1] - bins[0]),
            extent=image.shape[2] + number * (image.shape[3] - image.shape[2]),
            scale=spatial_scale,
            shift=0.5 if transform == "half_pixel" else 0.0,
            ratio=sampling_ratio,
        )

    axes = [axis_at(0), axis_at(1)]

    def plane_of(at: Shape) -> Shape:
        return b.checked_position(batches[at[0]], image.shape[0], "the batch index"), at[1]

    def term(at: Shape, sample: Shape) -> Expr:
        located = [axes[i].locate(at[0], at[2 + i], sample[i]) for i in (0, 1)]
        taps, near = zip(*located, strict=True)
        taken = ex.all_of(ex.less(sample[i], axes[i].samples(at[0])) for i in (0, 1))
        counts = taken & ex.all_of(near)
        terms = weighted_pixels(image, plane_of(at), taps, counts)
        if averages:
            return ex.select(counts, sum_of(terms), 0)
        # The standard takes the largest weighted corner, not the largest interpolated value.
        peak = functools.reduce(functools.partial(ex.apply, "max"), terms)
        return ex.select(taken, ex.select(counts, peak, 0), -math.inf)

    # These need no size from the host, so they come before it is read back.
    runs = (
        _pixel_runs(b, axis_at, (shape[0], max(bins))) if averages and sampling_ratio <= 0 else None
    )
    most: Shape = (sampling_ratio,) * 2
    if sampling_ratio <= 0:
        most = _largest(b, shape[0], lambda box, axis: axes[axis].samples(box))
    problem = "a box is so large that each of its bins would take {} samples"
    b.require(ex.all_of(ex.at_most(count, _MOST_SAMPLES) for count in most), problem, most)
    if runs is not None:
        widths = [sizes.minimum(x + 2, axis.extent) for x, axis in zip(most, axes, strict=True)]
        weights = _pixel_weights(b, axis_at, runs, sizes.maximum(*most), sizes.maximum(*widths))
        pooled = _weighted_sums(b, image, plane_of, shape, _Footprints(runs, weights, widths))
    else:
        pooled = b.reduce("add" if averages else "max", image.dtype.computed, shape, most, term)

    def finished(*at: Size) -> Expr:
        count = ex.scalar(axes[0].samples(at[0])) * ex.scalar(axes[1].samples(at[0]))
        value = pooled[at] / ex.cast(count, pooled.dtype) if averages else pooled[at]
        return ex.select(count > 0, value, 0)

    return b.map(image.dtype, shape, finished)


def _pixel_runs(b: Builder, axis_at: Callable[[Size], _SampledAxis], cells: Shape) -> Tensor:
    def first_or_count(part: Size, number: Size, box: Size, cell: Size) -> Expr:
        axis = axis_at(number)
        (first, _), _ = axis.locate(box, cell, 0)
        (_, last), _ = axis.locate(box, cell, axis.samples(box) - 1)
        count = sizes.minimum(last.index + 1, axis.extent) - first.index
        return ex.select(ex.equal(part, 0), ex.scalar(first.index), ex.scalar(count))

    return b.map(DType.INT64, (2, 2, *cells), first_or_count)


def _pixel_weights(
    b: Builder, axis_at: Callable[[Size], _SampledAxis], runs: Tensor, most: Size, widest: Size
) -> Tensor:
    """For at `most` so many samples in a bin, which are no more than a pixel apart."""

    def share(at: Shape, later: Shape) -> Expr:
        axis, (_, box, cell, offset) = axis_at(at[0]), at
        pixel = ex.to_size(runs[0, *at[:3]]) + offset
        number = axis.sample_before(box, cell, pixel - 1) + later[0]
        taps, is_near = axis.locate(box, cell, number)
        hits = sum_of([ex.select(ex.equal(tap.index, pixel), tap.weight, 0) for tap in taps])
        return ex.select(ex.less(number, axis.samples(box)) & is_near, hits, 0)

    nearby, dtype = sizes.minimum(most, _SAMPLES_NEAR_A_PIXEL), axis_at(0).boxes.dtype.computed
    return b.reduce("add", dtype, (*runs.shape[1:], widest), [nearby], share)


def _weighted_sums(
    b: Builder,
    image: Tensor,
    plane_of: Callable[[Shape], Shape],
    shape: Shape,
    footprints: _Footprints,
) -> Tensor:
    """Bilinear samples on a grid are separable, so a bin reads each of its pixels only once."""

    def term(at: Shape, offsets: Shape) -> Expr:
        pixel, tests, weights = list(plane_of(at)), [], []
        for axis, offset in enumerate(offsets):
            cell = axis, at[0], at[2 + axis]
            first, last = ex.to_size(footprints.runs[0, *cell]), image.shape[2 + axis] - 1
            pixel.append(sizes.clamp(first + offset, 0, last))
            tests.append(ex.less(offset, footprints.runs[1, *cell]))
            weights.append(footprints.weights[*cell, offset])
        weight = weights[0] * weights[1]
        # A pixel that no sample takes may be infinite.
        return ex.select(ex.all_of(tests) & (weight > 0), image[tuple(pixel)] * weight, 0)

    return b.reduce("add", image.dtype.computed, shape, footprints.widths, term)


@operator("MaxRoiPool")
def max_roi_pool(
    b: Builder,
    image: Tensor,
    boxes: Tensor,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Each row of `boxes` starts with the number of its image."""
    shape = _pooled_shape(b, image, boxes, 5, pooled_shape)

    def start_and_bin(box: Size, axis: int) -> tuple[Expr, Expr]:
        start, end = (_round_away(boxes[box, column - axis] * spatial_scale) for column in (2, 4))
        return start, ex.apply("max", end - start + 1, 1) / pooled_shape[axis]

    def bounds(at: Shape, axis: int) -> list[Size]:
        (start, length), cell = start_and_bin(at[0], axis), at[2 + axis]
        ends = ex.apply("floor", length * cell), ex.apply("ceil", length * (cell + 1))
        return [sizes.clamp(ex.to_size(start + end), 0, image.shape[2 + axis]) for end in ends]

    def span(box: Size, axis: int) -> Size:
        """A bin grows by at most a pixel on either side when its ends are rounded."""
        widest = Real(start_and_bin(box, axis)[1]).rounded("ceil") + 2
        return sizes.minimum(widest, image.shape[2 + axis])

    def pixel(at: Shape, step: Shape) -> Expr:
        firsts, ends = zip(bounds(at, 0), bounds(at, 1), strict=True)
        source = [first + offset for first, offset in zip(firsts, step, strict=True)]
        inside = ex.all_of(map(ex.less, source, ends))
        batch = b.checked_position(boxes[at[0], 0], image.shape[0], "the batch index")
        return ex.select(inside, ex.load(image, (batch, at[1], *source), inside), -math.inf)

    peaks = b.reduce("max", image.dtype, shape, _largest(b, shape[0], span), pixel)

    def finished(*at: Size) -> Expr:
        return ex.select(ex.less(*bounds(at, 0)) & ex.less(*bounds(at, 1)), peaks[at], 0)

    return b.map(image.dtype, shape, finished)


def _round_away(value: Expr) -> Expr:
    return ex.apply("trunc", value + ex.select(value < 0, ex.const(-0.5, value.dtype), 0.5))


def _pooled_shape(
    b: Builder, image: Tensor, boxes: Tensor, columns: int, bins: Sequence[int]
) -> Shape:
    if (image.rank, boxes.rank) != (4, 2) or image.dtype is not boxes.dtype:
        raise ex.TypeMismatch("it takes an image of rank 4 and a matrix of boxes, of one type")
    if len(bins) != 2 or min(bins) < 1:
        raise b.invalid(f"the pooled height and width must be positive, but are {list(bins)}")
    count = boxes.shape[0]
    require_shape(b, boxes, (count, columns), "rois")
    has_images = ex.less(0, image.shape[0]) | ex.equal(count, 0)
    b.require(has_images, "it has {} boxes, but no image", count)
    return (count, image.shape[1], *bins)


def _largest(b: Builder, boxes: Size, count: Callable[[Size, int], Size]) -> Shape:
    """The largest `count(box, axis)` for each of the two axes. It is read back as a loop bound."""

    def body(axis: Shape, box: Shape) -> Expr:
        return ex.select(ex.equal(axis[0], 0), count(box[0], 0), count(box[0], 1))

    return tuple(
        sizes.maximum(n, 0) for n in b.sizes(b.reduce("max", DType.INT64, [2], [boxes], body))
    )
