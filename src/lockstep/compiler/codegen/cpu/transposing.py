"""Maps that read along one axis and write along another, in square tiles of whole vectors."""

from __future__ import annotations

import functools
import itertools

from lockstep.compiler.codegen.cpu.accesses import lane_pattern, staging
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.interiors import emit_with_interior
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import for_each_vector
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Function, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.kernels import LoopKernel

# The side of a task's block, whose cache lines stay close while its tiles share them.
_BLOCK = 64
_MOST_TILES = 4
_SHUFFLED_BITS = 128
QUAD = 4


def transposed(function: Function, rows: list[Value]) -> list[Value]:
    """The columns of a square: small squares are transposed in place, and then change places.

    Shuffles are cheapest within 128 bits of a register.
    """
    side = len(rows)
    small = min(side, _SHUFFLED_BITS // rows[0].type.bits)
    bands = [
        _perfect_shuffles(function, rows[top : top + small], 1) for top in range(0, side, small)
    ]
    columns = [_perfect_shuffles(function, list(x), small) for x in zip(*bands, strict=True)]
    return [row for band in zip(*columns, strict=True) for row in band]


def transposed_quads(function: Function, rows: list[Value]) -> list[Value]:
    """Of four rows, with each square of four lanes transposed in its place."""
    return _perfect_shuffles(function, rows, 1)


def _perfect_shuffles(function: Function, rows: list[Value], unit: int) -> list[Value]:
    """Transposes each square along the rows, whose elements are `unit` lanes wide."""
    count, half, lanes = len(rows), len(rows) // 2, rows[0].type.lanes

    def picks(start: int) -> list[int]:
        places = itertools.product(
            range(0, lanes, count * unit), range(start, start + half), (0, lanes), range(unit)
        )
        return [square + element * unit + row + lane for square, element, row, lane in places]

    for _ in range(count.bit_length() - 1):
        rows = [
            function.shuffle(rows[i], rows[half + i], picks(start))
            for i in range(half)
            for start in (0, half)
        ]
    return rows


def transpose_in_place(function: Function, tile: Value, row: llvm.Type) -> None:
    starts = range(0, row.lanes**2, row.lanes)
    rows = [function.load(row, tile, start) for start in starts]
    for start, column in zip(starts, transposed(function, rows), strict=True):
        function.store(column, tile, start)


def crossing_axis(kernel: LoopKernel, side: int, shortest: int | None = None) -> Index | None:
    """An outer axis along which some loads are contiguous that are far apart along the last.

    Both are at least `shortest` long, by default over half a tile's side.
    """
    *outer, last = kernel.rows
    shortest = shortest or side // 2 + 1
    long = [x for x in outer if min(sizes.high(x.extent), sizes.high(last.extent)) >= shortest]
    return next((axis for axis in long if _crossing_loads(kernel, axis, side)), None)


def _crossing_loads(kernel: LoopKernel, axis: Index, side: int) -> list[ex.Load]:
    last = kernel.rows[-1]
    return [
        load
        for load in kernel.reads()
        if sizes.stride_along(load.at[0], axis) == 1
        and sizes.stride_along(load.at[0], last) not in (0, 1)
        and not (load.computed or load.may_fault)
        and lane_pattern(load.at[0], last, side) is None
    ]


def emit_tiles(frame: Frame, kernel: LoopKernel, axis: Index) -> None:
    *outer, last = (x for x in kernel.rows if x is not axis)
    # A block takes short lines whole, so the next one lies further down and not further across.
    is_narrow = sizes.high(last.extent) <= 2 * _BLOCK
    width, ahead = (2 * _BLOCK, (_BLOCK, 0)) if is_narrow else (_BLOCK, (0, _BLOCK))
    blocks = sizes.ceil_divide(axis.extent, _BLOCK), sizes.ceil_divide(last.extent, width)

    def emit_block(scope: Renderer, variant: LoopKernel) -> None:
        tile = _Tile(frame, variant, axis, ahead)
        scope.hoist(variant.value)

        def emit_band(reading: Renderer, top: Value) -> None:
            emit = functools.partial(tile.emit, reading, top)
            for_each_vector(scope, last, frame.lanes, emit, frame.span(across, width, last))

        for_each_vector(scope, axis, frame.lanes, emit_band, frame.span(down, _BLOCK, axis))

    with frame.tasks_over(outer, *blocks) as (task, [down, across]):
        emit_with_interior(task, kernel, (axis, last), emit_block)


class _Tile:
    """A square on the stack for each crossing load. It prefetches `ahead`, down and across."""

    def __init__(
        self, frame: Frame, kernel: LoopKernel, axis: Index, ahead: tuple[int, int]
    ) -> None:
        self._function, self._side = frame.function, frame.lanes
        self._kernel, self._axis, (self._below, self._beside) = kernel, axis, ahead
        loads = _crossing_loads(kernel, axis, frame.lanes)[:_MOST_TILES]
        types = {load: llvm.type_of(load.dtype) for load in loads}
        # A tile has a byte for each boolean.
        self._rows = {
            x: (llvm.I8 if y == llvm.I1 else y).times(self._side) for x, y in types.items()
        }
        self._tiles = {x: frame.function.stack(row, self._side) for x, row in self._rows.items()}

    def emit(self, reading: Renderer, top: Value, writing: Renderer, left: Value) -> None:
        self._read(staging(reading), top, left)
        for load, tile in self._tiles.items():
            transpose_in_place(self._function, tile, self._rows[load])
        self._write(writing, top, left)

    def _read(self, reading: Renderer, top: Value, left: Value) -> None:
        function, side, last = self._function, self._side, self._kernel.rows[-1]
        with function.loop(0, function.minimum(reading.size(last.extent) - left, side)) as number:
            line = reading.at([(last, left + number)])
            for load, tile in self._tiles.items():
                values = function.convert("zext", line.vector(load), self._rows[load])
                function.store(values, tile, number * side)
            ahead = line.at([(last, left + number + self._beside)])
            prefetch_runs(ahead, self._tiles, self._axis, top + self._below, side)

    def _write(self, writing: Renderer, top: Value, left: Value) -> None:
        function, side, kernel, axis = self._function, self._side, self._kernel, self._axis
        with function.loop(0, function.minimum(writing.size(axis.extent) - top, side)) as number:
            line = writing.at([(axis, top + number)])
            for load, tile in self._tiles.items():
                values = function.load(self._rows[load], tile, number * side)
                line.define(load, function.convert("trunc", values, llvm.type_of(load.dtype)))
            line.store(kernel.target, line.value(kernel.value))
            ahead = line.at([(axis, top + number + self._below)])
            prefetch_runs(ahead, [kernel.target], kernel.rows[-1], left + self._beside, side)
