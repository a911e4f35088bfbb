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
# The error of a rough sum grows faster than the length of a step.
_MOST_ROUGH_TERMS = 128
_LARGE_ROWS, _LARGE_COLUMNS, _WARPS_OF_A_SMALL_TILE = 128, 64, 4
# A warpgroup, and the rows of its products.
GROUP_WARPS, GROUP_ROWS = 4, 64
# In a warp-specialized kernel: a producer's registers, the multiple in which all are dealt out, the
# shared memory through which each consumer stores, and that for barriers.
PRODUCER_REGISTERS, _REGISTER_GRAIN, SLICE_BYTES, _BARRIER_BYTES = 24, 8, 8 << 10, 1 << 10
# What a consumer needs for addresses and one slice of the epilogue, or for one half of an operand.
SPARE_CONSUMER_REGISTERS = 32


@dataclass(frozen=True)
class Tile:
    """`stages` steps of `depth` are in flight at once. So many blocks as `parts` share the sum.

    One that `is_alone` takes a multiprocessor's whole shared memory for its stages.
    One with `teams` is warp-specialized, and each team has so many `warps` and a tile of its own.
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
    teams: int = 0

    @property
    def slice_width(self) -> int:
        """The columns that the epilogue takes at a time."""
        return min(self.columns, _MOST_SUMS_AT_ONCE * self.warps * WARP // self.rows)

    @property
    def groups(self) -> int:
        """The warpgroups that share the rows."""
        return self.warps // GROUP_WARPS

    @property
    def strips(self) -> int:
        """The products, one below the other, into which a warpgroup's rows are cut."""
        return self.rows // (self.groups * GROUP_ROWS)

    @property
    def panels(self) -> dict[int, int]:
        """The width of each by its first column. Triton multiplies only powers of two."""
        first = 1 << (self.columns.bit_length() - 1)
        return {0: first} | ({first: self.columns - first} if first < self.columns else {})

    @property
    def sums_of_a_thread(self) -> int:
        return self.rows * self.columns // (self.warps * WARP)

    @property
    def consumer_registers(self) -> int:
        """Those of a thread, once the producer's warpgroup has given up most of its own."""
        assert self.registers is not None
        share = self.registers + (self.registers - PRODUCER_REGISTERS) // (self.teams * self.groups)
        return share - share % _REGISTER_GRAIN


@dataclass(frozen=True)
class Problem:
    """What the choice of a tile depends on. Unless it `is_fixed`, sizes are typical.

    `bounds` are the most rows, columns and depths that there can be.
    `left_bytes` and `right_bytes` are those of an element in memory, and `itemsize` in a product.
    Partial sums, and rough ones, take twice the registers.
    For each result, the epilogue moves `result_bytes` and takes so many instructions.
    One that `decodes` has block-quantized weights.
    """

    bounds: tuple[int, ...]
    columns: int
    taps: int
    depth: int
    left_bytes: int
    right_bytes: float
    itemsize: int
    effort: float
    has_partial_sums: bool
    result_bytes: int
    epilogue: int
    is_fixed: bool
    are_matrices: bool
    has_residual: bool = False
    has_rough_sums: bool = False
    may_specialize: bool = False
    decodes: bool = False

    def steps(self, tile: Tile) -> int:
        return math.ceil(self.taps * math.ceil(self.depth / tile.depth) / tile.parts)

    def stage_bytes(self, tile: Tile) -> int:
        line = tile.rows * self.left_bytes + tile.columns * self.right_bytes
        return math.ceil(line * tile.depth)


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
    Tile(rows=128, columns=64, depth=128, warps=8, stages=8, loads_in_bulk=True, is_alone=True),
    Tile(
        rows=128,
        columns=128,
        depth=128,
        warps=8,
        stages=6,
        parts=2,
        loads_in_bulk=True,
        is_alone=True,
    ),
    Tile(rows=128, columns=256, depth=128, warps=8, stages=4, loads_in_bulk=True),
    Tile(rows=192, columns=128, depth=128, warps=12, stages=5, teams=1),
    Tile(rows=192, columns=192, depth=128, warps=12, stages=4, teams=1),
    Tile(rows=128, columns=128, depth=128, warps=4, stages=6, teams=2),
    Tile(rows=192, columns=128, depth=128, warps=4, stages=5, teams=2),
)

# Each warp decodes 16 columns, for all rows. It waits for each product, so a multiprocessor needs a
# second block to keep its tensor cores busy.
DECODING_TILES = (
    Tile(rows=16, columns=64, depth=256, warps=4, stages=4),
    Tile(rows=16, columns=64, depth=256, warps=4, stages=4, parts=4),
    Tile(rows=32, columns=64, depth=256, warps=4, stages=4),
    Tile(rows=32, columns=64, depth=256, warps=4, stages=4, parts=2),
    Tile(rows=32, columns=64, depth=256, warps=4, stages=4, parts=4),
    Tile(rows=64, columns=64, depth=256, warps=4, stages=4),
    Tile(rows=128, columns=128, depth=128, warps=8, stages=4),
    Tile(rows=64, columns=64, depth=256, warps=4, stages=3, loads_in_bulk=True),
    Tile(rows=64, columns=64, depth=256, warps=4, stages=4, parts=2, loads_in_bulk=True),
    Tile(rows=128, columns=64, depth=256, warps=4, stages=3, loads_in_bulk=True),
    Tile(rows=128, columns=64, depth=256, warps=4, stages=3, parts=2, loads_in_bulk=True),
    Tile(rows=256, columns=64, depth=128, warps=4, stages=3, loads_in_bulk=True),
)


def side_for(extent: Size, most: int) -> int:
    """The smallest side of a tile that covers an extent, up to `most`."""
    return min(max(1 << (sizes.high(extent) - 1).bit_length(), SMALLEST_SIDE), most)


def tiles_for(problem: Problem, target: CudaTarget) -> list[Tile]:
    fitted = dict.fromkeys(
        (_fitted_to_teams if tile.teams else _fitted)(tile, problem, target)
        for tile in (DECODING_TILES if problem.decodes else TILES)
    )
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
    sums = tile.sums_of_a_thread
    if problem.has_rough_sums:
        sums *= 2
    if problem.has_partial_sums:
        sums = 2 * sums + 2 * tile.rows * tile.depth // (tile.warps * WARP)
    return sums + _REGISTERS_BESIDE_SUMS


def _fitted(tile: Tile, problem: Problem, target: CudaTarget) -> Tile:
    sides = tile.rows, tile.columns, tile.depth // problem.itemsize
    rows, columns, depth = map(side_for, problem.bounds, sides)
    depth = max(depth, _SHORTEST_STEP_BYTES // problem.itemsize)
    depth = min(depth, _MOST_ROUGH_TERMS) if problem.has_rough_sums else depth
    is_large = rows >= _LARGE_ROWS and columns >= _LARGE_COLUMNS
    is_large = columns == tile.columns if problem.decodes else is_large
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


def _fitted_to_teams(tile: Tile, problem: Problem, target: CudaTarget) -> Tile:
    consumers = tile.teams * tile.groups
    tile = dataclasses.replace(tile, depth=tile.depth // problem.itemsize)
    slices = 0 if problem.has_partial_sums else consumers * SLICE_BYTES
    most = (target.shared_memory - slices - _BARRIER_BYTES) // problem.stage_bytes(tile)
    registers = _REGISTERS // ((consumers + 1) * GROUP_WARPS * WARP)
    registers -= registers % _REGISTER_GRAIN
    return dataclasses.replace(tile, stages=min(tile.stages, most), registers=registers)


def _suits_teams(tile: Tile, problem: Problem) -> bool:
    sums = tile.sums_of_a_thread
    if problem.has_partial_sums or problem.has_rough_sums:
        # While one warpgroup adds up a step, another must have products under way.
        sums *= 2
        if tile.groups == 1:
            return False
    is_filled = all(
        x >= y for x, y in zip(problem.bounds, (tile.rows, tile.columns, tile.depth), strict=True)
    )
    fits = sums + SPARE_CONSUMER_REGISTERS <= tile.consumer_registers
    return is_filled and fits and tile.stages >= _FEWEST_STAGES


def _is_possible(tile: Tile, problem: Problem, spec: CardSpec) -> bool:
    if tile.teams:
        return problem.may_specialize and problem.are_matrices and _suits_teams(tile, problem)
    if tile.stages < 2 or _registers_needed(tile, problem) > _MOST_REGISTERS_OF_A_THREAD:
        return False
    may_split = spec.has("clusters") and problem.is_fixed and problem.steps(tile) > 1
    if tile.parts > 1 and not may_split:
        return False
    return (spec.has("tma") and problem.are_matrices) or not tile.loads_in_bulk
