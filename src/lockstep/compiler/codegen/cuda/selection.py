"""Kernels that list positions: of the smallest keys, and of true flags."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP, exceeds
from lockstep.compiler.codegen.cuda.merge_sort import MergeSort
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.spreading import loads_at_once, thread_for_each
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.entries import Entries
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.primitives import COMPACTED_CHUNK
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import CompactKernel, SortKernel

# In a row of up to so many keys, a thread counts those that are less than its own.
_MOST_COUNTED = 64
_COMPACTING_THREADS, _FLAGS_AT_ONCE = 128, 8


def build_sort(request: Request, kernel: SortKernel) -> list[Built]:
    def deliver(row: Renderer, rank: Value, position: Value) -> None:
        row.at([(kernel.rank, rank)]).store(kernel.target, position)

    is_long, wanted = exceeds(kernel.position.extent, _MOST_COUNTED), kernel.rank.extent
    built = []
    if is_long != 1:
        built.append(_sort_by_counting(request, kernel, sizes.if_nonempty(1 - is_long, wanted)))
    if is_long != 0:
        built += MergeSort(
            request=request,
            rows=kernel.rows,
            steps=(kernel.position,),
            key=kernel.value,
            wanted=wanted,
            chosen=sizes.if_nonempty(is_long, wanted),
            deliver=deliver,
        ).passes()
    return built


def _sort_by_counting(request: Request, kernel: SortKernel, chosen: Size) -> Built:
    frame = Frame(request)
    function, entries = frame.function, Entries(frame.function, kernel.value.dtype)

    def emit(point: Renderer) -> None:
        position, rank = point.size(kernel.position), function.variable(0)
        own = entries.of(point.value(kernel.value), position)
        with function.loop(0, point.size(kernel.position.extent)) as other:
            rival = entries.of(point.at([(kernel.position, other)]).value(kernel.value), other)
            rank.set(rank.get() + function.convert("zext", rival < own, I64))
        with function.when(rank.get() < point.size(kernel.rank.extent)):
            point.at([(kernel.rank, rank.get())]).store(kernel.target, position)

    return frame.built(thread_for_each(frame, (*kernel.rows, kernel.position), emit) * chosen)


def build_compact(request: Request, kernel: CompactKernel) -> Built:
    """A warp takes a chunk. A ballot tells each thread how many flags precede its own."""
    frame, warps = Frame(request, _COMPACTING_THREADS), _COMPACTING_THREADS // WARP
    function, size, lane = frame.function, frame.scope.size, frame.thread % WARP
    length, pieces = size(kernel.position.extent), sizes.ceil_divide(kernel.chunk.extent, warps)
    at_once = loads_at_once(kernel.value, COMPACTED_CHUNK, _FLAGS_AT_ONCE)
    before = (function.constant(I32, 1) << function.convert("trunc", lane, I32)) - 1

    def flag(position: Value) -> Value:
        scope = frame.scope.at([(kernel.position, function.minimum(position, length - 1))])
        return scope.value(kernel.value) & (position < length)

    def count(bits: Value) -> Value:
        return function.convert("zext", function.intrinsic("ctpop", bits), I64)

    with frame.pieces(pieces) as piece:
        chunk = piece * warps + frame.thread // WARP
        with function.when(chunk < size(kernel.chunk.extent)):
            listed = function.variable(frame.scope.at([(kernel.chunk, chunk)]).value(kernel.start))
            start = chunk * COMPACTED_CHUNK
            end = function.minimum(start + COMPACTED_CHUNK, length)
            with function.loop(start, end, WARP * at_once) as first:
                positions = [first + lane + step * WARP for step in range(at_once)]
                for position, holds in [(x, flag(x)) for x in positions]:
                    bits = frame.ballot(holds)
                    rank = listed.get() + count(bits & before)
                    with function.when(holds & (rank < size(kernel.rank.extent))):
                        frame.scope.at([(kernel.rank, rank)]).store(kernel.target, position)
                    listed.set(listed.get() + count(bits))
    return frame.built(sizes.if_nonempty(pieces, kernel.rank.extent))
