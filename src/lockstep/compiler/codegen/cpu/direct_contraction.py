"""Integer products with so few weights that a table of row pointers would cost as much as they do.

A tile is a few neighbours along the last row. Away from the image's border they lie at constant
distances, so its loops need one address and no test.
"""

from __future__ import annotations

import itertools
import math

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.blocks import fill_padding, panel_address, panels_of
from lockstep.compiler.codegen.cpu.contraction import microkernel_for
from lockstep.compiler.codegen.cpu.direct_microkernel import DirectMicrokernel, direct_source
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, lanes_for, store_in_turns
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, POINTER, Value
from lockstep.compiler.codegen.llvm.folds import loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import postorder, substitute
from lockstep.compiler.schedule.kernels import ContractionKernel, substitute_in, volume
from lockstep.dtypes import DType

# All panels pass by for each tile, from a core's own cache.
_MOST_WEIGHT_BYTES = 64 << 10
_MOST_COLUMNS, _MOST_TAPS = 512, 128
_TILES_IN_A_TASK = 8
# The last tile of a shorter line would be too much of it.
_SHORTEST_LINE = 24


def is_direct(kernel: ContractionKernel) -> bool:
    if kernel.product.accumulator is not DType.INT32 or kernel.product.left.itemsize > 2:
        return False
    if not kernel.rows or sizes.high(kernel.rows[-1].extent) < _SHORTEST_LINE:
        return False
    weights = volume((*kernel.taps, kernel.depth)) * panels_of(kernel) * kernel.panel
    has_few = sizes.high(weights) * kernel.right.format.itemsize <= _MOST_WEIGHT_BYTES
    has_few &= sizes.high(volume(kernel.taps)) <= _MOST_TAPS
    return has_few and sizes.high(kernel.column.extent) <= _MOST_COLUMNS and _is_affine(kernel)


def _is_affine(kernel: ContractionKernel) -> bool:
    """Whether rows are evenly spaced, and a guard that holds at the corners holds between them."""
    nodes, loops = postorder([kernel.left.load]), {kernel.rows[-1], *kernel.taps}
    steps = [sizes.stride_along(size, x) for node in nodes for size in node.sizes for x in loops]
    is_box = all(x.name in ("and", "lt", "le") for x in nodes if isinstance(x, ex.Apply))
    is_even = all(x is not None and not sizes.indices_of(x) for x in steps)
    return is_box and is_even and isinstance(_byte_stride(kernel, kernel.rows[-1]), int)


def _byte_stride(kernel: ContractionKernel, loop: Index) -> Size:
    left = kernel.left.load
    stride = sizes.stride_along(left.at[0], loop)
    assert stride is not None
    return stride * left.tensor.dtype.itemsize


def _phases(kernel: ContractionKernel) -> tuple[Index, Index]:
    """The columns as runs that are stored whole: one for each phase of a transposed convolution."""
    columns, (offset,) = sizes.high(kernel.column.extent), kernel.target.at
    periods = [
        x.right
        for x in sizes.atoms_of(offset)
        if isinstance(x, sizes.Operation) and x.name == "%" and x.left is kernel.column
    ]
    period = next((x for x in periods if isinstance(x, int) and columns % x == 0), columns)
    return Index("phase", columns // period), Index("column", period)


class DirectContraction:
    """A direct convolution. A task is all columns of a span of a line. Scratch holds padding."""

    def __init__(self, frame: Frame, kernel: ContractionKernel) -> None:
        self._frame, self._function = frame, frame.function
        self._kernel, self._micro = kernel, microkernel_for(kernel, frame.target)
        self._position, self._height = kernel.rows[-1], self._micro.rows
        self._steps = sizes.high(kernel.depth.extent) // self._micro.product.group
        taps, pitch = (
            tuple(sizes.high(x.extent) for x in kernel.taps),
            _byte_stride(kernel, self._position),
        )
        self._inner = DirectMicrokernel(self._micro, taps, self._steps, sizes.high(pitch))
        self._border = DirectMicrokernel(self._micro, taps, self._steps, pitch=None)
        self._width = sizes.high(panels_of(kernel)) * kernel.panel
        self._sums = frame.function.stack(I32, self._height * self._width)

    def build(self) -> Built:
        frame, function, kernel = self._frame, self._function, self._kernel
        outer, span = (*kernel.batch, *kernel.rows[:-1]), _TILES_IN_A_TASK * self._height
        spans = sizes.ceil_divide(self._position.extent, span)
        fill_padding(frame, kernel, frame.scratch)
        with frame.tasks_over(outer, spans) as (line, [number]):
            scope = line.at([(kernel.depth, 0)])
            start, stop = frame.span(number, span, self._position)
            with function.loop(start, stop, self._height) as first:
                self._emit_tile(scope, first, function.minimum(stop - first, self._height))
        cycles = volume(kernel.taps) * self._steps * self._micro.vectors // 2 + 4
        work = volume((*kernel.batch, *kernel.rows)) * panels_of(kernel) * cycles
        helpers = direct_source(self._inner), direct_source(self._border)
        return frame.built(work, 4 * self._steps, *helpers)

    def _emit_tile(self, scope: Renderer, first: Value, height: Value) -> None:
        function, kernel = self._function, self._kernel
        tile = scope.at([(self._position, first)])
        is_inside = height.equals(self._height) & tile.value(self._inside())
        with function.when(is_inside):
            corner = tile.at((tap, 0) for tap in kernel.taps).address(kernel.left.load)
            self._multiply(scope, self._inner, corner)
        with function.when(~is_inside):
            self._multiply(scope, self._border, self._listed_rows(tile, height))
        self._store(scope, first, height)

    def _store(self, scope: Renderer, first_row: Value, height: Value) -> None:
        function, (phase, column) = self._function, _phases(self._kernel)
        kernel = substitute_in(self._kernel, {self._kernel.column: phase * column.extent + column})
        roots, native = [kernel.place, kernel.value], self._micro.lanes
        lanes = lanes_for(column, native, roots, registers=2)

        def emit_columns(columns: Renderer, first: Value) -> None:
            start = columns.size(phase * column.extent) + first

            def with_sums(number: Value) -> Renderer:
                sums = function.load(I32.times(lanes), self._sums, start + number * self._width)
                return columns.at([(self._position, first_row + number)]).given(sums, DType.INT32)

            columns.hoist(kernel.value)
            registers = -(-lanes // native)
            store_in_turns(columns, kernel.target, kernel.value, height, with_sums, registers)

        with loop_nest(scope, [phase]) as run:
            for_each_vector(run, column, lanes, emit_columns)

    def _inside(self) -> ex.Expr:
        """Whether no window of the tile at the position meets the padding."""
        loops = (self._position, *self._kernel.taps)
        ends = [(0, tap.extent - 1) for tap in self._kernel.taps]
        corners = itertools.product((self._position, self._position + self._height - 1), *ends)
        guard = self._kernel.left.load.guard
        return ex.all_of(substitute(guard, sizes.bind_indices(loops, x)) for x in corners)

    def _multiply(self, scope: Renderer, microkernel: DirectMicrokernel, rows: Value) -> None:
        function, kernel = self._function, self._kernel
        name = direct_source(microkernel).name
        strides = [scope.size(_byte_stride(kernel, tap)) for tap in kernel.taps]
        with function.loop(0, self._width, kernel.panel) as column:
            panel = panel_address(scope, kernel, kernel.right.load, column)
            sums = function.offset(self._sums, I32, column)
            function.call(llvm.VOID, name, rows, panel, sums, self._width, *strides)

    def _listed_rows(self, tile: Renderer, height: Value) -> Value:
        """The table of pointers for a tile at the border. Spare rows repeat the last one."""
        function, left, first = self._function, self._kernel.left.load, tile.size(self._position)
        table = function.stack(POINTER, math.prod(self._inner.taps) * self._height)
        entry = function.variable(0)
        with loop_nest(tile, self._kernel.taps) as tap, function.loop(0, self._height) as row:
            pixel = tap.at([(self._position, first + function.minimum(row, height - 1))])
            address, padding = pixel.address(left), self._frame.scratch
            function.store(
                function.select(pixel.value(left.guard), address, padding), table, entry.get()
            )
            entry.set(entry.get() + 1)
        return table
