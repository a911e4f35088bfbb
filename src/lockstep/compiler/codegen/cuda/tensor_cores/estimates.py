"""About how long a contraction takes with a tile."""

from __future__ import annotations

import math

import numpy as np

from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Problem, Tile, blocks_at_once
from lockstep.dtypes import Array
from lockstep.program.target import CudaTarget


def microseconds(
    tile: Tile, problem: Problem, target: CudaTarget, batch: Array, rows: Array
) -> Array:
    blocks = (
        batch * np.ceil(rows / tile.rows) * math.ceil(problem.columns / tile.columns) * tile.parts
    )
    load = np.ceil(blocks / target.multiprocessors)
    waves = np.ceil(load / blocks_at_once(tile, problem, target))
    fill = load + 0.43 * (blocks / target.multiprocessors - load)
    used, window = np.minimum(rows, tile.rows), problem.taps > 1
    memory = (
        (used * problem.left_bytes * (1 + 0.5 * window) + tile.columns * problem.right_bytes)
        * tile.depth
        / 138e3
    )
    products = (
        tile.rows
        * tile.columns
        * tile.depth
        * problem.effort
        / 2.63e6
        * (3 if tile.rows < 64 else 1)
    )
    loop = problem.steps(tile) * (
        fill * np.hypot(memory, products)
        + waves * (0.1 + 0.136 * problem.has_partial_sums * tile.depth / 32)
    )
    is_split = tile.parts > 1
    ending = (
        fill
        * used
        * tile.columns
        / 1e3
        * (problem.result_bytes / tile.parts * 0.034 + is_split * 0.225)
    )
    total: Array = 2 * waves + loop * (0.9 if tile.loads_in_bulk else 1) + ending + 0.83 * is_split
    return total
