"""Maps that read along one axis and write along another, through tiles in shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.folds import unflatten
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import cost_of, loads_in
from lockstep.compiler.schedule.kernels import LoopKernel, volume

_THREADS, _STEPS = 128, 8
# Below these, the caches make up for the strides: a thread's neighbours use the rest of a sector.
_SHORTEST_SIDE, _FEWEST_ELEMENTS = 16, 1 << 17
# The tiles of so many loads of 64 bits fit the 48 KB that every card has.
_MOST_STAGED = 4
_MOST_UNROLLED_COST = 64


@dataclass(frozen=True)
class Transposition:
    """The `staged` loads are contiguous along `read`, and the result along `written`."""

    kernel: LoopKernel
    read: Index
    written: Index
    staged: tuple[ex.Load, ...]

    @property
    def is_worth_tiles(self) -> Size:
        """1 or 0."""
        side = sizes.minimum(self.read.extent, self.written.extent)
        return exceeds(side, _SHORTEST_SIDE - 1) * exceeds(
            volume(self.kernel.rows), _FEWEST_ELEMENTS
        )


def find_transposition(kernel: LoopKernel) -> Transposition | None:
    if kernel.folds or kernel.inner or len(kernel.rows) < 2:
        return None
    *others, written = kernel.rows
    strided = [
        load
        for load in loads_in(kernel.value)
        if not load.computed and sizes.stride_along(load.at[0], written) not in (None, 0, 1, -1)
    ]
    for read in reversed(others):
        staged = tuple(x for x in strided if sizes.stride_along(x.at[0], read) == 1)
        if 0 < len(staged) <= _MOST_STAGED:
            return Transposition(kernel=kernel, read=read, written=written, staged=staged)
    return None


def build_tiles(request: Request, transposition: Transposition, chosen: Size) -> Built:
    frame = Frame(request, _THREADS)
    return frame.built(_Tiles(frame, transposition).emit() * chosen)


class _Tiles:
    """A block takes a square tile, whose side is a warp."""

    # Longer than a side, so that the threads down a column use different banks.
    _PITCH = WARP + 1

    def __init__(self, frame: Frame, transposition: Transposition) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, transposition.kernel
        self._sides = transposition.read, transposition.written
        self._tiles = {
            load: frame.shared(llvm.type_of(load.dtype), WARP * self._PITCH)
            for load in transposition.staged
        }
        self._line, self._place = frame.thread // WARP, frame.thread & (WARP - 1)

    def emit(self) -> Size:
        frame = self._frame
        outer = [axis for axis in self._kernel.rows if axis not in self._sides]
        extents = [x.extent for x in outer] + [
            sizes.ceil_divide(x.extent, WARP) for x in self._sides
        ]
        with frame.pieces(sizes.product(extents)) as piece:
            *indices, read_tile, written_tile = unflatten(frame.scope, piece, extents)
            scope = frame.scope.at(zip(outer, indices, strict=True))
            corner = read_tile * WARP, written_tile * WARP
            self._stage(scope, corner)
            frame.barrier()
            self._write(scope, corner)
            frame.barrier()
        return sizes.product(extents)

    def _point(self, scope: Renderer, read: Value, written: Value) -> Renderer:
        """One past an edge repeats the edge."""
        return scope.at(
            (axis, self._function.minimum(index, scope.size(axis.extent - 1)))
            for axis, index in zip(self._sides, (read, written), strict=True)
        )

    def _lines(self) -> list[Value]:
        return [self._line + first for first in range(0, WARP, WARP // _STEPS)]

    def _stage(self, scope: Renderer, corner: tuple[Value, Value]) -> None:
        lines = self._lines()
        points = [self._point(scope, corner[0] + self._place, corner[1] + x) for x in lines]
        for load, tile in self._tiles.items():
            # All loads are in flight before the first store has to wait for one.
            values = [point.value(load) for point in points]
            for line, value in zip(lines, values, strict=True):
                self._function.store(value, tile, line * self._PITCH + self._place)

    def _write(self, scope: Renderer, corner: tuple[Value, Value]) -> None:
        function, kernel = self._function, self._kernel
        with self._batches_of_lines() as lines:
            results = []
            for line in lines:
                read, written = corner[0] + line, corner[1] + self._place
                point, place = self._point(scope, read, written), self._place * self._PITCH + line
                for load, tile in self._tiles.items():
                    point.define(load, function.load(llvm.type_of(load.dtype), tile, place))
                ends = [scope.size(axis.extent) for axis in self._sides]
                exists = (read < ends[0]) & (written < ends[1])
                results.append((point, exists, point.value(kernel.value)))
            for point, exists, value in results:
                with function.when(exists):
                    point.at([]).store(kernel.target, value)

    @contextlib.contextmanager
    def _batches_of_lines(self) -> Iterator[list[Value]]:
        """All at once, unless that would repeat much code."""
        if cost_of(self._kernel.value) <= _MOST_UNROLLED_COST:
            yield self._lines()
        else:
            with self._function.loop(self._line, WARP, WARP // _STEPS) as line:
                yield [line]
