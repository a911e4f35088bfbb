"""The records from which native code launches a segment's kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.program.abi import Call, Launcher, Matrix, MatrixShape
from lockstep.program.program import Box, GpuFunction
from lockstep.program.steps import Launch
from lockstep.runtime.native import Library, word_address, words

_MAP_BYTES = 128
# The copy engine only moves bits, so the driver's unsigned types serve for floats too.
_TYPE_OF_ITEMSIZE = {1: 0, 2: 1, 4: 2}
# What follows a tensor map among a kernel's arguments.
_DESCRIPTION = (
    MatrixShape.ROWS,
    MatrixShape.COLUMNS,
    MatrixShape.ROW_STRIDE,
    MatrixShape.COLUMN_STRIDE,
)


@dataclass(frozen=True)
class KernelCode:
    """A kernel's entry point. If it has `load`, that gives the address once it is needed."""

    address: int
    on_gpu: GpuFunction | None = None
    load: Callable[[], int] | None = None


@dataclass(frozen=True)
class Installed:
    """A Program's code and weights on a device. They stay there while `owners` live."""

    library: Library
    launch_function: str
    kernels: Mapping[str, KernelCode]
    weights: Sequence[int]
    owners: Any = None


class Calls:
    """A segment's launch records. Arguments point into the `table`, so no shape changes them.

    The native `function` takes the `Launcher` record `all`, or its `address`. `graphs` and `drift`
    are the workspace's to use.
    """

    def __init__(self, launches: Sequence[Launch], installed: Installed, table: Any) -> None:
        self.launches, self.table, kernels = launches, table, installed.kernels
        self.function = installed.library.function(installed.launch_function)
        self.graphs: Any = None
        self.drift: Any = None
        self._kept: list[Any] = []
        self._null = self._store([0])
        records = [self._call(launch, kernels[launch.function]) for launch in launches]
        self._records = words(len(records) * Call.WORDS)
        self._records[:] = [word for record in records for word in record]
        self._unloaded = [
            (number, launch.count, load)
            for number, launch in enumerate(launches)
            if (load := kernels[launch.function].load)
        ]
        self.all = self.launcher(0, len(launches))
        self.address = word_address(self.all)

    def load_what_is_needed(self) -> None:
        """Loads the deferred kernels that the table's planned sizes launch."""
        for number, count, load in self._unloaded:
            if self.table[count] > 0:
                self._records[number * Call.WORDS + Call.FUNCTION] = load()

    def cluster_of(self, number: int) -> int:
        """How many blocks of a launch start together."""
        return int(self._records[number * Call.WORDS + Call.CLUSTER])

    def launcher(self, first: int, count: int) -> Any:
        launcher = words(Launcher.WORDS)
        launcher[Launcher.CALLS] = word_address(self._records, Call.WORDS * first)
        launcher[Launcher.CALL_COUNT] = count
        return launcher

    def _store(self, values: Sequence[int]) -> int:
        """Their address, which holds for as long as this object lives."""
        self._kept.append(record := words(len(values)))
        record[:] = values
        return word_address(record)

    def _slot(self, number: int) -> int:
        return word_address(self.table, number)

    def _call(self, launch: Launch, code: KernelCode) -> list[int]:
        call, arguments = [0] * Call.WORDS, list(map(self._slot, launch.arguments))
        call[Call.FUNCTION] = code.address
        call[Call.COUNT], call[Call.WORK] = self._slot(launch.count), self._slot(launch.work)
        if launch.copies is not None:
            call[Call.SOURCE], call[Call.TARGET] = map(self._slot, launch.copies)
        if code.on_gpu is not None:
            arguments += self._fill_in_for_gpu(call, launch, code.on_gpu)
        call[Call.ARGUMENTS] = self._store(arguments)
        return call

    def _fill_in_for_gpu(self, call: list[int], launch: Launch, function: GpuFunction) -> list[int]:
        """Returns the arguments that follow the launch's own."""
        call[Call.THREADS], call[Call.SHARED_MEMORY] = function.threads, function.shared_memory
        call[Call.CLUSTER], call[Call.WAITS] = function.cluster, function.waits
        call[Call.GROUP], call[Call.FOLLOWS] = launch.group, launch.follows
        matrices, arguments = [], []
        for (address, shape), box in zip(launch.matrices, function.boxes, strict=True):
            matrices += (matrix := self._matrix(address, shape, box))
            arguments += [matrix[Matrix.MAP], *(self._slot(shape + x) for x in _DESCRIPTION)]
        if matrices:
            call[Call.MATRICES] = self._store(matrices)
            call[Call.MATRIX_COUNT] = len(function.boxes)
        return arguments + [self._null] * function.padding

    def _matrix(self, address: int, shape: int, box: Box) -> list[int]:
        room = self._store([0] * (2 * _MAP_BYTES // 8))
        fields = {
            Matrix.MAP: room + -room % _MAP_BYTES,
            Matrix.ADDRESS: self._slot(address),
            Matrix.SHAPE: self._slot(shape),
            Matrix.TYPE: _TYPE_OF_ITEMSIZE[box.itemsize],
            Matrix.SWIZZLE: box.swizzle,
            Matrix.BOX: box.rows << 32 | box.columns,
        }
        return [fields[field] for field in sorted(fields)]
