"""Kernels for NVIDIA GPUs: generic ones as PTX, and tensor-core ones through Triton."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace

from lockstep.compiler.codegen.built import Built, Source
from lockstep.compiler.codegen.cuda import contraction as generic
from lockstep.compiler.codegen.cuda import double_mma
from lockstep.compiler.codegen.cuda.approximations import with_rough_activations
from lockstep.compiler.codegen.cuda.divisions import without_division_tests
from lockstep.compiler.codegen.cuda.dp4a import build_dp4a
from lockstep.compiler.codegen.cuda.elimination import build_elimination
from lockstep.compiler.codegen.cuda.geometry import WARP, exceeds
from lockstep.compiler.codegen.cuda.loops import build_copies, build_loops, build_plain_sums
from lockstep.compiler.codegen.cuda.matvec import build_matvec
from lockstep.compiler.codegen.cuda.mma import build_mma
from lockstep.compiler.codegen.cuda.persistent_loops import build_persistent
from lockstep.compiler.codegen.cuda.recurrence import build_recurrence
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.row_products import (
    build_few_columns,
    build_row_product,
    has_few_columns,
    is_row_product,
)
from lockstep.compiler.codegen.cuda.scans import build_scan
from lockstep.compiler.codegen.cuda.scattering import build_scatter
from lockstep.compiler.codegen.cuda.selection import build_compact, build_sort
from lockstep.compiler.codegen.cuda.suppression import build_suppress
from lockstep.compiler.codegen.cuda.tensor_cores import contraction as tiled
from lockstep.compiler.codegen.cuda.tensor_cores.attention import build_attention
from lockstep.compiler.codegen.cuda.walks import build_walk
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.machine import compile_ptx
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule import kernels
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.formats import FLOAT32
from lockstep.program.program import GpuFunction
from lockstep.program.target import CudaTarget

_SHALLOW_DEPTH = 7


def build_cuda_kernel(request: Request, refused: Collection[str]) -> list[Built]:
    """It is generic if one of its tensor-core functions is among the `refused` ones."""
    built = _build(request)
    if any(way.source.name in refused for way in built):
        return _build(replace(request, target=replace(request.target, triton=None)))
    return built


@functools.lru_cache(maxsize=2048)
def _build(request: Request) -> list[Built]:
    kernel = request.template.kernel
    if request.precision != "fp32":
        kernel = kernels.map_expressions(kernel, with_rough_activations)
    kernel = kernels.map_expressions(kernel, without_division_tests)
    kernel = kernels.map_expressions(kernel, legalize)
    match kernel:
        case kernels.MatVecKernel():
            return _build_by_rows(request, kernel)
        case kernels.RowMajorKernel():
            return _build_in_place_or_from_the_copy(request, kernel)
        case kernels.ContractionKernel() if kernel.product.instruction == "dp4a":
            return build_dp4a(request, kernel)
        case kernels.ContractionKernel():
            return _build_for_any_rows(request, kernel)
        case kernels.AttentionKernel():
            return build_attention(request, kernel)
        case kernels.RecurrenceKernel():
            return [build_recurrence(request, kernel)]
        case kernels.PersistentKernel():
            return [build_persistent(request, kernel)]
        case kernels.EliminationKernel():
            return build_elimination(request, kernel)
        case kernels.CopiesKernel():
            return [build_copies(request, kernel)]
        case kernels.WalkKernel():
            return [build_walk(request, kernel)]
        case kernels.ScanKernel():
            return build_scan(request, kernel)
        case kernels.ScatterKernel():
            return build_scatter(request, kernel)
        case kernels.SortKernel():
            return build_sort(request, kernel)
        case kernels.SuppressKernel():
            return build_suppress(request, kernel)
        case kernels.CompactKernel():
            return [build_compact(request, kernel)]
    assert isinstance(kernel, kernels.LoopKernel)
    return build_loops(request, kernel)


def _is_shallow(kernel: kernels.ContractionKernel) -> Size:
    """1 where a free depth turns out so short that most of a tile's one step is padding."""
    if isinstance(kernel.depth.extent, int) or kernel.taps or kernel.product.left is not FLOAT32:
        return 0
    return 1 - exceeds(kernel.depth.extent, _SHALLOW_DEPTH)


def _build_for_any_rows(request: Request, kernel: kernels.ContractionKernel) -> list[Built]:
    # A shallow product has a free depth and the next two a fixed one.
    is_shallow, is_row = _is_shallow(kernel), is_row_product(kernel)
    built = [] if is_shallow == 0 else [build_plain_sums(request, kernel, is_shallow)]
    built += [] if is_row == 0 else build_row_product(request, kernel, is_row)
    if (is_narrow := has_few_columns(kernel) * (1 - is_row)) != 0:
        built += build_few_columns(request, kernel, is_narrow)
    is_tiled = 1 - is_shallow - is_row - is_narrow
    tiles = [] if is_tiled == 0 else _build_contraction(request, kernel)
    return [*built, *(replace(x, count=x.count * is_tiled) for x in tiles)]


def _build_in_place_or_from_the_copy(
    request: Request, kernel: kernels.RowMajorKernel
) -> list[Built]:
    is_many = kernels.has_many_rows(kernel, kernel.few_rows)
    few = _build_for_any_rows(request, replace(kernel, right=kernel.in_place, may_specialize=False))
    many = [] if is_many == 0 else _build_contraction(request, kernel)
    ways = [(1 - is_many, few), (is_many, many)]
    return [
        replace(x, count=x.count * chosen, scratch=x.scratch * chosen)
        for chosen, built in ways
        for x in built
    ]


def _build_contraction(request: Request, kernel: kernels.ContractionKernel) -> list[Built]:
    if kernel.product.instruction == "mma.sync":
        return build_mma(request, kernel)
    if kernel.product.instruction in double_mma.EMITTERS:
        return double_mma.build_double_mma(request, kernel)
    if kernel.product.unit != "tensor cores" or not request.target.triton:
        return generic.build_contraction(request, kernel)
    if kernel.product.left is FLOAT32 and generic.has_unaligned_operands(kernel):
        return generic.build_contraction(request, kernel)
    if kernel.product.left is not FLOAT32 or request.target.has("fast tf32"):
        return _build_on_tensor_cores(request, kernel)
    # Three slow TF32 products lose to one in float32. A small layer waits for its loads instead,
    # which the tensor-core kernels have more of in flight.
    is_large = generic.saturates(request, kernel)
    small = [] if is_large == 1 else _build_on_tensor_cores(request, kernel)
    large = [] if is_large == 0 else [generic.build_in_large_tiles(request, kernel, is_large)]
    return [*(replace(x, count=x.count * (1 - is_large)) for x in small), *large]


def _build_on_tensor_cores(request: Request, kernel: kernels.ContractionKernel) -> list[Built]:
    built = tiled.build_contraction(request, kernel)
    if (oversized := tiled.is_oversized(kernel)) != 0:
        built.append(build_plain_sums(request, kernel, oversized))
    return built


def _build_by_rows(request: Request, kernel: kernels.MatVecKernel) -> list[Built]:
    is_many = kernels.has_many_rows(kernel, kernel.few_rows)
    build_tiles = _build_contraction
    if kernel.decodes_tiles:
        # Streaming takes any number of rows, so it stands in where Triton's kernels cannot run.
        is_many *= 1 - tiled.is_oversized(kernel) if request.target.triton else 0
        build_tiles = tiled.build_contraction
    built = [] if is_many == 1 else build_matvec(request, kernel, 1 - is_many)
    if is_many != 0 and (kernel.decodes_tiles or not isinstance(kernel.right.format, BlockFormat)):
        request = request.fetching_for(kernel.value, *kernel.right.loads)
        built += [replace(x, count=x.count * is_many) for x in build_tiles(request, kernel)]
    return built


def compile_generic(source: Source, target: CudaTarget) -> GpuFunction:
    assert source.settings is not None
    image = compile_ptx(source.text, target.capability).encode()
    threads, is_rare = source.settings.warps * WARP, source.settings.is_rare
    spreads = source.settings.spreads and target.overlaps_kernels
    shared_memory = max(source.settings.dynamic_shared_bytes, int(spreads))
    return GpuFunction(
        source.name,
        image,
        threads,
        shared_memory,
        0,
        waits=target.overlaps_kernels,
        is_rare=is_rare,
    )
