"""Matrix-vector products, which stream the weights once and are bound by the memory's bandwidth."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.matvec import fma, mma
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import MatVecKernel, has_many_rows


def build_matvec(request: Request, kernel: MatVecKernel, chosen: Size) -> list[Built]:
    """A single row is faster in multiply-adds, whose loads are fully coalesced."""
    on_mma = has_many_rows(kernel, 1) if mma.fits(request, kernel) else 0
    ways = [(1 - on_mma, fma.build), (on_mma, mma.build)]
    return [build(request, kernel, chosen * factor) for factor, build in ways if factor != 0]
