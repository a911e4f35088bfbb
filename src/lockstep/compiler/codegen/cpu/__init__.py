"""Kernels for x86-64 and AArch64."""

from __future__ import annotations

import dataclasses
import functools

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.amx_contraction import AmxContraction
from lockstep.compiler.codegen.cpu.attention import build_attention
from lockstep.compiler.codegen.cpu.block_matmul import build_block_matmul
from lockstep.compiler.codegen.cpu.bulk import build_bulk, is_bulk
from lockstep.compiler.codegen.cpu.contraction import Contraction
from lockstep.compiler.codegen.cpu.direct_contraction import DirectContraction, is_direct
from lockstep.compiler.codegen.cpu.elimination import build_elimination
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.integer_winograd import IntegerWinograd
from lockstep.compiler.codegen.cpu.loops import build_along_rows, build_loops, has_few_long_windows
from lockstep.compiler.codegen.cpu.matvec import build_matvec
from lockstep.compiler.codegen.cpu.recurrence import build_recurrence
from lockstep.compiler.codegen.cpu.scans import build_scan
from lockstep.compiler.codegen.cpu.scatters import build_scatter
from lockstep.compiler.codegen.cpu.selection import build_compact, build_sort, build_suppress
from lockstep.compiler.codegen.cpu.transposing_contraction import TransposingContraction
from lockstep.compiler.codegen.cpu.walks import build_walk
from lockstep.compiler.codegen.cpu.winograd import build_winograd
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.schedule import kernels
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.parameters import Template
from lockstep.program.target import CpuTarget


@functools.lru_cache(maxsize=2048)
def build_cpu_kernel(template: Template, target: CpuTarget) -> tuple[Built, ...]:
    kernel = kernels.map_expressions(template.kernel, legalize)
    match kernel:
        case kernels.WinogradKernel():
            return build_winograd(template, kernel, target)
        case kernels.MatVecKernel():
            return build_matvec(template, kernel, target)
        case kernels.AttentionKernel():
            return build_attention(template, kernel, target)
        case kernels.LoopKernel() if (is_along := has_few_long_windows(kernel)) != 0:
            along = dataclasses.replace(kernel, across_rows=False)
            return (
                build_along_rows(Frame(template, target), along, is_along),
                *[build_loops(Frame(template, target), kernel, 1 - is_along)] * (is_along != 1),
            )
    return (_build_in_one_way(Frame(template, target), kernel),)


def _build_in_one_way(frame: Frame, kernel: kernels.Kernel) -> Built:
    match kernel:
        case kernels.IntegerWinogradKernel():
            return IntegerWinograd(frame, kernel).build()
        case kernels.ContractionKernel() if isinstance(kernel.right.format, BlockFormat):
            return build_block_matmul(frame, kernel)
        case kernels.ContractionKernel() if kernel.product.unit == "amx":
            return AmxContraction(frame, kernel).build()
        case kernels.ContractionKernel() if is_direct(kernel):
            return DirectContraction(frame, kernel).build()
        case kernels.ContractionKernel(transposes=True):
            return TransposingContraction(frame, kernel).build()
        case kernels.ContractionKernel():
            return Contraction(frame, kernel).build()
        case kernels.RecurrenceKernel():
            return build_recurrence(frame, kernel)
        case kernels.EliminationKernel():
            return build_elimination(frame, kernel)
        case kernels.WalkKernel():
            return build_walk(frame, kernel)
        case kernels.ScanKernel():
            return build_scan(frame, kernel)
        case kernels.ScatterKernel():
            return build_scatter(frame, kernel)
        case kernels.SortKernel():
            return build_sort(frame, kernel)
        case kernels.CompactKernel():
            return build_compact(frame, kernel)
        case kernels.SuppressKernel():
            return build_suppress(frame, kernel)
        case kernels.LoopKernel() if is_bulk(kernel):
            return build_bulk(frame, kernel)
    assert isinstance(kernel, kernels.LoopKernel)
    return build_loops(frame, kernel)
