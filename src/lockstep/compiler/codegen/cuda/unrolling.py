"""Maps that cannot use vectors, with several elements of a row for each thread.

The elements share the divisions that find their row, and their loads are in flight together.
"""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import cost_of
from lockstep.compiler.schedule.kernels import LoopKernel, volume

_ELEMENTS = 4
# A smaller map gains more from having many threads, and a costlier one is not bound by its loads.
_FEWEST_ELEMENTS, _HIGHEST_COST = 1 << 18, 48


def is_worth_unrolling(kernel: LoopKernel) -> bool:
    if kernel.folds or kernel.inner or not kernel.rows or cost_of(kernel.value) > _HIGHEST_COST:
        return False
    row, whole = sizes.high(kernel.rows[-1].extent), sizes.high(volume(kernel.rows))
    return row >= WARP and whole >= _FEWEST_ELEMENTS


class Unrolled:
    """There is a thread at each point of the `axes`. Neighbours take neighbouring elements."""

    def __init__(self, kernel: LoopKernel) -> None:
        *outer, self._column = kernel.rows
        self._kernel = kernel
        self._first = Index("first", sizes.ceil_divide(self._column.extent, _ELEMENTS))
        self.axes = (*outer, self._first)

    def emit(self, row: Renderer) -> None:
        function, kernel, width = row.function, self._kernel, row.size(self._column.extent)
        row.hoist(kernel.value)
        columns = [row.size(self._first + x * self._first.extent) for x in range(_ELEMENTS)]
        # Those past the end repeat the last one, so that no load has to wait behind a branch.
        points = [row.at([(self._column, function.minimum(x, width - 1))]) for x in columns]
        values = [point.value(kernel.value) for point in points]
        for column, point, value in zip(columns, points, values, strict=True):
            with function.when(column < width):
                point.at([]).store(kernel.target, value)
