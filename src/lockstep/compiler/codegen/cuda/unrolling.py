"""Maps that cannot use vectors, with several elements for each thread.

They lie along one axis, so they share the divisions that find the others, and their
loads are in flight together.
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
    if kernel.folds or kernel.inner or cost_of(kernel.value) > _HIGHEST_COST:
        return False
    return bool(_long_axes(kernel)) and sizes.high(volume(kernel.rows)) >= _FEWEST_ELEMENTS


def _long_axes(kernel: LoopKernel) -> list[Index]:
    return [axis for axis in kernel.rows if sizes.high(axis.extent) >= WARP]


class Unrolled:
    """There is a thread at each point of the `axes`. Neighbours take neighbouring elements."""

    def __init__(self, kernel: LoopKernel) -> None:
        self._kernel, self._column = kernel, _long_axes(kernel)[-1]
        self._first = Index("first", sizes.ceil_divide(self._column.extent, _ELEMENTS))
        self.axes = tuple(self._first if x is self._column else x for x in kernel.rows)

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
