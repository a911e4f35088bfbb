"""Scatters that combine float32 updates in many short rows, each with indices of its own.

Only the updates of one row can collide. So a block takes a tile of whole rows, and applies their
updates chunk by chunk, straight to the output.
"""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.rounds import Entry, Rounds
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_THREADS, _CHUNK, _REGISTERS = 512, 2048, 40
# The int64 indices of so many adjacent rows fill a sector.
_ADJACENT_ROWS = 4
# A longer tile needs others beside it to fill the card.
_MOST_CHUNKS_ALONE, _FEWEST_TILES = 4, 64
# More crowded updates take too many rounds.
_MOST_UPDATES_FOR_A_TARGET = 4


def _height(kernel: ScatterKernel) -> Size:
    """The rows of a tile."""
    multiple = _ADJACENT_ROWS if kernel.has_adjacent_rows else 1
    filling = _CHUNK // multiple // sizes.maximum(volume(kernel.steps), 1)
    return sizes.maximum(filling, 1) * multiple


def suits_row_tiles(kernel: ScatterKernel) -> Size:
    """1 or 0."""
    if kernel.output.dtype is not DType.FLOAT32 or kernel.owners != kernel.rows or not kernel.rows:
        return 0
    steps, fewest = volume(kernel.steps), _ADJACENT_ROWS if kernel.has_adjacent_rows else 1
    return none_is_positive(
        sizes.minimum(
            fewest * steps - _MOST_CHUNKS_ALONE * _CHUNK,
            fewest * _FEWEST_TILES - volume(kernel.rows),
        ),
        steps - _MOST_UPDATES_FOR_A_TARGET * kernel.slots.extent,
        sizes.maximum(kernel.elements.extent, fewest * steps + _CHUNK) - DType.INT32.limits[1],
    )


def build_row_tiles(request: Request, kernel: ScatterKernel, chosen: Size) -> Built:
    assert kernel.operation is not None
    frame, height = Frame(request, _THREADS, is_pass=True), _height(kernel)
    function, size, output = frame.function, frame.scope.size, frame.scope.buffers[kernel.output]
    function.allow_registers(_REGISTERS)
    rounds = Rounds(frame, kernel.operation, output, _CHUNK, is_short=False)
    tiles = sizes.ceil_divide(volume(kernel.rows), height)
    with (
        frame.pieces(tiles) as tile,
        function.loop(0, size(height * volume(kernel.steps)), _CHUNK) as start,
    ):
        places = [frame.thread + first for first in range(0, _CHUNK, _THREADS)]
        entries = [_entry(frame, kernel, tile * size(height), start, place) for place in places]
        rounds.clear()
        frame.barrier()
        rounds.apply(entries)
        frame.barrier()
    return frame.built(tiles * chosen)


def _entry(frame: Frame, kernel: ScatterKernel, top: Value, start: Value, place: Value) -> Entry:
    """A tile's updates count in memory order. One past the end repeats another, with no branch."""
    function, size = frame.function, frame.scope.size
    rows, steps, height = map(size, (volume(kernel.rows), volume(kernel.steps), _height(kernel)))

    def narrow(number: Value) -> Value:
        return function.convert("trunc", number, I32)

    position, width = narrow(start + place), narrow(height if kernel.has_adjacent_rows else steps)
    major, minor = (function.convert("zext", x, I64) for x in (position // width, position % width))
    step, row = (major, minor) if kernel.has_adjacent_rows else (minor, major)
    point = at_position(frame.scope, kernel.rows, function.minimum(top + row, rows - 1))
    point = at_position(point, kernel.steps, function.minimum(step, steps - 1))
    exists = (row < height) & (top + row < rows) & (step < steps)
    return Entry(
        waits=function.variable(exists & point.value(kernel.target.guard)),
        target=narrow(point.size(kernel.target.at[0])),
        order=narrow(place),
        value=point.value(kernel.value),
    )
