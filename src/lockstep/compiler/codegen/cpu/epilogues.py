"""Turns the sums of a register tile into stored results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.cpu.accesses import target_of
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import (
    for_each_vector,
    is_plain,
    lanes_for,
    store_in_turns,
    tail_mask,
)
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.kernels import AttentionKernel, ContractionKernel


@dataclass(frozen=True)
class Row:
    """A row of a tile, whose `sums` start at the panel's first column. `factor` scales them."""

    scope: Renderer
    sums: Value
    factor: Value | None = None


def prefetch_epilogue(row: Renderer, kernel: ContractionKernel, first_column: Value) -> None:
    """Prefetches a row's residual and output, so that they arrive while the tile multiplies."""
    accesses = (*loads_in(kernel.value), kernel.target)
    moving = [access for access in accesses if not access.indices.isdisjoint(kernel.rows)]
    prefetch_runs(row, moving, kernel.column, first_column, kernel.panel)


def store_tile(
    scope: Renderer,
    kernel: ContractionKernel | AttentionKernel,
    width: int,
    first_column: Value,
    height: Value,
    row_at: Callable[[Renderer, Value], Row],
) -> None:
    """Emits a tile's epilogue. `row_at` gets a scope for the columns, and a row's number."""
    function, column, roots = scope.function, kernel.column, [kernel.place, kernel.value]
    target, dtype = target_of(scope), kernel.product.accumulator
    native = lanes_of(target, dtype)
    stop = function.minimum(first_column + width, scope.size(column.extent))

    def emit_columns(columns: Renderer, first: Value, registers: int | None = None) -> None:
        vector = llvm.type_of(dtype).times(columns.width())

        def with_sums(number: Value) -> Renderer:
            row = row_at(columns, number)
            total = function.load(vector, row.sums, first - first_column)
            if row.factor is not None:
                total *= function.splat(row.factor, vector.lanes)
            return row.scope.given(total, dtype)

        columns.hoist(kernel.value)
        store_in_turns(columns, kernel.target, kernel.value, height, with_sums, registers)

    def emit_whole(mask: Value | None = None) -> None:
        columns = scope.across(Lanes(column, first_column, width, mask))
        emit_columns(columns, first_column, width // native)

    def emit_in_steps() -> None:
        lanes = lanes_for(column, native, roots)
        for_each_vector(scope, column, lanes, emit_columns, (first_column, stop))

    # LLVM takes a hoisted vector of three registers of integers apart into its lanes.
    is_odd = dtype.is_integer and width.bit_count() > 1
    if is_odd or sizes.high(column.extent) < width or not is_plain(roots, column, width):
        emit_in_steps()
    elif sizes.modulo(column.extent, width) == 0:
        emit_whole()
    elif target.has_mask_registers:
        emit_whole(tail_mask(scope, first_column, stop, width))
    else:
        covered = stop - first_column
        with function.when(covered.equals(width)):
            emit_whole()
        with function.when(covered.differs_from(width)):
            emit_in_steps()
