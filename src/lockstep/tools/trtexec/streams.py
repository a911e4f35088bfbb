"""Runs on CUDA streams, with an event before and after the copies and the kernels."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.program.memory import address_of
from lockstep.program.steps import Segment
from lockstep.runtime.cuda.card import Card, Owned
from lockstep.runtime.cuda.timing import milliseconds_between
from lockstep.runtime.cuda.workspace import CudaWorkspace
from lockstep.runtime.execution import Execution
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.values import Value
from lockstep.tools.trtexec.measuring import Iteration, Pace

_EVENTS_OF_A_RUN = 4


@contextlib.contextmanager
def gpu_lanes(
    card: Card, variant: LoadedProgram, feeds: Sequence[Any], pace: Pace
) -> Iterator[list[GpuLane]]:
    """A lane for each stream, on a `variant` that covers the feeds."""
    with contextlib.ExitStack() as stack:
        lanes = []
        for _ in range(pace.streams):
            execution = stack.enter_context(variant.own_execution())
            lanes.append(GpuLane(card, variant, execution, feeds, pace.has_transfers))
            # No copy may outlive its pinned memory.
            stack.callback(card.driver.attempt, "cuStreamSynchronize", lanes[-1].stream)
        origin = card.new_event(is_timed=True)
        card.driver.call("cuEventRecord", origin.handle, lanes[0].stream)
        card.driver.call("cuEventSynchronize", origin.handle)
        began = time.perf_counter()
        for lane in lanes:
            lane.origin = origin, began
        yield lanes


class GpuLane:
    """One stream of timed runs. `origin` is one moment, as an event and on the host's clock."""

    origin: tuple[Owned, float]

    def __init__(
        self,
        card: Card,
        variant: LoadedProgram,
        execution: Execution,
        feeds: Sequence[Any],
        has_transfers: bool,
    ) -> None:
        workspace, program = execution.workspace, variant.program
        assert isinstance(workspace, CudaWorkspace)
        self._card, self._execution, self._has_transfers = card, execution, has_transfers
        self.stream = workspace.stream
        self._symbols, self._inputs, self._objects = variant.start(execution, feeds)
        self._uploads = []
        for value in self._inputs.values():
            target = workspace.address_of(value)
            if has_transfers and (nbytes := _size(value)):
                assert value.host is not None
                pinned = card.allocate_pinned(nbytes)
                ctypes.memmove(pinned.handle, address_of(value.host), nbytes)
                self._uploads.append((target, pinned, nbytes))
        execution.fetch([])
        self._downloads: dict[tuple[int, int], Owned] = {}
        # With a second run queued, the GPU never waits for the host between two events. That is
        # of no use where a run itself waits for the GPU, for a value or to look for bad indices.
        never_waits = all(isinstance(step, Segment) for step in program.body.steps)
        self._depth = 2 if never_waits and not program.fault_sites else 1
        self._event_sets = itertools.cycle(
            [
                [card.new_event(is_timed=True) for _ in range(_EVENTS_OF_A_RUN)]
                for _ in range(self._depth + 1)
            ]
        )
        self._queued: collections.deque[tuple[float, float, list[Owned]]] = collections.deque()

    def submit(self) -> list[Iteration]:
        ended = [self._await_oldest()] if len(self._queued) == self._depth else []
        call, stream, events = self._card.driver.call, self.stream, next(self._event_sets)
        call("cuEventRecord", events[0].handle, stream)
        for target, pinned, nbytes in self._uploads:
            call("cuMemcpyHtoDAsync_v2", target, pinned.handle, nbytes, stream)
        call("cuEventRecord", events[1].handle, stream)
        began = time.perf_counter()
        outputs = self._execution.run(self._symbols, self._inputs, self._objects)
        taken = time.perf_counter() - began
        call("cuEventRecord", events[2].handle, stream)
        for position, value in enumerate(outputs if self._has_transfers else ()):
            # The result of a step on the host has no address, and is there already.
            if value.address is not None and (nbytes := _size(value)):
                target = self._pinned_for(position, nbytes)
                call("cuMemcpyDtoHAsync_v2", target, value.address, nbytes, stream)
        call("cuEventRecord", events[3].handle, stream)
        self._queued.append((began, taken, events))
        return ended

    def drain(self) -> list[Iteration]:
        return [self._await_oldest() for _ in range(len(self._queued))]

    def _pinned_for(self, position: int, nbytes: int) -> int:
        """Pinned memory for an output, rounded up to a power of two, as its size may change."""
        key = position, 1 << (nbytes - 1).bit_length()
        if key not in self._downloads:
            self._downloads[key] = self._card.allocate_pinned(key[1])
        return self._downloads[key].handle

    def _await_oldest(self) -> Iteration:
        (began, taken, events), (origin, host_origin) = self._queued.popleft(), self.origin
        self._card.driver.call("cuEventSynchronize", events[-1].handle)
        if not self._queued:
            self._execution.fetch([])
        pairs = itertools.pairwise([origin, *events])
        start, h2d, compute, d2h = (milliseconds_between(self._card, *pair) for pair in pairs)
        if not self._has_transfers:
            start, h2d, d2h = start + h2d, 0.0, 0.0
        return Iteration(1000 * (began - host_origin), 1000 * taken, start, h2d, compute, d2h)


def _size(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize
