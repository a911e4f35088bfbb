"""Walks on the GPU, with a thread for each."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.walks import walk_in_step
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import WalkKernel, volume


def build_walk(request: Request, kernel: WalkKernel) -> Built:
    frame, walks = Frame(request), volume(kernel.rows)
    pieces = sizes.ceil_divide(walks, frame.threads)
    with frame.pieces(pieces) as piece:
        position = piece * frame.threads + frame.thread
        with frame.function.when(position < frame.scope.size(walks)):
            walk_in_step([at_position(frame.scope, kernel.rows, position)], kernel)
    return frame.built(pieces)
