"""What a device provides to run a Program."""

from __future__ import annotations

import abc

from lockstep.program.program import Program
from lockstep.program.target import Target
from lockstep.runtime.calls import Installed
from lockstep.runtime.workspace import Workspace


class Device(abc.ABC):
    """`idle` holds the workspaces that no run is using."""

    name: str
    target: Target

    def __init__(self) -> None:
        self.idle: list[Workspace] = []

    @abc.abstractmethod
    def install(self, program: Program) -> Installed: ...

    @abc.abstractmethod
    def new_workspace(self) -> Workspace: ...
