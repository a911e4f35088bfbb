"""Chooses Winograd's F(2x2, 3x3) in integers, which takes 16 products for 36.

On x86 without VNNI, a product of words costs what one of bytes does. With filters that are scaled
by four, the transforms only add and subtract, so the sums are exactly those of the direct method.
"""

from __future__ import annotations

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, loop_indices
from lockstep.compiler.schedule.cpu.integers import copied_into
from lockstep.compiler.schedule.cpu.products import WORD_PAIRS, packed_in_panels
from lockstep.compiler.schedule.cpu.tiles import panel_width
from lockstep.compiler.schedule.formats import UINT8, Operand
from lockstep.compiler.schedule.kernels import IntegerWinogradKernel, variables
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.ranges import holds, limits_of
from lockstep.dtypes import Array, DType
from lockstep.program.target import CpuTarget

TILE, WINDOW, PATCH = 2, 3, 4
# Twice the usual matrix, which on two axes shifts the sums by two bits.
_FILTER_TRANSFORM, SCALE_BITS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]), 2
# Patches are transformed for so many channels at once.
CHANNELS_IN_A_VECTOR = 16
# Larger filters come late in a network, where images are small and weights stream from memory.
_MOST_FILTERS = 256 * 256


def integer_winograd(step: prim.Conv, drafts: Drafts) -> IntegerWinogradKernel | None:
    target, weights = drafts.target, step.weights.data
    if not isinstance(target, CpuTarget) or weights is None or not _suits(step, target):
        return None
    filters = _FILTER_TRANSFORM @ weights @ _FILTER_TRANSFORM.T
    if not _is_exact(step, weights, filters, drafts):
        return None
    sample, _, *position = loop_indices(step.output.shape)
    column, depth = Index("n", len(weights)), Index("k", weights.shape[1])
    rows, taps = variables((sample, *position)), variables(loop_indices((PATCH, PATCH), "t"))
    source = [x + tap - pad for x, tap, pad in zip(position, taps, step.pads, strict=True)]
    inside = ex.all_of(map(ex.within, source, step.image.shape[2:]))
    if inside is ex.FALSE or not drafts.ledger.allow("integer_winograd", step.origins):
        return None
    pixel = ex.Load(step.image, (sample, depth, *source), inside)
    codes = copied_into(UINT8, pixel, drafts, step.origins)
    panel, points = panel_width(target, DType.INT32, len(weights), "integers"), (*taps, depth)
    return IntegerWinogradKernel(
        place=step.output[sample, column, *position],
        value=ex.Accumulator(DType.INT32),
        product=WORD_PAIRS,
        batch=(),
        rows=rows,
        column=column,
        taps=taps,
        depth=depth,
        left=Operand(UINT8, (drafts.strided(codes, (*rows, depth), step.origins),)),
        right=packed_in_panels(
            np.moveaxis(filters, 1, -1), WORD_PAIRS, (), column, points, panel, drafts
        ),
        panel=panel,
        name="conv",
        fill=step.fill,
    )


def _suits(step: prim.Conv, target: CpuTarget) -> bool:
    filters, channels, *window = map(sizes.high, step.weights.shape)
    has_dot_products = any(map(target.has, ("avxvnni", "avx512vnni", "amx-tile")))
    if step.output.dtype is not DType.INT32 or has_dot_products or not target.has("avx2"):
        return False
    is_plain = window == [WINDOW] * 2 and {step.groups, *step.strides, *step.dilations} == {1}
    is_wide = (
        channels % CHANNELS_IN_A_VECTOR == 0 and min(filters, channels) >= CHANNELS_IN_A_VECTOR
    )
    has_tiles = all(sizes.high(extent) >= TILE for extent in step.output.shape[2:])
    has_pixels = 0 not in step.image.shape
    return is_plain and is_wide and filters * channels <= _MOST_FILTERS and has_tiles and has_pixels


def _is_exact(step: prim.Conv, weights: Array, filters: Array, drafts: Drafts) -> bool:
    """Sums on the way may wrap around, but a scaled result must not."""
    codes = limits_of(step.image[loop_indices(step.image.shape)], drafts)
    largest_sum = DType.UINT8.limits[1] * np.abs(weights, dtype=np.int64).sum(axis=(1, 2, 3)).max()
    return (
        holds(DType.UINT8, codes)
        and holds(DType.INT16, (0, np.abs(filters).max()))
        and holds(DType.INT32, (0, int(largest_sum) << SCALE_BITS))
    )
