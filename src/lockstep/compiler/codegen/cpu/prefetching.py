"""Asks for memory that the processor would not foresee, as it follows only dense streams.

Each prefetch of a page that is not mapped walks the page tables again. So a loop over long lines
looks no further ahead than its last.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lockstep.compiler.codegen.llvm.builder import Function, Operand, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index

CACHE_LINE = 64
STREAM_BYTES_AHEAD = 2048
# Looking ahead past the end of a line, or past the last line, fetches what nobody reads.
_LONGEST_SHORT_LINE, _FEWEST_LEAPS = 4 * STREAM_BYTES_AHEAD, 8


def prefetch_runs(
    scope: Renderer,
    accesses: Iterable[ex.Load],
    axis: Index,
    first: Value | int,
    length: int,
    *,
    is_soon: bool = False,
) -> None:
    """Prefetches `length` elements, existing or not, of each access contiguous along the axis."""
    function, start = scope.function, scope.at([(axis, first)])
    start.lanes = None
    for access in accesses:
        if sizes.stride_along(access.at[0], axis) == 1 and not access.computed:
            address = start.address(access)
            for line in range(0, length * access.tensor.dtype.itemsize, CACHE_LINE):
                function.prefetch(address + line, is_soon=is_soon)


def prefetch_streams(vector: Renderer, loads: Sequence[ex.Load], line: Index | None = None) -> None:
    """Prefetches further along the loads that depend on the most loops, so are no broadcasts.

    Masked loads do not train every processor's prefetcher, which halves their bandwidth. `line` is
    the loop around that of the vectors.
    """
    if (lanes := vector.lanes) is not None:
        most = max((len(load.indices) for load in loads), default=0)
        for load in (x for x in loads if len(x.indices) == most and vector.binds(x)):
            if line is not None and (count := _lines_ahead(load, line, lanes.index)):
                scope, first = vector.at([(line, vector.size(line) + count)]), lanes.first
            else:
                scope, first = (
                    vector,
                    lanes.first + STREAM_BYTES_AHEAD // load.tensor.dtype.itemsize,
                )
            prefetch_runs(scope, [load], lanes.index, first, lanes.count, is_soon=True)


def _lines_ahead(load: ex.Load, line: Index, axis: Index) -> int:
    """Zero, unless it reads many short lines and never what is between them, as a slice does."""
    nbytes = max(sizes.high(axis.extent), 1) * load.tensor.dtype.itemsize
    count = -(-STREAM_BYTES_AHEAD // nbytes)
    strides = {index: sizes.stride_along(load.at[0], index) for index in load.indices}
    has_gaps = strides.get(line) not in (None, 0) and axis.extent not in strides.values()
    is_short = nbytes <= _LONGEST_SHORT_LINE and sizes.high(line.extent) >= _FEWEST_LEAPS * count
    return count if has_gaps and is_short else 0


class Lookahead:
    """Hands out what to prefetch from `start` on, in stretches that never pass the `end`."""

    def __init__(self, function: Function, start: Value, end: Value) -> None:
        self._function, self._next, self._end = function, function.variable(start), end

    def take(self, nbytes: Operand) -> Value:
        function, start = self._function, self._next.get()
        self._next.set(start + nbytes)
        latest = self._end + (0 - nbytes)
        return function.select(function.compare("ult", start, latest), start, latest)
