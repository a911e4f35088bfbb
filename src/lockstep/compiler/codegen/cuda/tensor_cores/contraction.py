"""One implicit-GEMM kernel for every matmul and convolution."""

from __future__ import annotations

import dataclasses

from lockstep.compiler.codegen.built import Built, Settings
from lockstep.compiler.codegen.cuda.geometry import MOST_32_BIT_ITEMS, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.tensor_cores import loading
from lockstep.compiler.codegen.cuda.tensor_cores.block_weights import TileDecoder
from lockstep.compiler.codegen.cuda.tensor_cores.choosing import choose_tiles
from lockstep.compiler.codegen.cuda.tensor_cores.grid import Grid, slices_of
from lockstep.compiler.codegen.cuda.tensor_cores.products import (
    converted,
    dot,
    terms_of_a_block,
    wait_for,
)
from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.specialized import SpecializedContraction
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Tile
from lockstep.compiler.codegen.cuda.tensor_cores.writer import BLOCK, SCRATCH, Writer, type_name
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.kernels import ContractionKernel, volume
from lockstep.dtypes import DType

_CLUSTER_BARRIER = "barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;"


def is_oversized(kernel: ContractionKernel) -> Size:
    """1 where the rows, the tiles or the steps of the sum do not fit into 32 bits, else 0."""
    tiles = volume((*kernel.batch, *kernel.rows)) * sizes.ceil_divide(kernel.column.extent, 16)
    others = sizes.maximum(volume(kernel.taps) * kernel.depth.extent, kernel.column.extent)
    return exceeds(sizes.maximum(tiles, others), MOST_32_BIT_ITEMS)


def build_contraction(request: Request, kernel: ContractionKernel) -> list[Built]:
    rows = loading.rows_in_memory_order(kernel, kernel.left.load)
    # A single row needs a variable too, which masks the rest of its tile.
    kernel = dataclasses.replace(kernel, rows=rows or (Index("row", 1),))
    matrices = loading.matrices_of(kernel)
    are_matrices = matrices is not None and all(
        x.buffer in request.aligned_buffers for x in matrices
    )
    return [
        _kind_for(kernel, tile)(request, kernel, tile).build(chosen * (1 - is_oversized(kernel)))
        for chosen, tile in choose_tiles(request, kernel, are_matrices)
    ]


def _kind_for(kernel: ContractionKernel, tile: Tile) -> type[_Contraction | SpecializedContraction]:
    if isinstance(kernel.right.format, BlockFormat):
        return _DecodingContraction
    return SpecializedContraction if tile.teams else _Contraction


class _Contraction:
    def __init__(self, request: Request, kernel: ContractionKernel, tile: Tile) -> None:
        self._request, self._kernel, self._tile = request, kernel, tile
        self._writer = Writer(
            request,
            Settings(
                warps=tile.warps, stages=tile.stages, registers=tile.registers, cluster=tile.parts
            ),
        )
        self._outer, self._let = Scope(self._writer), self._writer.let
        self._grid = Grid(self._writer, kernel, tile)

    @property
    def _shape_of_sums(self) -> tuple[int, int]:
        return self._tile.rows, self._tile.columns

    @property
    def _computes_left(self) -> bool:
        """Whether the tensor cores get the left operand from registers, not as it was loaded."""
        kernel = self._kernel
        return kernel.left.format is not kernel.product.left or loading.is_padded(kernel)

    def build(self, chosen: Size) -> Built:
        tile, tiles = self._tile, self._grid.count
        if tile.parts == 1:
            self._emit_one()
            return self._writer.built(tiles * chosen)
        self._emit_part()
        blocks = tiles * tile.parts * chosen
        return self._writer.built(
            blocks, blocks * tile.rows * tile.columns * DType.FLOAT32.itemsize
        )

    def _steps(self) -> str:
        return self._outer.at((), "").narrow(
            sizes.product(loading.steps_of(self._kernel, self._tile))
        )

    def _emit_one(self) -> None:
        scope, row, column = self._grid.corner(BLOCK)
        loader, shape = self._loader(scope, row, column), (self._tile.rows, self._tile.slice_width)
        self._writer.take_over()
        first_slice = None if self._tile.registers else self._epilogue(scope, row, column, shape)
        self._finish(scope, row, column, self._sum(loader, 0, self._steps()), first_slice)

    def _emit_part(self) -> None:
        """The blocks of a cluster share a tile's sum. Each then adds up and finishes some rows."""
        tile, let = self._tile, self._let
        part, share = let(f"{BLOCK} % {tile.parts}", "part"), tile.rows // tile.parts
        scope, row, column = self._grid.corner(f"({BLOCK} // {tile.parts})")
        bounds = [f"{self._steps()} * {x} // {tile.parts}" for x in (part, f"({part} + 1)")]
        loader, rows = self._loader(scope, row, column), scope.narrow(volume(self._kernel.rows))
        self._writer.take_over()
        epilogue = self._epilogue(scope, f"{row} + {part} * {share}", column, (share, tile.columns))
        sums = self._sum(loader, *bounds)

        def places(block: str, lines: str) -> str:
            start = f"{SCRATCH} + tl.cast({block}, tl.int64) * {tile.rows * tile.columns}"
            return f"{start} + {lines} * {tile.columns} + tl.arange(0, {tile.columns})[None, :]"

        lines = let(f"tl.arange(0, {tile.rows})[:, None]", "lines")
        self._writer.line(
            f"tl.store({places(BLOCK, lines)}, {sums}, mask={row} + {lines} < {rows})"
        )
        self._writer.effect(_CLUSTER_BARRIER)
        lines = let(f"({part} * {share} + tl.arange(0, {share}))[:, None]", "lines")
        exists = let(f"{row} + {lines} < {rows}", "exists")
        others = [places(f"{BLOCK} - {part} + {other}", lines) for other in range(tile.parts)]
        parts = [let(f'tl.load({x}, {exists}, 0, cache_modifier=".cg")', "partial") for x in others]
        self._store(epilogue, let(" + ".join(parts), "sums"), (share, tile.columns))

    def _loader(self, scope: Scope, row: str, column: str) -> loading.Loader:
        kernel, tile = self._kernel, self._tile
        if tile.loads_in_bulk:
            return loading.BulkLoader(scope, kernel, tile, (row, column))
        scope = self._grid.over(scope, row, column, (tile.rows, tile.columns))
        return loading.ThreadLoader(scope, kernel, tile)

    def _sum(self, loader: loading.Loader, start: str | int, stop: str) -> str:
        """A long one is taken in blocks with Kahan's compensation, or its error would grow."""
        kernel, writer, let = self._kernel, self._writer, self._let
        zeros = f"tl.zeros({self._shape_of_sums}, {type_name(kernel.product.accumulator)})"
        sums = let(zeros, "sums")
        if (block := terms_of_a_block(kernel)) is None:
            self._add_products(loader, sums, start, stop)
            return sums
        totals, steps = let(zeros, "totals"), block // self._tile.depth
        with writer.loop(start, stop, steps) as first:
            self._add_products(loader, sums, first, f"tl.minimum({first} + {steps}, {stop})")
            carried = let(f"{totals} + {sums}", "carried")
            lost = f"{sums} - ({carried} - {totals})"
            writer.line(f'{sums} = tl.where(tl.abs({carried}) < float("inf"), {lost}, 0.0)')
            writer.line(f"{totals} = {carried}")
        return totals

    def _add_products(self, loader: loading.Loader, sums: str, start: str | int, stop: str) -> None:
        writer, kernel = self._writer, self._kernel
        with writer.loop(start, stop) as step:
            left, *right = loader.tiles(step)
            left = converted(writer, kernel.product, left, kernel.left.format)
            if len(right) == 1:
                right = [converted(writer, kernel.product, right[0], kernel.right.format)]
            self._add_step(sums, left, right)

    def _add_step(self, sums: str, left: str, right: list[str]) -> None:
        writer, product = self._writer, self._kernel.product
        writer.line(f"{sums} = {dot(writer, product, left, right, sums)}")
        if self._computes_left and self._request.target.has("wgmma"):
            wait_for(writer, product, sums)

    def _epilogue(self, scope: Scope, row: str, column: str, shape: tuple[int, int]) -> Scope:
        """A scope for some of the results, in which what they need besides the sums is loading."""
        scope = self._grid.over(scope, row, column, shape)
        # A bias is in the cache. Only a small tile has registers to spare for it.
        is_small = self._tile.slice_width == self._tile.columns
        scope.load_ahead(self._kernel.value, self._kernel.axes if is_small else self._kernel.rows)
        return scope

    def _finish(
        self, scope: Scope, row: str, column: str, sums: str, first: Scope | None = None
    ) -> None:
        """Slice by slice, each with the loads of the next under way."""
        rows, width = shape = self._tile.rows, self._tile.slice_width
        slices = slices_of(self._writer, sums, (rows, self._tile.columns), width)
        following = first or self._epilogue(scope, row, column, shape)
        for number, piece in enumerate(slices, 1):
            current = following
            if number < len(slices):
                following = self._epilogue(scope, row, f"{column} + {number * width}", shape)
            self._store(current, piece, shape)

    def _store(self, epilogue: Scope, sums: str, shape: tuple[int, int]) -> None:
        kernel = self._kernel
        epilogue.given(sums).store(kernel.target, kernel.value, shape)


class _DecodingContraction(_Contraction):
    """A product with block-quantized weights. Its main loop keeps the sums transposed."""

    _decoder: TileDecoder

    @property
    def _shape_of_sums(self) -> tuple[int, int]:
        return self._tile.columns, self._tile.rows

    @property
    def _computes_left(self) -> bool:
        return True

    def _loader(self, scope: Scope, row: str, column: str) -> loading.Loader:
        self._decoder = TileDecoder(scope, self._kernel, self._tile, column)
        return super()._loader(scope, row, column)

    def _sum(self, loader: loading.Loader, start: str | int, stop: str) -> str:
        return self._let(f"{super()._sum(loader, start, stop)}.T", "sums")

    def _add_products(self, loader: loading.Loader, sums: str, start: str | int, stop: str) -> None:
        with self._writer.loop(start, stop) as step:
            (rows,) = loader.tiles(step)
            self._add_step(sums, self._decoder.weights(step), [f"{rows}.T"])
