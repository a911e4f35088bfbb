"""Products of a few rows with a matrix that is fed, which packing would only read twice more."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.contraction import build_contraction
from lockstep.compiler.codegen.cpu.loops import build_loops
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes, traversal
from lockstep.compiler.schedule.kernels import LoopKernel, MatVecKernel, has_many_rows
from lockstep.compiler.schedule.parameters import Template
from lockstep.program.target import CpuTarget


def build_matvec(template: Template, kernel: MatVecKernel, target: CpuTarget) -> tuple[Built, ...]:
    """Few rows are a reduction, whose vectors lie as the matrix does."""
    sums = ex.fold("add", (kernel.depth,), kernel.left.element * kernel.streamed.element)
    is_along = sizes.stride_along(kernel.streamed.load.at[0], kernel.depth) == 1
    reduction = LoopKernel(
        place=kernel.place,
        value=traversal.replace(kernel.value, {ex.Accumulator(sums.dtype): sums}),
        rows=(kernel.column, *kernel.rows) if is_along else kernel.axes,
        across_rows=not is_along,
    )
    is_many = has_many_rows(kernel, kernel.few_rows)
    ways = [(1 - is_many, build_loops(template, reduction, target))]
    if is_many != 0:
        ways.append((is_many, build_contraction(template, kernel, target)))
    return tuple(replace(way, count=way.count * chosen) for chosen, way in ways)
