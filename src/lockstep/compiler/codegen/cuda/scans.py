"""Scans: a thread for each row, or a block for each tile of a long one."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, busy_grid, choose_by, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, thread_for_each
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I64, Operand, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.codegen.llvm.scans import (
    CHUNK,
    TILE,
    is_strictly_serial,
    running_scan,
    scan_row,
)
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScanKernel, volume

_THREADS = TILE // CHUNK
# A thread keeps a row up to this length, and any if its neighbours in memory are so many.
_SHORT_ROW, _MANY_ROWS = 128, 1024
# Loads past a row's end repeat its last term, so a tiny row has fewer in flight.
_TINY_ROW, _FEW_AT_ONCE = 4, 2
# A row is cut into parts until there are about so many blocks.
_BLOCKS = 1024
_WIDEST_SUM = 8


def build_scan(request: Request, kernel: ScanKernel) -> list[Built]:
    length, rows = kernel.step.extent, volume(kernel.rows)
    in_blocks = 0 if is_strictly_serial(kernel) else exceeds(length, _SHORT_ROW)
    if kernel.has_adjacent_rows:
        in_blocks *= 1 - exceeds(rows, _MANY_ROWS - 1)
    built = []
    if in_blocks != 1:
        few, many = (loads_at_once(kernel.value, length, x) for x in (_FEW_AT_ONCE, CHUNK))
        built += [
            _build_for_single_threads(request, kernel, at_once, fits * (1 - in_blocks))
            for fits, at_once in choose_by(length, [(_TINY_ROW, few)], many)
        ]
    if in_blocks != 0:
        tiles = sizes.ceil_divide(length, TILE)
        parts = sizes.clamp(_BLOCKS // sizes.maximum(rows, 1), 1, tiles)
        if (is_cut := exceeds(parts, 1) * in_blocks) != 0:
            built.append(_TileScan(request, kernel).totals(tiles, is_cut))
        built.append(_TileScan(request, kernel).results(tiles, parts, in_blocks))
    return built


def _build_for_single_threads(
    request: Request, kernel: ScanKernel, at_once: int, chosen: Size
) -> Built:
    # Small blocks spread few rows over more multiprocessors.
    frame = Frame(request, 2 * WARP)
    pieces = thread_for_each(frame, kernel.rows, lambda row: scan_row(row, kernel, at_once))
    pieces = busy_grid(request, pieces, frame.threads)
    return frame.built(sizes.if_nonempty(pieces, kernel.step.extent) * chosen)


class _TileScan:
    """Each thread has one chunk of a tile. Terms pass through shared memory, for coalescing."""

    def __init__(self, request: Request, kernel: ScanKernel) -> None:
        self._frame = frame = Frame(request, _THREADS, is_pass=True)
        self._function, self._kernel = frame.function, kernel
        self._running = running_scan(frame.scope, kernel)
        self._type, self._wide = llvm.type_of(kernel.value.dtype), self._running.neutral.type
        # One more element for each chunk keeps the threads on different banks.
        self._terms = frame.shared(self._type, TILE + _THREADS)
        self._chunk_totals = frame.shared(self._wide, _THREADS)
        self._group_totals, self._carried = (frame.shared(self._wide, x) for x in (CHUNK, 1))
        self._length = frame.scope.size(kernel.step.extent)

    def totals(self, tiles: Size, chosen: Size) -> Built:
        """The first pass, which leaves the total of each tile in scratch memory."""
        frame, function, rows = self._frame, self._function, self._kernel.rows
        pieces = volume(rows) * tiles
        with frame.pieces(pieces) as piece:
            count = frame.scope.size(tiles)
            self._add_up(at_position(frame.scope, rows, piece // count), piece % count)
            with function.when(frame.thread.equals(0)):
                function.store(self._sum(self._group_totals, 0, CHUNK), frame.scratch, piece)
        return frame.built(pieces * chosen, scratch=pieces * chosen * _WIDEST_SUM)

    def results(self, tiles: Size, parts: Size, chosen: Size) -> Built:
        frame, function, rows = self._frame, self._function, self._kernel.rows
        pieces = volume(rows) * parts
        with frame.pieces(pieces) as piece:
            count, cuts = frame.scope.size(tiles), frame.scope.size(parts)
            row, part = at_position(frame.scope, rows, piece // cuts), piece % cuts
            first, end = part * count // cuts, (part + 1) * count // cuts
            carry = self._total_of_tiles(piece // cuts * count, first)
            with function.loop(first, end) as tile:
                self._scan_tile(row, tile, carry)
        return frame.built(pieces * chosen)

    def _total_of_tiles(self, start: Value, count: Value) -> llvm.Variable:
        """In the block's first thread."""
        frame, function = self._frame, self._function
        total = function.variable(self._running.neutral)
        with function.loop(0, count, _THREADS) as first:
            own = start + function.minimum(first + frame.thread, count - 1)
            fetched = function.load(self._wide, frame.scratch, own)
            function.store(fetched, self._chunk_totals, frame.thread)
            frame.barrier()
            with (
                function.when(frame.thread.equals(0)),
                function.loop(0, function.minimum(count - first, _THREADS)) as number,
            ):
                term = function.load(self._wide, self._chunk_totals, number)
                total.set(self._running.merge(total.get(), term))
            frame.barrier()
        return total

    def _scan_tile(self, row: Renderer, tile: Value, carry: llvm.Variable) -> None:
        frame, function, merge = self._frame, self._function, self._running.merge
        with function.when(frame.thread.equals(0)):
            function.store(carry.get(), self._carried)
        prefixes, earlier_chunks = self._add_up(row, tile)
        earlier_groups = self._sum(self._group_totals, 0, frame.thread // CHUNK)
        tiles = function.load(self._wide, self._carried)
        base = merge(merge(tiles, earlier_groups), earlier_chunks)
        with function.when(frame.thread.equals(0)):
            carry.set(merge(tiles, self._sum(self._group_totals, 0, CHUNK)))
        own = frame.thread * (CHUNK + 1)
        for step, prefix in enumerate(prefixes):
            function.store(self._running.result(merge(base, prefix)), self._terms, own + step)
        frame.barrier()
        with function.loop(frame.thread, TILE, _THREADS) as offset:
            position = tile * TILE + offset
            with function.when(position < self._length):
                result = function.load(self._type, self._terms, offset + offset // CHUNK)
                row.at([(self._kernel.step, position)]).store(self._kernel.target, result)

    def _add_up(self, row: Renderer, tile: Value) -> tuple[list[Value], Value]:
        """The running sums of this thread's chunk, and the sum of its group's earlier chunks."""
        frame, function, merge = self._frame, self._function, self._running.merge
        self._load(row, tile)
        frame.barrier()
        prefixes, own = [self._running.neutral], frame.thread * (CHUNK + 1)
        for step in range(CHUNK):
            term = function.load(self._type, self._terms, own + step)
            prefixes.append(merge(prefixes[-1], function.convert("fpext", term, self._wide)))
        function.store(prefixes[-1], self._chunk_totals, frame.thread)
        frame.barrier()
        place = frame.thread % CHUNK
        earlier = self._sum(self._chunk_totals, frame.thread - place, place)
        with function.when(place.equals(CHUNK - 1)):
            function.store(merge(earlier, prefixes[-1]), self._group_totals, frame.thread // CHUNK)
        frame.barrier()
        return prefixes[1:], earlier

    def _load(self, row: Renderer, tile: Value) -> None:
        function, kernel = self._function, self._kernel
        at_once = loads_at_once(kernel.value, TILE, CHUNK)
        neutral = llvm.constant(self._type, neutral_element(kernel.operation, kernel.value.dtype))

        def term(position: Value) -> Value:
            scope = row.at([(kernel.step, function.minimum(position, self._length - 1))])
            return function.select(position < self._length, scope.value(kernel.value), neutral)

        with function.loop(self._frame.thread, TILE, _THREADS * at_once) as first:
            offsets = [first + step * _THREADS for step in range(at_once)]
            for offset, value in [(x, term(tile * TILE + x)) for x in offsets]:
                function.store(value, self._terms, offset + offset // CHUNK)

    def _sum(self, totals: Value, start: Operand, count: Operand) -> Value:
        """Of at most a chunk of totals in shared memory, in order."""
        function, total = self._function, self._running.neutral
        first, count = function.offset(totals, self._wide, start), function.constant(I64, 0) + count
        for number in range(CHUNK):
            term = function.load(self._wide, first, number)
            total = function.select(count > number, self._running.merge(total, term), total)
        return total
