"""Kernels for x86-64 and AArch64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.amx_contraction import AmxContraction
from lockstep.compiler.codegen.cpu.attention import build_attention
from lockstep.compiler.codegen.cpu.block_matmul import build_block_matmul
from lockstep.compiler.codegen.cpu.bulk import build_bulk, is_bulk
from lockstep.compiler.codegen.cpu.contraction import contraction_ways
from lockstep.compiler.codegen.cpu.direct_contraction import DirectContraction, is_direct
from lockstep.compiler.codegen.cpu.elimination import build_elimination
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.integer_winograd import IntegerWinograd
from lockstep.compiler.codegen.cpu.loop_ways import loop_ways
from lockstep.compiler.codegen.cpu.matvec import matvec_ways
from lockstep.compiler.codegen.cpu.recurrence import build_recurrence
from lockstep.compiler.codegen.cpu.scans import scan_ways
from lockstep.compiler.codegen.cpu.scatters import build_scatter
from lockstep.compiler.codegen.cpu.selection import build_compact, build_sort, build_suppress
from lockstep.compiler.codegen.cpu.transposing_contraction import TransposingContraction
from lockstep.compiler.codegen.cpu.walks import build_walk
from lockstep.compiler.codegen.cpu.ways import Way, first_that_suits
from lockstep.compiler.codegen.cpu.winograd import build_winograd
from lockstep.compiler.codegen.elementary import expand_softmax_terms
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.schedule import kernels
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget


@functools.lru_cache(maxsize=2048)
def build_cpu_kernel(template: Template, target: CpuTarget) -> tuple[Built, ...]:
    kernel = template.kernel
    # AVX-512 scales by a power of two in one instruction anyway.
    if isinstance(kernel, kernels.LoopKernel) and not target.has("avx512f"):
        kernel = kernels.map_expressions(kernel, expand_softmax_terms)
    kernel = kernels.map_expressions(kernel, legalize)
    match kernel:
        case kernels.WinogradKernel():
            return build_winograd(template, kernel, target)
        case kernels.AttentionKernel():
            return build_attention(template, kernel, target)
    return first_that_suits(template, target, _ways(kernel, lanes_of(target, DType.FLOAT32)))


def _ways(kernel: kernels.Kernel, lanes: int) -> Iterable[Way]:
    match kernel:
        case kernels.MatVecKernel():
            return matvec_ways(kernel, lanes)
        case kernels.ScanKernel():
            return scan_ways(kernel)
        case kernels.LoopKernel() if not is_bulk(kernel):
            return loop_ways(kernel, lanes)
        case kernels.ContractionKernel() if (special := _special_contraction(kernel)) is not None:
            return [(1, special)]
        case kernels.ContractionKernel():
            return contraction_ways(kernel, lanes)
    return [(1, functools.partial(_build_in_one_way, kernel=kernel))]


def _special_contraction(kernel: kernels.ContractionKernel) -> Callable[[Frame], Built] | None:
    if isinstance(kernel, kernels.IntegerWinogradKernel):
        return lambda frame: IntegerWinograd(frame, kernel).build()
    if isinstance(kernel.right.format, BlockFormat):
        return lambda frame: build_block_matmul(frame, kernel)
    if kernel.product.unit == "amx":
        return lambda frame: AmxContraction(frame, kernel).build()
    if is_direct(kernel):
        return lambda frame: DirectContraction(frame, kernel).build()
    if kernel.transposes:
        return lambda frame: TransposingContraction(frame, kernel).build()
    return None


def _build_in_one_way(frame: Frame, kernel: kernels.Kernel) -> Built:
    match kernel:
        case kernels.RecurrenceKernel():
            return build_recurrence(frame, kernel)
        case kernels.EliminationKernel():
            return build_elimination(frame, kernel)
        case kernels.WalkKernel():
            return build_walk(frame, kernel)
        case kernels.ScatterKernel():
            return build_scatter(frame, kernel)
        case kernels.SortKernel():
            return build_sort(frame, kernel)
        case kernels.CompactKernel():
            return build_compact(frame, kernel)
        case kernels.SuppressKernel():
            return build_suppress(frame, kernel)
    assert isinstance(kernel, kernels.LoopKernel)
    return build_bulk(frame, kernel)
