"""Matrix products with a short sum or few columns, as of a small network over many rows.

The microkernel's table of pointers and its trip through memory would take longer than such a sum.
These tiles read their rows in place and store from registers. They add in the same order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.blocks import panel_address
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_streams
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, is_plain
from lockstep.compiler.codegen.llvm.blocked_sums import BLOCK_TERMS, carry, needs_compensation
from lockstep.compiler.codegen.llvm.builder import FLOAT, Operand, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.formats import FLOAT32
from lockstep.compiler.schedule.kernels import ContractionKernel, MatVecKernel, is_at_most, volume
from lockstep.dtypes import DType

# So many sums hide the latency of a multiply-add.
_ROWS, _ROWS_IN_A_TASK = 8, 32
_MOST_DEPTH, _MOST_WEIGHTS = 24, 1 << 16
_ROWS_OF_TWO_VECTORS, _COLUMNS_IN_A_TASK = 6, 256
# In such a line, the masked loads of its last vector would take most of the time.
_SHORT_LINE = 128

_Span = tuple[Value, Value]
# Loads a tile's weights at a depth.
_Lines = Callable[[Value], Value]


def is_shallow(kernel: ContractionKernel, lanes: int) -> Size:
    """1 or 0."""
    if not _is_plain_matrix(kernel, lanes):
        return 0
    depth, columns = kernel.depth.extent, kernel.column.extent
    room = _MOST_DEPTH - depth
    if kernel.panel > lanes:
        # A free number of columns may fill no more than one vector of its panel.
        room = sizes.maximum(room, lanes - columns)
    room = sizes.minimum(room, _MOST_WEIGHTS - depth * columns)
    return sizes.clamp(sizes.minimum(room, volume(kernel.rows) - _ROWS) + 1, 0, 1)


def is_shallow_in_place(kernel: MatVecKernel, lanes: int) -> Size:
    """1 or 0, for a fed matrix whose columns are neighbours."""
    if not _is_plain_matrix(kernel, lanes):
        return 0
    return is_at_most(kernel.depth, _MOST_DEPTH) * (1 - is_at_most(kernel.column, _SHORT_LINE))


def _is_plain_matrix(kernel: ContractionKernel, lanes: int) -> bool:
    are_floats = all(x.format is FLOAT32 for x in kernel.operands)
    is_matrix = len(kernel.rows) == 1 and not kernel.taps and kernel.left.load.guard is ex.TRUE
    return are_floats and is_matrix and is_plain([kernel.place], kernel.column, lanes)


def build_shallow(frame: Frame, kernel: ContractionKernel) -> Built:
    function, (row,) = frame.function, kernel.rows

    def weights(columns: Renderer, left: Value) -> _Lines:
        start = panel_address(task, kernel, kernel.right.load, left)
        return lambda step: function.load(FLOAT.times(frame.lanes), start, step * kernel.panel)

    spans = sizes.ceil_divide(row.extent, _ROWS_IN_A_TASK)
    with frame.tasks_over(kernel.batch, spans) as (task, [number]):
        rows = frame.span(number, _ROWS_IN_A_TASK, row)
        _emit_tiles(task, kernel, (rows, None), (_ROWS, frame.lanes), weights)
    return _built(frame, kernel)


def build_in_place(frame: Frame, kernel: MatVecKernel) -> Built:
    """A task is a span of a matrix that is not packed, with all of the few rows."""
    (row,), column = kernel.rows, kernel.column

    def read(columns: Renderer, step: Value) -> Value:
        line = columns.at([(kernel.depth, step)])
        prefetch_streams(line, [kernel.streamed.load])
        return line.vector(kernel.streamed.element)

    def weights(columns: Renderer, left: Value) -> _Lines:
        return functools.partial(read, columns)

    height = _ROWS_OF_TWO_VECTORS
    if isinstance(row.extent, int):
        height = math.ceil(row.extent / math.ceil(row.extent / height))
    spans = sizes.ceil_divide(column.extent, _COLUMNS_IN_A_TASK)
    with frame.tasks_over(kernel.batch, spans) as (task, [number]):
        block = (
            (task.size(0), task.size(row.extent)),
            frame.span(number, _COLUMNS_IN_A_TASK, column),
        )
        _emit_tiles(task, kernel, block, (height, 2 * frame.lanes), weights)
    return _built(frame, kernel)


def _built(frame: Frame, kernel: ContractionKernel) -> Built:
    vectors = sizes.ceil_divide(kernel.column.extent, frame.lanes)
    steps = volume((*kernel.batch, *kernel.rows)) * vectors * (kernel.depth.extent + 4)
    return frame.built(work=steps // 2)


def _emit_tiles(
    task: Renderer,
    kernel: ContractionKernel,
    block: tuple[_Span, _Span | None],
    tile: tuple[int, int],
    weights: Callable[[Renderer, Value], _Lines],
) -> None:
    """Both pairs are of rows and columns. `weights` takes a tile's first column."""
    function, (row,), ((start, stop), span), (height, lanes) = (
        task.function,
        kernel.rows,
        block,
        tile,
    )
    with function.loop(start, stop, height) as first:
        # The last tile repeats its last row.
        rows = [function.minimum(first + x, stop - 1) for x in range(height)]
        addresses = [task.at([(row, x), (kernel.depth, 0)]).address(kernel.left.load) for x in rows]

        def emit_tile(columns: Renderer, left: Value) -> None:
            sums = _multiply(columns, kernel, addresses, weights(columns, left))
            columns.hoist(kernel.value)
            for position, total in zip(rows, sums, strict=True):
                result = columns.at([(row, position)]).given(total, DType.FLOAT32)
                prefetch_streams(result, [kernel.target])
                result.store(kernel.target, result.value(kernel.value))

        for_each_vector(task, kernel.column, lanes, emit_tile, span)


def _multiply(
    columns: Renderer,
    kernel: ContractionKernel,
    rows: list[Value],
    weights: _Lines,
) -> list[Value]:
    function, vector = columns.function, FLOAT.times(columns.width())
    depth, zero = kernel.depth.extent, function.constant(vector, 0)
    totals, sums = ([function.variable(zero) for _ in rows] for _ in range(2))

    def add(start: Operand, stop: Value) -> None:
        with function.loop(start, stop) as step:
            line = weights(step)
            for row, block in zip(rows, sums, strict=True):
                factor = function.splat(function.load(FLOAT, row, step), vector.lanes)
                block.set(function.multiply_add(factor, line, block.get()))

    last = sizes.maximum(depth - 1, 0) // BLOCK_TERMS * BLOCK_TERMS
    if last != 0:
        with function.loop(0, columns.size(last), BLOCK_TERMS) as start:
            add(start, start + BLOCK_TERMS)
            for total, block in zip(totals, sums, strict=True):
                carried, rest = carry(
                    function, total.get(), block.get(), is_compensated=needs_compensation(depth)
                )
                total.set(carried)
                block.set(rest)
    add(columns.size(last), columns.size(depth))
    return [y.get() if last == 0 else x.get() + y.get() for x, y in zip(totals, sums, strict=True)]
