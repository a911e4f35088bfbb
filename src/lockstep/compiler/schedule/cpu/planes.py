"""Finds the loops of a kernel that count independent planes, such as a pool's batch and channels.

It takes the buffers' lengths to prove that, which a kernel's template no longer has.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import TRUE, Load, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import postorder
from lockstep.compiler.schedule.kernels import Axes, Kernel, LoopKernel

_FEWEST_PLANES = 8


def with_plane_rank(kernel: Kernel, lengths: Mapping[Tensor, Size]) -> Kernel:
    """The last such loop is long, if possible at every size, and has a line and a column inside.

    Where windows tile their image, the lines have merged with the planes.
    """
    if type(kernel) is not LoopKernel or kernel.inner or kernel.target.guard is not TRUE:
        return kernel
    counts = {
        rank: axis.extent
        for rank, axis in enumerate(kernel.rows[:-2] or kernel.rows[:-1], start=1)
        if sizes.high(axis.extent) >= _FEWEST_PLANES
        and _are_planes(kernel, kernel.rows[:rank], lengths)
    }
    certain = [rank for rank, count in counts.items() if sizes.content(count) >= _FEWEST_PLANES]
    return dataclasses.replace(kernel, plane_rank=max(certain or counts, default=0))


def _are_planes(kernel: LoopKernel, axes: Axes, lengths: Mapping[Tensor, Size]) -> bool:
    """Whether the last axis does nothing but step from one plane of a buffer to the next."""
    users = [
        node
        for node in postorder(kernel.expressions())
        if any(axes[-1] in sizes.indices_of(size) for size in node.sizes)
        or (isinstance(node, Load) and axes[-1] in node.indices)
    ]
    return all(isinstance(x, Load) and _stays_in_plane(x, axes, lengths[x.tensor]) for x in users)


def _stays_in_plane(access: Load, axes: Axes, length: Size) -> bool:
    """It cannot leave the buffer. So if the planes fill that, it cannot leave its plane either."""
    spanned = sizes.stride_along(access.at[0], axes[-1])
    if spanned is None or sizes.indices_of(spanned) or not access.guard.indices.isdisjoint(axes):
        return False
    for axis in (x for x in reversed(axes) if x in access.indices):
        if sizes.stride_along(access.at[0], axis) != spanned:
            return False
        spanned *= axis.extent
    return spanned == length
