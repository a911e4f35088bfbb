"""The CPU as a device."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.dtypes import Array, DType
from lockstep.program import abi
from lockstep.program.abi import ALIGNMENT, Launcher
from lockstep.program.memory import address_of, aligned_bytes
from lockstep.program.program import Program
from lockstep.program.steps import Segment
from lockstep.runtime.calls import Calls, Installed, KernelCode
from lockstep.runtime.capacity import host_capacity
from lockstep.runtime.cpu.pool import thread_pool
from lockstep.runtime.cuda.copying import clone
from lockstep.runtime.device import Device
from lockstep.runtime.native import Library, word_address, words
from lockstep.runtime.processor import default_threads, host_target
from lockstep.runtime.recycling import Recycler
from lockstep.runtime.tensors import GpuTensor, Tensor
from lockstep.runtime.values import Value
from lockstep.runtime.workspace import Workspace

# Reading a member of an enumeration takes longer than storing a word.
_SCRATCH, _SCRATCH_STRIDE, _POOL = map(
    int, (Launcher.SCRATCH, Launcher.SCRATCH_STRIDE, Launcher.POOL)
)


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, threads: int = 0) -> None:
        super().__init__()
        self.target, self.threads = host_target(), threads or default_threads()
        self._worker_code = b""

    def install(self, program: Program) -> Installed:
        segments = [step for step in program.body.all_steps() if isinstance(step, Segment)]
        kernels = [launch.function for segment in segments for launch in segment.launches]
        names = [abi.CPU_LAUNCH, *kernels, *program.host_functions()]
        library = Library(program.objects, names)
        self._worker_code = next(x for x in program.objects if abi.WORKER.encode() in x)
        code = {name: KernelCode(library.address(name)) for name in kernels}
        weights = [address_of(weight.content) for weight in program.weights]
        return Installed(library, abi.CPU_LAUNCH, code, weights)

    def new_workspace(self) -> Workspace:
        return CpuWorkspace(self.threads, self._worker_code)


class CpuWorkspace(Workspace):
    def __init__(self, threads: int, worker_code: bytes) -> None:
        self._threads, self._worker_code, self.capacity = threads, worker_code, host_capacity()
        self.recycler = Recycler()
        self.trim()

    def trim(self) -> None:
        super().trim()
        self._arena = self._scratch = aligned_bytes(0)
        self._scratch_address = self._scratch_stride = 0

    @property
    def arena_bytes(self) -> int:
        return self._arena.size

    def reserve(self, arena_bytes: int, scratch_bytes: int) -> None:
        if arena_bytes > self._arena.size:
            # Some room to grow, for a cache that gets longer with every step of decoding.
            roomy = min(self._arena.size * 5 // 4, self.capacity.nbytes)
            self._arena = aligned_bytes(max(arena_bytes, roomy))
            self.arena, self.generation = address_of(self._arena), self.generation + 1
        if scratch_bytes > self._scratch_stride:
            stride = scratch_bytes + -scratch_bytes % ALIGNMENT
            self._scratch = aligned_bytes(stride * self._threads)
            self._scratch_address, self._scratch_stride = address_of(self._scratch), stride

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Value:
        array = self.recycler.empty(shape, dtype.numpy)
        return Value(shape, dtype, array, address_of(array), None, True)

    def in_place(self, tensor: Tensor) -> Value | None:
        if isinstance(tensor, GpuTensor) or tensor.dtype.kind in "OSU":
            return None
        if not (tensor.flags.c_contiguous and tensor.flags.aligned and tensor.dtype.isnative):
            return None
        return Value(tensor.shape, DType.of(tensor.dtype), tensor, address_of(tensor))

    def adopt(self, name: str, tensor: GpuTensor) -> Value:
        return Value(tensor.shape, tensor.dtype, clone(tensor, None))

    def address_of(self, value: Value) -> int:
        if value.address is None:
            assert value.host is not None
            value.address = address_of(value.host)
        return value.address

    def fetch(self, values: Sequence[Value]) -> list[Array]:
        return [value.host for value in values if value.host is not None]

    def shared_words(self, count: int) -> tuple[ctypes.Array[ctypes.c_int64], int]:
        record = words(count)
        return record, word_address(record)

    def call(self, function: Callable[[Any], int], record: Any, launcher: Any) -> int:
        launcher[_SCRATCH] = self._scratch_address
        launcher[_SCRATCH_STRIDE] = self._scratch_stride
        if self._threads > 1:
            launcher[_POOL] = thread_pool(self._threads, self._worker_code).address
        return function(record)

    def launch(self, calls: Calls) -> None:
        self.call(calls.function, calls.address, calls.all)

    def record(self, calls: Calls) -> Callable[[], object]:
        # Python enters one of its own functions faster than through a `partial`.
        return lambda: self.call(calls.function, calls.address, calls.all)

    def timed(self, launches: Sequence[Callable[[], None]]) -> list[tuple[int, int]]:
        times = []
        for launch in launches:
            began = time.perf_counter_ns()
            launch()
            times.append((began, time.perf_counter_ns()))
        return times
