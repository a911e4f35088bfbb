"""Combines the many updates of one target in order, as fast as one thread can add.

The other threads of its block gather the next tile of updates into shared memory meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, power_of_two_above
from lockstep.compiler.codegen.cuda.spreading import loads_at_once
from lockstep.compiler.codegen.llvm.builder import Value, Variable, type_of
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import read, write
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_GATHERERS = 256
THREADS = _GATHERERS + WARP
_MOST_COLUMNS, _MOST_TERMS_AT_ONCE = 8, 32
# Two tiles of so many bytes for each gatherer fit into shared memory.
_MOST_GATHERED_BYTES = 64
# With fewer, the assembler makes the loads wait for each other.
_REGISTERS = 112


@dataclass(frozen=True, kw_only=True)
class Run:
    """The updates of one slot, of which there is at least one, as their steps in order."""

    length: Value
    step_at: Callable[[Value], Value]


class LongRuns:
    """The rows that share their indices are its columns. A block takes one `group` of them."""

    def __init__(self, frame: Frame, kernel: ScatterKernel) -> None:
        assert kernel.operation is not None and frame.threads == THREADS
        frame.function.allow_registers(_REGISTERS)
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._operation, self._type = kernel.operation, type_of(kernel.value.dtype)
        self._width = min(power_of_two_above(sizes.high(volume(kernel.sharers))), _MOST_COLUMNS)
        self.group = Index("group", sizes.ceil_divide(volume(kernel.sharers), self._width))
        most = _MOST_GATHERED_BYTES // max(kernel.value.dtype.itemsize, DType.FLOAT32.itemsize)
        self._tile = _GATHERERS * loads_at_once(kernel.value, volume(kernel.steps), most)
        self._turns = self._tile // self._width
        self._tiles = frame.shared(self._type, 2 * self._tile)

    def combine(self, owner: Renderer, run: Run) -> None:
        """All threads of a block call it, at the same owner and group."""
        frame, function, kernel = self._frame, self._function, self._kernel
        column = owner.size(self.group) * self._width + (frame.thread & self._width - 1)
        columns = owner.size(volume(kernel.sharers))
        row = at_position(owner, kernel.sharers, function.minimum(column, columns - 1))
        first = at_position(row, kernel.steps, run.step_at(function.constant(run.length.type, 0)))
        address, dtype = first.address(kernel.target), kernel.output.dtype
        is_adder = (frame.thread >= _GATHERERS) & (frame.thread < _GATHERERS + self._width)
        is_adder &= column < columns
        total = function.variable(self._neutral())
        with function.when(is_adder):
            total.set(read(function, dtype, address, 1, None))
        count = function.ceil_divide(run.length, self._turns)
        with function.loop(0, count + 1) as number:
            with function.when((frame.thread < _GATHERERS) & (number < count)):
                self._gather(row, run, number)
            with function.when(is_adder & (number > 0)):
                self._add(total, run, number - 1)
            frame.barrier()
        with function.when(is_adder):
            write(function, dtype, address, total.get(), None)

    def _neutral(self) -> Value:
        """Only a negative zero leaves every float as it is."""
        dtype = self._kernel.value.dtype
        is_float_sum = dtype.is_float and self._operation == "add"
        neutral = -0.0 if is_float_sum else neutral_element(self._operation, dtype)
        return self._function.constant(self._type, neutral)

    def _gather(self, row: Renderer, run: Run, number: Value) -> None:
        """A turn past the end loads the last update, so that no branch separates the loads."""
        function, kernel = self._function, self._kernel
        places = [self._frame.thread + x for x in range(0, self._tile, _GATHERERS)]
        turns = [number * self._turns + place // self._width for place in places]
        steps = [run.step_at(function.minimum(turn, run.length - 1)) for turn in turns]
        values = [at_position(row, kernel.steps, step).value(kernel.value) for step in steps]
        for place, turn, value in zip(places, turns, values, strict=True):
            update = function.select(turn < run.length, value, self._neutral())
            function.store(update, self._tiles, (number & 1) * self._tile + place)

    def _add(self, total: Variable, run: Run, number: Value) -> None:
        function, at_once = self._function, min(self._turns, _MOST_TERMS_AT_ONCE)
        start = (number & 1) * self._tile + (self._frame.thread & self._width - 1)
        turns = function.minimum(run.length - number * self._turns, self._turns)
        with function.loop(0, turns, at_once) as turn:
            first = function.offset(self._tiles, self._type, start + turn * self._width)
            terms = [function.load(self._type, first, x * self._width) for x in range(at_once)]
            for term in terms:
                combine, dtype = self._frame.scope.combine, self._kernel.value.dtype
                total.set(combine(self._operation, total.get(), term, dtype))
