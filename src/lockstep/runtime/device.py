"""A device, which installs Programs and lends each run a workspace."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from lockstep.errors import Fail, GuardFailed, InvalidArgument, OutOfMemory
from lockstep.program.program import Program
from lockstep.program.target import Target
from lockstep.runtime.calls import Installed
from lockstep.runtime.control import Control
from lockstep.runtime.execution import Execution
from lockstep.runtime.replay import Replay
from lockstep.runtime.retention import Retention
from lockstep.runtime.workspace import Workspace

Result = TypeVar("Result")

# What a run raises by itself, at points where all that it has changed is consistent.
_ORDERLY_FAILURES = (GuardFailed, InvalidArgument, Fail)
# So much is kept in any case, which lets small runs replay.
_NEGLIGIBLE_BYTES = 1 << 20


class Lane:
    """A workspace with all that runs have left in it, for each variant that is still loaded."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.executions: WeakKeyDictionary[object, Execution] = WeakKeyDictionary()
        self.replays: WeakKeyDictionary[object, Replay] = WeakKeyDictionary()

    def trim(self) -> None:
        self.replays.clear()
        self.workspace.trim()


class Device(abc.ABC):
    """A CPU or GPU, with its `idle` lanes. Unless it `keeps_memory`, each run frees its own."""

    name: str
    target: Target
    keeps_memory = True

    def __init__(self) -> None:
        self.idle: list[Lane] = []
        self._retention = Retention()

    @abc.abstractmethod
    def install(self, program: Program) -> Installed: ...

    @abc.abstractmethod
    def new_workspace(self) -> Workspace: ...

    def run(
        self,
        work: Callable[[Lane, Sequence[Any], Control | None], Result],
        feeds: Sequence[Any],
        control: Control | None,
    ) -> Result:
        """Calls `work` with a lane that no other run is using.

        An interrupt may strike between any two statements, and leave the lane half changed. So
        only a run that ends in a known way returns it, and no code under `work` needs to clean up.
        """
        try:
            lane = self.idle.pop()
        except IndexError:
            lane = Lane(self.new_workspace())
        workspace = lane.workspace
        try:
            workspace.demand = 0
            workspace.begin()
            result = work(lane, feeds, control)
            workspace.end()
        except BaseException as error:
            workspace.end()
            if type(error) in _ORDERLY_FAILURES:
                self._take_back(lane, control)
                raise
            # The traceback holds on to the lane.
            lane.trim()
            if isinstance(error, MemoryError) and not isinstance(error, OutOfMemory):
                raise OutOfMemory(
                    f"The host has no room left. {error}. Use smaller inputs, or allow more memory."
                ) from None
            raise
        if workspace.peak > _NEGLIGIBLE_BYTES or self._retention.peak > _NEGLIGIBLE_BYTES:
            self._retention.note(workspace.demand)
            self._take_back(lane, control)
        else:
            self.idle.append(lane)
        return result

    def _take_back(self, lane: Lane, control: Control | None) -> None:
        limit = self._retention.limit
        if not self.keeps_memory or (control is not None and control.shrinks_arena):
            limit = _NEGLIGIBLE_BYTES
        for other in self.idle.copy() if self.idle else ():
            if other.workspace.peak > limit:
                # Another thread may have taken it meanwhile.
                with contextlib.suppress(ValueError):
                    self.idle.remove(other)
                    other.trim()
        if lane.workspace.peak > limit:
            lane.trim()
        self.idle.append(lane)
