"""Scatters that combine float32 updates in many rows, each with indices of its own.

Only the updates of one row can collide. So a block takes a tile of whole rows, and applies their
updates chunk by chunk: in shared memory if the rows fit there, and else straight to the output.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.rounds import Entry, Rounds
from lockstep.compiler.codegen.cuda.targets import number_of
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, I64, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_THREADS, _CHUNK, _REGISTERS = 1024, 2048, 32
# The floats that fit beside the table of the rounds on any card, and on those from Ampere on.
_RESIDENT, _MANY_RESIDENT, _ROOM_FOR_MANY = 7 << 10, 20 << 10, 99 << 10
# So many adjacent rows fill a sector with their int64 indices, and twice as many with floats.
_ADJACENT_ROWS = 4
# A tile's chunks follow each other, so it takes short ones, and many, to fill the card.
_MOST_STEPS, _FEWEST_TILES = 8192, 128
_MANY_ROWS, _MOST_STEPS_OF_MANY = 63, 32768
# More crowded updates take too many rounds, and sparser ones do not repay a copy of their rows.
_MOST_UPDATES_FOR_A_TARGET, _MOST_TARGETS_FOR_AN_UPDATE = 4, 4


def suits_row_tiles(kernel: ScatterKernel) -> Size:
    """1 or 0."""
    if kernel.output.dtype is not DType.FLOAT32 or kernel.owners != kernel.rows or not kernel.rows:
        return 0
    steps = volume(kernel.steps)
    # Rows that lie apart fill whole sectors by themselves.
    are_many = 0 if kernel.has_adjacent_rows else exceeds(volume(kernel.rows), _MANY_ROWS)
    return none_is_positive(
        steps - _MOST_STEPS - are_many * (_MOST_STEPS_OF_MANY - _MOST_STEPS),
        steps - _MOST_UPDATES_FOR_A_TARGET * kernel.slots.extent,
        kernel.elements.extent - DType.INT32.limits[1],
    )


def build_row_tiles(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    room = _MANY_RESIDENT if request.target.shared_memory >= _ROOM_FOR_MANY else _RESIDENT
    fits = _suits_shared_memory(kernel, room)
    ways = [(chosen * fits, room), (chosen * (1 - fits), 0)]
    return [_Tiles(request, kernel, room=x).build(runs) for runs, x in ways if runs != 0]


def _offset_by_slot(kernel: ScatterKernel) -> Size | None:
    """Where a row's element lies in the output, if data gives the slot as one index."""
    slots = [x for x in kernel.target.computed if x.value is kernel.slot]
    offset = sizes.substitute(kernel.target.at[0], dict.fromkeys(slots, kernel.slots))
    return offset if slots and sizes.indices_of(offset).isdisjoint(kernel.steps) else None


def _suits_shared_memory(kernel: ScatterKernel, room: int) -> Size:
    if _offset_by_slot(kernel) is None:
        return 0
    slots, fewest = kernel.slots.extent, _ADJACENT_ROWS - 1 if kernel.has_adjacent_rows else 1
    return none_is_positive(
        fewest * slots - room, slots - _MOST_TARGETS_FOR_AN_UPDATE * volume(kernel.steps)
    )


def _height(kernel: ScatterKernel, room: int) -> Size:
    """A tile's rows: enough for a chunk, and whole sectors unless that leaves too few tiles."""
    multiple: Size = 1
    if kernel.has_adjacent_rows:
        most = _ADJACENT_ROWS * (2 if room else 1)
        multiple = sizes.clamp(volume(kernel.rows) // _FEWEST_TILES, 1, most)
    filling = _CHUNK // sizes.maximum(volume(kernel.steps), 1)
    height = sizes.maximum(filling // multiple, 1) * multiple
    return sizes.clamp(room // sizes.maximum(kernel.slots.extent, 1), 1, height) if room else height


class _Tiles:
    """A tile's updates count in memory order, and so do its elements if it has `room` for them."""

    def __init__(self, request: Request, kernel: ScatterKernel, *, room: int) -> None:
        self._frame = frame = Frame(request, _THREADS, is_pass=True)
        self._function, self._kernel, self._is_resident = frame.function, kernel, room > 0
        self._height = _height(kernel, room)
        self._places = [frame.thread + first for first in range(0, _CHUNK, _THREADS)]
        output = frame.scope.buffers[kernel.output]
        self._totals = frame.shared(FLOAT, room) if room else output
        frame.function.allow_registers(_REGISTERS)

    def build(self, chosen: Size) -> Built:
        frame, kernel, size = self._frame, self._kernel, self._frame.scope.size
        assert kernel.operation is not None
        rounds = Rounds(frame, kernel.operation, self._totals, _CHUNK, is_short=False)
        tiles = sizes.ceil_divide(volume(kernel.rows), self._height)
        with frame.pieces(tiles) as tile:
            top = tile * size(self._height)
            if self._is_resident:
                self._load(top)
            with self._chunks(volume(kernel.steps)) as start:
                entries = [self._entry(top, start, place) for place in self._places]
                rounds.clear()
                frame.barrier()
                rounds.apply(entries)
                frame.barrier()
            if self._is_resident:
                self._store(top)
        return frame.built(tiles * chosen)

    def _chunks(self, length: Size) -> AbstractContextManager[Value]:
        return self._function.loop(0, self._frame.scope.size(self._height * length), _CHUNK)

    def _locate(self, top: Value, position: Value, length: Size) -> tuple[Renderer, Value, Value]:
        """A scope at its row, its place in a row of that `length`, and whether it exists.

        One past the end repeats another, so that no branch keeps loads from overlapping.
        """
        function, kernel, scope = self._function, self._kernel, self._frame.scope
        rows, height, count = map(scope.size, (volume(kernel.rows), self._height, length))
        number, width = map(self._narrow, (position, height if kernel.has_adjacent_rows else count))
        major, minor = (function.convert("zext", x, I64) for x in (number // width, number % width))
        place, row = (major, minor) if kernel.has_adjacent_rows else (minor, major)
        point = at_position(scope, kernel.rows, self._narrow(function.minimum(top + row, rows - 1)))
        exists = (row < height) & (top + row < rows) & (place < count)
        return point, function.minimum(place, count - 1), exists

    def _narrow(self, number: Value) -> Value:
        return self._function.convert("trunc", number, I32)

    def _entry(self, top: Value, start: Value, place: Value) -> Entry:
        kernel, size = self._kernel, self._frame.scope.size
        row, step, exists = self._locate(top, start + place, volume(kernel.steps))
        point = at_position(row, kernel.steps, step)
        target = point.size(kernel.target.at[0])
        if self._is_resident:
            own, slot = number_of(row, kernel.rows) - top, point.value(kernel.slot)
            if kernel.has_adjacent_rows:
                target = slot * size(self._height) + own
            else:
                target = own * size(kernel.slots.extent) + slot
        return Entry(
            waits=self._function.variable(exists & point.value(kernel.target.guard)),
            target=self._narrow(target),
            order=self._narrow(place),
            value=point.value(kernel.value),
        )

    def _element(self, top: Value, position: Value) -> tuple[Value, Value]:
        """Its address in the output, and whether it exists."""
        kernel, offset = self._kernel, _offset_by_slot(self._kernel)
        assert offset is not None
        row, slot, exists = self._locate(top, position, kernel.slots.extent)
        return row.address(kernel.target, row.at([(kernel.slots, slot)]).size(offset)), exists

    def _load(self, top: Value) -> None:
        function = self._function
        with self._chunks(self._kernel.slots.extent) as start:
            elements = [self._element(top, start + place) for place in self._places]
            values = [function.load(FLOAT, address) for address, _ in elements]
            for place, (_, exists), value in zip(self._places, elements, values, strict=True):
                with function.when(exists):
                    function.store(value, self._totals, start + place)

    def _store(self, top: Value) -> None:
        """Each thread stores the places that it will load next, so no barrier need follow."""
        function = self._function
        with self._chunks(self._kernel.slots.extent) as start:
            for place in self._places:
                address, exists = self._element(top, start + place)
                with function.when(exists):
                    function.store(function.load(FLOAT, self._totals, start + place), address)
