"""Convolutions of an image with so few channels that a whole row of taps becomes one run."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Shape, Size
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES
from lockstep.program.target import CpuTarget

_FEW_CHANNELS, _COPIED_BYTES = 4, 8


def has_short_taps(step: prim.Conv) -> bool:
    channels, last_window = step.weights.shape[1], step.weights.shape[-1]
    is_plain = step.groups == 1 and step.dilations[-1] == 1 and step.weights.data is not None
    has_pixels = 0 not in step.image.shape
    return is_plain and has_pixels and last_window != 1 and sizes.high(channels) <= _FEW_CHANNELS


def _has_aligned_frames(step: prim.Conv) -> bool:
    """Whether each window of a signal is whole vectors even without padding, as in an STFT."""
    if step.image.rank != 3 or not step.image.dtype.is_float:
        return False
    channels, window = step.weights.shape[1:]
    lanes = VECTOR_BYTES // DType.FLOAT16.itemsize
    return all(sizes.modulo(x * channels, lanes) == 0 for x in (window, *step.strides))


def with_merged_taps(
    step: prim.Conv, sample: Size, padded: Shape, column: Index, taps: Shape, drafts: Drafts
) -> tuple[Expr, Expr, Index]:
    """The operands and the depth of a convolution whose last taps count as more channels.

    In a padded copy with channels last, the taps of the last axis lie one after another.
    """
    channels, *window = step.weights.shape[1:]
    on_cpu = isinstance(drafts.target, CpuTarget)
    width = channels if on_cpu or _has_aligned_frames(step) else _FEW_CHANNELS
    axes = zip(step.output.shape[2:], window, step.strides, step.dilations, strict=True)
    reach = [(count - 1) * stride + (size - 1) * gap + 1 for count, size, stride, gap in axes]
    run = window[-1] * width
    if step.image.dtype is DType.INT32:
        # Bytes come in whole lanes, or in a GPU's copies. The spare weights are zero.
        run = sizes.round_up(run, DType.INT32.itemsize if on_cpu else _COPIED_BYTES)
        reach[-1] += sizes.ceil_divide(run, width) - window[-1]

    def element(sample: Size, *at: Size) -> Expr:
        source = tuple(index - pad for index, pad in zip(at, step.pads, strict=False))
        inside = ex.all_of(map(ex.within, source, step.image.shape[2:]))
        pixel = ex.load(step.image, (sample, at[-1], *source), inside & ex.less(at[-1], channels))
        return ex.select(inside, pixel, step.fill) if step.fill else pixel

    shape = (step.output.shape[0], *[sizes.maximum(extent, 0) for extent in reach], width)
    dtype = drafts.readable_type(step.image.dtype)
    image = drafts.define(step.image.name, dtype, shape, element, step.origins)
    depth = Index("k", run)
    tap, channel = depth // width, depth % width
    left = image[sample, *padded[:-1], padded[-1] - taps[-1] + tap, channel]
    exists = ex.less(channel, channels) & ex.less(tap, window[-1])
    right = ex.load(step.weights, (column, channel, *taps[:-1], tap), exists)
    return left, right, depth
