"""One run's share of a GPU: a stream, an arena, staging memory and CUDA graphs."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument, OutOfMemory
from lockstep.program.abi import VECTOR_BYTES, Launcher, Node
from lockstep.program.memory import address_of
from lockstep.runtime.calls import Calls
from lockstep.runtime.cuda.card import Card, Owned
from lockstep.runtime.cuda.copying import queue_copy
from lockstep.runtime.cuda.drift import Drift
from lockstep.runtime.cuda.driver import DEFAULT_STREAM
from lockstep.runtime.cuda.graphs import Graph
from lockstep.runtime.cuda.memory import Budget, BufferPool, Lease, words_at
from lockstep.runtime.cuda.timing import time_on_stream
from lockstep.runtime.cuda.transfers import Transfers
from lockstep.runtime.native import word_address, words
from lockstep.runtime.recycling import Recycler
from lockstep.runtime.segments import SegmentState
from lockstep.runtime.tensors import GpuTensor, Tensor, is_dense
from lockstep.runtime.values import Value
from lockstep.runtime.workspace import Workspace

_NON_BLOCKING = 1
_MOST_GRAPHS = 16
_FEWEST_LAUNCHES_IN_A_GRAPH = 3
_REPEATS = 8
# A loop's graph costs several runs to build, so sizes that come only now and then get none.
_RUNS_BEFORE_UNROLLING, _FEWEST_UNROLLED_ITERATIONS = 2, 4


class CudaWorkspace(Workspace):
    uses_host_memory = False

    def __init__(self, card: Card, budget: Budget, stream: int | None = None) -> None:
        self._card, self._driver = card, card.driver
        self._owned_stream = card.own(
            card.driver.handle("cuStreamCreate", _NON_BLOCKING), "cuStreamDestroy_v2"
        )
        self.stream, self.capacity = stream or self._owned_stream.handle, budget.capacity
        wait = functools.partial(card.driver.call, "cuStreamSynchronize", self.stream)
        self._buffers, self.recycler = BufferPool(budget, wait), Recycler()
        self._transfers = Transfers(card, self.stream, self.recycler)
        self._event, self._follows_caller = card.new_event(), False
        self._arena: Owned | None = None
        self._arena_bytes = 0
        self._callers_context: int | None = card.context
        self._is_busy, self._context_cell = False, (ctypes.c_void_p * 1)()
        # Each layer of Python around these adds a percent to a small model's run.
        self._synchronize, self._start_graph = map(
            card.driver.function, ("cuStreamSynchronize", "cuGraphLaunch")
        )
        fields = {
            Launcher.DRIVER_LAUNCH: card.driver.launch_address,
            Launcher.DRIVER_ENCODE: card.driver.encode_address,
            Launcher.STREAM: self.stream,
            Launcher.MULTIPROCESSORS: card.multiprocessors,
            Launcher.SHARED_MEMORY: card.shared_memory,
        }
        # Reading a member of an enumeration takes longer than storing a word.
        self._launcher_fields = [(int(field), value) for field, value in fields.items()]

    def begin(self) -> None:
        self._callers_context = self._card.current_context(self._context_cell)
        if self._callers_context != self._card.context:
            self._card.enter()

    def end(self) -> None:
        self._follows_caller = False
        if self._is_busy:
            # The run failed. Its copies may still be reading the caller's arrays.
            self._driver.attempt("cuStreamSynchronize", self.stream)
            self._transfers.reset()
            self._is_busy = False
        if self._callers_context != self._card.context:
            self._card.return_to(self._callers_context)
            self._callers_context = self._card.context

    def trim(self) -> None:
        super().trim()
        self._set_arena(None, 0)
        self._buffers.clear()
        self._transfers = Transfers(self._card, self.stream, self.recycler)

    def reserve(self, arena_bytes: int, scratch_bytes: int) -> None:
        if arena_bytes > self._arena_bytes:
            self._driver.call("cuStreamSynchronize", self.stream)
            grown = max(arena_bytes, self._arena_bytes * 5 // 4)
            self._set_arena(None, 0)
            try:
                self._set_arena(self._buffers.allocate(grown), grown)
            except OutOfMemory:
                self._set_arena(self._buffers.allocate(arena_bytes), arena_bytes)

    def _set_arena(self, memory: Owned | None, nbytes: int) -> None:
        self._arena, self._arena_bytes = memory, nbytes
        self.arena, self.generation = memory.handle if memory else 0, self.generation + 1

    def follow_caller(self) -> None:
        if not self._follows_caller:
            self._follows_caller = self._is_busy = True
            self._card.order(DEFAULT_STREAM, self.stream, self._event)

    def in_place(self, tensor: Tensor) -> Value | None:
        if (
            isinstance(tensor, GpuTensor)
            and tensor.gpu == self._card.ordinal
            and tensor.address % VECTOR_BYTES == 0
            and tensor.is_dense
        ):
            return Value(tensor.shape, tensor.dtype, None, tensor.address, tensor)
        return None

    def adopt(self, name: str, tensor: GpuTensor) -> Value:
        if tensor.gpu != self._card.ordinal and tensor.nbytes:
            raise InvalidArgument(
                f"Input {name!r} is on GPU {tensor.gpu}, but the session runs on GPU "
                f"{self._card.ordinal}. Move it there, or set the provider's device_id."
            )
        self.follow_caller()
        # An empty tensor may have no address at all.
        value = self.in_place(tensor) if tensor.nbytes else None
        if value is None:
            value = self.empty(tensor.shape, tensor.dtype)
            self._is_busy = True
            queue_copy(self._card, self._on_gpu(value), tensor, self.stream)
        return value

    def expose(self, value: Value) -> Tensor:
        return super().expose(value) if value.address is None else self._on_gpu(value)

    def _on_gpu(self, value: Value) -> GpuTensor:
        gpu, address = self._card.ordinal, self.address_of(value)
        return GpuTensor.dense(gpu, address, value.shape, value.dtype, value.owner)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Value:
        lease = self._lease(math.prod(shape) * dtype.itemsize)
        return Value(shape, dtype, None, lease.address, lease, is_fresh=True)

    def _lease(self, nbytes: int) -> Lease:
        self.need(nbytes)
        return self._buffers.lease(nbytes)

    def address_of(self, value: Value) -> int:
        if value.address is None:
            assert value.host is not None
            value.owner = self._lease(value.host.nbytes)
            value.address = value.owner.address
            self.upload(value.address, value.host)
        return value.address

    def upload(self, address: int, array: Array) -> None:
        self._is_busy = True
        self._transfers.upload(address, array)

    def copier(self, target: Tensor, source: Value) -> Callable[[], None] | None:
        if source.address is None or not (target.nbytes and is_dense(target)):
            return None
        if not isinstance(target, GpuTensor):
            function, address = "cuMemcpyDtoHAsync_v2", address_of(target)
            is_direct = target.dtype.isnative
        else:
            function, address = "cuMemcpyDtoDAsync_v2", target.address
            is_direct = target.gpu == self._card.ordinal
        arguments = function, address, source.address, target.nbytes, self.stream
        return functools.partial(self._driver.call, *arguments) if is_direct else None

    def wait(self) -> None:
        if status := self._synchronize(self.stream):
            raise self._driver.error("cuStreamSynchronize", status)
        self._transfers.reset()
        self._is_busy = False

    def download(self, values: Sequence[Value]) -> list[Array]:
        """Waits for all kernels, and gives new arrays."""
        self._is_busy = True
        arrays = self._transfers.download(values)
        self._is_busy = False
        return arrays

    def fetch(self, values: Sequence[Value]) -> list[Array]:
        missing = list({id(value): value for value in values if value.host is None}.values())
        if missing or self._is_busy:
            for value, array in zip(missing, self.download(missing), strict=True):
                value.host = array
        return [value.host for value in values if value.host is not None]

    def shared_words(self, count: int) -> tuple[ctypes.Array[ctypes.c_int64], int]:
        memory = self._card.allocate_pinned(8 * count)
        return words_at(memory, count), self._driver.handle(
            "cuMemHostGetDevicePointer_v2", memory.handle, 0
        )

    def call(self, function: Callable[[Any], int], record: Any, launcher: Any) -> int:
        for field, value in self._launcher_fields:
            launcher[field] = value
        self._is_busy = True
        return function(record)

    def timed(self, launches: Sequence[Callable[[], None]]) -> list[tuple[int, int]]:
        return time_on_stream(self._card, self.stream, launches)

    def check(self, status: int) -> None:
        if status:
            raise self._driver.error("cuLaunchKernelEx", status)

    def launch(self, calls: Calls) -> None:
        """The table holds every size and address, so an equal table means equal launches."""
        graph = None
        if calls.drift is not None and calls.drift.graph is not None:
            graph = self._updated(calls)
        elif len(calls.launches) >= _FEWEST_LAUNCHES_IN_A_GRAPH:
            graph = self._graph(calls, bytes(calls.table), runs_without=1) or self._updated(calls)
        if graph is None:
            self.check(self.call(calls.function, calls.all, calls.all))
        else:
            self._launch_graph(graph)

    def _updated(self, calls: Calls) -> Graph | None:
        calls.drift = drift = calls.drift or Drift(self._card, calls)
        return drift.follow(calls, lambda: self._described(calls, 0, len(calls.launches)))

    def launch_unrolled(
        self, calls: Calls, key: Hashable, count: int, iterations: Iterable[object]
    ) -> bool:
        if count < _FEWEST_UNROLLED_ITERATIONS:
            return False
        if graph := self._graph(calls, key, _RUNS_BEFORE_UNROLLING, iterations):
            self._launch_graph(graph)
        return graph is not None

    def record(self, calls: Calls) -> Callable[[], object]:
        graph = self._graph(calls, bytes(calls.table), runs_without=0)
        assert graph is not None
        return functools.partial(self._launch_graph, graph)

    def _graph(
        self, calls: Calls, key: Hashable, runs_without: int, tables: Iterable[object] = (None,)
    ) -> Graph | None:
        """The graph for a key that has come often enough. Drawing from `tables` sets the table."""
        known: dict[Hashable, Graph | int] = calls.graphs or {}
        calls.graphs, entry = known, known.pop(key, 0)
        if isinstance(entry, int) and entry < runs_without:
            entry += 1
        elif isinstance(entry, int):
            entry = Graph(self._card, calls, (x for _ in tables for x in self._chosen(calls)))
        known[key] = entry
        if len(known) > _MOST_GRAPHS:
            del known[next(iter(known))]
        return entry if isinstance(entry, Graph) else None

    def _launch_graph(self, graph: Graph) -> None:
        self._is_busy = True
        if status := self._start_graph(graph.handle, self.stream):
            raise self._driver.error("cuGraphLaunch", status)

    def milliseconds_of(self, segment: SegmentState, number: int) -> float:
        """One launch's time among repeats in a graph, where the host's delays do not count."""
        calls = segment.calls
        graph = Graph(self._card, calls, [(self._described(calls, number, 1), number)] * _REPEATS)
        spans = self.timed([functools.partial(self._launch_graph, graph)] * _REPEATS)
        return min(ended - began for began, ended in spans) / _REPEATS / 1e6

    def _chosen(self, calls: Calls) -> Iterator[tuple[Any, int]]:
        nodes = self._described(calls, 0, len(calls.launches))
        return ((nodes, i) for i, x in enumerate(calls.launches) if x.runs_with(calls.table))

    def _described(self, calls: Calls, first: int, count: int) -> Any:
        """A `Node` record for each of the launches, of which these are filled in."""
        nodes, launcher = words(len(calls.launches) * Node.WORDS), calls.launcher(first, count)
        launcher[Launcher.NODES] = word_address(nodes, first * Node.WORDS)
        self.check(self.call(calls.function, launcher, launcher))
        return nodes
