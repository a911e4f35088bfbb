"""The arithmetic that a kernel stands for, which a profile compares with the machine's peak."""

from __future__ import annotations

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import cost_of
from lockstep.compiler.schedule import kernels
from lockstep.compiler.schedule.cpu.integer_winograd import WINDOW
from lockstep.compiler.schedule.kernels import volume


def operations_of(kernel: kernels.Kernel) -> Size:
    """A kernel's arithmetic. A multiply-add counts as two, even where Winograd saves it."""
    match kernel:
        case kernels.IntegerWinogradKernel():
            return 2 * volume((*kernel.axes, kernel.depth)) * WINDOW**2
        case kernels.ContractionKernel():
            return 2 * volume((*kernel.axes, *kernel.taps, kernel.depth))
        case kernels.AttentionKernel():
            scores = volume((*kernel.batch, kernel.row, kernel.position))
            return 2 * scores * (kernel.depth.extent + kernel.column.extent)
        case kernels.RecurrenceKernel():
            elements = volume((*kernel.heads, kernel.token, kernel.depth, kernel.column))
            return elements * (5 + 2 * kernel.reader.extent)
        case kernels.EliminationKernel():
            return volume(kernel.axes) * kernel.order * (2 if kernel.inverts else 1)
        case kernels.LoopKernel() if kernel.folds:
            passes = (volume(fold.over) * (cost_of(fold.body) + 1) for fold in kernel.folds)
            return volume(kernel.rows) * sizes.total(passes)
    return volume(kernel.axes) * cost_of(kernel.value)
