"""Scatters that combine float32 updates along short rows, each with indices of its own.

Only the updates of one row can collide. So a block keeps a tile of whole rows in shared memory, and
applies their updates chunk by chunk, without a partition. Sparse ones go straight to the output.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import MOST_32_BIT_ITEMS, exceeds, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.rounds import Entry, Rounds, shared_bytes
from lockstep.compiler.codegen.cuda.scattering.targets import address_of_slot, offset_by_slot
from lockstep.compiler.codegen.cuda.spreading import load_ahead, number_of
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

_THREADS, _CHUNK, _REGISTERS = 512, 2048, 64
_CELLS, _MOST_RESIDENT = 2 * _CHUNK, 22 << 10
# A tile's chunks follow each other, so it takes short rows, or many, to fill the card.
_MOST_STEPS, _MANY_ROWS, _MOST_STEPS_OF_MANY = 4096, 63, 32768
# More crowded updates take too many rounds, and sparser ones do not repay a copy of their rows.
_MOST_UPDATES_FOR_A_TARGET, _MOST_TARGETS_FOR_AN_UPDATE = 4, 16
_FEWEST_TARGETS_FOR_A_SPARSE_UPDATE = 4


def _room(request: Request) -> int:
    """The floats that a block can keep."""
    left = request.target.shared_memory - shared_bytes(_CELLS)
    return min(left // DType.FLOAT32.itemsize, _MOST_RESIDENT)


def suits_row_tiles(request: Request, kernel: ScatterKernel) -> Size:
    """1 or 0."""
    if not _has_rows_apart(kernel) or offset_by_slot(kernel) is None:
        return 0
    steps, slots = volume(kernel.steps), kernel.slots.extent
    are_many = exceeds(volume(kernel.rows), _MANY_ROWS)
    return none_is_positive(
        steps - _MOST_STEPS - are_many * (_MOST_STEPS_OF_MANY - _MOST_STEPS),
        steps - _MOST_UPDATES_FOR_A_TARGET * slots,
        slots - sizes.minimum(_MOST_TARGETS_FOR_AN_UPDATE * steps, _room(request)),
    )


def suits_sparse_rows(kernel: ScatterKernel) -> Size:
    """1 or 0."""
    if not _has_rows_apart(kernel):
        return 0
    steps = volume(kernel.steps)
    return none_is_positive(
        steps - _MOST_STEPS,
        _FEWEST_TARGETS_FOR_A_SPARSE_UPDATE * steps - kernel.slots.extent,
        kernel.elements.extent - MOST_32_BIT_ITEMS,
    )


def _has_rows_apart(kernel: ScatterKernel) -> bool:
    is_float32 = kernel.output.dtype is DType.FLOAT32
    return is_float32 and not (kernel.sharers or kernel.has_adjacent_rows)


def build_row_tiles(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    fitting = _room(request) // sizes.maximum(kernel.slots.extent, 1)
    return [_Tiles(request, kernel, fitting).build_resident(_room(request), chosen)]


def build_sparse_rows(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    for_each_block = sizes.ceil_divide(volume(kernel.rows), request.target.multiprocessors)
    return [_Tiles(request, kernel, for_each_block).build_in_place(chosen)]


class _Tiles:
    """A tile has enough rows for a chunk, up to `most_rows`. All in it counts row by row."""

    def __init__(self, request: Request, kernel: ScatterKernel, most_rows: Size) -> None:
        self._frame = frame = Frame(request, _THREADS, is_pass=True)
        self._function, self._kernel = frame.function, kernel
        filling = _CHUNK // sizes.maximum(volume(kernel.steps), 1)
        self._height = frame.planned(sizes.maximum(sizes.minimum(filling, most_rows), 1))
        self._count = sizes.ceil_divide(volume(kernel.rows), self._height)
        self._places = frame.places_by_warp(_CHUNK)
        frame.function.allow_registers(_REGISTERS)

    def build_resident(self, room: int, chosen: Size) -> Built:
        frame, kernel = self._frame, self._kernel
        totals = frame.held(frame.shared(FLOAT, room))
        rounds = self._rounds(totals)

        def target_of(point: Renderer) -> Value:
            first = (number_of(point, kernel.rows) - top) * point.size(kernel.slots.extent)
            return first + point.value(kernel.slot)

        with frame.pieces(frame.planned(self._count)) as tile:
            top = tile * frame.scope.size(self._height)
            self._load(totals, top)
            self._apply(rounds, top, target_of)
            self._store(totals, top)
        return frame.built(self._count * chosen)

    def build_in_place(self, chosen: Size) -> Built:
        frame, kernel = self._frame, self._kernel
        rounds = self._rounds(frame.scope.buffers[kernel.output])
        with frame.pieces(frame.planned(self._count)) as tile:
            top = tile * frame.scope.size(self._height)
            self._apply(rounds, top, lambda point: point.size(kernel.target.at[0]))
        return frame.built(self._count * chosen)

    def _rounds(self, totals: Value) -> Rounds:
        frame, operation = self._frame, self._kernel.operation
        assert operation is not None
        targets = frame.word(self._height * self._kernel.slots.extent)
        return Rounds(frame, operation, totals, count=_CHUNK, cells=_CELLS, targets=targets)

    def _chunks(self, length: Size) -> AbstractContextManager[Value]:
        stop = self._frame.word(self._height * length)
        return self._function.loop(0, stop, _CHUNK)

    def _locate(self, top: Value, position: Value, length: Size) -> tuple[Renderer, Value, Value]:
        """A scope at its row, its place in a row of that `length`, and whether it exists.

        One past the end repeats another, so that no branch keeps loads from overlapping.
        """
        function, kernel, scope = self._function, self._kernel, self._frame.scope
        rows, height = scope.size(volume(kernel.rows)), scope.size(self._height)
        row, place = unflatten(scope, position, (self._height, length))
        existing = function.low_word(function.minimum(top + row, rows - 1))
        return at_position(scope, kernel.rows, existing), place, (row < height) & (top + row < rows)

    def _apply(self, rounds: Rounds, top: Value, target_of: Callable[[Renderer], Value]) -> None:
        kernel, steps = self._kernel, volume(self._kernel.steps)
        with self._chunks(steps) as start:
            located = [self._locate(top, start + place, steps) for place in self._places]
            points = [at_position(row, kernel.steps, step) for row, step, _ in located]
            load_ahead(points, kernel.slot, kernel.value)
            entries = [
                Entry(
                    waits=exists & point.value(kernel.target.guard),
                    target=self._function.low_word(target_of(point)),
                    place=place,
                    value=point.value(kernel.value),
                )
                for point, place, (*_, exists) in zip(points, self._places, located, strict=True)
            ]
            rounds.apply(entries)

    def _element(self, top: Value, position: Value) -> tuple[Value, Value]:
        """Its address in the output, and whether it exists."""
        row, slot, exists = self._locate(top, position, self._kernel.slots.extent)
        return address_of_slot(row, self._kernel, slot), exists

    def _load(self, totals: Value, top: Value) -> None:
        function = self._function
        with self._chunks(self._kernel.slots.extent) as start:
            elements = [self._element(top, start + place) for place in self._places]
            values = [function.load(FLOAT, address) for address, _ in elements]
            for place, (_, exists), value in zip(self._places, elements, values, strict=True):
                with function.when(exists):
                    function.store(value, totals, start + place)

    def _store(self, totals: Value, top: Value) -> None:
        """Each thread stores the places that it will load next, so no barrier need follow."""
        function = self._function
        with self._chunks(self._kernel.slots.extent) as start:
            for place in self._places:
                address, exists = self._element(top, start + place)
                with function.when(exists):
                    function.store(function.load(FLOAT, totals, start + place), address)
