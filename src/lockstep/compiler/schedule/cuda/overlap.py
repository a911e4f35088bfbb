"""Finds neighbouring kernels that share no result, which the GPU may run at once."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.schedule.parameters import Instance

# The buffers of a group are all alive together.
_LARGEST_GROUP = 4


def group_kernels(kernels: Sequence[Instance], ledger: Ledger) -> list[list[Instance]]:
    """The kernels in their order. None reads or writes what another of its group writes."""
    groups: list[list[Instance]] = []
    for kernel in kernels:
        if groups and _may_join(kernel, groups[-1]) and ledger.allow("overlap", kernel.origins):
            groups[-1].append(kernel)
        else:
            groups.append([kernel])
    return groups


def _may_join(kernel: Instance, group: Sequence[Instance]) -> bool:
    return len(group) < _LARGEST_GROUP and all(
        other.outputs.isdisjoint(kernel.buffers) and kernel.outputs.isdisjoint(other.buffers)
        for other in group
    )
