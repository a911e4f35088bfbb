"""A recorded run, which repeats in as little Python as possible.

Each segment keeps its table as it was planned, so a replay only moves data and launches. An
input may change its shape if no output does, as a decoder's mask grows beside its shared buffers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.program import steps
from lockstep.program.memory import address_of
from lockstep.program.signature import dimension_symbol
from lockstep.runtime.execution import Execution
from lockstep.runtime.host_stages import HostStage, HostStages
from lockstep.runtime.native import word_address, words
from lockstep.runtime.repeating import RecordedLoop
from lockstep.runtime.replanning import ReplannedSteps
from lockstep.runtime.segments import SegmentState
from lockstep.runtime.tensors import GpuTensor, Tensor
from lockstep.runtime.values import Value
from lockstep.runtime.workspace import Workspace


@dataclass(slots=True)
class _Launch:
    """The slots of `inputs` and `outputs` get new addresses in each run. All else is in `table`.

    Both pair a slot with a tensor's number, and `outputs` add the function that allocates it.
    """

    state: SegmentState
    table: bytes
    inputs: list[tuple[int, int]]
    outputs: list[tuple[int, int, Callable[[], Array]]]
    launch: Callable[[], object]


@dataclass(frozen=True, slots=True)
class _Repetition:
    """A loop, whose body's `table` and `inputs` are like a launch's.

    `copies` pair the number of a result that the caller gets with the array that the loop writes.
    """

    state: SegmentState
    table: bytes
    inputs: list[tuple[int, int]]
    copies: list[tuple[int, Array]]
    loop: RecordedLoop

    def run(self, arrays: dict[int, Any]) -> bool:
        self.state.restore(self.table)
        for slot, number in self.inputs:
            self.state.table[slot] = address_of(arrays[number])
        has_ended = self.loop.run()
        for number, array in self.copies:
            arrays[number] = array.copy()
        return has_ended


@dataclass(frozen=True, slots=True)
class _Expectation:
    """An If must go the way that it went before, and a loop must have as many trips."""

    condition: int
    outcome: int


@dataclass(slots=True, eq=False)
class _Reading:
    """The host reads sizes back. The launches after it are planned for the `values` it saw last."""

    step: steps.ReadBack
    values: list[int]


_Followed: TypeAlias = SegmentState | steps.Repeat | steps.HostCall | _Expectation | _Reading
_Stage: TypeAlias = _Launch | _Repetition | _Expectation | _Reading | HostStage


@dataclass(frozen=True, slots=True)
class NativeStage:
    """The addresses of a launch function and its record, or of a pointer to an If's condition."""

    launch: int = 0
    launcher: int = 0
    condition: int = 0
    outcome: bool = False


@dataclass(frozen=True, slots=True)
class NativeReplay:
    """A Replay on the host as addresses, for a caller outside Python.

    That caller stores the addresses of its tensors, goes through the `stages`, and checks that
    the `fault_words` are zero. Each of the `patches` pairs a word's address with a tensor's
    position among the inputs and then the outputs. An input that is not fed has no shape.
    """

    input_shapes: list[tuple[int, ...] | None]
    outputs: list[tuple[tuple[int, ...], DType]]
    patches: list[tuple[int, int]]
    stages: list[NativeStage]
    fault_words: Any
    owners: Any


class Replay:
    """Made just after a run of `execution`, from its feeds and the values of inputs and outputs.

    Where kernels use the host's memory, they read the caller's arrays and write new ones. On
    another device, arrays are copied to and from buffers that the replay keeps. A bound run has
    written into the caller's tensors, does so again, and returns nothing. Its `deliveries` are
    those tensors that get a copy of an output, by its position. One that `expects_changes` to its
    inputs records nothing that each change would make stale. `draw` gives a run's random symbols.
    One that `replans` does so for every segment behind a size that is read back.
    """

    def __init__(
        self,
        execution: Execution,
        feeds: Sequence[Any],
        inputs: Mapping[int, Value],
        outputs: Sequence[Value],
        *,
        deliveries: Mapping[int, Tensor] | None = None,
        expects_changes: bool = False,
        draw: Callable[[], Mapping[str, int]] | None = None,
        replans: bool = False,
    ) -> None:
        self._is_bound = is_bound = deliveries is not None
        self.workspace = workspace = execution.workspace
        self._generation, self.demand = workspace.generation, workspace.demand
        self._faults = execution.faults
        self._output_types = [(value.shape, value.dtype) for value in outputs]
        self._expects_changes = expects_changes
        self._drawn = drawn = dict[str, int]()
        self._aliases = aliases = dict[int, int]()
        path = list(_follow(execution, execution.program.body, aliases))
        results = [aliases.get(number, number) for number in execution.program.body.outputs]
        # The tensors whose addresses stay the same.
        self._kept = dict(execution.constants)
        for number, value in zip(results, outputs, strict=True):
            if is_bound or value.owner is not None:
                self._kept[number] = _without_array(value)
        self._mapped = _mapped_sizes(path, workspace, {*results, *aliases.values()})
        self._kept |= self._mapped
        self._passed_on = {*aliases.values(), *results}
        self._results = dict.fromkeys(() if is_bound else results)
        self._host = host = HostStages(execution)
        self._result_keys = list(map(host.key_for_host, self._results))
        self._inputs: list[tuple[int, Any]] = []
        self._uploads: dict[int, int] = {}
        # What kernels write into a device's own memory, and the host has yet to ask for.
        self._on_device: set[int] = set()
        self._must_wait = is_bound and not workspace.uses_host_memory
        for given, feed in zip(execution.program.inputs, feeds, strict=True):
            self._add_input(-1 if given is None else given.value, feed, inputs)
        # A bound tensor on a GPU changes only through `change_inputs`.
        self._compared = [i for i, x in enumerate(feeds) if type(x) is not GpuTensor]
        fixed = list(itertools.takewhile(lambda x: not (replans and isinstance(x, _Reading)), path))
        # Checks alone need no stage, unless a bound input changes its shape.
        needed = [x for x in fixed if is_bound or not _only_checks(x)]
        self._stages: list[_Stage] = list(self._uploading())
        if draw is not None:
            self._stages.append(lambda _: drawn.update(draw()))
        self._stages += [stage for x in needed for stage in self._stages_of(x, execution)]
        if replans:
            self._stages.append(ReplannedSteps(execution, len(fixed), self._kept))
        for position, tensor in (deliveries or {}).items():
            self._stages.append(self._delivery(results[position], tensor))
        self._stages += self._downloading(())
        self._stages += host.before_returning(tuple(self._results))

    @staticmethod
    def can_follow(execution: Execution) -> bool:
        """Not if a later segment has moved the arena of an earlier one, or a loop was long."""
        return all(
            x.is_planned_for_arena() if isinstance(x, SegmentState) else x is not None
            for x in _follow(execution, execution.program.body, {})
        )

    def _add_input(self, number: int, feed: Any, inputs: Mapping[int, Value]) -> None:
        """An array has to come with its shape again, and anything else as the same object."""
        is_array = type(feed) is np.ndarray
        self._inputs.append((number, feed.shape if is_array else feed))
        if feed is None or (is_array and self.workspace.uses_host_memory):
            return
        if (address := inputs[number].address) is not None:
            self._kept[number] = _without_array(inputs[number])
            self._uploads |= {number: address} if is_array else {}

    def _uploading(self) -> Iterator[HostStage]:
        addresses, upload = self._uploads, self.workspace.upload
        keys = {number: self._host.key_for_kernels(number) for number in addresses}

        def stage(arrays: dict[int, Any]) -> None:
            for number, key in keys.items():
                upload(addresses[number], arrays[key])

        if keys:
            yield from self._host.before_kernels(keys)
            yield stage

    def _downloading(self, arguments: Sequence[int]) -> Iterator[HostStage]:
        """Waits for a device, and takes from it a host function's arguments and the results."""
        numbers = sorted(self._on_device.intersection([*arguments, *self._results]))
        values, workspace = [self._kept[number] for number in numbers], self.workspace
        if numbers:
            yield lambda arrays: arrays.update(
                zip(numbers, workspace.download(values), strict=True)
            )
        elif self._must_wait:
            yield lambda _: workspace.wait()
        self._on_device.difference_update(numbers)
        self._must_wait = False

    def _delivery(self, number: int, tensor: Tensor) -> HostStage:
        copy = self.workspace.copier(tensor, self._kept[number])
        assert copy is not None
        return lambda _: copy()

    def _stages_of(self, step: _Followed | None, execution: Execution) -> Iterator[_Stage]:
        assert step is not None
        if isinstance(step, SegmentState):
            yield from self._host.before_kernels(number for number, _ in step.segment.inputs)
            yield self._launch_of(step)
        elif isinstance(step, steps.HostCall):
            yield from self._downloading(step.arguments)
            yield from self._host.call(step)
        else:
            yield self._repetition_of(step, execution) if isinstance(step, steps.Repeat) else step

    def _moving_inputs(self, state: SegmentState) -> list[tuple[int, int]]:
        """The slots and numbers of those that are not kept. The others go into the table."""
        inputs = []
        for given, slot in state.segment.inputs:
            if (number := self._aliases.get(given, given)) in self._kept:
                state.table[slot] = self._kept[number].address
            else:
                inputs.append((slot, self._host.key_for_kernels(number)))
        return inputs

    def _repetition_of(self, step: steps.Repeat, execution: Execution) -> _Repetition:
        state = execution.states[id(step.body.steps[0])]
        state.plan_for(execution.symbols)
        inputs, copies = self._moving_inputs(state), []
        loop = RecordedLoop(state, step, execution.short_trips[id(step)])
        for result, value in zip(step.results, loop.results, strict=True):
            if value.host is not None and result.value in self._results:
                copies.append((result.value, value.host))
            else:
                self._keep(result.value, value)
        return _Repetition(state, bytes(state.table), inputs, copies, loop)

    def _launch_of(self, state: SegmentState) -> _Launch:
        workspace, kept = self.workspace, self._kept
        inputs, outputs = self._moving_inputs(state), []
        for x, shape in zip(state.segment.outputs, state.output_shapes, strict=True):
            is_read_on_host = x.value in self._results or x.value in self._host.arguments
            if is_read_on_host and workspace.uses_host_memory and x.value not in kept:
                outputs.append((x.address, x.value, workspace.recycler.maker(shape, x.dtype.numpy)))
            else:
                self._keep(x.value, kept.get(x.value) or workspace.empty(shape, x.dtype))
                state.table[x.address] = kept[x.value].address
        return _Launch(state, bytes(state.table), inputs, outputs, self._launcher_of(state))

    def _keep(self, number: int, value: Value) -> None:
        self._kept[number] = value
        if not self.workspace.uses_host_memory:
            self._on_device.add(number)
            self._must_wait = True

    def _launcher_of(self, state: SegmentState) -> Callable[[], object]:
        if state.is_random:
            return functools.partial(state.launch_with, self._drawn)
        if self._expects_changes:
            return functools.partial(self.workspace.launch, state.calls)
        return self.workspace.record(state.calls)

    def change_inputs(self, feeds: Mapping[int, Any]) -> bool:
        """Takes other tensors for the inputs at these positions. After False it is of no use.

        It launches nothing, so every guard is settled before a buffer is overwritten.
        """
        if self.workspace.generation != self._generation:
            return False
        symbols: dict[str, int] = {}
        for position, feed in feeds.items():
            if not self._change_input(position, feed):
                return False
            symbols |= {dimension_symbol(position, axis): n for axis, n in enumerate(feed.shape)}
        return self._resize(0, symbols, {self._inputs[x][0] for x in feeds})

    def _resize(self, first: int, symbols: Mapping[str, int], numbers: Collection[int]) -> bool:
        """Plans the stages from `first` on anew. The tensors with these `numbers` have moved."""
        self._expects_changes = True
        for stage in self._stages[first:]:
            if isinstance(stage, _Repetition):
                return False
            if not isinstance(stage, _Launch):
                continue
            state = stage.state
            if state.restored is not stage.table:
                state.restore(stage.table)
            if not state.resize(symbols):
                return False
            for number in numbers:
                if number in state.input_slots and number in self._kept:
                    state.table[state.input_slots[number]] = self._kept[number].address
            state.restored = stage.table = bytes(state.table)
            stage.launch = self._launcher_of(state)
        return True

    def _change_input(self, position: int, feed: Any) -> bool:
        (number, before), workspace = self._inputs[position], self.workspace
        is_array, was_array = type(feed) is np.ndarray, isinstance(before, tuple)
        if before is None or is_array != was_array or number in self._passed_on:
            return False
        if len(feed.shape) != len(before if was_array else before.shape):
            return False
        self._inputs[position] = number, feed.shape if is_array else feed
        if number not in self._kept:
            return is_array
        dtype = self._kept[number].dtype
        value = workspace.empty(feed.shape, dtype) if is_array else workspace.in_place(feed)
        if value is None or value.address is None:
            return False
        self._kept[number] = value
        self._uploads |= {number: value.address} if is_array else {}
        return True

    def run(self, feeds: Sequence[Any]) -> list[Any] | None:
        """None if this run differs from the recorded one, and has to be stepped through."""
        workspace, faults, arrays = self.workspace, self._faults, self._host.constants.copy()
        if workspace.generation != self._generation:
            return None
        for position in self._compared:
            number, shape = self._inputs[position]
            arrays[number] = feed = feeds[position]
            if (feed.shape if type(feed) is np.ndarray else feed) != shape:
                return None
        workspace.demand = self.demand
        if faults is not None:
            faults.clear()
        for stage in self._stages:
            if type(stage) is _Launch:
                state, table = stage.state, stage.state.table
                if state.restored is not stage.table:
                    state.restore(stage.table)
                for slot, number in stage.inputs:
                    table[slot] = address_of(arrays[number])
                for slot, number, make in stage.outputs:
                    arrays[number] = array = make()
                    table[slot] = address_of(array)
                stage.launch()
            elif callable(stage):
                stage(arrays)
            elif not self._goes_on(stage, arrays):
                return None
        if faults is not None:
            faults.check()
        return [arrays[key] for key in self._result_keys] if self._result_keys else []

    def _goes_on(self, stage: _Stage, arrays: dict[int, Any]) -> bool:
        if isinstance(stage, _Repetition):
            return stage.run(arrays)
        if isinstance(stage, _Expectation):
            return bool(self._read(stage.condition, arrays).item() == stage.outcome)
        assert isinstance(stage, _Reading)
        before, stage.values = stage.values, self._read(stage.step.source, arrays).ravel().tolist()
        if stage.values == before:
            return True
        symbols = dict(zip(stage.step.symbols, stage.values, strict=True))
        # Only a bound replay has the stages of checks, which other sizes must pass.
        return self._is_bound and self._resize(self._stages.index(stage) + 1, symbols, ())

    def for_native_caller(self) -> NativeReplay | None:
        """It holds until Python uses the workspace again. None if it needs Python to run."""
        workspace = self.workspace
        if not workspace.uses_host_memory or workspace.generation != self._generation:
            return None
        numbers = [*(number for number, _ in self._inputs), *self._results]
        conditions, stages = words(len(self._stages)), []
        readers: list[tuple[int, int]] = []
        for position, stage in enumerate(self._stages):
            if isinstance(stage, _Launch):
                stage.state.restore(stage.table)
                stages.append(native_launch(stage.state))
                slots = [*stage.inputs, *(output[:2] for output in stage.outputs)]
                readers += [(word_address(stage.state.table, slot), x) for slot, x in slots]
                continue
            if not isinstance(stage, _Expectation):
                return None
            pointer = word_address(conditions, position)
            stages.append(NativeStage(condition=pointer, outcome=bool(stage.outcome)))
            if stage.condition in numbers:
                readers.append((pointer, stage.condition))
            else:
                conditions[position] = workspace.address_of(self._kept[stage.condition])
        positions = {number: position for position, number in enumerate(numbers)}
        return NativeReplay(
            input_shapes=[shape for _, shape in self._inputs],
            outputs=self._output_types,
            patches=[(word, positions[number]) for word, number in readers],
            stages=stages,
            fault_words=words(0) if self._faults is None else self._faults.words,
            owners=(self, conditions),
        )

    def _read(self, number: int, arrays: Mapping[int, Any]) -> Array:
        if isinstance(array := arrays.get(number), np.ndarray):
            return array
        value = self._kept[number]
        if value.host is None:
            return self.workspace.download([value])[0]
        if number in self._mapped:
            self.workspace.wait()
        return value.host


def native_launch(state: SegmentState) -> NativeStage:
    return NativeStage(
        launch=state.installed.library.address(state.installed.launch_function),
        # The workspace fills in its scratch memory and its threads before a call.
        launcher=state.workspace.call(word_address, state.calls.all, state.calls.all),
    )


def _follow(
    execution: Execution, block: steps.Block, aliases: dict[int, int]
) -> Iterator[_Followed | None]:
    """The way that the last run took, with None for a loop that cannot be recorded.

    `aliases` learns which tensor each result of an If was, and what each loop started from.
    """
    for step in block.steps:
        if isinstance(step, steps.Segment):
            yield execution.states[id(step)]
            continue
        if isinstance(step, steps.HostCall):
            yield step
            continue
        if isinstance(step, steps.ReadBack):
            yield _Reading(step, [execution.symbols[name] for name in step.symbols])
            continue
        if isinstance(step, steps.Repeat):
            for carried, number in zip(step.carried, step.initial, strict=True):
                aliases[carried.value] = aliases.get(number, number)
            trips = execution.short_trips.get(id(step), 0)
            yield _Expectation(aliases.get(step.trips, step.trips), trips)
            yield step if trips else None
            continue
        assert isinstance(step, steps.Branch)
        outcome = execution.outcomes[id(step)]
        yield _Expectation(aliases.get(step.condition, step.condition), outcome)
        yield from _follow(execution, taken := step.blocks[0 if outcome else 1], aliases)
        for result, number in zip(step.results, taken.outputs, strict=True):
            aliases[result.value] = aliases.get(number, number)


def _mapped_sizes(
    path: Sequence[_Followed | None], workspace: Workspace, passed_on: Collection[int]
) -> dict[int, Value]:
    """Memory of the host for the sizes that only it reads, which spares a GPU a copy."""
    if workspace.uses_host_memory or not all(isinstance(x, SegmentState | _Reading) for x in path):
        return {}
    segments = [x.segment for x in path if isinstance(x, SegmentState)]
    # A scatter would cross the bus for each of its updates.
    plain = [x for x in segments if all(launch.kind != "scatter" for launch in x.launches)]
    made = {x.value for segment in plain for x in segment.outputs}
    private = made.difference(passed_on, (x for segment in segments for x, _ in segment.inputs))
    mapped = {}
    for step in (x.step for x in path if isinstance(x, _Reading) and x.step.source in private):
        record, address = workspace.shared_words(len(step.symbols))
        sizes = np.frombuffer(memoryview(record), np.int64)
        mapped[step.source] = Value(sizes.shape, DType.INT64, sizes, address, record)
    return mapped


def _only_checks(step: _Followed | None) -> bool:
    return isinstance(step, SegmentState) and not (step.segment.launches or step.segment.outputs)


def _without_array(value: Value) -> Value:
    """The copy on the host is the caller's, and must be free to go."""
    if value.owner is None:
        return value
    return Value(value.shape, value.dtype, None, value.address, value.owner)
