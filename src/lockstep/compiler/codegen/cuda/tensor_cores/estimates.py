"""About how long a contraction takes with a tile, in microseconds.

The numbers were fitted so that the best tiles come out best. The times were those of every tile in
every layer of ResNet-50, EfficientNet-B0 and BERT-base, at many sizes, on an H200. There, the tile
with the least estimate was 4 to 8% slower than the best one on average.
"""

from __future__ import annotations

import math

import numpy as np

from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Problem, Tile, blocks_at_once
from lockstep.dtypes import Array
from lockstep.program.target import CudaTarget

# Rates for a microsecond: of one multiprocessor, and of the cache and the memory that all share.
_LOADED_BYTES, _STORED_BYTES, _PRODUCTS, _INSTRUCTIONS = 440e3, 183e3, 4.05e6, 114e3
_CACHE_BYTES, _MEMORY_BYTES = 13.1e6, 4.63e6
# How much more a load costs under a window and into registers, and how much less in bulk.
_WINDOW, _SPLITTING, _BULK = 0.21, 0.28, 1.43
# A tile of fewer rows cannot use the instructions for a whole group of warps.
_GROUP_ROWS, _WITHOUT_GROUPS = 64, 1.45
# What a block waits for: at its start, in each step, for each slice of loads, and for its cluster.
_START, _BULK_START, _STEP, _LOADS, _SLICE, _JOIN = 0.79, 0.62, 0.009, 0.085, 0.2, 0.27
_PARTIAL_SUMS_OF_A_DEPTH, _WITH_TWO_GROUPS = 0.3 / 32, 1.6
_BLOCK, _EXCHANGED_SUM, _LONE_ENDING = 0.21, 0.097e-3, 2.3
# Large clusters leave multiprocessors unused. A last wave that is not full runs a little faster.
_LARGE_CLUSTER, _USED_BY_CLUSTERS, _THIN_WAVE = 4, 0.64, 0.14


def microseconds(
    tile: Tile, problem: Problem, target: CudaTarget, batch: Array, rows: Array
) -> Array:
    """For so many matrices as `batch`, each with so many `rows`."""
    blocks = (
        batch * np.ceil(rows / tile.rows) * math.ceil(problem.columns / tile.columns) * tile.parts
    )
    used_rows = np.minimum(rows, tile.rows)
    loop = problem.steps(tile) * _step(
        tile, problem, used_rows, np.minimum(blocks, target.multiprocessors)
    )
    ending = _ending(tile, problem, used_rows)
    busy = loop + ending + _BLOCK * (1 + tile.loads_in_bulk)
    alone = loop + ending * _LONE_ENDING + _waits(tile, problem)

    def wave(count: Array | int) -> Array:
        """Blocks on one multiprocessor fill each other's waits."""
        return np.asarray(np.cbrt(alone**3 + np.maximum(count**3 - 1, 0) * busy**3))

    usable = target.multiprocessors * (_USED_BY_CLUSTERS if tile.parts >= _LARGE_CLUSTER else 1)
    mean, most = np.maximum(blocks / usable, 1), np.ceil(np.maximum(blocks / usable, 1))
    load, at_once = most + _THIN_WAVE * (mean - most), blocks_at_once(tile, problem, target)
    full_waves = np.ceil(load / at_once) - 1
    rest = load - full_waves * at_once
    computing = full_waves * wave(at_once) + wave(rest) * np.minimum(rest, 1)
    return np.asarray(
        np.cbrt(computing**3 + (_traffic(problem, batch * rows) / _MEMORY_BYTES) ** 3)
    )


def _step(tile: Tile, problem: Problem, rows: Array, active: Array) -> Array:
    dearer = 1 + _WINDOW * (problem.taps > 1) + _SPLITTING * problem.has_partial_sums
    nbytes = (rows * problem.left_bytes * dearer + tile.columns * problem.right_bytes) * tile.depth
    loading = (
        nbytes * (1 / _LOADED_BYTES + active / _CACHE_BYTES) / (_BULK if tile.loads_in_bulk else 1)
    )
    products = tile.rows * tile.columns * tile.depth * problem.effort / _PRODUCTS
    return np.asarray(
        np.hypot(loading, products * (_WITHOUT_GROUPS if tile.rows < _GROUP_ROWS else 1))
    )


def _ending(tile: Tile, problem: Problem, rows: Array) -> Array:
    each = (problem.result_bytes / _STORED_BYTES + problem.epilogue / _INSTRUCTIONS) / tile.parts
    return np.asarray(rows * tile.columns * (each + _EXCHANGED_SUM * (tile.parts > 1)))


def _waits(tile: Tile, problem: Problem) -> float:
    step = _STEP + _LOADS / max(tile.stages - 2, 1)
    if problem.has_partial_sums:
        step += _PARTIAL_SUMS_OF_A_DEPTH * tile.depth * (_WITH_TWO_GROUPS if tile.warps > 4 else 1)
    has_residual = problem.result_bytes > problem.left_bytes
    slices = tile.columns // tile.slice_width * has_residual
    start = _START + _BULK_START * tile.loads_in_bulk
    return start + problem.steps(tile) * step + slices * _SLICE + _JOIN * (tile.parts > 1)


def _traffic(problem: Problem, rows: Array) -> Array:
    for_a_row = problem.depth * problem.left_bytes + problem.columns * problem.result_bytes
    weights = problem.columns * problem.taps * problem.depth * problem.right_bytes
    return np.asarray(rows * float(for_a_row) + float(weights))
