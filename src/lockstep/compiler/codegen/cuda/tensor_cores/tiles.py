"""The tiles that a tensor-core contraction may take, fitted to its sizes and to the card."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.program.abi import RESERVED_SHARED_BYTES
from lockstep.program.target import HOPPER_CAPABILITY, CudaTarget

SMALLEST_SIDE = 16
_REGISTERS, _MOST_REGISTERS_OF_A_THREAD, _REGISTERS_BESIDE_SUMS = 1 << 16, 256, 64
_FEWEST_STAGES, _MOST_BLOCKS_AT_ONCE = 3, 8
# With more sums in a thread's share of the epilogue, its loads would not fit into the registers.
_MOST_SUMS_AT_ONCE = 32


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
    For each result, the epilogue moves `result_bytes` and takes so many instructions.
    """

    bounds: tuple[int, ...]
    columns: int
    taps: int
    depth: int
    left_bytes: int
    right_bytes: int
    itemsize: int
    effort: int
    result_bytes: int
    epilogue: int
    is_fixed: bool
    are_matrices: bool

    def steps(self, tile: Tile) -> int:
        return math.ceil(self.taps * math.ceil(self.depth / tile.depth) / tile.parts)

    def stage_bytes(self, tile: Tile) -> int:
        return (tile.rows * self.left_bytes + tile.columns * self.right_bytes) * tile.depth

    @property
    def has_partial_sums(self) -> bool:
        """Whether a step's products are added up apart, which takes twice the registers."""
        return self.effort > 2


# Depths are in bytes here.
ANYWHERE = (
    Tile(16, 32, 256, 4, 6),
    Tile(64, 16, 256, 4, 6),
    Tile(64, 32, 128, 4, 6),
    Tile(64, 64, 256, 4, 3),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 128, 128, 4, 3),
    Tile(128, 64, 128, 8, 4),
    Tile(128, 128, 128, 8, 3),
    Tile(128, 128, 128, 8, 6, is_alone=True),
    Tile(128, 256, 128, 8, 4),
    Tile(256, 64, 128, 8, 3),
)
ON_HOPPER = (
    Tile(16, 64, 256, 4, 5, parts=4),
    Tile(16, 64, 256, 4, 5, parts=8),
    Tile(64, 32, 256, 4, 4, parts=4),
    Tile(64, 64, 128, 4, 6, parts=2),
    Tile(64, 64, 128, 4, 3, parts=4),
    Tile(64, 64, 128, 4, 6, parts=4),
    Tile(64, 64, 128, 4, 6, parts=8),
    Tile(64, 128, 128, 4, 3, parts=4),
    Tile(128, 128, 128, 8, 3, parts=2),
    Tile(64, 32, 256, 4, 6, parts=2, loads_in_bulk=True, is_alone=True),
    Tile(64, 64, 128, 4, 6, loads_in_bulk=True),
    Tile(64, 64, 128, 4, 6, parts=4, loads_in_bulk=True),
    Tile(64, 128, 128, 4, 3, loads_in_bulk=True),
    Tile(128, 128, 128, 8, 3, loads_in_bulk=True),
    Tile(128, 128, 128, 8, 6, loads_in_bulk=True, is_alone=True),
    Tile(128, 256, 128, 8, 4, loads_in_bulk=True),
)


def side_for(extent: Size, most: int) -> int:
    """The smallest side of a tile that covers an extent, up to `most`."""
    return min(max(1 << (sizes.high(extent) - 1).bit_length(), SMALLEST_SIDE), most)


def tiles_for(problem: Problem, target: CudaTarget) -> list[Tile]:
    """Clusters and the copy engine are for Hopper alone, the only card that they were tried on."""
    shapes = ANYWHERE + (ON_HOPPER if target.capability == HOPPER_CAPABILITY else ())
    fitted = dict.fromkeys(_fitted(tile, problem, target) for tile in shapes)
    return [tile for tile in fitted if _is_possible(tile, problem)]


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
    if problem.has_partial_sums:
        sums = 2 * sums + 2 * tile.rows * tile.depth // (tile.warps * WARP)
    return sums + _REGISTERS_BESIDE_SUMS


def _fitted(tile: Tile, problem: Problem, target: CudaTarget) -> Tile:
    sides = tile.rows, tile.columns, tile.depth // problem.itemsize
    rows, columns, depth = map(side_for, problem.bounds, sides)
    warps = tile.warps if rows >= 128 and columns >= 64 else min(tile.warps, 4)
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


def _is_possible(tile: Tile, problem: Problem) -> bool:
    if tile.stages < 2 or _registers_needed(tile, problem) > _MOST_REGISTERS_OF_A_THREAD:
        return False
    if tile.parts > 1 and not (problem.is_fixed and problem.steps(tile) > 1):
        return False
    return problem.are_matrices or not tile.loads_in_bulk
