"""What a caller may ask of a run beside its results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from lockstep.errors import Fail
from lockstep.program.placement import Placement


@dataclass(frozen=True, slots=True)
class Effort:
    """A kernel's arithmetic operations, and the bytes of all the buffers that it uses."""

    operations: int = 0
    nbytes: int = 0


# Told of a kernel or a host step, and when it began and ended by `time.perf_counter_ns`.
Observer = Callable[[Placement, int, int, Effort], None]


class Switch(Protocol):
    terminate: bool


@dataclass(slots=True)
class Control:
    """A run's controls. An `observer` has kernels launched singly, and loops step on the host."""

    switch: Switch | None = None
    observer: Observer | None = None
    # Whether the memory that the run has used is freed when it ends.
    shrinks_arena: bool = False

    def stop_if_asked(self) -> None:
        if self.switch is not None and self.switch.terminate:
            raise Fail("The run was stopped, because `terminate` is set in its RunOptions.")

    def allows_replay(self) -> bool:
        """Whether a run may replay. One that is to stop or be observed goes step by step."""
        return self.observer is None and (self.switch is None or not self.switch.terminate)
