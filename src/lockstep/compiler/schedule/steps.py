"""The scheduler's result: kernels over planned memory, between the steps that the host takes."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.parameters import Instance
from lockstep.dtypes import Array


@dataclass(frozen=True)
class Segment:
    """The kernels that compute `graph`. Those in one of the `groups` may run at once.

    Each buffer of a kernel is in `boundary`, in `constants`, or in one of the arena's `bins`.
    No later step reads the `spent` inputs, under any name. Those that are also `disposable` were
    made by an earlier segment of the same graph, so their memory is nobody else's.
    """

    graph: prim.Graph
    groups: list[list[Instance]]
    boundary: dict[Tensor, Tensor]
    constants: dict[Tensor, Array]
    bins: list[dict[Tensor, Size]]
    spent: frozenset[Tensor] = frozenset()
    disposable: frozenset[Tensor] = frozenset()

    @property
    def kernels(self) -> list[Instance]:
        return [kernel for group in self.groups for kernel in group]

    def overwritable(self) -> dict[Tensor, Tensor]:
        """For each output that may share the memory of an input, that input."""
        copies = ((x.output, x.copies) for x in self.kernels if x.copies is not None)
        pairs = ((self.boundary[output], self.boundary[source]) for output, source in copies)
        return {output: source for output, source in pairs if source in self.spent}

    def nbytes(self) -> dict[Tensor, Size]:
        """The size of every buffer."""
        stored = self.boundary | self.constants
        counts = {buffer: x.size * buffer.dtype.itemsize for buffer, x in stored.items()}
        return counts | {buffer: size for members in self.bins for buffer, size in members.items()}


@dataclass(frozen=True)
class HostStep:
    """A barrier with the schedules of its subgraphs.

    An If has its two branches. A Loop has its body, and what makes its stacks if it never runs.
    """

    barrier: prim.Barrier
    blocks: tuple[Schedule, ...]


@dataclass(frozen=True)
class Schedule:
    """The steps of a graph, in order. After each, the tensors in `released` are dead."""

    steps: tuple[Segment | HostStep, ...]
    released: tuple[tuple[Tensor, ...], ...]
    outputs: tuple[Tensor, ...]
