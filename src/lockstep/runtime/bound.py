"""Runs whose outputs go where the caller says: into its own memory, or onto a device."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lockstep.errors import InvalidArgument
from lockstep.host import ObjectTable
from lockstep.program.program import Program
from lockstep.program.updates import updatable_inputs
from lockstep.runtime.control import Control
from lockstep.runtime.cuda.copying import assign, clone
from lockstep.runtime.device import Device, Lane
from lockstep.runtime.execution import Execution
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.replay import Replay
from lockstep.runtime.tensors import (
    GpuTensor,
    Tensor,
    bounds_of,
    dtype_of,
    gpu_of,
    is_dense,
    overlap,
)
from lockstep.runtime.values import Value


@dataclass
class NewMemory:
    """An output that lockstep allocates, on this GPU or on the host.

    As in onnxruntime, later runs write to the same `tensor`. One of another shape replaces it.
    """

    gpu: int | None
    tensor: Tensor | None = None


# None is for an output that is not wanted.
Destination: TypeAlias = Tensor | NewMemory | None

_TENSORS = (np.ndarray, GpuTensor)


class _Extents:
    """Stretches of memory, as their first address and that after their last."""

    def __init__(self, bounds: Sequence[tuple[int, int]]) -> None:
        self._starts, self._ends = (sorted(x[side] for x in bounds) for side in (0, 1))

    def overlapping(self, bounds: tuple[int, int]) -> int:
        """Those that start before its end, less those that have ended by its start."""
        start, end = bounds
        started = bisect.bisect_left(self._starts, end)
        return started - bisect.bisect_right(self._ends, start) if start < end else 0


class BoundRun:
    """One destination for each output of the model, for any number of runs.

    Kernels write straight into a destination that suits them and shares no memory with an input,
    or is the very input that its output may update in place. Any other gets a copy once all kernels
    have finished.
    """

    def __init__(self, names: Sequence[str], destinations: Sequence[Destination]) -> None:
        self._names, self._destinations = names, destinations
        self._tensors: dict[int, Tensor] = {}
        self._entangled: set[int] = set()
        self._written = _Extents([])
        self._recorded: tuple[Device, Replay, list[Any]] | None = None
        self._has_run = self._inputs_change = self._has_diverged = False

    def _find_entangled(self, program: Program, feeds: Sequence[Any]) -> set[int]:
        """The destinations that may share memory with an input or with each other."""
        bounds = {position: bounds_of(tensor) for position, tensor in self._tensors.items()}
        # A sequence is a list of arrays.
        fed = [x for feed in feeds for x in (feed if isinstance(feed, list) else [feed])]
        read = _Extents([bounds_of(x) for x in fed if isinstance(x, _TENSORS)] if bounds else [])
        overlaps = {i: read.overlapping(own) for i, own in bounds.items()}
        entangled = {i for i, count in overlaps.items() if count}
        for output, given in updatable_inputs(program).items() if entangled else ():
            if overlaps.get(output) == 1 and _is_one_buffer(self._tensors[output], feeds[given]):
                entangled.remove(output)
        self._written = _Extents(list(bounds.values()))
        crowded = [i for i, own in bounds.items() if self._written.overlapping(own) > 1]
        for first, second in itertools.combinations(crowded, 2):
            if overlap(bounds[first], bounds[second]):
                if is_dense(self._tensors[first]) and is_dense(self._tensors[second]):
                    raise InvalidArgument(
                        f"The outputs {self._names[first]!r} and {self._names[second]!r} are bound "
                        "to memory that overlaps. Give each a buffer of its own."
                    )
                entangled |= {first, second}
        return entangled

    def replay(self, control: Control | None, changed: Mapping[int, Any]) -> bool:
        """Repeats the last run on what its inputs hold now, if it was recorded.

        `changed` has the other tensors that some of them are bound to by now.
        """
        self._inputs_change |= bool(changed)
        if self._recorded is None or not (control is None or control.allows_replay()):
            return False
        device, replay, feeds = self._recorded
        for position, feed in changed.items():
            # An input that shares memory with an output decides which kernels run.
            both = feeds[position], feed
            if any(not isinstance(x, _TENSORS) or self._is_written(x) for x in both):
                return False
            feeds[position] = feed
        return device.run(functools.partial(self._replay_in, replay, changed), feeds, control)

    def _replay_in(
        self,
        replay: Replay,
        changed: Mapping[int, Any],
        lane: Lane,
        feeds: Sequence[Any],
        control: Control | None,
    ) -> bool:
        lane.workspace.follow_caller()
        if lane.workspace is not replay.workspace:
            return False
        if (changed and not replay.change_inputs(changed)) or replay.run(feeds) is None:
            self._has_diverged = True
            return False
        return True

    def _is_written(self, tensor: Tensor) -> bool:
        return self._written.overlapping(bounds_of(tensor)) > 0

    def run(
        self, variant: LoadedProgram, feeds: Sequence[Any], control: Control | None, is_stable: bool
    ) -> list[Any]:
        """Feeds that are `is_stable` will be the same memory in each later run."""
        self._recorded = None
        buffers = [x.tensor if isinstance(x, NewMemory) else x for x in self._destinations]
        self._tensors = {position: x for position, x in enumerate(buffers) if x is not None}
        self._entangled = self._find_entangled(variant.program, feeds)
        # Many programs bind anew for each run, so only a second one is worth recording.
        records = is_stable and self._has_run and variant.replayable.bound
        records &= not (self._has_diverged and variant.replayable.speculates)
        work = functools.partial(self._run, variant, records)
        self._has_run = True
        return variant.device.run(work, feeds, control)

    def _run(
        self,
        variant: LoadedProgram,
        records: bool,
        lane: Lane,
        feeds: Sequence[Any],
        control: Control | None,
    ) -> list[Any]:
        execution = variant.execution_in(lane)
        execution.workspace.follow_caller()
        symbols, inputs, objects = variant.start(execution, feeds)
        targets = self._targets(variant, execution)
        values = execution.run(symbols, inputs, objects, control, targets)
        pairs = list(zip(values, self._destinations, strict=True))
        execution.fetch([value for value, to in pairs if _goes_to_host(value, to)])
        numbers = variant.program.body.outputs
        written = {
            position
            for position in self._tensors
            if values[position] is targets.get(numbers[position])
            and numbers[position] not in numbers[:position]
        }
        results = self._deliver(execution, objects, values, written)
        copied = {i: x for i, x in enumerate(results) if x is not None and i not in written}
        if records and self._can_replay(execution, feeds, values, copied):
            replay = Replay(
                execution,
                feeds,
                inputs,
                values,
                deliveries=copied,
                expects_changes=self._inputs_change,
                draw=variant.draw,
            )
            self._recorded = variant.device, replay, list(feeds)
        return results

    def _can_replay(
        self,
        execution: Execution,
        feeds: Sequence[Any],
        values: Sequence[Value],
        copied: Mapping[int, Tensor],
    ) -> bool:
        """Each of the results that are `copied` must have gone to a buffer of its own."""
        workspace = execution.workspace
        return (
            all(x is self._tensors.get(i) and i not in self._entangled for i, x in copied.items())
            and all(workspace.copier(x, values[i]) for i, x in copied.items())
            and all(not isinstance(x, GpuTensor) or workspace.in_place(x) for x in feeds)
            and Replay.can_follow(execution)
        )

    def _targets(self, variant: LoadedProgram, execution: Execution) -> dict[int, Value]:
        """The memory that kernels may write. Of outputs that are one tensor, the first counts."""
        numbers, targets = variant.program.body.outputs, {}
        for position, tensor in self._tensors.items():
            if position not in self._entangled and numbers[position] not in numbers[:position]:
                value = execution.workspace.in_place(tensor)
                if value is not None:
                    value.is_fresh = True
                    targets[numbers[position]] = value
        return targets

    def _deliver(
        self, execution: Execution, objects: ObjectTable, values: list[Value], written: set[int]
    ) -> list[Any]:
        fitting = {i: x for i, x in self._tensors.items() if self._fits(i, x, values[i])}
        for position in written:
            values[position].is_fresh = False
        results: list[Any] = [fitting.get(position) for position in range(len(values))]
        copies = []
        for position, (value, to) in enumerate(zip(values, self._destinations, strict=True)):
            if to is None or position in written:
                continue
            is_on_host = _goes_to_host(value, to)
            source: Any = value.host if is_on_host else execution.workspace.expose(value)
            if value.dtype.is_handle:
                results[position] = copy.deepcopy(objects.decode(source, value.dtype))
            elif isinstance(to, NewMemory) and position not in fitting:
                is_kept = value.is_fresh and gpu_of(source) == to.gpu
                results[position] = to.tensor = source if is_kept else clone(source, to.gpu)
                value.is_fresh = False
            else:
                # The result may be an input, which the copy of another output overwrites.
                is_safe = value.is_fresh or not self._entangled
                copies.append(
                    (fitting[position], source if is_safe else clone(source, gpu_of(source)))
                )
        for target, source in copies:
            assign(target, source)
        return results

    def _fits(self, position: int, tensor: Tensor, value: Value) -> bool:
        """A buffer of the caller's has to."""
        fits = (tensor.shape, dtype_of(tensor)) == (value.shape, value.dtype)
        if not fits and not isinstance(self._destinations[position], NewMemory):
            raise InvalidArgument(
                f"Output {self._names[position]!r} is {value.dtype} of the shape "
                f"{list(value.shape)}, but its buffer is {dtype_of(tensor)} of the shape "
                f"{list(tensor.shape)}. Bind one that fits, or bind the output to a device alone."
            )
        return fits


def _is_one_buffer(tensor: Tensor, feed: Any) -> bool:
    if not (isinstance(feed, _TENSORS) and is_dense(feed) and is_dense(tensor)):
        return False
    return bounds_of(feed) == bounds_of(tensor)


def _goes_to_host(value: Value, to: Destination) -> bool:
    if to is None:
        return False
    return value.dtype.is_handle or (to.gpu if isinstance(to, NewMemory) else gpu_of(to)) is None
