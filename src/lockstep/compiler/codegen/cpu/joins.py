"""Joins of short lines that follow each other in memory, as those of a key-value cache do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lockstep.compiler.codegen.cpu.bulk import copy_elements, is_verbatim
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import LoopKernel

Arms = Sequence[tuple[Expr, LoopKernel]]

_BLOCK_BYTES = 1 << 14


def copied_stretches(kernel: LoopKernel, arms: Arms) -> Arms:
    """The arms that copy many lines from one piece of memory, each with the test for its lines."""
    if len(arms) < 2 or len(kernel.rows) < 2 or kernel.target.guard is not ex.TRUE:
        return []
    line, last = kernel.rows[-2:]

    def is_dense(access: ex.Load) -> bool:
        strides = [sizes.stride_along(access.at[0], axis) for axis in (line, last)]
        return strides == [last.extent, 1] and not access.computed

    if not (
        sizes.high(line.extent) >= 2 * _lines_in_a_block(kernel) > 2 and is_dense(kernel.target)
    ):
        return []
    copies = [
        (condition & arm.value.guard, arm)
        for condition, arm in arms
        if isinstance(arm.value, ex.Load) and is_verbatim(arm) and is_dense(arm.value)
    ]
    return [(x, arm) for x, arm in copies if last not in x.indices and _is_interval(x, line)]


def _lines_in_a_block(kernel: LoopKernel) -> int:
    return _BLOCK_BYTES // max(sizes.high(kernel.rows[-1].extent) * kernel.output.dtype.itemsize, 1)


def _is_interval(test: Expr, line: Index) -> bool:
    """Whether it holds between any two lines for which it holds."""
    match test:
        case ex.Apply(name="and", operands=both):
            return all(_is_interval(x, line) for x in both)
        case ex.Apply(name="not", operands=(ex.Apply(name="lt" | "le") as comparison,)):
            return _is_interval(comparison, line)
        case ex.Apply(name="lt" | "le", operands=sides):
            ends = map(ex.exact_size, sides)
            return all(x is not None and sizes.stride_along(x, line) is not None for x in ends)
    return line not in test.indices


def emit_blocks(
    frame: Frame, kernel: LoopKernel, stretches: Arms, emit_line: Callable[[Renderer], None]
) -> None:
    """Emits a join in blocks of lines. A block within one stretch is a single copy."""
    function, (*outer, line, last) = frame.function, kernel.rows
    length = _lines_in_a_block(kernel)
    with frame.tasks_over(outer, sizes.ceil_divide(line.extent, length)) as (scope, [block]):
        start, stop = frame.span(block, length, line)
        first, final = (scope.at([(line, x), (last, 0)]) for x in (start, stop - 1))
        left_from = function.variable(start)
        for covers, arm in stretches:
            with function.when(first.value(covers) & final.value(covers)):
                copy_elements(first, arm, (stop - start) * scope.size(last.extent))
                left_from.set(stop)
        with function.loop(left_from.get(), stop) as number:
            emit_line(scope.at([(line, number)]))
