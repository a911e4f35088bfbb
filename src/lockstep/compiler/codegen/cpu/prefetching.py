"""Asks for memory that the processor would not foresee, as it follows only dense streams."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index

CACHE_LINE = 64
STREAM_BYTES_AHEAD = 2048


def prefetch_runs(
    scope: Renderer, accesses: Iterable[ex.Load], axis: Index, first: Value | int, length: int
) -> None:
    """So many elements of each access that is contiguous along the axis. They need not exist."""
    function, start = scope.function, scope.at([(axis, first)])
    start.lanes = None
    for access in accesses:
        if sizes.stride_along(access.at[0], axis) == 1 and not access.computed:
            address = start.address(access)
            for line in range(0, length * access.tensor.dtype.itemsize, CACHE_LINE):
                function.prefetch(address + line)


def prefetch_streams(vector: Renderer, loads: Sequence[ex.Load]) -> None:
    """Further along the loads that depend on the most loops, which are no broadcasts.

    Masked loads do not train every processor's prefetcher, which halves their bandwidth.
    """
    if (lanes := vector.lanes) is not None:
        most = max((len(load.indices) for load in loads), default=0)
        for load in (x for x in loads if len(x.indices) == most and vector.binds(x)):
            ahead = lanes.first + STREAM_BYTES_AHEAD // load.tensor.dtype.itemsize
            prefetch_runs(vector, [load], lanes.index, ahead, lanes.count)
