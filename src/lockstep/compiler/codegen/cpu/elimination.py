"""Gaussian elimination on the CPU, with a task for each matrix and a vector for each row."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.llvm.elimination import Elimination, Share, working_elements
from lockstep.compiler.schedule.kernels import EliminationKernel, volume
from lockstep.dtypes import DType


def build_elimination(frame: Frame, kernel: EliminationKernel) -> Built:
    zero, order = frame.scope.size(0), kernel.order
    whole = Share(first_row=zero, row_step=1, first_column=zero, lanes=order, wait=lambda: None)
    with frame.tasks_over(kernel.batch) as (matrix, _):
        Elimination(matrix, kernel, frame.scratch, whole).emit()
    work = volume(kernel.axes) * (8 + order // 4)
    return frame.built(work, working_elements(kernel) * DType.FLOAT64.itemsize)
