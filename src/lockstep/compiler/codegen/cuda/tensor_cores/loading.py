"""Two ways to bring a contraction's operands to the tensor cores, one step of the sum at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Matrix
from lockstep.compiler.codegen.cuda.padding import taps_inside
from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Tile
from lockstep.compiler.codegen.cuda.tensor_cores.writer import ACROSS, DOWN
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Load
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import substitute
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.kernels import Axes, ContractionKernel, flat_position, volume
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES

_MOST_REORDERED_AXES = 3
# Stands for the guard of the left operand, where that is looked up.
_TAP_IS_INSIDE = ex.load(ex.Tensor("inside", DType.BOOL, ()), ())


def steps_of(kernel: ContractionKernel, tile: Tile) -> list[Size]:
    """The taps and the depth make one loop, so that loads run ahead across the end of a tap."""
    return [volume(kernel.taps), sizes.ceil_divide(kernel.depth.extent, tile.depth)]


def is_padded(kernel: ContractionKernel) -> bool:
    """Whether the left operand has codes other than zero outside its image."""
    return bool(kernel.fill) and kernel.left.load.guard is not ex.TRUE


class ThreadLoader:
    """Each thread works out its own addresses, which suits any layout and any window."""

    def __init__(self, scope: Scope, kernel: ContractionKernel, tile: Tile) -> None:
        loads = _planes(kernel)
        self._kernel, self._tile, self._loads = kernel, tile, loads
        self._steps = steps_of(kernel, tile)
        self._piece, self._place = Index("piece", self._steps[1]), Index("place", tile.depth)
        self._position = self._piece * tile.depth + self._place
        self._across, self._down = (
            scope.over([self._place], 0, tile.depth, x) for x in (ACROSS, DOWN)
        )
        word = taps_inside(kernel, loads[0].guard)
        self._taps_inside = None if word is None else self._across.value(word)
        if self._taps_inside is not None:
            self._loads[0] = Load(loads[0].tensor, loads[0].at, _TAP_IS_INSIDE)

    def tiles(self, step: str) -> list[str]:
        kernel, tile, let = self._kernel, self._tile, self._across.writer.let
        tap, piece = (
            self._across.at((), step).unflatten(step, self._steps) if kernel.taps else ("0", step)
        )
        across, down = (
            x.at(kernel.taps, tap).at([self._piece], piece) for x in (self._across, self._down)
        )
        if self._taps_inside is not None:
            across = across.knowing(_TAP_IS_INSIDE, let(f"({self._taps_inside} >> {tap}) & 1 != 0"))
        left, *right = (
            within_step(x, kernel.depth, self._position, tile.depth) for x in self._loads
        )
        return [
            self._padded(across, across.load(left, (tile.rows, tile.depth), kernel.rows)),
            *(down.load(load, (tile.depth, tile.columns)) for load in right),
        ]

    def _padded(self, scope: Scope, codes: str) -> str:
        """The left tile, with the kernel's `fill` for the zeros that lie outside the image.

        A masked load cannot do that. Its copy would not be asynchronous, and Triton 3.6 spreads the
        sign bit of a constant `other` over the neighbouring bytes of a vector. Triton would fold a
        `where` over the tile into such a load.
        """
        if not is_padded(self._kernel):
            return codes
        guard, fill = self._loads[0].guard, self._kernel.fill
        inside = scope.value(substitute(guard, {self._kernel.depth: self._position}))
        return scope.writer.let(f"{codes} | tl.where({inside}, 0, {fill}).to(tl.int8)", "padded")


def within_step(load: Load, depth: Index, position: Size, step: int) -> Load:
    """The load at a `position` along the depth, which the last `step` may take past its end."""
    guard = substitute(load.guard, {depth: position})
    if sizes.modulo(depth.extent, step) != 0:
        guard &= ex.less(position, depth.extent)
    moved = substitute(Load(load.tensor, load.at, ex.TRUE), {depth: position})
    assert isinstance(moved, Load)
    return Load(load.tensor, moved.at, guard)


class BulkLoader:
    """Hopper's copy engine loads whole tiles of plain matrices, with zeros past their ends."""

    def __init__(
        self, scope: Scope, kernel: ContractionKernel, tile: Tile, corner: Sequence[str]
    ) -> None:
        """`corner` is the tile's first row and column."""
        self._let, self._depth = scope.writer.let, tile.depth
        self._row, self._column = corner
        matrices = matrices_of(kernel)
        assert matrices is not None
        left, *right = matrices
        self._left = scope.writer.descriptor(left, [tile.rows, tile.depth])
        self._right = [scope.writer.descriptor(x, [tile.columns, tile.depth]) for x in right]

    def tiles(self, step: str) -> list[str]:
        first = self._let(f"{step} * {self._depth}", "first")
        return [
            self._let(f"{self._left}.load([{self._row}, {first}])", "loaded"),
            *(self._let(f"{x}.load([{self._column}, {first}]).T", "loaded") for x in self._right),
        ]


Loader = ThreadLoader | BulkLoader


def _planes(kernel: ContractionKernel) -> list[Load]:
    """Those that go to the tensor cores as they are loaded. A `TileDecoder` loads its own."""
    is_decoded = isinstance(kernel.right.format, BlockFormat)
    return [kernel.left.load, *(() if is_decoded else kernel.right.planes)]


def matrices_of(kernel: ContractionKernel) -> list[Matrix] | None:
    """The operands, if all are matrices that the copy engine can read."""
    if kernel.batch or kernel.taps or not isinstance(kernel.depth.extent, int):
        return None
    left, *right = _planes(kernel)
    matrices = [matrix_of(left, kernel.rows, kernel.depth)]
    matrices += [matrix_of(x, (kernel.column,), kernel.depth) for x in right]
    return None if None in matrices else [x for x in matrices if x is not None]


def rows_in_memory_order(kernel: ContractionKernel, left: Load) -> Axes:
    """The order of the rows that makes the left operand a matrix, if one does."""
    orders = itertools.permutations(kernel.rows) if len(kernel.rows) <= _MOST_REORDERED_AXES else ()
    return next((x for x in orders if matrix_of(left, x, kernel.depth) is not None), kernel.rows)


def matrix_of(load: Load, axes: Axes, depth: Index) -> Matrix | None:
    """With a row for each position of the `axes`, if TMA can address the elements so."""
    stride = sizes.stride_along(load.at[0], axes[-1]) if axes else None
    if (
        load.guard is not ex.TRUE
        or not isinstance(stride, int)
        or stride < sizes.high(depth.extent)
    ):
        return None
    line = flat_position(axes)
    is_aligned = stride * load.tensor.dtype.itemsize % VECTOR_BYTES == 0
    if not is_aligned or load.at[0] != line * stride + depth:
        return None
    return Matrix(load.tensor, volume(axes), depth.extent, stride)
