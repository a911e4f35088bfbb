"""Scatters that combine float32 updates into the few slots of many adjacent rows.

A thread keeps a row's elements in shared memory, and applies its updates one after another.
"""

from __future__ import annotations

from collections.abc import Callable

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.targets import address_of_slot, offset_by_slot
from lockstep.compiler.codegen.cuda.spreading import load_ahead, loads_at_once, thread_for_each
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_MOST_SLOTS, _MOST_SLOTS_FOR_A_STEP, _LOADS_AT_ONCE = 128, 4, 16
# Each step waits for the one before. Unless the rows are many, a partition gains on long ones.
_FEWEST_ROWS, _MANY_ROWS, _MOST_IDLE_STEPS = 2048, 8192, 1 << 21


def suits_private_rows(kernel: ScatterKernel) -> Size:
    """1 or 0."""
    if kernel.output.dtype is not DType.FLOAT32 or not kernel.has_adjacent_rows:
        return 0
    if kernel.operation is None or kernel.sharers or offset_by_slot(kernel) is None:
        return 0
    steps, slots = volume(kernel.steps), kernel.slots.extent
    return none_is_positive(
        slots - sizes.minimum(_MOST_SLOTS_FOR_A_STEP * steps, _MOST_SLOTS),
        _FEWEST_ROWS - volume(kernel.rows),
        steps * (_MANY_ROWS - volume(kernel.rows)) - _MOST_IDLE_STEPS,
    )


def build_private_rows(request: Request, kernel: ScatterKernel, chosen: Size) -> Built:
    frame = Frame(request, WARP)
    table = frame.shared(FLOAT, sizes.high(sizes.clamp(kernel.slots.extent, 1, _MOST_SLOTS)) * WARP)

    def emit(scope: Renderer) -> None:
        row = _Row(scope, kernel, frame.function.offset(table, FLOAT, frame.thread))
        row.load()
        row.apply()
        row.store()

    return frame.built(thread_for_each(frame, kernel.rows, emit) * chosen)


class _Row:
    """Its elements lie a warp apart from its first `total` on, so each lane has its own bank."""

    def __init__(self, scope: Renderer, kernel: ScatterKernel, total: Value) -> None:
        self._scope, self._function, self._kernel = scope, scope.function, kernel
        self._first = total

    def _in_groups(
        self, count: Size, at_once: int, emit: Callable[[list[Value], list[Value]], None]
    ) -> None:
        """It gets some numbers, and whether they exist. One past the end repeats the last."""
        function, stop = self._function, self._scope.size(count)
        with function.loop(0, stop, at_once) as first:
            numbers = [first + place for place in range(at_once)]
            emit([function.minimum(x, stop - 1) for x in numbers], [x < stop for x in numbers])

    def load(self) -> None:
        def emit(slots: list[Value], _: list[Value]) -> None:
            values = [self._function.load(FLOAT, self._element(slot)) for slot in slots]
            for slot, value in zip(slots, values, strict=True):
                self._function.store(value, self._total(slot))

        self._in_groups(self._kernel.slots.extent, _LOADS_AT_ONCE, emit)

    def apply(self) -> None:
        steps = volume(self._kernel.steps)
        self._in_groups(
            steps, loads_at_once(self._kernel.value, steps, _LOADS_AT_ONCE), self._apply
        )

    def _apply(self, steps: list[Value], exist: list[Value]) -> None:
        function, kernel = self._function, self._kernel
        assert kernel.operation is not None
        points = [at_position(self._scope, kernel.steps, step) for step in steps]
        load_ahead(points, kernel.slot, kernel.value)
        for point, exists in zip(points, exist, strict=True):
            # A branch would keep the next updates' indices from being checked meanwhile.
            is_applied = exists & point.value(kernel.target.guard)
            place = self._total(function.select(is_applied, point.value(kernel.slot), 0))
            total, value = function.load(FLOAT, place), point.value(kernel.value)
            combined = point.combine(kernel.operation, total, value, DType.FLOAT32)
            function.store(function.select(is_applied, combined, total), place)

    def store(self) -> None:
        function = self._function
        with function.loop(0, self._scope.size(self._kernel.slots.extent)) as slot:
            function.store(function.load(FLOAT, self._total(slot)), self._element(slot))

    def _total(self, slot: Value) -> Value:
        return self._function.offset(self._first, FLOAT, slot * WARP)

    def _element(self, slot: Value) -> Value:
        return address_of_slot(self._scope, self._kernel, slot)
