"""Kernels that list positions: of the smallest keys, and of true flags."""

from __future__ import annotations

import operator
from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.merge_sort import MergeSort
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.shortlist import Shortlist, suits_shortlist
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.primitives import COMPACTED_CHUNK
from lockstep.compiler.schedule.kernels import CompactKernel, SortKernel


def build_sort(request: Request, kernel: SortKernel) -> list[Built]:
    def deliver(row: Renderer, rank: Value, position: Value) -> None:
        row.at([(kernel.rank, rank)]).store(kernel.target, position)

    is_wanted, suits, built = sizes.minimum(kernel.rank.extent, 1), suits_shortlist(kernel), []
    sort = MergeSort(
        request=request,
        rows=kernel.rows,
        steps=(kernel.position,),
        key=kernel.value,
        wanted=kernel.rank.extent,
        chosen=is_wanted * (1 - suits),
        deliver=deliver,
    )
    if suits != 1:
        built += sort.passes()
    if suits != 0:
        shortlist = Shortlist(request, kernel, sort.nbytes, is_wanted * suits)
        built += shortlist.passes()
        built += replace(sort, chosen=is_wanted * suits, shortlist=shortlist.result).passes()
    return built


def build_compact(request: Request, kernel: CompactKernel) -> Built:
    """A block takes a chunk. A ballot tells each thread how many flags precede it in its warp."""
    frame = Frame(request, COMPACTED_CHUNK)
    function, size, counts = frame.function, frame.scope.size, frame.shared(I32, WARP)
    lane, warp, length = frame.thread % WARP, frame.thread // WARP, size(kernel.position.extent)
    lower_lanes = (function.constant(I32, 1) << function.convert("trunc", lane, I32)) - 1
    with frame.pieces(kernel.chunk.extent) as chunk:
        position = chunk * COMPACTED_CHUNK + frame.thread
        inside = function.minimum(position, length - 1)
        point = frame.scope.at([(kernel.chunk, chunk), (kernel.position, inside)])
        holds, start = point.value(kernel.value) & (position < length), point.value(kernel.start)
        flags = frame.ballot(holds)
        with function.when(lane.equals(0)):
            function.store(function.intrinsic("ctpop", flags), counts, warp)
        frame.barrier()
        earlier = function.select(lane < warp, function.load(I32, counts, lane), 0)
        frame.barrier()
        earlier = frame.warp_reduce(earlier, operator.add)
        earlier += function.intrinsic("ctpop", flags & lower_lanes)
        rank = start + function.convert("zext", earlier, I64)
        with function.when(holds & (rank < size(kernel.rank.extent))):
            point.at([(kernel.rank, rank)]).store(kernel.target, position)
    return frame.built(sizes.if_nonempty(kernel.chunk.extent, kernel.rank.extent))
