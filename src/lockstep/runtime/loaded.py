"""A Program on a device, ready to run from any number of threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import DType
from lockstep.errors import GuardFailed
from lockstep.host import ObjectTable
from lockstep.host.objects import as_content, holds_only_str
from lockstep.host.randomness import RandomStream
from lockstep.program import abi
from lockstep.program.program import Program
from lockstep.program.signature import feed_shapes, input_symbols
from lockstep.program.steps import HostCall, Segment
from lockstep.runtime.control import Control
from lockstep.runtime.device import Device, Lane
from lockstep.runtime.execution import Execution
from lockstep.runtime.replay import Replay
from lockstep.runtime.replayable import replayable
from lockstep.runtime.segments import draws_samples
from lockstep.runtime.tensors import GpuTensor
from lockstep.runtime.text_models import device_for
from lockstep.runtime.texts import NativeTexts
from lockstep.runtime.values import HostObject, Value


class LoadedProgram:
    def __init__(self, program: Program, device: Device) -> None:
        device = device_for(program, device)
        self.program, self.device = program, device
        self._installed = device.install(program)
        library = self._installed.library
        texts = NativeTexts(library, program.strings) if library.defines(abi.INTERN) else None
        self.holds_only_str = texts.holds_only_str if texts else holds_only_str
        self._objects = ObjectTable(program.strings, texts.intern if texts else None)
        self._natives = {"format_integers": texts.format_integers} if texts else {}
        self._ranks = [None if given is None else given.rank for given in program.inputs]
        self._inputs = [(i, given) for i, given in enumerate(program.inputs) if given is not None]
        self._last_shapes: tuple[object, dict[str, int]] = (None, {})
        segments = [step for step in program.body.all_steps() if isinstance(step, Segment)]
        self.is_random = any(map(draws_samples, segments))
        self.random_stream = RandomStream()
        self.replayable = replayable(
            program, is_random=self.is_random, uses_host_memory=device.name == "cpu"
        )
        calls = [x for x in program.body.steps if isinstance(x, HostCall)]
        # A Replay copies these, if they are outputs.
        self._copied = {result.value for x in calls for result in x.results}
        self._copied |= {constant.value for constant in program.constants}

    @property
    def draw(self) -> Callable[[], dict[str, int]] | None:
        """What gives each run its random symbols, if it needs any."""
        return self.random_stream.take if self.is_random else None

    def run(self, feeds: Sequence[Any], control: Control | None = None) -> list[Any]:
        """`feeds` has an entry for each input of the model, None where it is not fed."""
        return self.device.run(self._run, feeds, control)

    def _run(self, lane: Lane, feeds: Sequence[Any], control: Control | None) -> list[Any]:
        may_replay = control is None or control.allows_replay()
        if may_replay and (replay := lane.replays.get(self)) is not None:
            if (outputs := replay.run(feeds)) is not None:
                return outputs
            del lane.replays[self], replay
        execution, last_shapes = self.execution_in(lane), self._last_shapes
        symbols, inputs, objects = self.start(execution, feeds)
        values = execution.run(symbols, inputs, objects, control)
        contents = execution.contents(values, objects)
        is_repeated = may_replay and self._last_shapes is last_shapes
        if is_repeated and self._is_repeatable(execution, feeds, values):
            lane.replays[self] = Replay(
                execution, feeds, inputs, values, draw=self.draw, replans=self.replayable.replans
            )
        for position, value in enumerate(values):
            # The caller owns each result: none may be an input, a weight or another result.
            if not (value.is_fresh or value.dtype is DType.OBJECT):
                contents[position] = np.array(contents[position])
            value.is_fresh = False
        return contents

    def _is_repeatable(
        self, execution: Execution, feeds: Sequence[Any], values: list[Value]
    ) -> bool:
        """The caller owns each result, so each must be an array of its own."""
        if not self.replayable.with_feeds:
            return False
        pairs = zip(self.program.body.outputs, values, strict=True)
        owned = {id(value) for x, value in pairs if value.is_fresh or x in self._copied}
        return (
            len(owned) == len(values)
            and all(feed is None or type(feed) is np.ndarray for feed in feeds)
            and Replay.can_follow(execution)
        )

    def start(
        self, execution: Execution, feeds: Sequence[Any]
    ) -> tuple[dict[str, int], dict[int, Value], ObjectTable]:
        """What `execution.run` takes for these feeds."""
        symbols, objects = self._symbols_for(feeds), self._objects.fresh()
        values: dict[int, Value] = {}
        for position, given in self._inputs:
            feed, dtype = feeds[position], given.dtype
            if type(feed) is GpuTensor:
                name = self.program.signature.inputs[position].name
                values[given.value] = execution.workspace.adopt(name, feed)
            elif not dtype.is_handle:
                values[given.value] = Value(feed.shape, dtype, feed)
            else:
                content = feed if dtype is DType.STRING else as_content(feed, dtype)
                values[given.value] = HostObject(content, dtype, objects)
        return symbols, values, objects

    def _symbols_for(self, feeds: Sequence[Any]) -> dict[str, int]:
        shapes = feed_shapes(self.program.signature, feeds)
        known_shapes, symbols = self._last_shapes
        if shapes != known_shapes:
            symbols = input_symbols(shapes)
            if [None if shape is None else len(shape) for shape in shapes] != self._ranks:
                raise GuardFailed(symbols)
            self._last_shapes = shapes, symbols
        return symbols | self.random_stream.take() if self.is_random else symbols

    def execution_in(self, lane: Lane) -> Execution:
        if (execution := lane.executions.get(self)) is None:
            parts = self.program, self._installed, lane.workspace, self.device.name, self._objects
            execution = lane.executions[self] = Execution(*parts, self._natives)
        return execution

    @contextlib.contextmanager
    def own_execution(self) -> Iterator[Execution]:
        """In a workspace that is made for the caller, and that no run uses afterwards."""
        lane = Lane(self.device.new_workspace())
        try:
            lane.workspace.begin()
            yield self.execution_in(lane)
        finally:
            lane.workspace.end()

    @contextlib.contextmanager
    def resident(self, feeds: Sequence[Any]) -> Iterator[Callable[[], None]]:
        """A function that runs and waits, with the inputs and outputs staying on the device."""
        with self.own_execution() as execution:
            started = self.start(execution, feeds)

            def run() -> None:
                execution.run(*started)
                execution.fetch([])

            yield run

    @contextlib.contextmanager
    def after_a_run(self, feeds: Sequence[Any]) -> Iterator[Execution]:
        """The execution, whose kernels can then be launched again one by one."""
        with self.own_execution() as execution:
            started = self.start(execution, feeds)
            # The arena may move during the first run, behind the segments that came earlier.
            for _ in range(2):
                execution.fetch(outputs := execution.run(*started))
            yield execution
            # Kernels write them until now.
            del outputs
