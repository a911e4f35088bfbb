"""Gaussian elimination on the CPU, with a task for each matrix."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.llvm.blocked_elimination import (
    Crew,
    eliminate_in_panels,
    matrix_elements,
    panel_elements,
)
from lockstep.compiler.codegen.llvm.builder import DOUBLE
from lockstep.compiler.codegen.llvm.elimination import (
    Elimination,
    Share,
    is_small,
    working_elements,
)
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import EliminationKernel, volume
from lockstep.dtypes import DType


def build_elimination(frame: Frame, kernel: EliminationKernel) -> Built:
    return (_build_small if is_small(kernel) else _build_blocked)(frame, kernel)


def _build_small(frame: Frame, kernel: EliminationKernel) -> Built:
    zero, order = frame.scope.size(0), sizes.high(kernel.order)
    whole = Share(first_row=zero, row_step=1, first_column=zero, lanes=order, wait=lambda: None)
    with frame.tasks_over(kernel.batch) as (matrix, _):
        Elimination(matrix, kernel, frame.scratch, whole).emit()
    work = volume(kernel.axes) * (8 + order // 4)
    return frame.built(work, working_elements(kernel) * DType.FLOAT64.itemsize)


def _build_blocked(frame: Frame, kernel: EliminationKernel) -> Built:
    crew, elements = Crew(lanes=lanes_of(frame.target, DType.FLOAT64)), matrix_elements(kernel)
    panel = frame.function.offset(frame.scratch, DOUBLE, frame.scope.size(elements))
    with frame.tasks_over(kernel.batch) as (matrix, _):
        eliminate_in_panels(matrix, kernel, crew, frame.scratch, panel)
    work = volume(kernel.axes) * (8 + kernel.order // 4)
    return frame.built(work, (elements + panel_elements(kernel)) * DType.FLOAT64.itemsize)
