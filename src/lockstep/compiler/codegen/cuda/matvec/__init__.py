"""Matrix-vector products, which stream the weights once and are bound by the memory's bandwidth."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.matvec import fma, mma, single
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import MatVecKernel, has_many_rows


def build_matvec(request: Request, kernel: MatVecKernel, chosen: Size) -> list[Built]:
    """Tensor cores where they apply. Other single rows are faster in multiply-adds."""
    is_several = has_many_rows(kernel, 1)
    staged = 1 - is_several if kernel.is_staged else 0
    on_mma = is_several if mma.fits(request, kernel) else 0
    others = 0 if kernel.few_rows == 1 and staged != 0 else 1 - staged - on_mma
    built = [single.build(request, kernel, chosen * staged)] if staged != 0 else []
    request = request.fetching_for(kernel.value, *kernel.streamed.loads)
    ways = [(others, fma.build), (on_mma, mma.build)]
    return built + [
        build(request, kernel, chosen * factor) for factor, build in ways if factor != 0
    ]
