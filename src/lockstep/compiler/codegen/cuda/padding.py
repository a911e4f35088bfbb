"""The taps of a convolution that lie inside the image, as bits, which a main loop only looks up."""

from __future__ import annotations

import itertools

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.traversal import loads_in, substitute
from lockstep.compiler.schedule.kernels import ContractionKernel, volume
from lockstep.dtypes import DType

_MOST_TAPS_IN_A_WORD = 31


def taps_inside(kernel: ContractionKernel, guard: Expr) -> Expr | None:
    """A word for each row, with a bit for each tap at which the guard holds."""
    taps, count = kernel.taps, volume(kernel.taps)
    if not (isinstance(count, int) and 1 < count <= _MOST_TAPS_IN_A_WORD):
        return None
    if guard.indices.isdisjoint(taps) or kernel.depth in guard.indices or loads_in(guard):
        return None
    word: Expr = ex.const(0, DType.INT32)
    for bit, tap in enumerate(itertools.product(*[range(sizes.high(x.extent)) for x in taps])):
        is_inside = substitute(guard, sizes.bind_indices(taps, tap))
        word |= ex.select(is_inside, ex.const(1 << bit, DType.INT32), 0)
    return word
