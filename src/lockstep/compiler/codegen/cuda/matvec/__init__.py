"""Matrix-vector products, which stream the weights once and are bound by the memory's bandwidth."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.matvec import fma, mma
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import MatVecKernel


def build_matvec(request: Request, kernel: MatVecKernel, chosen: Size) -> Built:
    build = mma.build if mma.fits(request, kernel) else fma.build
    return build(request, kernel, chosen)
