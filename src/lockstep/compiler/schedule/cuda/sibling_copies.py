"""Horizontal fusion of many copies of one shape, as of a Split, which would each take a launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.schedule.kernels import Axes, CopiesKernel, Kernel, Loads, LoopKernel

# Fewer run at once anyway. A thread has a load of each in flight.
_FEWEST, _MOST = 5, 16


def fuse_sibling_copies(kernels: Sequence[Kernel], ledger: Ledger) -> list[Kernel]:
    fused: list[Kernel] = []
    for rows, alike in itertools.groupby(kernels, _rows_of_a_copy):
        if not rows:
            fused += alike
            continue
        for copies in _independent(alike):
            whole = _as_one(copies, rows)
            is_fused = len(copies) >= _FEWEST and ledger.allow("sibling_copies", whole.origins)
            fused += [whole] if is_fused else copies
    return fused


def _as_one(copies: Sequence[Kernel], rows: Axes) -> CopiesKernel:
    first, *others = copies
    return CopiesKernel(
        first.place,
        first.value,
        rows=rows,
        more_places=Loads(tuple(copy.place for copy in others)),
        more_values=Loads(tuple(copy.value for copy in others)),
        origins=frozenset().union(*(copy.origins for copy in copies)),
    )


def _rows_of_a_copy(kernel: Kernel) -> Axes:
    """It has none for a transposition, which has tiles, or for a copy that may be needless."""
    source = kernel.value
    if type(kernel) is not LoopKernel or kernel.inner or kernel.chosen != 1:
        return ()
    if not isinstance(source, ex.Load) or len(kernel.reads()) > 1 or source.may_fault:
        return ()
    crosses = any(sizes.stride_along(source.at[0], axis) == 1 for axis in kernel.rows[:-1])
    return () if crosses or source.at == kernel.target.at else kernel.rows


def _independent(copies: Iterator[Kernel]) -> Iterator[list[Kernel]]:
    """Stretches in which none touches what another writes."""
    stretch: list[Kernel] = []
    for copy in copies:
        if len(stretch) == _MOST or any(_depends(copy, earlier) for earlier in stretch):
            yield stretch
            stretch = []
        stretch.append(copy)
    yield stretch


def _depends(copy: Kernel, earlier: Kernel) -> bool:
    (source,), (earlier_source,) = copy.reads(), earlier.reads()
    return earlier.output in (source.tensor, copy.output) or copy.output is earlier_source.tensor
