"""The ring of stages in shared memory that a producer warp fills by TMA, and consumers empty."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.tensor_cores import loading
from lockstep.compiler.codegen.cuda.tensor_cores.gluon import GluonWriter
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import GROUP_ROWS, Tile
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import ContractionKernel


@dataclass(frozen=True)
class Cursor:
    """The variables for a place in the ring. `lap` is the parity of the laps before it."""

    stage: str
    lap: str


class Ring:
    """A stage holds one step of a tile's sum. Its `full` barrier counts bytes, `empty` warpgroups.

    The left operand lies in strips of a warpgroup's rows. The right one has a box for each panel
    of each plane.
    """

    def __init__(self, writer: GluonWriter, kernel: ContractionKernel, tile: Tile) -> None:
        self._writer, self._tile = writer, tile
        self.steps = sizes.high(sizes.product(loading.steps_of(kernel, tile)))
        self._strips = tile.rows // GROUP_ROWS
        matrices = loading.matrices_of(kernel)
        assert matrices is not None
        left, *planes = matrices
        self._left = writer.staged(left, [GROUP_ROWS, tile.depth], tile.stages * self._strips)
        self._right = {
            (plane, offset): writer.staged(matrix, [width, tile.depth], tile.stages)
            for plane, matrix in enumerate(planes)
            for offset, width in tile.panels.items()
        }
        lines = tile.rows + tile.columns * len(planes)
        self._stage_bytes = lines * tile.depth * left.buffer.dtype.itemsize
        self._full = writer.barriers(tile.stages, 1, "full")
        self._empty = writer.barriers(tile.stages, tile.groups, "empty")

    def cursor(self, steps_before: str | int) -> Cursor:
        let, stages = self._writer.let, self._tile.stages
        count = let(str(steps_before), "count")
        return Cursor(let(f"{count} % {stages}", "stage"), let(f"{count} // {stages} & 1", "lap"))

    def _advance(self, cursor: Cursor) -> None:
        writer, stage, lap = self._writer, cursor.stage, cursor.lap
        wraps = writer.let(f"{stage} == {self._tile.stages - 1}", "wraps")
        writer.line(f"{stage} = tl.where({wraps}, 0, {stage} + 1)")
        writer.line(f"{lap} = tl.where({wraps}, {lap} ^ 1, {lap})")

    def before(self, stage: str) -> str:
        """It is computed, since Triton does not carry a mere copy of a variable through a loop."""
        return f"tl.where({stage} == 0, {self._tile.stages - 1}, {stage} - 1)"

    def left(self, stage: str, strip: str | int) -> str:
        return f"{self._left[1]}.index({stage} * {self._strips} + {strip})"

    def right(self, stage: str, plane: int = 0, offset: int = 0) -> str:
        """The panel that starts `offset` columns into the tile, as a product takes it."""
        return f"{self._right[plane, offset][1]}.index({stage}).permute((1, 0))"

    # The producer

    def fill(self, cursor: Cursor, row: str, column: str) -> None:
        """Loads all steps of the tile with that corner, each once its stage is free."""
        writer, stage, depth = self._writer, cursor.stage, self._tile.depth
        with writer.loop(0, self.steps * depth, depth) as first:
            # A new barrier counts as having ended an odd phase, so the first lap does not wait.
            writer.line(f"mbarrier.wait({self._empty}.index({stage}), {cursor.lap} ^ 1)")
            full = writer.let(f"{self._full}.index({stage})", "barrier")
            writer.line(f"mbarrier.expect({full}, {self._stage_bytes})")
            for (_, offset), (matrix, boxes) in self._right.items():
                corner = f"[{column} + {offset}, {first}]"
                writer.line(f"bulk_load({matrix}, {corner}, {full}, {boxes}.index({stage}))")
            for strip in range(self._strips):
                corner = f"[{row} + {strip * GROUP_ROWS}, {first}]"
                box = self.left(stage, strip)
                writer.line(f"bulk_load({self._left[0]}, {corner}, {full}, {box})")
            self._advance(cursor)

    # The consumers

    @contextlib.contextmanager
    def each_step(self, cursor: Cursor) -> Iterator[str]:
        """A loop over a tile's steps, whose body runs once the cursor's stage is full."""
        with self._writer.loop(0, self.steps) as step:
            self._writer.line(f"mbarrier.wait({self._full}.index({cursor.stage}), {cursor.lap})")
            yield step
            self._advance(cursor)

    def release(self, stage: str, condition: str = "True") -> None:
        """The warpgroup has waited for all its products that read the stage."""
        self._writer.synchronize()
        self._writer.line(f"mbarrier.arrive({self._empty}.index({stage}), pred={condition})")
