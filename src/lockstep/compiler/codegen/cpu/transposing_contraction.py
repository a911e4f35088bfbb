"""A contraction whose result is contiguous along its rows, as one with its channels first is."""

from __future__ import annotations

import dataclasses

from lockstep.compiler.codegen.cpu.contraction import Contraction
from lockstep.compiler.codegen.cpu.epilogues import Row, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.transposing import transposed
from lockstep.compiler.codegen.cpu.vectors import tail_mask
from lockstep.compiler.codegen.llvm.builder import Value, type_of
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.addressing import flat_buffer
from lockstep.compiler.schedule.kernels import ContractionKernel


class TransposingContraction(Contraction):
    """A task's epilogues store into scratch memory. That is transposed while it is in the cache."""

    def __init__(self, frame: Frame, kernel: ContractionKernel) -> None:
        super().__init__(frame, kernel)
        dtype, self._side = kernel.value.dtype, frame.lanes
        self._vector = type_of(dtype).times(self._side)
        # The last square may reach past the block.
        count = (self.longest_block + self._side) * kernel.panel
        self._results = self.more_scratch(count * dtype.itemsize)
        buffer, self._start = flat_buffer("results", dtype), Index("start", count)
        frame.scope.buffers = {**frame.scope.buffers, buffer: self._results}
        place = ex.Load(buffer, (self._start + kernel.column,), ex.TRUE)
        self._staging = dataclasses.replace(kernel, place=place)

    def store_sums(
        self, scope: Renderer, first_row: Value, height: Value, first_column: Value
    ) -> None:
        panel = self.kernel.panel

        def row_at(columns: Renderer, number: Value) -> Row:
            start = (first_row + number) * panel - first_column
            row = self.row(columns, first_row + number).at([(self._start, start)])
            return Row(row, self.sums_of_row(number))

        store_tile(scope, self._staging, panel, first_column, height, row_at)

    def multiply_block(self, scope: Renderer, count: Value, first_column: Value) -> None:
        """A square ends where a line of the rows does, as the next line may lie anywhere."""
        super().multiply_block(scope, count, first_column)
        function, kernel, last = self.function, self.kernel, self.kernel.rows[-1]
        width = function.minimum(scope.size(kernel.column.extent) - first_column, kernel.panel)
        with function.loop(0, width, self._side) as left:
            top = function.variable(0)
            with function.forever() as done:
                function.leave_if(top.get() >= count, done)
                row = self.row(scope, top.get())
                first = row.size(last)
                height = function.minimum(count - top.get(), row.size(last.extent) - first)
                height = function.minimum(height, self._side)
                mask = tail_mask(row, first, first + height, self._side)
                lanes = row.across(Lanes(last, first, self._side, mask))
                columns = first_column + left, function.minimum(width - left, self._side)
                self._store_square(lanes, top.get() * kernel.panel + left, *columns)
                top.set(top.get() + height)

    def _store_square(self, lanes: Renderer, start: Value, first: Value, count: Value) -> None:
        function, kernel, side = self.function, self.kernel, self._side
        assert lanes.lanes is not None
        rows = [
            function.load(self._vector, self._results, start + x * kernel.panel)
            for x in range(side)
        ]
        square = function.stack(self._vector, side)
        for number, column in enumerate(transposed(function, rows)):
            function.store(column, square, number * side)
        with function.loop(0, count) as place:
            line = lanes.at([(kernel.column, first + place)])
            line.store(kernel.target, function.load(self._vector, square, place * side))
            ahead = lanes.lanes.first + lanes.size(self.longest_block)
            prefetch_runs(line, [kernel.target], kernel.rows[-1], ahead, side)
