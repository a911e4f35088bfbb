"""A word of scratch memory for each element that a scatter's updates may hit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.spreading import thread_for_each
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, Operand, Value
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
    """The words lie from byte `start` on. Each holds the number of a step, or `NOBODY`.

    So many adjacent rows as `lanes`, a power of two, form a bundle, and share their words.
    """

    kernel: ScatterKernel
    start: Size = 0
    lanes: int = 1

    @property
    def end(self) -> Size:
        return self.start + volume(self.kernel.owners) // self.lanes * self.kernel.slots.extent * 4

    def word_of(self, frame: Frame, update: Renderer) -> Value:
        return self.word_at(frame, update, update.value(self.kernel.slot))

    def word_at(self, frame: Frame, row: Renderer, slot: Value) -> Value:
        slots = self.kernel.slots
        order = in_memory_order(self.kernel, self.kernel.owners, (slots,))
        words = frame.scratch + frame.scope.size(self.start)
        number = number_of(row.at([(slots, slot)]), order) // self.lanes
        return frame.function.offset(words, I32, number)

    def slot_of(self, update: Renderer) -> Value:
        """It is -1 for an update that is left out."""
        is_applied = update.value(self.kernel.target.guard)
        return update.function.select(is_applied, update.value(self.kernel.slot), -1)

    def in_lane(self, bundle: Renderer, lane: Operand) -> Renderer:
        """A later row of the bundle whose first one this scope is at."""
        if self.lanes == 1:
            return bundle
        last = self.kernel.rows[-1]
        return bundle.at([(last, bundle.size(last) + lane)])

    def for_each_bundle(self, frame: Frame, axes: Axes, emit: Callable[[Renderer], None]) -> Size:
        """Calls `emit` at the first row of each, with a thread of its own. Returns the blocks."""
        if self.lanes == 1:
            return thread_for_each(frame, axes, emit)
        *others, last = axes
        bundle = Index("bundle", last.extent // self.lanes)
        return thread_for_each(
            frame, (*others, bundle), lambda x: emit(x.at([(last, x.size(bundle * self.lanes))]))
        )

    def for_each(
        self, frame: Frame, rows: Axes, emit: Callable[[Renderer, Value, Value], None]
    ) -> Size:
        """Calls `emit(bundle, word, voter)` for all words that are hit. Returns the blocks.

        It goes through the slots or the steps, whichever are fewer. Several updates may then come
        to one word, each as its `voter`: `step * lanes + lane`. For a slot, that is `NOBODY`.
        """
        function, kernel, steps = frame.function, self.kernel, volume(self.kernel.steps)
        turn = Index("turn", sizes.minimum(kernel.slots.extent, steps))

        def emit_turn(bundle: Renderer) -> None:
            number = bundle.size(turn)
            by_steps = bundle.size(kernel.slots.extent) > bundle.size(steps)
            with function.loop(0, function.select(by_steps, self.lanes, 1)) as lane:
                slot, voter = function.variable(number), function.variable(NOBODY)
                with function.when(by_steps):
                    update = at_position(self.in_lane(bundle, lane), kernel.steps, number)
                    slot.set(self.slot_of(update))
                    voter.set(number * self.lanes + lane)
                with function.when(slot.get() >= 0):
                    emit(bundle, self.word_at(frame, bundle, slot.get()), voter.get())

        return self.for_each_bundle(frame, in_memory_order(kernel, rows, (turn,)), emit_turn)

    def clear(self, frame: Frame) -> Size:
        def emit(row: Renderer, word: Value, voter: Value) -> None:
            frame.function.store(llvm.constant(I32, NOBODY), word)

        return self.for_each(frame, self.kernel.owners, emit)
