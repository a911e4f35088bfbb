"""A persistent, warp-specialized matmul for Hopper.

One block stays on each multiprocessor and takes tile after tile. A producer warp loads operands by
TMA, and runs ahead into the next tile. Teams of consumer warpgroups multiply and finish the tiles.
Two teams play ping-pong: one has the tensor cores while the other is in its epilogue.
"""

from __future__ import annotations

import itertools

from lockstep.compiler.codegen.built import Built, Settings
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.tensor_cores.gluon import GluonWriter, Partition
from lockstep.compiler.codegen.cuda.tensor_cores.grid import Grid
from lockstep.compiler.codegen.cuda.tensor_cores.ring import Ring
from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.slices import SlicedEpilogue
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import (
    GROUP_ROWS,
    GROUP_WARPS,
    PRODUCER_REGISTERS,
    Tile,
)
from lockstep.compiler.codegen.cuda.tensor_cores.warpgroups import GROUP, TEAM, Warpgroup
from lockstep.compiler.codegen.cuda.tensor_cores.writer import BLOCK, BLOCKS
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ContractionKernel


class SpecializedContraction:
    def __init__(self, request: Request, kernel: ContractionKernel, tile: Tile) -> None:
        self._request, self._kernel, self._tile = request, kernel, tile
        settings = Settings(warps=GROUP_WARPS, registers=tile.registers)
        self._writer = writer = GluonWriter(request, settings)
        self._grid, self._ring = Grid(writer, kernel, tile), Ring(writer, kernel, tile)
        self._epilogue = SlicedEpilogue(writer, request, kernel, tile, self._grid)
        self._turns = writer.barriers(tile.teams, tile.groups, "turns") if tile.teams > 1 else None

    def build(self, chosen: Size) -> Built:
        writer, tile = self._writer, self._tile
        writer.fence()
        writer.take_over()
        with writer.function("produce"):
            self._produce()
        with writer.function("consume", TEAM, GROUP):
            self._consume()
        registers = tile.consumer_registers
        consumers = [
            Partition(function="consume", constants=x, warps=GROUP_WARPS, registers=registers)
            for x in itertools.product(range(tile.teams), range(tile.groups))
        ]
        producer = Partition(function="produce", warps=1, registers=PRODUCER_REGISTERS)
        writer.specialize(*consumers, producer)
        blocks = sizes.minimum(self._grid.count, self._request.target.multiprocessors)
        return writer.built(blocks * chosen)

    def _tiles(self) -> str:
        return Scope(self._writer).narrow(self._grid.count)

    def _produce(self) -> None:
        cursor = self._ring.cursor(0)
        with self._writer.loop(BLOCK, self._tiles(), BLOCKS) as number:
            _, row, column = self._grid.corner(number)
            self._ring.fill(cursor, row, column)

    def _consume(self) -> None:
        writer, ring, tile = self._writer, self._ring, self._tile
        first, stride = f"{BLOCK} + {TEAM} * {BLOCKS}", f"{tile.teams} * {BLOCKS}"
        with writer.loop(first, self._tiles(), stride) as number:
            scope, row, column = self._grid.corner(number)
            row = writer.let(f"{row} + {GROUP} * {tile.strips * GROUP_ROWS}", "row")
            earlier = writer.let(f"{number} // {BLOCKS}", "earlier")
            loading = self._epilogue.load_ahead(scope, row, column)
            warpgroup = Warpgroup(writer, ring, tile, self._kernel.product, self._hand_over)
            # Two laps bring the ring back to its start, and the count stays small.
            cursor = ring.cursor(f"{earlier} % {2 * tile.stages} * {ring.steps}")
            self._wait_for_turn(earlier)
            warpgroup.multiply(cursor)
            self._epilogue.finish(scope, row, column, warpgroup.sums, loading)
        self._epilogue.drain()

    def _wait_for_turn(self, earlier_tiles: str) -> None:
        """Out of turn, a team would mistake a stage that is full for an earlier lap for its own."""
        if self._turns:
            # The first tile of all waits for the odd phase that a new barrier counts as ended.
            teams = self._tile.teams
            phase = f"({earlier_tiles} + {teams - 1}) // {teams} & 1 ^ 1"
            self._writer.line(f"mbarrier.wait({self._turns}.index({TEAM}), {phase})")

    def _hand_over(self) -> None:
        if self._turns:
            following = f"({TEAM} + 1) % {self._tile.teams}"
            self._writer.line(f"mbarrier.arrive({self._turns}.index({following}))")
