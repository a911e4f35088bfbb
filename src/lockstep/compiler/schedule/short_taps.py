"""Convolutions of an image with so few channels that a whole row of taps becomes one run."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Shape, Size
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.storage import NARROW_TYPES
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_FEW_CHANNELS = 4


def has_short_taps(step: prim.Conv) -> bool:
    channels, last_window = step.weights.shape[1], step.weights.shape[-1]
    is_plain = step.groups == 1 and step.dilations[-1] == 1 and step.weights.data is not None
    has_pixels = 0 not in step.image.shape
    return is_plain and has_pixels and last_window != 1 and sizes.high(channels) <= _FEW_CHANNELS


def with_merged_taps(
    step: prim.Conv, sample: Size, padded: Shape, column: Index, taps: Shape, drafts: Drafts
) -> tuple[Expr, Expr, Index]:
    """In a padded copy with channels last, the taps of the last axis lie one after another.

    Where pixels load in pairs, an odd window's last one comes from a second plane. There its
    neighbour is zero, as a weight of zero would not cancel an infinity.
    """
    channels, *window = step.weights.shape[1:]
    width = channels if isinstance(drafts.target, CpuTarget) else _FEW_CHANNELS
    last_taps, extra_taps = window[-1], window[-1] % 2 if _loads_pairs(step, drafts) else 0
    window[-1] += extra_taps
    axes = zip(step.output.shape[2:], window, step.strides, step.dilations, strict=True)
    reach = [
        sizes.maximum((n - 1) * stride + (size - 1) * gap + 1, 0) for n, size, stride, gap in axes
    ]

    def element(plane: Size, sample: Size, *at: Size) -> Expr:
        source = tuple(index - pad for index, pad in zip(at, step.pads, strict=False))
        inside = ex.all_of(map(ex.within, source, step.image.shape[2:]))
        is_kept = ex.less(at[-1], channels) & ex.equal(plane * (at[-2] % 2), 0)
        return ex.load(step.image, (sample, at[-1], *source), inside & is_kept)

    if extra_taps != 0:
        reach[-1] = sizes.round_up(reach[-1], 2)
    shape = (1 + extra_taps, step.output.shape[0], *reach, width)
    dtype = drafts.readable_type(step.image.dtype)
    image = drafts.define(step.image.name, dtype, shape, element, step.origins)
    drafts.tailored.add(image)
    depth = Index("k", window[-1] * width)
    tap, channel = depth // width, depth % width
    plane = extra_taps * (tap // (last_taps - 1))
    left = image[plane, sample, *padded[:-1], padded[-1] - taps[-1] + tap, channel]
    exists = ex.less(channel, channels) & ex.less(tap, last_taps)
    return left, ex.load(step.weights, (column, channel, *taps[:-1], tap), exists), depth


def _loads_pairs(step: prim.Conv, drafts: Drafts) -> bool:
    """Two narrow pixels fill one load of the GPU, if every window starts at a pair."""
    is_narrow = drafts.ledger.options.precision in NARROW_TYPES or step.image.dtype is DType.FLOAT16
    return not isinstance(drafts.target, CpuTarget) and is_narrow and step.strides[-1] % 2 == 0
