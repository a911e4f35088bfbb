"""Launch geometry. Every grid has one dimension and is made here, so none can exceed a limit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeVar

from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size

WARP = 32
_RESIDENT_THREADS = 2048
# Enough to fill any GPU many times over. Generic kernels loop over what is left.
MOST_BLOCKS = 1 << 20
# Tensor-core kernels count their rows and tiles in 32 bits. Beyond this, generic ones take over.
MOST_32_BIT_ITEMS = 1 << 30

Way = TypeVar("Way")


def grid_for(pieces: Size) -> Size:
    """The thread blocks for so many pieces of work. With none, nothing is launched."""
    return sizes.clamp(pieces, 0, MOST_BLOCKS)


def busy_grid(request: Request, pieces: Size, threads: int) -> Size:
    """Just enough blocks to fill the GPU, for pieces that mostly turn out to have no work."""
    return sizes.minimum(pieces, request.target.multiprocessors * (_RESIDENT_THREADS // threads))


def power_of_two_above(number: int) -> int:
    """The smallest that is not less."""
    return 1 << max(number - 1, 0).bit_length()


def exceeds(size: Size, limit: int) -> Size:
    """1 where `size > limit`, otherwise 0."""
    return sizes.clamp(size - limit, 0, 1)


def none_is_positive(*excesses: Size) -> Size:
    """1 or 0, as one atom. A product of such factors would double its terms with each."""
    return sizes.clamp(1 - functools.reduce(sizes.maximum, excesses), 0, 1)


def choose_by(size: Size, ways: Sequence[tuple[int, Way]], last: Way) -> list[tuple[Size, Way]]:
    """The first way whose limit `size` does not exceed, or else the last.

    Each way that can occur comes once, with a factor that is 1 where it is chosen and 0 elsewhere.
    """
    factors: dict[Way, Size] = {}
    undecided: Size = 1
    for limit, way in ways:
        factors[way] = factors.get(way, 0) + undecided - exceeds(size, limit)
        undecided = exceeds(size, limit)
    factors[last] = factors.get(last, 0) + undecided
    return [(factor, way) for way, factor in factors.items() if factor != 0]
