"""Gaussian elimination on the GPU."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, choose_by
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.blocked_elimination import (
    Crew,
    Stride,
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
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import EliminationKernel, volume
from lockstep.dtypes import DType

_THREADS, _BLOCKED_THREADS = 256, 512
_MOST_SHARED_ELEMENTS, _REGISTERS = 6000, 128


def build_elimination(request: Request, kernel: EliminationKernel) -> list[Built]:
    if is_small(kernel):
        return [_build_small(request, kernel)]
    ways = choose_by(kernel.order, [(WARP, WARP)], _BLOCKED_THREADS)
    return [_build_blocked(request, kernel, threads, chosen) for chosen, threads in ways]


def _build_small(request: Request, kernel: EliminationKernel) -> Built:
    """A team of threads keeps a matrix in shared memory."""
    frame, order, count = Frame(request, _THREADS), sizes.high(kernel.order), volume(kernel.batch)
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


def _build_blocked(
    request: Request, kernel: EliminationKernel, threads: int, chosen: Size
) -> Built:
    """A block takes one matrix after the other into its own part of scratch memory."""
    frame, count = Frame(request, threads), volume(kernel.batch)
    function, size = frame.function, frame.scope.size
    function.allow_registers(_REGISTERS)
    elements = matrix_elements(kernel) + panel_elements(kernel)
    memory = function.offset(frame.scratch, DOUBLE, frame.block * size(elements))
    if (most := sizes.high(panel_elements(kernel))) <= _MOST_SHARED_ELEMENTS:
        panel = frame.shared(DOUBLE, most)
    else:
        panel = function.offset(memory, DOUBLE, size(matrix_elements(kernel)))
    with frame.pieces(count) as position:
        matrix = at_position(frame.scope, kernel.batch, position)
        eliminate_in_panels(matrix, kernel, _whole_block(frame), memory, panel)
    blocks = (
        sizes.minimum(count, request.target.multiprocessors * _BLOCKED_THREADS // threads) * chosen
    )
    return frame.built(blocks, scratch=blocks * elements * DType.FLOAT64.itemsize, spreads=True)


def _whole_block(frame: Frame) -> Crew:
    return Crew(
        threads=Stride(frame.thread, frame.threads),
        warps=Stride(frame.thread // WARP, frame.threads // WARP),
        in_a_warp=Stride(frame.thread % WARP, WARP),
        wait=frame.barrier,
        largest=lambda value: frame.warp_reduce(value, frame.function.maximum),
    )
