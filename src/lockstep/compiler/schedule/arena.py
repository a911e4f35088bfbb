"""Assigns the buffers inside a segment to the bins of one arena."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import estimate
from lockstep.compiler.schedule.parameters import Instance


def assign_bins(
    groups: Sequence[Sequence[Instance]], nbytes: Mapping[Tensor, Size]
) -> list[list[Tensor]]:
    """Groups buffers that are never alive together into bins, a plan that holds for every shape.

    A bin is as large as its largest buffer, which only a run can tell.
    """
    steps = [dict.fromkeys(x for kernel in group for x in kernel.buffers) for group in groups]
    last_use = {x: step for step, buffers in enumerate(steps) for x in buffers}
    bins: list[list[Tensor]] = []
    capacities: list[int] = []
    bin_of: dict[Tensor, int] = {}
    free: list[int] = []
    for step, buffers in enumerate(steps):
        temporaries = [buffer for buffer in buffers if buffer in nbytes]
        for buffer in (x for x in temporaries if x not in bin_of):
            needed = estimate(nbytes[buffer])
            if not free:
                free.append(len(bins))
                bins.append([])
                capacities.append(needed)
            # The bin that grows least; of those, the one freed last, which is still in the cache.
            chosen = min(reversed(free), key=lambda number: max(needed - capacities[number], 0))
            free.remove(chosen)
            bins[chosen].append(buffer)
            bin_of[buffer], capacities[chosen] = chosen, max(capacities[chosen], needed)
        free += [bin_of[buffer] for buffer in temporaries if last_use[buffer] == step]
    return bins
