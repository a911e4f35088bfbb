"""A word of scratch memory for each element that a scatter's updates may hit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.spreading import thread_for_each
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import Axes, ScatterKernel, volume

NOBODY = -1


def in_memory_order(kernel: ScatterKernel, rows: Axes, steps: Axes) -> Axes:
    last = rows[-1:] if kernel.has_adjacent_rows and rows[-1:] == kernel.rows[-1:] else ()
    return (*rows[: len(rows) - len(last)], *steps, *last)


def number_of(point: Renderer, axes: Axes) -> Value:
    return point.size(sizes.flatten_index(axes, [axis.extent for axis in axes]))


@dataclass(frozen=True)
class Targets:
    """The words lie from byte `start` on. Each holds the number of a step, or `NOBODY`."""

    kernel: ScatterKernel
    start: Size = 0

    @property
    def end(self) -> Size:
        return self.start + volume(self.kernel.owners) * self.kernel.slots.extent * 4

    def word_of(self, frame: Frame, update: Renderer) -> Value:
        return self.word_at(frame, update, update.value(self.kernel.slot))

    def word_at(self, frame: Frame, row: Renderer, slot: Value) -> Value:
        slots = self.kernel.slots
        order = in_memory_order(self.kernel, self.kernel.owners, (slots,))
        words = frame.scratch + frame.scope.size(self.start)
        return frame.function.offset(words, I32, number_of(row.at([(slots, slot)]), order))

    def slot_of(self, update: Renderer) -> Value:
        """It is -1 for an update that is left out."""
        is_applied = update.value(self.kernel.target.guard)
        return update.function.select(is_applied, update.value(self.kernel.slot), -1)

    def for_each(
        self, frame: Frame, emit: Callable[[Renderer, Value, Value], None], inner: Axes = ()
    ) -> Size:
        """Calls `emit(row, word, voter)` for all words that are hit. Returns the blocks.

        It goes through the slots or the steps, whichever are fewer. Several steps may then come
        to one word, each as its `voter`. For a slot, that is `NOBODY`.
        """
        function, kernel, steps = frame.function, self.kernel, volume(self.kernel.steps)
        turn = Index("turn", sizes.minimum(kernel.slots.extent, steps))

        def emit_turn(row: Renderer) -> None:
            number = row.size(turn)
            slot, voter = function.variable(number), function.variable(NOBODY)
            with function.when(row.size(kernel.slots.extent) > row.size(steps)):
                slot.set(self.slot_of(at_position(row, kernel.steps, number)))
                voter.set(number)
            with function.when(slot.get() >= 0):
                emit(row, self.word_at(frame, row, slot.get()), voter.get())

        axes = in_memory_order(kernel, kernel.owners, (turn,))
        return thread_for_each(frame, (*axes, *inner), emit_turn)

    def clear(self, frame: Frame) -> Size:
        def emit(row: Renderer, word: Value, voter: Value) -> None:
            frame.function.store(llvm.constant(I32, NOBODY), word)

        return self.for_each(frame, emit)
