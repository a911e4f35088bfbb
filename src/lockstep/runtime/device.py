"""What a device provides to run a Program."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lockstep.dtypes import Array, DType
from lockstep.program.program import GpuFunction, Program
from lockstep.program.target import Target
from lockstep.runtime.capacity import Capacity
from lockstep.runtime.cuda.tensors import GpuTensor, Tensor
from lockstep.runtime.native import Library
from lockstep.runtime.values import Value

if TYPE_CHECKING:
    from lockstep.runtime.segments import Recording, SegmentState


@dataclass(frozen=True)
class KernelCode:
    """If it has `load`, that gives the address once the kernel is needed."""

    address: int
    on_gpu: GpuFunction | None = None
    load: Callable[[], int] | None = None


@dataclass(frozen=True)
class Installed:
    """A Program's code and weights on a device. They stay there while `owners` live."""

    library: Library
    launch_function: str
    kernels: Mapping[str, KernelCode]
    weights: int
    owners: Any = None


class Workspace(abc.ABC):
    """What one run has to itself, and leaves to the next: an arena, and on a GPU a stream.

    `arena` is the arena's address. `generation` counts its changes, as a smaller arena may come
    to lie where a larger one was.
    """

    arena = generation = 0
    capacity: Capacity
    # Whether generated host code can read what kernels wrote as soon as they are launched.
    is_synchronous = True

    @abc.abstractmethod
    def begin(self) -> None: ...

    @abc.abstractmethod
    def end(self) -> None: ...

    @abc.abstractmethod
    def reserve(self, arena_bytes: int, scratch_bytes: int) -> None: ...

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Value: ...

    @abc.abstractmethod
    def follow_caller(self) -> None:
        """Makes this run wait for the work that the caller has queued on the default stream."""

    @abc.abstractmethod
    def in_place(self, tensor: Tensor) -> Value | None:
        """The caller's memory as a value, if kernels can use it as it is."""

    @abc.abstractmethod
    def adopt(self, name: str, tensor: GpuTensor) -> Value:
        """An input that is on a GPU, copied if kernels cannot use it as it is."""

    def expose(self, value: Value) -> Tensor:
        """A finished value for the caller, where it is."""
        assert value.host is not None
        return value.host

    @abc.abstractmethod
    def address_of(self, value: Value) -> int:
        """Where kernels read the value, which is brought there first if need be."""

    @abc.abstractmethod
    def fetch(self, values: Sequence[Value]) -> list[Array]:
        """Wait for all kernels, and give the values on the host."""

    @abc.abstractmethod
    def shared_words(self, count: int) -> tuple[ctypes.Array[ctypes.c_int64], int]:
        """Zeroed words that kernels write and the host reads, with their address for kernels."""

    @abc.abstractmethod
    def call(self, function: Callable[[Any], int], record: Any, launcher: Any) -> int:
        """Call native code that launches kernels through the `Launcher` record `launcher`."""

    @abc.abstractmethod
    def launch(self, segment: SegmentState) -> None: ...

    def relaunch(self, recording: Recording) -> None:
        recording.state.restore(recording)
        self.launch(recording.state)

    @abc.abstractmethod
    def timed(self, launches: Sequence[Callable[[], None]]) -> list[tuple[int, int]]:
        """Calls each, and tells when its kernel began and ended by `time.perf_counter_ns`."""

    @abc.abstractmethod
    def check(self, status: int) -> None:
        """Raise the error that a launch function's status stands for."""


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
