"""The order in which a scan adds floats, which is the same on every device and for every shape.

Terms are added in order within a chunk of 16, the totals of 16 chunks within a group, those of 16
groups within a tile, and those of all tiles. A result is `((tiles + groups) + chunks) + terms`, of
the ones before it. One thread can follow that order, and so can a block that shares a tile.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence

from lockstep.compiler.codegen.llvm.builder import Value, Variable
from lockstep.compiler.codegen.llvm.folds import Running
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import ScanKernel

CHUNK = 16
GROUP, TILE = CHUNK**2, CHUNK**3
# The sums of terms, chunks, groups and tiles, and that of the last three.
CELLS = 5


def running_scan(scope: Renderer, kernel: ScanKernel, lanes: int = 1) -> Running:
    """A scan's accumulator, as wide for short rows as for long, so free and fixed sizes agree."""
    return Running(scope, kernel.operation, kernel.value.dtype, sizes.INT64_MAX, lanes)


def is_strictly_serial(kernel: ScanKernel) -> bool:
    """Whether it multiplies floats, where a chunk may overflow though no prefix does."""
    return kernel.value.dtype.is_float and kernel.operation == "mul"


class Prefix:
    """The state of one thread's scan, in `cells`. Integers and short rows need fewer of them."""

    def __init__(self, kernel: ScanKernel, running: Running, cells: Sequence[Variable]) -> None:
        is_blocked = kernel.value.dtype.is_float and not is_strictly_serial(kernel)
        self._running = running
        longest = sizes.high(kernel.step.extent) if is_blocked else 0
        self._cells = cells if longest > GROUP else cells[: 1 + (longest > CHUNK)]

    def start(self) -> None:
        for cell in self._cells:
            cell.set(self._running.neutral)

    @contextlib.contextmanager
    def in_registers(self) -> Iterator[Prefix]:
        """Yields a copy for including several terms of one chunk."""
        local = copy.copy(self)
        local._cells = [x.function.variable(x.get()) for x in self._cells]
        yield local
        self._cells[0].set(local._cells[0].get())

    def include(self, term: Value) -> Value:
        """Adds a term, and returns the result at it."""
        running, (terms, *outer) = self._running, self._cells
        assert term.function is not None
        wide = term.function.convert("fpext", term, running.neutral.type)
        terms.set(total := running.merge(terms.get(), wide))
        return running.result(running.merge(outer[-1].get(), total) if outer else total)

    def end_chunk(self, end: Value) -> None:
        """Carries a chunk's total upwards. `end` is the number of terms so far."""
        if len(self._cells) == 2:
            self._carry(*self._cells)
        if len(self._cells) < CELLS:
            return
        assert end.function is not None
        terms, chunks, groups, tiles, base = self._cells
        self._carry(terms, chunks)
        with end.function.when((end % GROUP).equals(0)):
            self._carry(chunks, groups)
            with end.function.when((end % TILE).equals(0)):
                self._carry(groups, tiles)
        merge = self._running.merge
        base.set(merge(merge(tiles.get(), groups.get()), chunks.get()))

    def _carry(self, lower: Variable, upper: Variable) -> None:
        upper.set(self._running.merge(upper.get(), lower.get()))
        lower.set(self._running.neutral)


def scan_row(row: Renderer, kernel: ScanKernel, at_once: int = 1) -> None:
    """One thread's scan of a row. It loads so many terms `at_once`, which divides a chunk."""
    function, running, length = (
        row.function,
        running_scan(row, kernel),
        row.size(kernel.step.extent),
    )
    prefix = Prefix(kernel, running, [function.variable(running.neutral) for _ in range(CELLS)])
    with function.loop(0, length, CHUNK) as start:
        with function.loop(start, function.minimum(start + CHUNK, length), at_once) as first:
            others = [function.minimum(first + i, length - 1) for i in range(1, at_once)]
            steps = [row.at([(kernel.step, position)]) for position in (first, *others)]
            results = [prefix.include(term) for term in [x.value(kernel.value) for x in steps]]
            steps[0].store(kernel.target, results[0])
            for i in range(1, at_once):
                with function.when(first + i < length):
                    steps[i].store(kernel.target, results[i])
        prefix.end_chunk(start + CHUNK)
