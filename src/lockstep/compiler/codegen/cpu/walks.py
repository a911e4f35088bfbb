"""Walks on the CPU: a task takes a block of rows down a group of trees, which stay in its cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame, positions
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.codegen.llvm.walks import walk_in_step
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Load, Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import loads_in, replace
from lockstep.compiler.schedule.kernels import WalkKernel, volume

_WALKS_IN_STEP, _ROWS_IN_A_BLOCK = 10, 256
_CYCLES_IN_A_WALK = 24


def build_walk(frame: Frame, kernel: WalkKernel) -> Built:
    function, (*outer, last) = frame.function, kernel.rows or (Index("only", 1),)
    rows, together = (
        Index("row", volume(tuple(outer))),
        min(_WALKS_IN_STEP, sizes.high(last.extent)),
    )
    extents = (
        sizes.ceil_divide(rows.extent, _ROWS_IN_A_BLOCK),
        sizes.ceil_divide(last.extent, together),
    )
    with frame.tasks(extents) as (block, group):
        first, stop = frame.span(group, together, last)
        members = [function.minimum(first + number, stop - 1) for number in range(together)]
        span = frame.span(block, _ROWS_IN_A_BLOCK, rows)
        with positions(frame.scope, [axis.extent for axis in outer], *span) as indices:
            row = frame.scope.at(zip(outer, indices, strict=True))
            within = _from_start_of_row(row, kernel, outer)
            walk_in_step([row.at([(last, member)]) for member in members], within)
    return frame.built(work=volume(kernel.rows) * _CYCLES_IN_A_WALK)


def _from_start_of_row(row: Renderer, kernel: WalkKernel, axes: Sequence[Index]) -> WalkKernel:
    """Gives `row` a pointer to its own keys. LLVM would add their offset anew in every step."""
    value = kernel.value
    for load in loads_in(value):
        own = sizes.from_terms(
            (factors, number)
            for factors, number in sizes.terms_of(load.at[0])
            if any(x in axes for x in factors) and all(x.indices.issubset(axes) for x in factors)
        )
        if own != 0:
            line = Tensor(f"{load.tensor}.{len(row.buffers)}", load.tensor.dtype, load.tensor.shape)
            row.buffers = {**row.buffers, line: row.address(load, row.size(own))}
            value = replace(value, {load: Load(line, (load.at[0] - own,), load.guard)})
    return dataclasses.replace(kernel, value=value)
