"""Steps through a Program in one workspace."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.host import ObjectTable, apply_host_function
from lockstep.program import steps
from lockstep.program.placement import host_placement, kernel_placement
from lockstep.program.program import Program
from lockstep.runtime.calls import Installed
from lockstep.runtime.control import Control, Effort, Observer
from lockstep.runtime.faults import Faults
from lockstep.runtime.repeating import iterations_in_a_call, repeat_natively
from lockstep.runtime.segments import SegmentState
from lockstep.runtime.values import HostObject, Value, host_value
from lockstep.runtime.workspace import Workspace

_NO_OBJECTS = ObjectTable()


class Execution:
    """The interpreter of a Program's steps. `states` and `outcomes` go by the `id` of a step.

    `symbols`, `values`, `objects` and `control` belong to the current run.
    """

    def __init__(
        self, program: Program, installed: Installed, workspace: Workspace, device: str
    ) -> None:
        self.program, self.installed, self.workspace = program, installed, workspace
        self._device = device
        self.states: dict[int, SegmentState] = {}
        self.faults = Faults(program.fault_sites, workspace) if program.fault_sites else None
        self.constants = {}
        for constant in program.constants:
            raw = program.weights[constant.piece].content[constant.offset :]
            host: Array = np.ndarray(constant.shape, constant.dtype.numpy, raw)
            address = installed.weights[constant.piece] + constant.offset
            self.constants[constant.value] = Value(constant.shape, constant.dtype, host, address)
        self.symbols: dict[str, int] = {}
        self.values: dict[int, Value] = {}
        self.objects = _NO_OBJECTS
        self.control: Control | None = None
        self._observer: Observer | None = None
        self._targets: Mapping[int, Value] | None = None
        self.outcomes: dict[int, bool] = {}
        # The trips of each loop that last ran in one native call, which a Replay can repeat.
        self.short_trips: dict[int, int] = {}

    def run(
        self,
        symbols: dict[str, int],
        inputs: dict[int, Value],
        objects: ObjectTable,
        control: Control | None = None,
        targets: Mapping[int, Value] | None = None,
    ) -> list[Value]:
        """Launches everything. The results are ready once `fetch` has returned.

        A segment writes an output into its entry in `targets`, if that has its shape and type.
        """
        self.symbols, self.values = dict(symbols), inputs | self.constants
        if self.faults is not None:
            self.faults.clear()
            self.symbols |= self.faults.addresses
        self.objects, self.control, self._targets = objects, control, targets
        self._observer = None if control is None else control.observer
        try:
            return self.run_block(self.program.body)
        finally:
            self.values, self._targets, self._observer, self.control = {}, None, None, None
            self.objects = _NO_OBJECTS

    def planned_segments(self) -> list[SegmentState]:
        return [state for state in self.states.values() if state.is_planned_for_arena()]

    def fetch(self, values: Sequence[Value]) -> list[Array]:
        """Nothing reaches the host without passing here, so no fault goes unreported."""
        arrays = self.workspace.fetch(values)
        if self.faults is not None:
            self.faults.check()
        return arrays

    def contents(self, values: Sequence[Value], objects: ObjectTable) -> list[Any]:
        """Like `fetch`, with strings and containers in the place of their handles."""
        arrays = iter(self.fetch([x for x in values if type(x) is not HostObject]))
        return [
            x.content if type(x) is HostObject else objects.decode(next(arrays), x.dtype)
            for x in values
        ]

    def run_block(self, block: steps.Block) -> list[Value]:
        values = self.values
        if self.control is not None:
            self.control.stop_if_asked()
        for step, released in zip(block.steps, block.released, strict=True):
            match step:
                case steps.Segment():
                    self._segment(step)
                case steps.ReadBack():
                    words = self._read(step.source).ravel().tolist()
                    self.symbols.update(zip(step.symbols, words, strict=True))
                case steps.HostCall():
                    self._bind(step.results, self._host_call(step))
                case steps.Branch():
                    holds = self.outcomes[id(step)] = bool(self._read(step.condition).item())
                    self._bind(step.results, self.run_block(step.blocks[0 if holds else 1]))
                case steps.Repeat():
                    self._bind(step.results, self._repeat(step))
            for value in released:
                del values[value]
        return [values[value] for value in block.outputs]

    def prepared(self, segment: steps.Segment) -> SegmentState:
        state = self.states.get(id(segment))
        if state is None:
            state = self.states[id(segment)] = SegmentState(
                segment, self.installed, self.workspace, self.program.labels
            )
        state.prepare(self.symbols, self.values)
        return state

    def _segment(self, segment: steps.Segment) -> None:
        state, targets = self.prepared(segment), self._targets
        for output, shape in zip(segment.outputs, state.output_shapes, strict=True):
            value = targets.get(output.value) if targets else None
            if value is None or value.shape != shape or value.dtype is not output.dtype:
                value = self._memory_for(output, shape)
            self.values[output.value], state.table[output.address] = value, value.address
        if self._observer is not None:
            self._launch_observed(state, self._observer)
        elif segment.launches:
            self.workspace.launch(state.calls)

    def _memory_for(self, output: steps.SegmentOutput, shape: tuple[int, ...]) -> Value:
        if output.updates is None or not output.takes_over:
            return self.workspace.empty(shape, output.dtype)
        spent = self.values[output.updates]
        # Beside the memory of a GPU, an array is a copy that would go stale.
        host = spent.host if self.workspace.uses_host_memory else None
        host = None if host is None else host.reshape(shape)
        return Value(shape, output.dtype, host, spent.address, spent.owner, is_fresh=True)

    def _launch_observed(self, state: SegmentState, observer: Observer) -> None:
        chosen = {i: x for i, x in enumerate(state.segment.launches) if x.runs_with(state.table)}
        times = self.workspace.timed([functools.partial(state.launch_alone, i) for i in chosen])
        for launch, (began, ended) in zip(chosen.values(), times, strict=True):
            operations, *nbytes = (state.table[slot] for slot in launch.effort)
            effort = Effort(operations, sum(nbytes))
            observer(kernel_placement(self.program, self._device, [launch]), began, ended, effort)

    def _read(self, number: int) -> Array:
        value = self.values[number]
        if value.host is not None and not value.is_fresh:
            return value.host
        return self.fetch([value])[0]

    def _bind(self, results: Sequence[steps.Result], values: Sequence[Value]) -> None:
        for result, value in zip(results, values, strict=True):
            self.values[result.value] = value
            for declared, extent in zip(result.shape, value.shape, strict=True):
                if isinstance(declared, str):
                    self.symbols[declared] = extent

    def _on_host(
        self,
        step: steps.HostCall | steps.Repeat,
        function: str,
        arguments: Sequence[Value],
        results: Sequence[steps.Result],
    ) -> list[Value]:
        began, objects = time.perf_counter_ns(), self.objects
        given = apply_host_function(
            function,
            self.contents(arguments, objects),
            step.attributes if isinstance(step, steps.HostCall) else {},
            self.program.labels[step.origin],
        )
        values = [host_value(x, y.dtype, objects) for x, y in zip(given, results, strict=True)]
        if self._observer is not None:
            ended = time.perf_counter_ns()
            self._observer(host_placement(self.program, step), began, ended, Effort())
        return values

    def _host_call(self, step: steps.HostCall) -> list[Value]:
        arguments = [self.values[number] for number in step.arguments]
        return self._on_host(step, step.function, arguments, step.results)

    def _repeat(self, loop: steps.Repeat) -> list[Value]:
        carried = [self.values[number] for number in loop.initial]
        trips = self._read(loop.trips).item()
        self.short_trips.pop(id(loop), None)
        if trips <= 0 or (loop.condition is not None and not self._read(loop.condition).item()):
            return carried + self.run_block(loop.empty_stacks)
        has_stacks = len(loop.results) > len(carried)
        # With a condition, the length of a stack is not known before the loop ends.
        if (
            loop.is_uniform
            and self._observer is None
            and (loop.condition is None or (self.workspace.uses_host_memory and not has_stacks))
        ):
            self.symbols[loop.iteration] = 0
            self._bind(loop.carried, carried)
            (segment,) = loop.body.steps
            assert isinstance(segment, steps.Segment)
            state = self.prepared(segment)
            if loop.condition is None and trips <= iterations_in_a_call(state):
                self.short_trips[id(loop)] = trips
            return repeat_natively(state, loop, trips, self.symbols, self.control, self.fetch)
        rows: list[list[Value]] = []
        for iteration in range(trips):
            self.symbols[loop.iteration] = iteration
            self._bind(loop.carried, carried)
            outputs = self.run_block(loop.body)
            condition = None if loop.condition is None else outputs.pop(0)
            carried = outputs[: len(carried)]
            if has_stacks:
                rows.append(outputs[len(carried) :])
            if condition is not None and not self.fetch([condition])[0].item():
                break
        stacks = zip(zip(*rows, strict=True), loop.results[len(carried) :], strict=True)
        return carried + [
            self._on_host(loop, "stack", column, [result])[0] for column, result in stacks
        ]
