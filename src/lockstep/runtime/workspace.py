"""The memory and the launches of one run, as each device provides them."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from lockstep.dtypes import Array, DType
from lockstep.runtime.calls import Calls
from lockstep.runtime.capacity import Capacity
from lockstep.runtime.recycling import Recycler
from lockstep.runtime.tensors import GpuTensor, Tensor
from lockstep.runtime.values import Value


class Workspace(abc.ABC):
    """What one run has to itself, and leaves to the next: an arena, and on a GPU a stream.

    `arena` is the arena's address. `generation` counts its changes, as a smaller arena may come
    to lie where a larger one was. `demand` is the most bytes that a step of the current run has
    needed, and `peak` is the same for all runs since the last `trim`. Defaults suit the CPU.
    """

    arena = generation = demand = peak = 0
    capacity: Capacity
    # For the arrays that the caller gets.
    recycler: Recycler
    # Whether kernels work in the host's memory, and have finished when their launch returns.
    uses_host_memory = True

    def begin(self) -> None:  # noqa: B027
        """Prepares the device for a run."""

    def end(self) -> None:  # noqa: B027
        """Waits for what a failed run has queued. It may come twice, or without `begin`."""

    def need(self, nbytes: int) -> None:
        if nbytes > self.demand:
            self.demand = nbytes
            if nbytes > self.peak:
                self.peak = nbytes

    def trim(self) -> None:
        """Frees all memory that the caller does not hold. No run is under way."""
        self.arena, self.generation, self.peak = 0, self.generation + 1, 0
        self.recycler.clear()

    @abc.abstractmethod
    def reserve(self, arena_bytes: int, scratch_bytes: int) -> None: ...

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Value: ...

    def follow_caller(self) -> None:  # noqa: B027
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

    def upload(self, address: int, array: Array) -> None:
        """Copies an array to the device, which must have memory of its own."""
        raise NotImplementedError

    def copier(self, target: Tensor, source: Value) -> Callable[[], None] | None:
        """What queues a copy from a device's own memory to the caller's, if one call does."""
        return None

    def wait(self) -> None:
        """Returns when all that is queued has finished."""
        self.fetch([])

    def download(self, values: Sequence[Value]) -> list[Array]:
        """Like `fetch`, but what the device holds is copied anew each time."""
        return self.fetch(values)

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
    def launch(self, calls: Calls) -> None: ...

    def launch_unrolled(
        self, calls: Calls, key: Hashable, count: int, iterations: Iterable[object]
    ) -> bool:
        """Launches `count` iterations of a loop at once, or returns False and does nothing.

        Drawing from `iterations` plans the table for each in turn. It is left undrawn if they are
        known by their `key`.
        """
        return False

    @abc.abstractmethod
    def record(self, calls: Calls) -> Callable[[], object]:
        """The fastest way to `launch` again. Only addresses on the host may change until then."""

    @abc.abstractmethod
    def timed(self, launches: Sequence[Callable[[], None]]) -> list[tuple[int, int]]:
        """Calls each, and tells when its kernel began and ended by `time.perf_counter_ns`."""

    def check(self, status: int) -> None:  # noqa: B027
        """Raise the error that a launch function's status stands for."""
