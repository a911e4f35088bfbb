"""Steps through a Program in one workspace."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from lockstep.dtypes import Array
from lockstep.host import ObjectTable
from lockstep.program import steps
from lockstep.program.placement import host_placement, kernel_placement
from lockstep.program.program import Program
from lockstep.runtime.calls import Installed
from lockstep.runtime.control import Control, Effort, Observer
from lockstep.runtime.faults import Faults
from lockstep.runtime.host_calls import HostCaller, NativeFunctions
from lockstep.runtime.repeating import iterations_in_a_call, repeat_natively
from lockstep.runtime.segments import SegmentState
from lockstep.runtime.stacks import GrowingStack
from lockstep.runtime.values import HostObject, Value
from lockstep.runtime.workspace import Workspace

# A method of `Execution`, the step that it takes, and the tensors that nothing needs afterwards.
_Action: TypeAlias = "tuple[Callable[[Execution, Any], None], steps.Step, tuple[int, ...]]"


class Execution:
    """The interpreter of a Program's steps. `states` and `outcomes` go by the `id` of a step.

    `symbols`, `values`, `objects` and `control` belong to the current run.
    """

    def __init__(
        self,
        program: Program,
        installed: Installed,
        workspace: Workspace,
        device: str,
        objects_of_model: ObjectTable,
        natives: NativeFunctions,
    ) -> None:
        self._natives = natives
        self.program, self.installed, self.workspace = program, installed, workspace
        self._device, self.objects_of_model = device, objects_of_model
        self._actions: dict[int, list[_Action]] = {}
        self._callers: dict[int, HostCaller] = {}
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
        self.objects = objects_of_model
        self.control: Control | None = None
        self._observer: Observer | None = None
        self._targets: dict[int, Value] | None = None
        self._stacks: dict[int, GrowingStack] = {}
        self.outcomes: dict[int, bool] = {}
        # The trips of each loop that last ran in one native call, which a Replay can repeat.
        self.short_trips: dict[int, int] = {}

    def caller_for(self, step: steps.HostCall, copied: Collection[int] = ()) -> HostCaller:
        return HostCaller(step, self.program.labels, self._natives, copied)

    def run(
        self,
        symbols: dict[str, int],
        inputs: dict[int, Value],
        objects: ObjectTable,
        control: Control | None = None,
        targets: dict[int, Value] | None = None,
    ) -> list[Value]:
        """Launches everything. The results are ready once `fetch` has returned.

        A segment writes an output into its entry in `targets`, if that has its shape and type.
        """
        self.symbols, self.values = symbols.copy(), inputs | self.constants
        if self.faults is not None:
            self.faults.clear()
            self.symbols |= self.faults.addresses
        self.objects, self.control, self._targets = objects, control, targets
        self._observer = None if control is None else control.observer
        try:
            return self.run_block(self.program.body)
        finally:
            self.values, self._targets, self._observer, self.control = {}, None, None, None
            self.objects, self._stacks = self.objects_of_model, {}

    def planned_segments(self) -> list[SegmentState]:
        return [state for state in self.states.values() if state.is_planned_for_arena()]

    def fetch(self, values: Sequence[Value]) -> list[Array]:
        """The values on the host. All pass through here, so no fault goes unreported."""
        arrays = self.workspace.fetch(values)
        if self.faults is not None:
            self.faults.check()
        return arrays

    def contents(self, values: Sequence[Value], objects: ObjectTable) -> list[Any]:
        """Like `fetch`, with strings and containers in the place of their handles."""
        arrays = self.fetch([x for x in values if type(x) is not HostObject])
        for position, value in enumerate(values):
            if type(value) is HostObject:
                arrays.insert(position, value.content)
            elif value.dtype.is_handle:
                arrays[position] = objects.decode(arrays[position], value.dtype)
        return arrays

    def run_block(self, block: steps.Block) -> list[Value]:
        values = self.values
        if self.control is not None:
            self.control.stop_if_asked()
        if (actions := self._actions.get(id(block))) is None:
            pairs = zip(block.steps, block.released, strict=True)
            actions = self._actions[id(block)] = [(_METHODS[type(x)], x, y) for x, y in pairs]
        for method, step, released in actions:
            method(self, step)
            for number in released:
                del values[number]
        return [values[number] for number in block.outputs]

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
        for position, output in enumerate(segment.outputs):
            shape = state.output_shapes[position]
            value = targets.get(output.value) if targets else None
            if value is None or value.shape != shape or value.dtype is not output.dtype:
                value = self._memory_for(output, shape)
            self.values[output.value], state.table[output.address] = value, value.address
        if self._observer is not None:
            self._launch_observed(state, self._observer)
        elif segment.launches:
            self.workspace.launch(state.calls)

    def _memory_for(self, output: steps.SegmentOutput, shape: tuple[int, ...]) -> Value:
        stack = self._stacks.get(output.value)
        if stack is not None and (row := stack.next_row(shape, output.dtype)) is not None:
            return row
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

    def _read_back(self, step: steps.ReadBack) -> None:
        for position, word in enumerate(self._read(step.source).ravel().tolist()):
            self.symbols[step.symbols[position]] = word

    def _branch(self, step: steps.Branch) -> None:
        holds = self.outcomes[id(step)] = bool(self._read(step.condition).item())
        block = step.blocks[0 if holds else 1]
        if targets := self._targets:
            pairs = zip(block.outputs, step.results, strict=True)
            self._targets = {x: targets[y.value] for x, y in pairs if y.value in targets} | targets
        self._bind(step.results, self.run_block(block))

    def _bind(self, results: Sequence[steps.Result], values: Sequence[Value]) -> None:
        for position, result in enumerate(results):
            self.values[result.value] = value = values[position]
            for axis, symbol in result.bound_axes:
                self.symbols[symbol] = value.shape[axis]

    def _on_host(
        self, step: steps.HostCall | steps.Repeat, caller: HostCaller, arguments: Sequence[Value]
    ) -> list[Value]:
        began = time.perf_counter_ns()
        contents: dict[int, Any] = {}
        caller.call(self.contents(arguments, self.objects), contents)
        if self._observer is not None:
            ended = time.perf_counter_ns()
            self._observer(host_placement(self.program, step), began, ended, Effort())
        return [
            HostObject(contents[x.value], x.dtype, self.objects)
            if x.dtype.is_handle
            else Value(contents[x.value].shape, x.dtype, contents[x.value])
            for x in caller.step.results
        ]

    def _host_call(self, step: steps.HostCall) -> None:
        if (caller := self._callers.get(id(step))) is None:
            caller = self._callers[id(step)] = self.caller_for(step)
        arguments = [self.values[x] for x in step.arguments]
        self._bind(step.results, self._on_host(step, caller, arguments))

    def _stack(self, loop: steps.Repeat, column: Sequence[Value], result: steps.Result) -> Value:
        step = steps.HostCall(loop.origin, "stack", arguments=(), attributes={}, results=(result,))
        return self._on_host(loop, self.caller_for(step), column)[0]

    def _loop(self, loop: steps.Repeat) -> None:
        self._bind(loop.results, self._repeat(loop))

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
        return self._step_through(loop, trips, carried)

    def _step_through(self, loop: steps.Repeat, trips: int, carried: list[Value]) -> list[Value]:
        numbers, results = loop.body.outputs, loop.results[len(carried) :]
        stacks = [GrowingStack(self.workspace, trips) for _ in results]
        if loop.condition is None:
            pairs = zip(numbers[len(carried) :], stacks, strict=True)
            self._stacks |= {x: stack for x, stack in pairs if numbers.count(x) == 1}
        rows: list[list[Value]] = []
        for iteration in range(trips):
            self.symbols[loop.iteration] = iteration
            self._bind(loop.carried, carried)
            outputs = self.run_block(loop.body)
            condition = None if loop.condition is None else outputs.pop(0)
            carried = outputs[: len(carried)]
            if stacks:
                rows.append(outputs[len(carried) :])
            if condition is not None and not self.fetch([condition])[0].item():
                break
        for number in numbers:
            self._stacks.pop(number, None)
        columns = zip(stacks, zip(*rows, strict=True), results, strict=True)
        return carried + [
            stack.complete or self._stack(loop, column, result) for stack, column, result in columns
        ]


_METHODS: dict[type, Callable[[Execution, Any], None]] = {
    steps.Segment: Execution._segment,
    steps.ReadBack: Execution._read_back,
    steps.HostCall: Execution._host_call,
    steps.Branch: Execution._branch,
    steps.Repeat: Execution._loop,
}
