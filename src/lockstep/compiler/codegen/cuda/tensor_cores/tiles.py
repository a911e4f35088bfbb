"""The tiles that a tensor-core contraction may take, fitted to its sizes and to the card."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.program.abi import RESERVED_SHARED_BYTES
from lockstep.program.cards import CardSpec
from lockstep.program.target import CudaTarget

SMALLEST_SIDE, _SHORTEST_STEP_BYTES = 16, 32
_REGISTERS, _MOST_REGISTERS_OF_A_THREAD, _REGISTERS_BESIDE_SUMS = 1 << 16, 256, 64
_FEWEST_STAGES, _MOST_BLOCKS_AT_ONCE = 3, 8
# With more sums in a thread's share of the epilogue, its loads would not fit into the registers.
_MOST_SUMS_AT_ONCE = 32
_LARGE_ROWS, _LARGE_COLUMNS, _WARPS_OF_A_SMALL_TILE = 128, 64, 4


@dataclass(frozen=True)
class Tile:
    """`stages` steps of `depth` are in flight at once. So many blocks as `parts` share the sum.

    One that `is_alone` takes a multiprocessor's whole shared memory for its stages.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int = 1
    loads_in_bulk: bool = False
    is_alone: bool = False
    registers: int | None = None

    @property
    def slice_width(self) -> int:
        """The columns that the epilogue takes at a time."""
        return min(self.columns, _MOST_SUMS_AT_ONCE * self.warps * WARP // self.rows)


@dataclass(frozen=True)
class Problem:
    """What the choice of a tile depends on. Unless it `is_fixed`, sizes are typical.

    `bounds` are the most rows, columns and depths that there can be.
    `left_bytes` and `right_bytes` are those of an element in memory, and `itemsize` in a product.
    Partial sums, and rough ones, take twice the registers.
    For each result, the epilogue moves `result_bytes` and takes so many instructions.
    """

    bounds: tuple[int, ...]
    columns: int
    taps: int
    depth: int
    left_bytes: int
    right_bytes: int
    itemsize: int
    effort: float
    has_partial_sums: bool
    result_bytes: int
    epilogue: int
    is_fixed: bool
    are_matrices: bool
    has_rough_sums: bool = False

    def steps(self, tile: Tile) -> int:
        return math.ceil(self.taps * math.ceil(self.depth / tile.depth) / tile.parts)

    def stage_bytes(self, tile: Tile) -> int:
        return (tile.rows * self.left_bytes + tile.columns * self.right_bytes) * tile.depth


# Depths are in bytes here.
TILES = (
    Tile(rows=16, columns=32, depth=256, warps=4, stages=6),
    Tile(rows=64, columns=16, depth=256, warps=4, stages=6),
    Tile(rows=64, columns=32, depth=128, warps=4, stages=6),
    Tile(rows=64, columns=64, depth=256, warps=4, stages=3),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=4),
    Tile(rows=64, columns=128, depth=128, warps=4, stages=3),
    Tile(rows=128, columns=64, depth=128, warps=8, stages=4),
    Tile(rows=128, columns=128, depth=128, warps=8, stages=3),
    Tile(rows=128, columns=128, depth=128, warps=8, stages=6, is_alone=True),
    Tile(rows=128, columns=256, depth=128, warps=8, stages=4),
    Tile(rows=256, columns=64, depth=128, warps=8, stages=3),
    Tile(rows=16, columns=64, depth=256, warps=4, stages=5, parts=4),
    Tile(rows=16, columns=64, depth=256, warps=4, stages=5, parts=8),
    Tile(rows=64, columns=32, depth=256, warps=4, stages=4, parts=4),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6, parts=2),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=3, parts=4),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6, parts=4),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6, parts=8),
    Tile(rows=64, columns=128, depth=128, warps=4, stages=3, parts=4),
    Tile(rows=128, columns=128, depth=128, warps=8, stages=3, parts=2),
    Tile(
        rows=64,
        columns=32,
        depth=256,
        warps=4,
        stages=6,
        parts=2,
        loads_in_bulk=True,
        is_alone=True,
    ),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6, loads_in_bulk=True),
    Tile(rows=64, columns=64, depth=128, warps=4, stages=6, parts=4, loads_in_bulk=True),
    Tile(rows=64, columns=128, depth=128, warps=4, stages=3, loads_in_bulk=True),
    Tile(rows=128, columns=128, depth=128, warps=8, stages=3, loads_in_bulk=True),
    Tile(rows=128, columns=128, depth=128, warps=8, stages=6, loads_in_bulk=True, is_alone=True),
    Tile(rows=128, columns=256, depth=128, warps=8, stages=4, loads_in_bulk=True),
)


def side_for(extent: Size, most: int) -> int:
    """The smallest side of a tile that covers an extent, up to `most`."""
    return min(max(1 << (sizes.high(extent) - 1).bit_length(), SMALLEST_SIDE), most)


def tiles_for(problem: Problem, target: CudaTarget) -> list[Tile]:
    fitted = dict.fromkeys(_fitted(tile, problem, target) for tile in TILES)
    return [tile for tile in fitted if _is_possible(tile, problem, target.spec)]


def blocks_at_once(tile: Tile, problem: Problem, target: CudaTarget) -> int:
    """On one multiprocessor."""
    memory = min(tile.stages, problem.steps(tile)) * problem.stage_bytes(tile)
    if problem.has_partial_sums:
        memory -= tile.rows * tile.depth * problem.left_bytes  # One stage is in the registers.
    by_memory = (target.shared_memory + RESERVED_SHARED_BYTES) // (memory + RESERVED_SHARED_BYTES)
    registers = (tile.registers or _registers_needed(tile, problem)) * tile.warps * WARP
    return max(min(by_memory, _REGISTERS // registers, _MOST_BLOCKS_AT_ONCE), 1)


def _registers_needed(tile: Tile, problem: Problem) -> int:
    sums = tile.rows * tile.columns // (tile.warps * WARP)
    if problem.has_rough_sums:
        sums *= 2
    if problem.has_partial_sums:
        sums = 2 * sums + 2 * tile.rows * tile.depth // (tile.warps * WARP)
    return sums + _REGISTERS_BESIDE_SUMS


def _fitted(tile: Tile, problem: Problem, target: CudaTarget) -> Tile:
    sides = tile.rows, tile.columns, tile.depth // problem.itemsize
    rows, columns, depth = map(side_for, problem.bounds, sides)
    depth = max(depth, _SHORTEST_STEP_BYTES // problem.itemsize)
    is_large = rows >= _LARGE_ROWS and columns >= _LARGE_COLUMNS
    warps = tile.warps if is_large else min(tile.warps, _WARPS_OF_A_SMALL_TILE)
    tile = dataclasses.replace(tile, rows=rows, columns=columns, depth=depth, warps=warps)
    # Two blocks share a multiprocessor where they can, so that one's end overlaps another's start.
    most = target.shared_memory // problem.stage_bytes(tile)
    is_shared = most >= 2 * _FEWEST_STAGES and not tile.is_alone
    stages = min(tile.stages, most // 2 if is_shared else most)
    if problem.is_fixed:
        stages = min(stages, problem.steps(tile) + 1)
    half = _REGISTERS // (2 * warps * WARP)
    fits_twice = half < _MOST_REGISTERS_OF_A_THREAD and 2 * stages <= most
    registers = half if fits_twice and _registers_needed(tile, problem) <= half else None
    return dataclasses.replace(tile, stages=stages, registers=registers, is_alone=False)


def _is_possible(tile: Tile, problem: Problem, spec: CardSpec) -> bool:
    if tile.stages < 2 or _registers_needed(tile, problem) > _MOST_REGISTERS_OF_A_THREAD:
        return False
    may_split = spec.has("clusters") and problem.is_fixed and problem.steps(tile) > 1
    if tile.parts > 1 and not may_split:
        return False
    return (spec.has("tma") and problem.are_matrices) or not tile.loads_in_bulk
