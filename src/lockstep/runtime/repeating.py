"""Runs a loop whose body is one segment without returning to Python for each iteration."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator
from typing import Any

from lockstep.dtypes import Array
from lockstep.program import abi, steps
from lockstep.program.abi import Carried, Repeater, Stack
from lockstep.runtime.capacity import describe_bytes
from lockstep.runtime.control import Control
from lockstep.runtime.native import word_address, words
from lockstep.runtime.segments import SegmentState
from lockstep.runtime.values import Value

# Python gets a turn this often, so that Ctrl-C and `terminate` stop an endless loop.
_MOST_ITERATIONS_IN_A_CALL = 1024
_MOST_CYCLES_IN_A_CALL = 100_000_000
# Reading a member of an enumeration takes longer than storing a word.
_ITERATION, _STOP, _LAUNCHER = map(int, (Repeater.ITERATION, Repeater.STOP, Repeater.LAUNCHER))


def repeat_natively(
    state: SegmentState,
    loop: steps.Repeat,
    trips: int,
    symbols: dict[str, int],
    control: Control | None,
    fetch: Callable[[list[Value]], list[Array]],
) -> list[Value]:
    """Runs a loop whose `state` is prepared for the first iteration. `fetch` reports faults."""
    native, at_once = _NativeLoop(state, loop, trips), iterations_in_a_call(state)
    record, condition = native.record, native.buffers.condition
    while record[_ITERATION] < trips:
        if control is not None:
            control.stop_if_asked()
        if failed := native.run_until(min(trips, record[_ITERATION] + at_once)):
            symbols[loop.iteration] = record[_ITERATION]
            raise state.failure(failed, symbols)
        if condition and not fetch([condition])[0].item():
            break
    return native.buffers.results(record[_ITERATION])


def iterations_in_a_call(state: SegmentState) -> int:
    cycles = max(sum([state.table[launch.work] for launch in state.segment.launches]), 1)
    return int(min(_MOST_CYCLES_IN_A_CALL // cycles + 1, _MOST_ITERATIONS_IN_A_CALL))


class _NativeLoop:
    """The native function that repeats a segment, with its `Repeater` record and its buffers."""

    def __init__(self, state: SegmentState, loop: steps.Repeat, trips: int) -> None:
        self._state, self.buffers = state, _Buffers(state, loop, trips)
        self.record = self.buffers.repeater()
        self._iteration_slot = dict(state.segment.symbols).get(loop.iteration)
        self._repeat = state.installed.library.function(abi.REPEAT)
        self._no_launches = state.calls.launcher(0, 0)
        state.forget_plan()

    def run_until(self, stop: int) -> int:
        """Returns 0, or the number of the check that failed."""
        state, first = self._state, self.record[_ITERATION]
        if not state.workspace.uses_host_memory:
            # The table and the records hold every size and address that the iterations will use.
            key = first, stop, bytes(state.table), bytes(self.buffers.carried_records)
            iterations = self._planned(stop)
            try:
                if state.workspace.launch_unrolled(state.calls, key, stop - first, iterations):
                    return self._advance(stop, self._no_launches)
            except _CheckFailed as failure:
                return failure.number
        return self._advance(stop, state.calls.all)

    def _advance(self, stop: int, launcher: Any) -> int:
        record, workspace = self.record, self._state.workspace
        record[_STOP], record[_LAUNCHER] = stop, ctypes.addressof(launcher)
        if (status := workspace.call(self._repeat, record, launcher)) < 0:
            workspace.check(-status)
        return status

    def _planned(self, stop: int) -> Iterator[None]:
        """Yields with the table planned for each iteration in turn."""
        state = self._state
        for iteration in range(self.record[_ITERATION], stop):
            if self._iteration_slot is not None:
                state.table[self._iteration_slot] = iteration
            if failed := state.plan(state.table):
                raise _CheckFailed(failed)
            yield
            self._advance(iteration + 1, self._no_launches)


class RecordedLoop(_NativeLoop):
    """A short loop, which runs again and again in one native call or one CUDA graph each.

    `state` is planned for the first iteration. Each run overwrites the `results`.
    """

    def __init__(self, state: SegmentState, loop: steps.Repeat, trips: int) -> None:
        super().__init__(state, loop, trips)
        self._trips, self.results = trips, self.buffers.results(trips)
        self._first_carried = list(self.buffers.carried_records)

    def run(self) -> bool:
        """The table is as the first iteration needs it. False if a check fails."""
        self.buffers.carried_records[:] = self._first_carried
        self.record[_ITERATION], self._state.restored = 0, None
        return self.run_until(self._trips) == 0


class _CheckFailed(Exception):
    """Ends the building of a graph at an iteration that cannot run."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Buffers:
    """The memory that the iterations write, and the records that move the table along it."""

    def __init__(self, state: SegmentState, loop: steps.Repeat, trips: int) -> None:
        self._state, self._loop, self._unused = state, loop, words(1)
        workspace, table = state.workspace, state.table
        described = {
            x.value: (x, shape)
            for x, shape in zip(state.segment.outputs, state.output_shapes, strict=True)
        }
        outputs = [described[value] for value in loop.body.outputs]

        def allocate(output: steps.SegmentOutput, shape: tuple[int, ...]) -> Value:
            value = workspace.empty(shape, output.dtype)
            table[output.address] = value.address
            return value

        self.condition = None if loop.condition is None else allocate(*outputs.pop(0))
        self.pairs: list[tuple[Value, Value]] = []
        carried_fields = []
        for given, (output, shape) in zip(loop.carried, outputs, strict=False):
            first = allocate(output, shape)
            # What is updated in place is copied in the first iteration, and then stays there.
            is_in_place = output.updates == given.value
            self.pairs.append(
                (first, first if is_in_place else workspace.empty(shape, first.dtype))
            )
            input_slot = state.input_slots.get(given.value)
            carried_fields.append(
                {
                    Carried.INPUT_SLOT: self.slot_address(input_slot),
                    Carried.OUTPUT_SLOT: self.slot_address(output.address),
                    Carried.SPARE: self.pairs[-1][1].address,
                }
            )
        stacked = outputs[len(self.pairs) :]
        needed = trips * sum([math.prod(shape) * x.dtype.itemsize for x, shape in stacked])
        if needed > workspace.capacity.nbytes:
            raise workspace.capacity.refusal(
                f"{state.labels[loop.origin]} needs {describe_bytes(needed)} for the "
                f"outputs of its {trips:,} iterations"
            )
        workspace.need(needed)
        self.stacks = [allocate(output, (trips, *shape)) for output, shape in stacked]
        stack_fields = [
            {
                Stack.OUTPUT_SLOT: self.slot_address(x.address),
                Stack.STRIDE: math.prod(shape) * x.dtype.itemsize,
            }
            for x, shape in stacked
        ]
        self.carried_records, self.stack_records = _records(carried_fields), _records(stack_fields)

    def repeater(self) -> Any:
        """The `Repeater` record, without its `STOP` and its `LAUNCHER`."""
        state, record = self._state, words(Repeater.WORDS)
        library, iteration = state.installed.library, self._loop.iteration
        fields = {
            Repeater.PLAN: library.address(state.segment.plan),
            Repeater.TABLE: word_address(state.table),
            Repeater.LAUNCH: library.address(state.installed.launch_function),
            Repeater.ITERATION_SLOT: self.slot_address(dict(state.segment.symbols).get(iteration)),
            Repeater.CONDITION: self.condition.address if self.condition else 0,
            Repeater.CARRIED: word_address(self.carried_records),
            Repeater.CARRIED_COUNT: len(self.pairs),
            Repeater.STACKS: word_address(self.stack_records),
            Repeater.STACK_COUNT: len(self.stacks),
        }
        for field, value in fields.items():
            record[field] = value
        return record

    def results(self, iterations: int) -> list[Value]:
        return [pair[(iterations - 1) % 2] for pair in self.pairs] + self.stacks

    def slot_address(self, slot: int | None) -> int:
        """A slot's address. What the body does not read has none, and goes to a spare word."""
        return word_address(self._unused) if slot is None else word_address(self._state.table, slot)


def _records(entries: list[dict[Any, Any]]) -> Any:
    flat = [entry[field] for entry in entries for field in sorted(entry)]
    record = words(len(flat))
    record[:] = flat
    return record
