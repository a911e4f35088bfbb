"""The overlap of two boxes, rounded alike on every device."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.codegen.llvm.builder import Function, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.schedule.kernels import SuppressKernel

# A box is its two lower and its two upper coordinates, and its area.
MEASURES = 5


def measures_of(row: Renderer, kernel: SuppressKernel, position: Value) -> list[Value]:
    scope = row.at([(kernel.position, position)])
    has_area = kernel.coordinate.extent == MEASURES
    ends = [scope.at([(kernel.coordinate, i)]).value(kernel.box) for i in range(4 + has_area)]
    return ends if has_area else [*ends, (ends[2] - ends[0]) * (ends[3] - ends[1])]


class Intersection:
    """The intersection of two boxes, or vectors of them. It `exists` if its sides are positive."""

    def __init__(self, function: Function, one: Sequence[Value], other: Sequence[Value]) -> None:
        self._areas = one[-1], other[-1]
        self._sides = [
            function.minimum(one[axis + 2], other[axis + 2])
            - function.maximum(one[axis], other[axis])
            for axis in (0, 1)
        ]
        self.exists = (self._sides[0] > 0) & (self._sides[1] > 0)

    def exceeds(self, share_of_union: Value) -> Value:
        area = self._sides[0] * self._sides[1]
        return area / (self._areas[0] + self._areas[1] - area) > share_of_union
