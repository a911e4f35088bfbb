"""Runs a loop whose body is one segment without returning to Python for each iteration."""

from __future__ import annotations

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


def repeat_natively(
    state: SegmentState,
    loop: steps.Repeat,
    trips: int,
    symbols: dict[str, int],
    control: Control | None,
    fetch: Callable[[list[Value]], list[Array]],
) -> list[Value]:
    """`state` is prepared for the first iteration. `fetch` reports faults."""
    segment, workspace, library = state.segment, state.workspace, state.installed.library
    buffers = _Buffers(state, loop, trips)
    record, iteration_slot = buffers.repeater(), dict(segment.symbols).get(loop.iteration)
    state.forget_plan()
    repeat, no_launches = library.function(abi.REPEAT), state.calls.launcher(0, 0)

    def advance(stop: int, launcher: Any) -> None:
        record[Repeater.STOP], record[Repeater.LAUNCHER] = stop, word_address(launcher)
        status = workspace.call(repeat, record, launcher)
        if status > 0:
            symbols[loop.iteration] = record[Repeater.ITERATION]
            raise state.failure(status, symbols)
        workspace.check(-status)

    def planned(stop: int) -> Iterator[None]:
        for iteration in range(record[Repeater.ITERATION], stop):
            if iteration_slot is not None:
                state.table[iteration_slot] = iteration
            # A check that fails here does so again in `advance`, which reports it.
            if library.function(segment.plan)(state.table) == 0:
                yield
            advance(iteration + 1, no_launches)

    at_once = iterations_in_a_call(state)
    while record[Repeater.ITERATION] < trips:
        if control is not None:
            control.stop_if_asked()
        first = record[Repeater.ITERATION]
        stop = min(trips, first + at_once)
        # The table and the records hold every size and address that the iterations will use.
        key = first, stop, bytes(state.table), bytes(buffers.carried_records)
        is_launched = workspace.launch_unrolled(state.calls, key, stop - first, planned(stop))
        advance(stop, no_launches if is_launched else state.calls.all)
        if buffers.condition and not fetch([buffers.condition])[0].item():
            break
    return buffers.results(record[Repeater.ITERATION])


def iterations_in_a_call(state: SegmentState) -> int:
    cycles = max(sum([state.table[launch.work] for launch in state.segment.launches]), 1)
    return int(min(_MOST_CYCLES_IN_A_CALL // cycles + 1, _MOST_ITERATIONS_IN_A_CALL))


class RecordedLoop:
    """A short loop in the host's memory, which runs again and again in one native call each.

    `state` is planned for the first iteration. Each run overwrites the `results`.
    """

    def __init__(self, state: SegmentState, loop: steps.Repeat, trips: int) -> None:
        self._state, self._buffers = state, _Buffers(state, loop, trips)
        self.results = self._buffers.results(trips)
        self._record = record = self._buffers.repeater()
        record[Repeater.STOP], record[Repeater.LAUNCHER] = trips, word_address(state.calls.all)
        self._first_carried = list(self._buffers.carried_records)
        self._repeat = state.installed.library.function(abi.REPEAT)
        state.forget_plan()

    def run(self) -> bool:
        """The table is as the first iteration needs it. False if a check fails."""
        state, record = self._state, self._record
        self._buffers.carried_records[:] = self._first_carried
        record[Repeater.ITERATION], state.restored = 0, None
        return state.workspace.call(self._repeat, record, state.calls.all) == 0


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
            input_slot = dict(state.segment.inputs).get(given.value)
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
        """What the body does not read has no slot, and is written to a word of no consequence."""
        return word_address(self._unused) if slot is None else word_address(self._state.table, slot)


def _records(entries: list[dict[Any, Any]]) -> Any:
    flat = [entry[field] for entry in entries for field in sorted(entry)]
    record = words(len(flat))
    record[:] = flat
    return record
