"""A word of scratch memory for each element that a scatter's updates may hit."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.spreading import number_of, thread_for_each
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import Axes, ScatterKernel, volume

_NOBODY = -1


def in_memory_order(kernel: ScatterKernel, rows: Axes, steps: Axes) -> Axes:
    last = rows[-1:] if kernel.has_adjacent_rows and rows[-1:] == kernel.rows[-1:] else ()
    return (*rows[: len(rows) - len(last)], *steps, *last)


def offset_by_slot(kernel: ScatterKernel) -> Size | None:
    """Where a row's element lies in the output, if data gives the slot as one index."""
    slots = [x for x in kernel.target.computed if x.value is kernel.slot]
    offset = sizes.substitute(kernel.target.at[0], dict.fromkeys(slots, kernel.slots))
    return offset if slots and sizes.indices_of(offset).isdisjoint(kernel.steps) else None


def address_of_slot(row: Renderer, kernel: ScatterKernel, slot: Value) -> Value:
    """In the output, of a kernel that has an `offset_by_slot`."""
    offset = offset_by_slot(kernel)
    assert offset is not None
    return row.address(kernel.target, row.at([(kernel.slots, slot)]).size(offset))


@dataclass(frozen=True)
class Targets:
    """Each word holds the number of a step, or `_NOBODY`."""

    kernel: ScatterKernel

    @property
    def nbytes(self) -> Size:
        return volume(self.kernel.owners) * self.kernel.slots.extent * 4

    def word_of(self, frame: Frame, update: Renderer) -> Value:
        return self._word_at(frame, update, update.value(self.kernel.slot))

    def _word_at(self, frame: Frame, row: Renderer, slot: Value) -> Value:
        slots = self.kernel.slots
        order = in_memory_order(self.kernel, self.kernel.owners, (slots,))
        return frame.function.offset(frame.scratch, I32, number_of(row.at([(slots, slot)]), order))

    def slot_of(self, update: Renderer) -> Value:
        """It is -1 for an update that is left out."""
        is_applied = update.value(self.kernel.target.guard)
        return update.function.select(is_applied, update.value(self.kernel.slot), -1)

    def clear(self, frame: Frame) -> Size:
        """Through the slots or through the steps, whichever are fewer. Returns the blocks."""
        function, kernel, steps = frame.function, self.kernel, volume(self.kernel.steps)
        turn = Index("turn", sizes.minimum(kernel.slots.extent, steps))

        def emit(row: Renderer) -> None:
            slot = function.variable(row.size(turn))
            with function.when(row.size(kernel.slots.extent) > row.size(steps)):
                slot.set(self.slot_of(at_position(row, kernel.steps, row.size(turn))))
            with function.when(slot.get() >= 0):
                function.store(llvm.constant(I32, _NOBODY), self._word_at(frame, row, slot.get()))

        return thread_for_each(frame, in_memory_order(kernel, kernel.owners, (turn,)), emit)
