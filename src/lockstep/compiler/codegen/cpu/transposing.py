"""Maps that read along one axis and write along another, in square tiles of whole vectors."""

from __future__ import annotations

import itertools

from lockstep.compiler.codegen.cpu.accesses import lane_pattern, staging
from lockstep.compiler.codegen.cpu.frame import Frame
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


def crossing_loads(kernel: LoopKernel, side: int) -> tuple[Index, list[ex.Load]] | None:
    """An outer axis, and the loads that are contiguous along it but far apart along the last."""
    *outer, last = kernel.rows
    apart = [
        load
        for load in kernel.reads()
        if sizes.stride_along(load.at[0], last) not in (0, 1)
        and not (load.computed or load.may_fault)
        and lane_pattern(load.at[0], last, side) is None
    ]
    for axis in outer:
        loads = [load for load in apart if sizes.stride_along(load.at[0], axis) == 1]
        if loads and 2 * min(sizes.high(axis.extent), sizes.high(last.extent)) > side:
            return axis, loads[:_MOST_TILES]
    return None


def emit_tiles(frame: Frame, kernel: LoopKernel, axis: Index, loads: list[ex.Load]) -> None:
    function, side = frame.function, frame.lanes
    *outer, last = (x for x in kernel.rows if x is not axis)
    types = {load: llvm.type_of(load.dtype) for load in loads}
    # A tile has a byte for each boolean.
    rows = {load: (llvm.I8 if x == llvm.I1 else x).times(side) for load, x in types.items()}
    tiles = {load: function.stack(row, side) for load, row in rows.items()}
    # A block takes short lines whole, so the next one lies further down and not further across.
    is_narrow = sizes.high(last.extent) <= 2 * _BLOCK
    width, below, beside = (2 * _BLOCK, _BLOCK, 0) if is_narrow else (_BLOCK, 0, _BLOCK)
    blocks = sizes.ceil_divide(axis.extent, _BLOCK), sizes.ceil_divide(last.extent, width)

    def emit_tile(reading: Renderer, top: Value, writing: Renderer, left: Value) -> None:
        with function.loop(0, function.minimum(reading.size(last.extent) - left, side)) as number:
            line = staging(reading).at([(last, left + number)])
            for load, tile in tiles.items():
                values = function.convert("zext", line.vector(load), rows[load])
                function.store(values, tile, number * side)
            prefetch_runs(line.at([(last, left + number + beside)]), loads, axis, top + below, side)
        for load, tile in tiles.items():
            transpose_in_place(function, tile, rows[load])
        with function.loop(0, function.minimum(writing.size(axis.extent) - top, side)) as number:
            line = writing.at([(axis, top + number)])
            for load, tile in tiles.items():
                values = function.load(rows[load], tile, number * side)
                line.define(load, function.convert("trunc", values, types[load]))
            line.store(kernel.target, line.value(kernel.value))
            ahead = line.at([(axis, top + number + below)])
            prefetch_runs(ahead, [kernel.target], last, left + beside, side)

    with frame.tasks_over(outer, *blocks) as (scope, [down, across]):
        scope.hoist(kernel.value)

        def emit_band(reading: Renderer, top: Value) -> None:
            def emit(writing: Renderer, left: Value) -> None:
                emit_tile(reading, top, writing, left)

            for_each_vector(scope, last, side, emit, frame.span(across, width, last))

        for_each_vector(scope, axis, side, emit_band, frame.span(down, _BLOCK, axis))
