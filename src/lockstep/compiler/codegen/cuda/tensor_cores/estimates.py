"""The cost model of tensor-core contractions: about how long one takes with a given tile."""

from __future__ import annotations

import math

import numpy as np

from lockstep.compiler.codegen.cuda.tensor_cores.tiles import (
    GROUP_ROWS,
    GROUP_WARPS,
    Problem,
    Tile,
    blocks_at_once,
)
from lockstep.dtypes import Array
from lockstep.program.cards import Costs
from lockstep.program.target import CudaTarget

_LARGE_CLUSTER = 4


def costs_of(problem: Problem) -> str:
    """The field of a card's record that has the constants for this kind of product."""
    if problem.decodes:
        return "block_costs"
    return "byte_costs" if problem.itemsize == 1 else "costs"


def microseconds(
    tile: Tile, problem: Problem, target: CudaTarget, costs: Costs, batch: Array, rows: Array
) -> Array:
    """For so many matrices as `batch`, each with so many `rows`."""
    tiles = batch * np.ceil(rows / tile.rows) * math.ceil(problem.columns / tile.columns)
    moving = _traffic(problem, batch * rows) / costs.memory_bytes
    computing = (
        _persistent(tile, problem, target, costs, tiles)
        if tile.teams
        else _in_waves(tile, problem, target, costs, tiles, rows)
    )
    return np.asarray(np.cbrt(computing**3 + moving**3))


def _persistent(
    tile: Tile, problem: Problem, target: CudaTarget, costs: Costs, tiles: Array
) -> Array:
    """With two teams, each epilogue but the last hides behind the next tile's products."""
    rounds, results = np.ceil(tiles / target.multiprocessors), tile.rows * tile.columns
    use = tiles / (rounds * target.multiprocessors)
    products = results * tile.depth * problem.effort / costs.team_products
    loop = problem.steps(tile) * products * (1 + costs.slowdown_of_a_busy_card * use)
    each = problem.result_bytes / costs.team_stored_bytes
    each += (
        problem.epilogue / costs.team_instructions + costs.team_residual_wait * problem.has_residual
    )
    epilogue = results * each * (costs.slowdown_of_a_lone_warpgroup if tile.groups == 1 else 1)
    period = np.maximum(loop, (loop + epilogue) / tile.teams)
    return np.asarray(costs.team_start_wait + (rounds - 1) * period + loop + epilogue)


def _in_waves(
    tile: Tile, problem: Problem, target: CudaTarget, costs: Costs, tiles: Array, rows: Array
) -> Array:
    blocks, used_rows = tiles * tile.parts, np.minimum(rows, tile.rows)
    active = np.minimum(blocks, target.multiprocessors)
    loop = problem.steps(tile) * _step(tile, problem, costs, used_rows, active)
    epilogue = _epilogue(tile, problem, costs, used_rows)
    busy = loop + epilogue + costs.block_time * (1 + tile.loads_in_bulk)
    alone = loop + epilogue * costs.slowdown_of_a_lone_epilogue + _waits(tile, problem, costs)

    def wave(count: Array | int) -> Array:
        """Blocks on one multiprocessor fill each other's waits."""
        return np.asarray(np.cbrt(alone**3 + np.maximum(count**3 - 1, 0) * busy**3))

    share = costs.share_used_by_clusters if tile.parts >= _LARGE_CLUSTER else 1
    mean = np.maximum(blocks / (target.multiprocessors * share), 1)
    load = np.ceil(mean) + costs.thin_wave_gain * (mean - np.ceil(mean))
    at_once = blocks_at_once(tile, problem, target)
    full_waves = np.ceil(load / at_once) - 1
    rest = load - full_waves * at_once
    return np.asarray(full_waves * wave(at_once) + wave(rest) * np.minimum(rest, 1))


def _step(tile: Tile, problem: Problem, costs: Costs, rows: Array, active: Array) -> Array:
    dearer = 1 + costs.window_surcharge * (problem.taps > 1)
    dearer += costs.splitting_surcharge * problem.has_partial_sums
    nbytes = (rows * problem.left_bytes * dearer + tile.columns * problem.right_bytes) * tile.depth
    loading = nbytes * (1 / costs.loaded_bytes + active / costs.cache_bytes)
    products = tile.rows * tile.columns * tile.depth * problem.effort / costs.float16_products
    speedup = costs.tma_speedup if tile.loads_in_bulk else 1
    # A tile of fewer rows cannot use the instructions for a whole warp group.
    slowdown = costs.slowdown_without_warp_groups if tile.rows < GROUP_ROWS else 1
    decoding = problem.decodes * tile.columns * tile.depth / costs.decoded_weights
    return np.asarray(np.hypot(loading / speedup, products * slowdown + decoding))


def _epilogue(tile: Tile, problem: Problem, costs: Costs, rows: Array) -> Array:
    each = problem.result_bytes / costs.stored_bytes + problem.epilogue / costs.instructions
    exchange = costs.exchanged_sum_time * (tile.parts > 1)
    return np.asarray(rows * tile.columns * (each / tile.parts + exchange))


def _waits(tile: Tile, problem: Problem, costs: Costs) -> float:
    step = costs.step_wait + costs.load_wait / max(tile.stages - 2, 1)
    step += problem.decodes * costs.decoding_wait * tile.depth
    if problem.has_partial_sums:
        slowdown = costs.slowdown_of_two_warp_groups if tile.warps > GROUP_WARPS else 1
        step += costs.partial_sum_wait * tile.depth * slowdown
    slices = tile.columns // tile.slice_width * problem.has_residual
    start = costs.start_wait + costs.tma_start_wait * tile.loads_in_bulk
    joining = costs.cluster_wait * (tile.parts > 1)
    return start + problem.steps(tile) * step + slices * costs.slice_wait + joining


def _traffic(problem: Problem, rows: Array) -> Array:
    for_a_row = problem.depth * problem.left_bytes + problem.columns * problem.result_bytes
    weights = problem.columns * problem.taps * problem.depth * problem.right_bytes
    return np.asarray(rows * float(for_a_row) + float(weights))
