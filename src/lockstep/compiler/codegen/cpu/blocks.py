"""The loops around a contraction's microkernel, whether that uses vectors or the matrix unit."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator

from lockstep.compiler.codegen.built import Built, Source
from lockstep.compiler.codegen.cpu.epilogues import Row, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame, positions
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ContractionKernel, volume

# Reading a panel of weights takes about as long as multiplying it with so many rows.
ROWS_FOR_A_PANEL = 8


def as_load(operand: Expr) -> ex.Load:
    assert isinstance(operand, ex.Load)
    return operand


def panels_of(kernel: ContractionKernel) -> Size:
    return sizes.ceil_divide(kernel.column.extent, kernel.panel)


def panel_address(scope: Renderer, kernel: ContractionKernel, packed: Expr, first: Value) -> Value:
    """Where the panel of `packed` weights that starts at the column `first` lies."""
    start = scope.at((axis, 0) for axis in (*kernel.taps, kernel.depth))
    return start.at([(kernel.column, first)]).address(as_load(packed))


def last_panel_address(scope: Renderer, kernel: ContractionKernel, packed: Expr) -> Value:
    """Of the whole batch, unless data picks each entry's matrix."""
    batch = () if as_load(packed).computed else kernel.batch
    last = scope.at((axis, scope.size(axis.extent - 1)) for axis in batch)
    return panel_address(last, kernel, packed, scope.size((panels_of(kernel) - 1) * kernel.panel))


def _padding_words(kernel: ContractionKernel) -> Size:
    return sizes.ceil_divide(kernel.depth.extent * kernel.left.load.tensor.dtype.itemsize, 4)


def fill_padding(frame: Frame, kernel: ContractionKernel, pixel: Value) -> None:
    """Writes what a row reads in place of the left operand, wherever its guard fails."""
    if kernel.left.load.guard is not ex.TRUE:
        bits = min(kernel.left.load.tensor.dtype.bits, I32.bits)
        word = sum(kernel.fill % (1 << bits) << shift for shift in range(0, I32.bits, bits))
        with frame.function.loop(0, frame.scope.size(_padding_words(kernel))) as position:
            frame.function.store(llvm.constant(I32, word), pixel, position)


class BlockedContraction(abc.ABC):
    """A cache-blocked contraction. A task is one panel of columns for one block of rows.

    A block has up to `longest` rows, in whole tiles. Scratch memory holds the prepared block, with
    `row_bytes` for a row, then each row's indices, and the pixel that padding reads.
    """

    def __init__(
        self,
        frame: Frame,
        kernel: ContractionKernel,
        tile_rows: int,
        longest: Size,
        row_bytes: Size,
    ) -> None:
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        self._tile_rows, self.longest_block = tile_rows, longest
        self._rows = volume(kernel.rows)
        self._blocks = sizes.ceil_divide(self._rows, longest)

        indices_at = longest * row_bytes
        zeros_at = indices_at + 8 * longest * len(kernel.rows)
        self._scratch_bytes = zeros_at + 4 * _padding_words(kernel)
        self._indices, self.zeros = (
            frame.scratch + frame.scope.size(at) for at in (indices_at, zeros_at)
        )
        self._sum = llvm.type_of(kernel.product.accumulator)
        self.sums = frame.function.stack(self._sum, tile_rows * kernel.panel)

    def more_scratch(self, nbytes: Size) -> Value:
        start = sizes.round_up(self._scratch_bytes, CACHE_LINE)
        self._scratch_bytes = start + nbytes
        return self.frame.scratch + self.frame.scope.size(start)

    @abc.abstractmethod
    def prepare_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        """Puts what the microkernel needs of these rows into scratch memory, for all panels."""

    @abc.abstractmethod
    def multiply_block(self, scope: Renderer, count: Value, first_column: Value) -> None:
        """Computes and stores one panel for the `count` rows that are prepared."""

    def emit_tasks(self) -> None:
        frame, kernel, panels = self.frame, self.kernel, panels_of(self.kernel)
        fill_padding(frame, kernel, self.zeros)
        with frame.tasks_over(kernel.batch, self._blocks, panels) as (scope, [block, panel]):
            start, stop = frame.share(block, self._blocks, self._rows, self._tile_rows)
            with frame.when_new(panel, panels):
                self.prepare_block(scope.at([]), start, stop)
            self.multiply_block(scope, stop - start, panel * kernel.panel)

    def built(self, cycles_in_a_row: Size, *microkernels: Source) -> Built:
        kernel, rows = self.kernel, self._rows + ROWS_FOR_A_PANEL
        work = volume(kernel.batch) * rows * panels_of(kernel) * cycles_in_a_row
        return self.frame.built(work, self._scratch_bytes, *microkernels)

    @contextlib.contextmanager
    def each_row(self, scope: Renderer, start: Value, stop: Value) -> Iterator[Renderer]:
        """Yields a scope at the start of the row's depth, and notes its indices for `row`."""
        function, axes = self.function, self.kernel.rows
        noted = function.variable(self._indices)
        with positions(scope, [axis.extent for axis in axes], start, stop) as indices:
            for axis, index in enumerate(indices):
                function.store(index, noted.get(), axis)
            noted.set(function.offset(noted.get(), I64, len(indices)))
            yield scope.at([*zip(axes, indices, strict=True), (self.kernel.depth, 0)])

    def left_address(self, tap: Renderer) -> Value:
        left = self.kernel.left.load
        return self.function.select(tap.value(left.guard), tap.address(left), self.zeros)

    def row(self, scope: Renderer, number: Value) -> Renderer:
        """A scope at a row, by its number in the block."""
        function, axes = self.function, self.kernel.rows
        indices = function.offset(self._indices, I64, number * len(axes))
        return scope.at((axis, function.load(I64, indices, i)) for i, axis in enumerate(axes))

    def store_sums(
        self, scope: Renderer, first_row: Value, height: Value, first_column: Value
    ) -> None:
        def row_at(columns: Renderer, number: Value) -> Row:
            row = self.row(columns, first_row + number)
            self.before_storing(row, first_column)
            return Row(row, self.sums_of_row(number))

        store_tile(scope, self.kernel, self.kernel.panel, first_column, height, row_at)

    def sums_of_row(self, number: Value) -> Value:
        """By its number in the tile."""
        return self.function.offset(self.sums, self._sum, number * self.kernel.panel)

    def before_storing(self, row: Renderer, first_column: Value) -> None:  # noqa: B027
        """A place for prefetches between the rows of the epilogue."""
