"""Picks the few tiles that a contraction is compiled with, and the sizes at which each is taken."""

from __future__ import annotations

import dataclasses

import numpy as np

from lockstep.compiler.codegen.cuda.geometry import choose_by, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.tensor_cores.estimates import costs_of, microseconds
from lockstep.compiler.codegen.cuda.tensor_cores.products import reads_as_stored, terms_of_a_block
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Problem, Tile, tiles_for
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import cost_of
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.kernels import ContractionKernel, RowMajorKernel, estimate, volume
from lockstep.dtypes import Array

# Each tile costs a compile, so it has to save this share of the time, on average over all sizes.
# A network has many different convolutions, but repeats a few matmuls.
_MOST_TILES, _WORTH_A_TILE = 6, {"conv": 0.018, "matmul": 0.005}
# Each change of tile costs a test in the plan.
_WORTH_A_CHANGE = 0.03
# The multiply-adds of a layer that the choice is made for, and the sizes that are tried.
_LEAST_WORK, _MOST_WORK = 1 << 22, 1 << 36
_COUNTS = np.unique([(4 + step) << octave >> 2 for octave in range(24) for step in range(4)])
_FEWEST_ROWS = 16
# A batch of short matrices has as many rows as a tall one, whose tiles it would not fill.
_FEW_MATRICES, _MANY_MATRICES, _SHORT_MATRIX = 8, 96, 32


def choose_tiles(
    request: Request, kernel: ContractionKernel, are_matrices: bool
) -> list[tuple[Size, Tile]]:
    """Each tile with its factor from `choose_by`."""
    problem = problem_of(kernel, are_matrices)
    batch, rows = volume(kernel.batch), _rows_to_plan_for(kernel)
    tiles = tiles_for(problem, request.target)
    are_both_free = not (isinstance(batch, int) or isinstance(rows, int))
    if are_both_free:
        # Many short matrices would need far more scratch memory than their rows tell.
        tiles = [tile for tile in tiles if tile.parts == 1]
    batches, lengths = _typical_sizes(batch, rows, problem)
    target = request.target
    costs = getattr(target.spec, costs_of(problem))
    times = np.array([microseconds(x, problem, target, costs, batches, lengths) for x in tiles])
    if len(lengths) == 1:
        ranking = np.argsort(times[:, 0], kind="stable")
        return [(1, tiles[ranking[min(request.rank, len(tiles) - 1)]])]
    losses = times / times.min(axis=0)
    # The last size stands for all that are larger, where no tile may need scratch memory.
    losses[[tile.parts > 1 for tile in tiles], -1] = np.inf
    ranges = _ranges(losses, _best_few(losses, _WORTH_A_TILE[kernel.kind]))
    limits = [(int(batches[last] * lengths[last]), tiles[tile]) for last, tile in ranges]
    choices = choose_by(batch * rows, limits[:-1], limits[-1][1])
    if not are_both_free:
        return choices
    is_short = exceeds(batch, _FEW_MATRICES) * (1 - exceeds(rows, _SHORT_MATRIX))
    return _overruled(choices, _tile_for_short_matrices(request, problem), is_short)


def _tile_for_short_matrices(request: Request, problem: Problem) -> Tile:
    short = dataclasses.replace(problem, bounds=(_SHORT_MATRIX, *problem.bounds[1:]))
    target, typical = request.target, (np.array([_MANY_MATRICES]), np.array([_SHORT_MATRIX]))
    costs = getattr(target.spec, costs_of(short))
    tiles = [tile for tile in tiles_for(short, target) if tile.parts == 1]
    return min(tiles, key=lambda tile: microseconds(tile, short, target, costs, *typical)[0])


def _overruled(
    choices: list[tuple[Size, Tile]], tile: Tile, holds: Size
) -> list[tuple[Size, Tile]]:
    """The choices, except that it is this tile where `holds` is 1."""
    factors = {other: chosen * (1 - holds) for chosen, other in choices}
    factors[tile] = factors.get(tile, 0) + holds
    return [(chosen, other) for other, chosen in factors.items()]


def _rows_to_plan_for(kernel: ContractionKernel) -> Size:
    """Only the smallest tiles read a row-major matrix in place at full speed."""
    is_in_place = isinstance(kernel, RowMajorKernel) and kernel.right == kernel.in_place
    return _FEWEST_ROWS if is_in_place else volume(kernel.rows)


def problem_of(kernel: ContractionKernel, are_matrices: bool) -> Problem:
    extents = kernel.column.extent, volume(kernel.taps), kernel.depth.extent
    columns, taps, depth = (max(estimate(extent), 1) for extent in extents)
    across = [x for x in (kernel.target, *kernel.reads()) if kernel.column in x.indices]
    results = [x for x in across if not x.indices.isdisjoint(kernel.rows)]
    right = kernel.right.format
    rows = _rows_to_plan_for(kernel)
    return Problem(
        bounds=tuple(map(sizes.high, (rows, kernel.column.extent, kernel.depth.extent))),
        columns=columns,
        taps=taps,
        depth=depth,
        left_bytes=kernel.left.format.itemsize,
        right_bytes=right.bytes_of_a_weight if isinstance(right, BlockFormat) else right.itemsize,
        itemsize=kernel.product.left.itemsize,
        effort=kernel.product.effort,
        has_partial_sums=kernel.product.has_partial_sums,
        result_bytes=sum(x.tensor.dtype.itemsize for x in results),
        epilogue=cost_of(kernel.value),
        is_fixed=all(isinstance(extent, int) for extent in extents),
        are_matrices=are_matrices,
        has_residual=len(results) > 1,
        has_rough_sums=kernel.product.has_rough_sums,
        may_specialize=(
            kernel.may_specialize and reads_as_stored(kernel) and not terms_of_a_block(kernel)
        ),
        decodes=isinstance(right, BlockFormat),
    )


def _typical_sizes(batch: Size, rows: Size, problem: Problem) -> tuple[Array, Array]:
    """Numbers of matrices and of their rows, from small to large."""
    if isinstance(batch, int) and isinstance(rows, int):
        return np.array([batch]), np.array([rows])
    if isinstance(rows, int):
        batches, lengths = _COUNTS, np.full_like(_COUNTS, rows)
    else:
        step = sizes.content(rows)
        lengths = step * _COUNTS[_COUNTS * step >= _FEWEST_ROWS].astype(float)
        batches = np.full_like(lengths, batch if isinstance(batch, int) else 1)
    work = batches * lengths * float(problem.columns * problem.taps * problem.depth)
    first = min(int(np.searchsorted(work, _LEAST_WORK)), len(work) - 2)
    stop = max(int(np.searchsorted(work, _MOST_WORK)), first + 2)
    return batches[first:stop], lengths[first:stop]


def _best_few(losses: Array, least_gain: float) -> list[int]:
    """`losses` has each tile's time at each size, over that of the best tile for the size."""

    def mean_loss(tiles: list[int]) -> float:
        return float(losses[tiles].min(axis=0).mean())

    def completed(tiles: list[int]) -> list[int]:
        return min(([*tiles, tile] for tile in range(len(losses))), key=mean_loss)

    chosen = completed([])
    while len(chosen) < _MOST_TILES:
        more = completed(chosen)
        for _ in more:
            # The earlier ones were compromises for sizes that the new one now serves.
            more = completed(more[1:])
        if mean_loss(chosen) - mean_loss(more) < least_gain:
            break
        chosen = more
    return chosen


def _ranges(losses: Array, tiles: list[int]) -> list[tuple[int, int]]:
    """The last size of each range with its tile, from small to large."""
    ranges: list[tuple[int, int]] = []
    for size in reversed(range(losses.shape[1])):
        best = min(tiles, key=lambda tile: losses[tile, size])
        if not ranges or losses[ranges[-1][1], size] > losses[best, size] + _WORTH_A_CHANGE:
            ranges.append((size, best))
    return ranges[::-1]
