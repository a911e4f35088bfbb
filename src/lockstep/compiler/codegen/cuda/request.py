"""All that the code of one GPU kernel depends on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.traversal import tensors_in
from lockstep.compiler.schedule.parameters import Template
from lockstep.program.target import CudaTarget

LINE_BYTES = 128
# More would push out of the cache what was fetched first.
_MOST_FETCHED_BYTES = 16 << 20


@dataclass(frozen=True)
class Request:
    """`rank` picks a tile for fixed sizes.

    Where data decides between a kernel's methods, passes run only for the number in `method`. One
    that `knows_the_method` starts only after the pass that has the last word on it has ended.
    """

    template: Template
    target: CudaTarget
    rank: int = 0
    method: int | None = None
    knows_the_method: bool = False

    @property
    def precision(self) -> str:
        return self.template.precision

    @property
    def aligned_buffers(self) -> list[Tensor]:
        return [x for x in self.template.buffers if x not in self.template.unaligned]

    @property
    def lines_to_fetch(self) -> list[tuple[Tensor, int]]:
        """The cache lines of weights that a kernel asks for while the one before it still runs."""
        return [
            (buffer, -(-min(count * buffer.dtype.itemsize, _MOST_FETCHED_BYTES) // LINE_BYTES))
            for buffer, count in self.template.weights
            if count
        ]

    def fetching_for(self, *roots: Expr) -> Request:
        """For a way to run the kernel that reads only the weights in these expressions."""
        weights = tuple(x for x in self.template.weights if x[0] in tensors_in(*roots))
        return replace(self, template=replace(self.template, weights=weights))
