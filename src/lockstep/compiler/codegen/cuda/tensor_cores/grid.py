"""The grid of tiles over a contraction's result, and the slices that an epilogue takes of one."""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Tile
from lockstep.compiler.codegen.cuda.tensor_cores.writer import ACROSS, DOWN, Writer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import ContractionKernel, volume

# With so many tiles across, some rows of tiles run together, and share the weights in the cache.
_MANY_TILES_ACROSS, _BAND = 32, 8


class Grid:
    """Its `count` tiles are numbered in the order in which they should run."""

    def __init__(self, writer: Writer, kernel: ContractionKernel, tile: Tile) -> None:
        self._writer, self._kernel, self._tile = writer, kernel, tile
        self._extents = [
            volume(kernel.batch),
            sizes.ceil_divide(volume(kernel.rows), tile.rows),
            sizes.ceil_divide(kernel.column.extent, tile.columns),
        ]
        self.count = sizes.product(self._extents)

    def corner(self, number: str) -> tuple[Scope, str, str]:
        """The scope of a tile's batch, and the tile's first row and column."""
        scope, let, (_, down, across) = Scope(self._writer), self._writer.let, self._extents
        batch, row, column = scope.unflatten(number, self._extents)
        if isinstance(across, int) and across >= _MANY_TILES_ACROSS and down != 1:
            top = let(f"{row} // {_BAND} * {_BAND}", "top")
            height = let(f"tl.minimum({scope.narrow(down)} - {top}, {_BAND})", "height")
            within = let(f"({row} - {top}) * {across} + {column}", "within")
            row, column = f"({top} + {within} % {height})", f"({within} // {height})"
        return (
            scope.at(self._kernel.batch, batch),
            let(f"{row} * {self._tile.rows}", "row"),
            let(f"{column} * {self._tile.columns}", "column"),
        )

    def over(self, scope: Scope, row: str, column: str, shape: tuple[int, int]) -> Scope:
        """A scope for the part of a tile that starts there."""
        scope = scope.over(self._kernel.rows, row, shape[0], DOWN, self._tile.rows)
        return scope.over([self._kernel.column], column, shape[1], ACROSS, self._tile.columns)


def slices_of(writer: Writer, sums: str, shape: tuple[int, int], width: int) -> list[str]:
    """From left to right. No value leaves its register."""
    rows, columns = shape
    if columns <= width:
        return [sums]
    pairs = f"tl.permute(tl.reshape({sums}, {(rows, 2, columns // 2)}), (0, 2, 1))"
    halves = writer.let(f"tl.split({pairs})", "halves")
    sides = [writer.let(f"{halves}[{side}]", "sums") for side in range(2)]
    return [x for side in sides for x in slices_of(writer, side, (rows, columns // 2), width)]
