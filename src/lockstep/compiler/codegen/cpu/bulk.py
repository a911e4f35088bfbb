"""Copies and zero fills of one long run of memory, as a scatter starts with, by the C library.

It knows the processor's string instructions, which write whole cache lines without reading them.
"""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, POINTER
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import LoopKernel
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_TASK_BYTES = 1 << 16
_BYTES_IN_A_CYCLE = 8


def is_bulk(kernel: LoopKernel) -> bool:
    place, value, dtype = kernel.target, kernel.value, kernel.output.dtype
    if len(kernel.axes) != 1 or place.at != kernel.axes or place.guard is not ex.TRUE:
        return False
    if sizes.high(kernel.axes[0].extent) * dtype.itemsize < _TASK_BYTES:
        return False
    if not isinstance(value, ex.Load):
        return value is ex.const(0, dtype)
    # A caller's true may be any byte but zero, and a kernel's is one.
    is_verbatim = value.tensor.dtype is dtype and dtype is not DType.BOOL
    return is_verbatim and value.at == place.at and value.guard is ex.TRUE


def build_bulk(template: Template, kernel: LoopKernel, target: CpuTarget) -> Built:
    frame, nbytes = Frame(template, target), kernel.axes[0].extent * kernel.output.dtype.itemsize
    function, buffers, start = frame.function, frame.scope.buffers, frame.first_task * _TASK_BYTES
    length = function.minimum(frame.end_task * _TASK_BYTES, frame.scope.size(nbytes)) - start
    first = buffers[kernel.output] + start
    if isinstance(kernel.value, ex.Load):
        function.call(POINTER, "memmove", first, buffers[kernel.value.tensor] + start, length)
    else:
        function.call(POINTER, "memset", first, llvm.constant(I32, 0), length)
    tasks = sizes.ceil_divide(nbytes, _TASK_BYTES)
    return Built(frame.source(), tasks, work=nbytes // _BYTES_IN_A_CYCLE)
