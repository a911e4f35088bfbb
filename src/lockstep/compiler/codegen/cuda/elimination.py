"""Gaussian elimination on the GPU. A team of threads keeps a matrix in shared memory."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import DOUBLE
from lockstep.compiler.codegen.llvm.elimination import Elimination, Share, working_elements
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import EliminationKernel, volume

_THREADS = 256


def build_elimination(request: Request, kernel: EliminationKernel) -> Built:
    frame, order, count = Frame(request, _THREADS), kernel.order, volume(kernel.batch)
    function, rows_at_once = frame.function, min(order, _THREADS // order)
    members, elements = rows_at_once * order, working_elements(kernel)
    teams, member = _THREADS // members, frame.thread % members
    team = function.minimum(frame.thread // members, teams - 1)
    memory = function.offset(frame.shared(DOUBLE, teams * elements), DOUBLE, team * elements)
    blocks = sizes.ceil_divide(count, teams)
    with frame.pieces(blocks) as block:
        # Threads without a matrix get no rows, but have to reach the barriers.
        position = block * teams + team
        has_work = (frame.thread < teams * members) & (position < frame.scope.size(count))
        share = Share(
            first_row=function.select(has_work, member // order, order),
            row_step=rows_at_once,
            first_column=member % order,
            lanes=1,
            wait=frame.barrier,
        )
        Elimination(at_position(frame.scope, kernel.batch, position), kernel, memory, share).emit()
    return frame.built(blocks)
