"""A segment's table and launch records, as one workspace holds them."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lockstep.errors import GuardFailed, InvalidArgument, OutOfMemory
from lockstep.host.randomness import RANDOM_SYMBOLS
from lockstep.program.abi import MOST_ELEMENTS, Table
from lockstep.program.steps import Segment, SizeCheck
from lockstep.runtime.calls import Calls, Installed
from lockstep.runtime.capacity import describe_bytes
from lockstep.runtime.native import words
from lockstep.runtime.values import Value
from lockstep.runtime.workspace import Workspace


def _getter_of(names: Sequence[str]) -> Callable[[Mapping[str, int]], object]:
    return operator.itemgetter(*names) if names else lambda _: None


def draws_samples(segment: Segment) -> bool:
    return any(name in RANDOM_SYMBOLS for name, _ in segment.symbols)


class SegmentState:
    """A segment's table, which is planned for an arena's generation and sizes, or `restored`."""

    def __init__(
        self, segment: Segment, installed: Installed, workspace: Workspace, labels: Sequence[str]
    ) -> None:
        self.segment, self.installed = segment, installed
        self.workspace, self.labels = workspace, labels
        self.plan = installed.library.function(segment.plan)
        self.table = words(segment.slots)
        for slot, piece, offset in segment.weights:
            self.table[slot] = installed.weights[piece] + offset
        self.calls = Calls(segment.launches, installed, self.table)
        self.output_shapes: list[tuple[int, ...]] = []
        self._sizes_in = _getter_of([name for name, _ in segment.symbols])
        self._symbol_slots, self._words = dict(segment.symbols), np.frombuffer(self.table, np.int64)
        self._shape_slots = np.array([slot for x in segment.outputs for slot in x.shape], np.intp)
        self._planned_for: tuple[int, object] | None = None
        self.input_slots = dict(segment.inputs)
        self._nbytes, self.is_random = 0, draws_samples(segment)
        self.restored: bytes | None = None

    def prepare(self, symbols: dict[str, int], values: Mapping[int, Value]) -> None:
        """Fill in everything but the addresses of the outputs."""
        self.plan_for(symbols)
        for number, slot in self.segment.inputs:
            value = values[number]
            self.table[slot] = value.address or self.workspace.address_of(value)

    def plan_for(self, symbols: dict[str, int]) -> None:
        """Fill in everything but the addresses of the inputs and outputs."""
        workspace, sizes, self.restored = self.workspace, self._sizes_in(symbols), None
        if (workspace.generation, sizes) != self._planned_for:
            self._plan(symbols)
            self._planned_for = workspace.generation, sizes
        workspace.need(self._nbytes)

    def restore(self, table: bytes) -> None:
        ctypes.memmove(self.table, table, len(table))
        self._planned_for, self.restored = None, table

    def resize(self, symbols: Mapping[str, int]) -> bool:
        """Plans the table anew with other values for some symbols.

        False if a check fails, an output changes its shape, or it needs more memory than before.
        """
        table, slots = self.table, self._symbol_slots
        self._planned_for = self.restored = None
        shapes = self._words.take(self._shape_slots).tobytes()
        arena, scratch = table[Table.ARENA_BYTES], table[Table.SCRATCH_BYTES]
        for name in symbols.keys() & slots.keys():
            table[slots[name]] = symbols[name]
        if self.plan(table) or self._words.take(self._shape_slots).tobytes() != shapes:
            return False
        self.calls.load_what_is_needed()
        return bool(table[Table.ARENA_BYTES] <= arena and table[Table.SCRATCH_BYTES] <= scratch)

    def launch_with(self, drawn: Mapping[str, int]) -> None:
        """Launches with other values for the random symbols, on which no size depends."""
        for name in drawn.keys() & self._symbol_slots.keys():
            self.table[self._symbol_slots[name]] = drawn[name]
        self.plan(self.table)
        self.workspace.launch(self.calls)

    def launch_alone(self, number: int) -> None:
        """Runs one of the segment's launches."""
        launcher = self.calls.launcher(number, 1)
        self.workspace.check(self.workspace.call(self.calls.function, launcher, launcher))

    def is_planned_for_arena(self) -> bool:
        """Whether the table points into the arena, which a later segment may have moved."""
        return self._planned_for is not None and self._planned_for[0] == self.workspace.generation

    def forget_plan(self) -> None:
        self._planned_for = None

    def _plan(self, symbols: dict[str, int]) -> None:
        table, workspace = self.table, self.workspace
        self.forget_plan()
        for name, slot in self.segment.symbols:
            table[slot] = symbols[name]
        table[Table.ARENA] = workspace.arena
        if failed := self.plan(table):
            raise self.failure(failed, symbols)
        self.output_shapes = [
            tuple([table[slot] for slot in x.shape]) for x in self.segment.outputs
        ]
        self._require_room()
        self.calls.load_what_is_needed()
        workspace.reserve(table[Table.ARENA_BYTES], table[Table.SCRATCH_BYTES])
        if table[Table.ARENA] != workspace.arena:
            table[Table.ARENA] = workspace.arena
            self.plan(table)

    def _require_room(self) -> None:
        table, capacity = self.table, self.workspace.capacity
        outputs = zip(self.segment.outputs, self.output_shapes, strict=True)
        results = sum([math.prod(shape) * output.dtype.itemsize for output, shape in outputs])
        needed = table[Table.ARENA_BYTES] + table[Table.SCRATCH_BYTES] + results
        if needed > capacity.nbytes:
            need = f"The run needs {describe_bytes(needed)}"
            if buffers := self.segment.buffers:
                origin, slot = max(buffers, key=lambda buffer: table[buffer[1]])
                need += f", of which {self.labels[origin]} writes {describe_bytes(table[slot])}"
            raise capacity.refusal(need)
        self._nbytes = needed
        self.workspace.recycler.expect(results)

    def failure(self, number: int, symbols: dict[str, int]) -> Exception:
        """The exception for what the plan function returned."""
        check = self.segment.checks[number - 1]
        if isinstance(check, SizeCheck):
            return self._too_large(check)
        if check.message is None:
            return GuardFailed(symbols)
        return InvalidArgument(check.message.format(*[self.table[slot] for slot in check.values]))

    def _too_large(self, check: SizeCheck) -> OutOfMemory:
        extents = [ctypes.c_double.from_buffer(self.table, 8 * x).value for x in check.shape]
        shape = ", ".join([f"{extent:.0f}" for extent in extents])
        maker = "The model" if check.origin is None else self.labels[check.origin]
        return OutOfMemory(
            f"{maker} would make a tensor of the shape [{shape}], but none may have more than "
            f"{MOST_ELEMENTS:,} elements. Check the values that decide its size."
        )
