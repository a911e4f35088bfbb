"""Walks on the GPU, with a thread for each."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import thread_for_each
from lockstep.compiler.codegen.llvm.walks import walk_in_step
from lockstep.compiler.schedule.kernels import WalkKernel


def build_walk(request: Request, kernel: WalkKernel) -> Built:
    frame = Frame(request)
    pieces = thread_for_each(frame, kernel.rows, lambda scope: walk_in_step([scope], kernel))
    return frame.built(pieces)
