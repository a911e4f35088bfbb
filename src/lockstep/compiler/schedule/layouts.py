"""The order of each tensor's axes in memory, and the order of each kernel's loops.

Contractions fix the layouts of what they read and write. Every other kernel follows its largest
input, so a layout carries through a network without a copy. Any choice here gives right results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import loads_in, transform
from lockstep.compiler.schedule.kernels import (
    AttentionKernel,
    Axes,
    Kernel,
    LoopKernel,
    estimate,
    volume,
)

Order = tuple[int, ...]

# Steps long enough to get past the `// 2` of an upsampling, and past a group of channels.
_PROBES = (4, 16)


class Layouts:
    """The layout of each tensor: dense, with its axes in some order, outermost first."""

    def __init__(self, row_major: Iterable[Tensor]) -> None:
        self._orders: dict[Tensor, Order] = {}
        for tensor in row_major:
            self.fix_row_major(tensor)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._orders

    def order_of(self, tensor: Tensor) -> Order:
        return self._orders.get(tensor, tuple(range(tensor.rank)))

    def fix_row_major(self, tensor: Tensor) -> None:
        self._orders[tensor] = tuple(range(tensor.rank))

    def fix_for(self, access: Load, loops: Axes) -> None:
        """Unless it has a layout, give the tensor the one in which these loops walk it in order."""
        self._orders.setdefault(access.tensor, walking_order(access, loops))

    def offset(self, access: Load, order: Order | None = None) -> Size:
        order = self.order_of(access.tensor) if order is None else order
        extents = [access.tensor.shape[axis] for axis in order]
        return sizes.flatten_index([access.at[axis] for axis in order], extents)

    def stride(self, access: Load, index: Index) -> float:
        """About how far apart in memory two steps of a loop are."""
        offset = self.offset(access)
        steps = (abs(estimate(offset, {index: x}) - estimate(offset)) / x for x in _PROBES)
        return next(filter(None, steps), 0)


def walking_order(access: Load, loops: Axes) -> Order:
    def depth(axis: int) -> tuple[int, bool]:
        used = sizes.indices_of(access.at[axis])
        innermost = max((level for level, loop in enumerate(loops) if loop in used), default=-1)
        # Of the digits of one loop variable, the quotient changes more slowly than the remainder.
        atoms = sizes.atoms_of(access.at[axis])
        is_slow = any(
            isinstance(x, sizes.Operation) and x.name == "//" and x.indices for x in atoms
        )
        return innermost, not is_slow

    return tuple(sorted(range(access.tensor.rank), key=depth))


def order_loops(kernel: Kernel, layouts: Layouts) -> Kernel:
    """Order a kernel's loops, and fix the layouts of its output and its constants by them."""
    loops = walk = kernel.axes
    if isinstance(kernel, LoopKernel):
        kernel, loops, walk = _order_loop_kernel(kernel, layouts)
    elif isinstance(kernel, AttentionKernel) and isinstance(query := kernel.query.element, Load):
        loops = (*_sorted_by(query, loops[:-1], layouts), kernel.column)
    layouts.fix_for(kernel.target, loops)
    for load in kernel.reads():
        if load.tensor.data is not None and not load.computed:
            layouts.fix_for(load, walk)
    return kernel


def _order_loop_kernel(kernel: LoopKernel, layouts: Layouts) -> tuple[LoopKernel, Axes, Axes]:
    """The kernel, the order of its output's axes, and that of all its loops."""
    folds = kernel.folds
    guide = kernel.target
    if folds or kernel.output not in layouts:
        largest = _largest(kernel.reads(), kernel.axes)
        guide = guide if largest is None else largest
    axes = _sorted_by(guide, kernel.axes, layouts)
    if (channel := _looked_up_run(kernel, layouts)) is not None:
        axes = (*[axis for axis in axes if axis is not channel], channel)
    if not folds:
        return dataclasses.replace(kernel, rows=axes, inner=()), axes, axes

    def order_fold(node: Expr) -> Expr:
        if not isinstance(node, ex.Fold):
            return node
        source = _largest(loads_in(node.body), node.over)
        over = node.over if source is None else _sorted_by(source, node.over, layouts)
        return ex.Fold(node.operation, over, node.body)

    rows = tuple(axis for axis in axes if axis in kernel.rows)
    inner = tuple(axis for axis in axes if axis in kernel.inner)
    kernel = dataclasses.replace(
        kernel, value=transform(kernel.value, order_fold), rows=rows, inner=inner
    )
    first = kernel.folds[0]
    across = bool(rows) and _is_better_across(first, rows[-1], layouts)
    within = (*first.over, *inner)
    walk = (*rows[:-1], *within, rows[-1]) if across else (*rows, *within)
    return dataclasses.replace(kernel, across_rows=across), axes, walk


_SHORTEST_VECTOR_FOLD, _SHORTEST_RUN_IN_A_FOLD = 8, 4
# From so many loads on, a bilinear sample's, reading in runs gains more than writing in runs.
_SAMPLED_PIXELS = 4


def _looked_up_run(kernel: LoopKernel, layouts: Layouts) -> Index | None:
    """The row along which computed indices pick whole runs, as of a channels-last image."""
    loads = [x for x in kernel.reads() if x.computed and x.tensor.data is None]
    count = len(loads) * max((estimate(volume(x.over)) for x in kernel.folds), default=1)
    if not loads or kernel.inner or (kernel.output in layouts and count < _SAMPLED_PIXELS):
        return None
    image = max(loads, key=lambda load: estimate(load.tensor.size))
    offset = layouts.offset(image)
    runs = (x for x in kernel.rows if sizes.stride_along(offset, x) == 1)
    shortest = _SHORTEST_RUN_IN_A_FOLD if kernel.folds else _SHORTEST_VECTOR_FOLD
    return next((x for x in runs if estimate(x.extent) >= shortest), None)


def _looks_up_whole_rows(load: Load, along: Index) -> bool:
    """Whether data picks whole rows along this loop, as from a table of embeddings."""
    is_long = estimate(along.extent) >= _SHORTEST_VECTOR_FOLD
    return is_long and bool(load.computed) and load.at[-1:] == (along,)


def _is_better_across(fold: ex.Fold, row: Index, layouts: Layouts) -> bool:
    along = fold.over[-1]
    if any(_looks_up_whole_rows(x, along) for x in loads_in(fold.body)):
        return False
    # A window at a place from data, as of a region's bin, has short lines.
    if len(fold.over) > 1 and any(x.computed and along in x.indices for x in loads_in(fold.body)):
        return True
    source = _largest(loads_in(fold.body), (row, along))
    if source is None or source.indices.isdisjoint(fold.over):
        return True
    if row not in source.indices and any(
        row in x.indices and (x.computed or _follows_the_loops(x, row, layouts))
        for x in loads_in(fold.body)
    ):
        return True
    if _run_of(fold, source, layouts) < _SHORTEST_VECTOR_FOLD <= estimate(row.extent):
        return True
    return 0 < layouts.stride(source, row) <= layouts.stride(source, along)


def _run_of(fold: ex.Fold, source: Load, layouts: Layouts) -> int:
    """The steps of a fold's last loop, or of its last two if those merge into a long one."""
    *others, along = fold.over
    if others and loads_in(fold.body) == [source] and source.guard is ex.TRUE:
        offset, both = layouts.offset(source), estimate(others[-1].extent * along.extent)
        strides = [sizes.stride_along(offset, x) for x in (others[-1], along)]
        if strides == [along.extent, 1] and both >= _SHORTEST_VECTOR_FOLD**2:
            return both
    return estimate(along.extent)


def _follows_the_loops(load: Load, row: Index, layouts: Layouts) -> bool:
    """Whether it reads a constant that can still be laid out in vectors along the row."""
    is_free = load.tensor.data is not None and load.tensor not in layouts
    return is_free and estimate(row.extent) >= _SHORTEST_VECTOR_FOLD**2


def _largest(loads: Iterable[Load], axes: Axes) -> Load | None:
    """The load that matters most for the order of these loops."""

    def weight(load: Load) -> tuple[int, int]:
        used = frozenset().union(*map(sizes.indices_of, load.at))
        return len(used.intersection(axes)), estimate(load.tensor.size)

    return max(
        (x for x in loads if x.tensor.data is None and not x.computed), key=weight, default=None
    )


def _sorted_by(guide: Load, axes: Axes, layouts: Layouts) -> Axes:
    """The axes by the guide's falling stride. One along which it does not move stays in place."""
    strides = {axis: layouts.stride(guide, axis) for axis in axes}
    moving = iter(sorted((x for x in axes if strides[x]), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if strides[axis] else axis for axis in axes)
