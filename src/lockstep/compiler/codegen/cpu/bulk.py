"""Copies and zero fills of long runs of memory, as a scatter starts with, by the C library.

It knows the processor's string instructions, which write whole cache lines without reading them.
"""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, POINTER, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import LoopKernel
from lockstep.dtypes import DType

TASK_BYTES = 1 << 16
_BYTES_IN_A_CYCLE = 8


def is_bulk(kernel: LoopKernel) -> bool:
    """Whether the whole kernel is one run."""
    place, value = kernel.target, kernel.value
    if len(kernel.axes) != 1 or place.at != kernel.axes:
        return False
    if isinstance(value, ex.Load):
        return value.at == place.at and is_long_copy(kernel, kernel.axes[0])
    return value is ex.const(0, kernel.output.dtype) and _is_long_run(place, kernel.axes[0])


def is_verbatim(kernel: LoopKernel) -> bool:
    """Whether it copies bytes. A caller's true may be any byte but zero, and a kernel's is one."""
    value, dtype = kernel.value, kernel.output.dtype
    return isinstance(value, ex.Load) and value.tensor.dtype is dtype and dtype is not DType.BOOL


def is_long_copy(kernel: LoopKernel, axis: Index) -> bool:
    accesses = *kernel.reads(), kernel.target
    return is_verbatim(kernel) and all(_is_long_run(x, axis) for x in accesses)


def _is_long_run(access: ex.Load, axis: Index) -> bool:
    is_long = sizes.high(axis.extent) * access.tensor.dtype.itemsize >= TASK_BYTES
    is_plain = access.guard is ex.TRUE and not access.computed
    return is_long and is_plain and sizes.stride_along(access.at[0], axis) == 1


def build_bulk(frame: Frame, kernel: LoopKernel) -> Built:
    nbytes = kernel.axes[0].extent * kernel.output.dtype.itemsize
    function, buffers, start = frame.function, frame.scope.buffers, frame.first_task * TASK_BYTES
    length = function.minimum(frame.end_task * TASK_BYTES, frame.scope.size(nbytes)) - start
    first = buffers[kernel.output] + start
    if isinstance(kernel.value, ex.Load):
        function.call(POINTER, "memmove", first, buffers[kernel.value.tensor] + start, length)
    else:
        function.call(POINTER, "memset", first, llvm.constant(I32, 0), length)
    frame.task_count = sizes.ceil_divide(nbytes, TASK_BYTES)
    return frame.built(work=nbytes // _BYTES_IN_A_CYCLE)


def copy_elements(first: Renderer, kernel: LoopKernel, count: Value) -> None:
    """Emits a `memmove` of `count` elements, from a verbatim kernel's accesses at `first`."""
    assert isinstance(kernel.value, ex.Load)
    addresses = map(first.address, (kernel.target, kernel.value))
    first.function.call(POINTER, "memmove", *addresses, count * kernel.output.dtype.itemsize)
