"""Asks for memory that the processor would not foresee, as it follows only dense streams."""

from __future__ import annotations

from collections.abc import Iterable

from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index

CACHE_LINE = 64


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
