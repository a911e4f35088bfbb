"""The epilogue of a consumer warpgroup, which finishes and stores its sums slice by slice."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.codegen.built import Matrix
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.tensor_cores import gluon, loading
from lockstep.compiler.codegen.cuda.tensor_cores.grid import Grid, slices_of
from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import (
    GROUP_ROWS,
    SLICE_BYTES,
    SPARE_CONSUMER_REGISTERS,
    Tile,
)
from lockstep.compiler.codegen.cuda.tensor_cores.warpgroups import GROUP, TEAM, Sums
from lockstep.compiler.codegen.cuda.tensor_cores.writer import stored, type_name
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.traversal import cost_of, loads_in
from lockstep.compiler.schedule.kernels import ContractionKernel
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES

_WIDEST_SLICE = 64
# An epilogue of more instructions for a thread is a loop over its slices, which compiles faster and
# fits the instruction cache.
_MOST_UNROLLED_COST = 1300
_REGISTER_BYTES = 4


class SlicedEpilogue:
    """A slice goes through shared memory where that has room, and from there by TMA if it can."""

    def __init__(
        self,
        writer: gluon.GluonWriter,
        request: Request,
        kernel: ContractionKernel,
        tile: Tile,
        grid: Grid,
    ) -> None:
        self._writer, self._kernel, self._tile, self._grid = writer, kernel, tile, grid
        self._dtype = stored(kernel.target.tensor.dtype)
        self._width = min(SLICE_BYTES // GROUP_ROWS // self._dtype.itemsize, _WIDEST_SLICE)
        self._shape = GROUP_ROWS, self._width
        self._layout = gluon.product_layout(self._width, kernel.product.left.itemsize)
        self._is_staged = not kernel.product.has_partial_sums
        matrix = _result_as_matrix(request, kernel) if self._is_staged else None
        count = tile.teams * tile.groups
        self._bulk = matrix and writer.staged(matrix, [*self._shape], count)
        self._is_loop = cost_of(kernel.value) * tile.sums_of_a_thread > _MOST_UNROLLED_COST
        spare = tile.consumer_registers - tile.sums_of_a_thread - SPARE_CONSUMER_REGISTERS
        self._slices_ahead = spare // max(_loaded_registers(kernel, self._width), 1)

    def load_ahead(self, scope: Scope, row: str, column: str) -> list[Scope]:
        """Scopes for the first slices, whose loads the main loop hides if it has the registers."""
        product = self._kernel.product
        if self._is_loop or product.has_partial_sums or product.has_rough_sums:
            return []
        corners = self._corners(row, column)[: self._slices_ahead]
        return [self._loading(scope, *corner) for corner in corners]

    def finish(
        self, scope: Scope, row: str, column: str, sums: Sequence[Sums], ahead: Sequence[Scope]
    ) -> None:
        writer, across = self._writer, self._tile.columns // self._width
        slices = [
            writer.let(f"tl.convert_layout({piece}, {self._layout})", "sums")
            for x in sums
            for piece in slices_of(writer, x.name, (GROUP_ROWS, x.width), self._width)
        ]
        if not self._is_loop:
            self._finish_slices(scope, self._corners(row, column), slices, ahead)
            return
        stride = across if self._tile.strips > 1 else 1
        with writer.loop(0, len(slices), stride) as first:
            row = writer.let(f"{row} + {first} // {across} * {GROUP_ROWS}", "row")
            column = writer.let(f"{column} + {first} % {across} * {self._width}", "column")
            self._finish_slices(scope, self._corners(row, column)[:stride], slices[:stride], [])
            # Registers cannot be indexed, so the later slices move up.
            for earlier, later in zip(slices, slices[stride:], strict=False):
                writer.line(f"{earlier} = {later}")

    def drain(self) -> None:
        """Waits until TMA has read this warpgroup's last slice."""
        if self._bulk:
            self._writer.line("tma.store_wait(0)")

    def _corners(self, row: str, column: str) -> list[tuple[str, str]]:
        """Those of all slices, strip after strip."""
        return [
            (f"{row} + {strip * GROUP_ROWS}", f"{column} + {offset}")
            for strip in range(self._tile.strips)
            for offset in range(0, self._tile.columns, self._width)
        ]

    def _finish_slices(
        self,
        scope: Scope,
        corners: Sequence[tuple[str, str]],
        slices: Sequence[str],
        ahead: Sequence[Scope],
    ) -> None:
        scopes = list(ahead)
        for number, (sums, corner) in enumerate(zip(slices, corners, strict=True)):
            # Outside a loop, two finished slices leave the registers for the loads of one more.
            freed = 0 if self._is_loop else (number + 1) // 2
            end = number + max(self._slices_ahead + freed, 1)
            scopes += [self._loading(scope, *x) for x in corners[len(scopes) : end]]
            self._store(scope, *corner, scopes[number].given(sums))

    def _loading(self, scope: Scope, row: str, column: str) -> Scope:
        self._writer.layout = self._layout
        inner = self._grid.over(scope, row, column, self._shape)
        inner.load_ahead(self._kernel.value, self._kernel.axes)
        return inner

    def _store(self, scope: Scope, row: str, column: str, inner: Scope) -> None:
        writer, kernel = self._writer, self._kernel
        writer.layout = self._layout
        result = writer.let(f"{inner.value(kernel.value)}.to({type_name(self._dtype)})", "result")
        if self._bulk:
            self._store_in_bulk(*self._bulk, result, f"[{row}, {column}]")
            return
        if self._is_staged and self._dtype.itemsize < DType.FLOAT32.itemsize:
            # As the sums lie, a row's four threads would write less than a sector.
            writer.layout = gluon.vector_layout(self._width, self._dtype.itemsize)
            result = writer.let(f"tl.convert_layout({result}, {writer.layout})", "result")
            inner = self._grid.over(scope, row, column, self._shape)
        inner.knowing(kernel.value, result).store(kernel.target, kernel.value, self._shape)

    def _store_in_bulk(self, descriptor: str, boxes: str, result: str, corner: str) -> None:
        writer = self._writer
        box = writer.let(f"{boxes}.index({TEAM} * {self._tile.groups} + {GROUP})", "box")
        self.drain()
        writer.synchronize()
        writer.line(f"{box}.store({result})")
        writer.fence()
        writer.synchronize()
        writer.line(f"bulk_store({descriptor}, {corner}, {box})")


def _loaded_registers(kernel: ContractionKernel, width: int) -> int:
    """For one slice. A thread has a quarter of its columns, in two rows."""
    loads = [x for x in loads_in(kernel.value) if kernel.column in x.indices]
    rows = [1 if x.indices.isdisjoint(kernel.rows) else 2 for x in loads]
    nbytes = sum(count * x.tensor.dtype.itemsize for count, x in zip(rows, loads, strict=True))
    return nbytes * width // (4 * _REGISTER_BYTES)


def _result_as_matrix(request: Request, kernel: ContractionKernel) -> Matrix | None:
    """If TMA can write it, which it does in whole vectors."""
    buffer = kernel.target.tensor
    has_whole_vectors = (
        sizes.modulo(kernel.column.extent * buffer.dtype.itemsize, VECTOR_BYTES) == 0
    )
    if not (has_whole_vectors and buffer in request.aligned_buffers):
        return None
    is_known = buffer.dtype.itemsize <= DType.FLOAT32.itemsize and buffer.dtype is not DType.BOOL
    return loading.matrix_of(kernel.target, kernel.rows, kernel.column) if is_known else None
