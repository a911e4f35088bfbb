"""Decides which values are stored, and composes all the others into the kernels that read them.

Fusion composes expressions, so it is right for any shape; the rules here concern only speed.
Values are visited from last to first, when every read of them is known.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import (
    cost_of,
    inline_all,
    is_tangled,
    is_view,
    loads_in,
    transform,
)
from lockstep.compiler.schedule import kernels
from lockstep.compiler.schedule.epilogues import possible_epilogues
from lockstep.compiler.schedule.inversion import invert
from lockstep.compiler.schedule.kernels import Kernel, LoopKernel, estimate, volume
from lockstep.dtypes import DType

_MOST_OPERATIONS = 400
_MOST_BUFFERS = 48
_MOST_READS = 32
# The work that may be repeated for each read of a shared, broadcast or windowed value.
_TRIVIAL_COST = 4
# A row is read once for each fold, and once more for the result.
_MOST_PASSES = 3
# Up to so many reads for each element count as one, as those of a padded image do, whose three
# channels become four.
_ABOUT_ONCE = 1.4


@dataclass(eq=False)
class _Root:
    """A kernel that will exist. `rows` is set once a fold has decided what its rows are."""

    kernel: Kernel
    origins: frozenset[int]
    operations: int = 0
    buffers: set[Tensor] = field(default_factory=set)
    rows: frozenset[Index] | None = None


@dataclass(frozen=True)
class _Read:
    """A load that `root` evaluates once for each point of `loops`.

    `repeated` is the cost of the trivial values between it and the root that are recomputed.
    """

    root: _Root
    load: Load
    loops: frozenset[Index]
    repeated: int = 0

    @property
    def is_single(self) -> bool:
        """Whether it reads each element about once."""
        return estimate(volume(tuple(self.loops))) <= _ABOUT_ONCE * estimate(self.load.tensor.size)


def fuse(
    drafts: Sequence[Kernel],
    stored: Collection[Tensor],
    results: Collection[Tensor],
    ledger: Ledger,
) -> list[Kernel]:
    """Producer-consumer fusion. `stored` tensors stay, and kernels that no result needs go."""
    inlined, roots = _Planner(drafts, stored, ledger).plan(results)
    bodies: dict[Tensor, Expr] = {}

    fused = []
    for position, kernel in enumerate(drafts):
        if position in inlined:
            bodies[kernel.output] = inline_all(kernel.value, bodies)
        elif position in roots:
            kernel = kernels.map_expressions(kernel, lambda root: inline_all(root, bodies))
            # The guard of a scatter may have turned out to be false everywhere.
            if isinstance(kernel.place, Load) and kernel.place.guard is not ex.FALSE:
                fused.append(_finished(kernel, roots[position]))
    return fused


def _finished(kernel: Kernel, root: _Root) -> Kernel:
    kernel = dataclasses.replace(kernel, origins=root.origins)
    if not isinstance(kernel, LoopKernel) or root.rows is None:
        return kernel
    rows = tuple(axis for axis in kernel.axes if axis in root.rows)
    return dataclasses.replace(
        kernel, rows=rows, inner=tuple(x for x in kernel.axes if x not in rows)
    )


class _Planner:
    def __init__(
        self, drafts: Sequence[Kernel], stored: Collection[Tensor], ledger: Ledger
    ) -> None:
        self._drafts, self._ledger = drafts, ledger
        self._stored = {*stored, *(x.output for x in drafts if not isinstance(x, LoopKernel))}
        self._reads: dict[Tensor, dict[_Read, None]] = defaultdict(dict)
        self._epilogues = possible_epilogues(drafts)
        self._fold_lengths = _fold_lengths(drafts)

    def plan(self, results: Collection[Tensor]) -> tuple[set[int], dict[int, _Root]]:
        inlined, roots = set(), {}
        for position, kernel in reversed(list(enumerate(self._drafts))):
            reads = list(self._reads[kernel.output])
            if not reads and kernel.output not in results:
                continue
            if isinstance(kernel, LoopKernel) and self._try_inline(kernel, reads):
                inlined.add(position)
            else:
                roots[position] = self._new_root(kernel)
        return inlined, roots

    def _new_root(self, kernel: Kernel) -> _Root:
        root, loops = _Root(kernel, kernel.origins, cost_of(kernel.value)), frozenset(kernel.axes)
        if isinstance(kernel.value, ex.Fold):
            root.rows, loops = loops, loops.union(kernel.value.over)
        elif isinstance(kernel, kernels.AttentionKernel):
            loops = loops - {kernel.column} | {kernel.position}
        elif isinstance(kernel, kernels.SelectionKernel):
            loops = loops - {kernel.rank} | {kernel.position}
        elif isinstance(kernel, kernels.RecurrenceKernel):
            loops = loops - {kernel.row} | {kernel.token, kernel.depth}
        for load in kernel.reads():
            self._add_read(_Read(root, load, loops))
        return root

    def _add_read(self, read: _Read) -> None:
        read.root.buffers.add(read.load.tensor)
        self._reads[read.load.tensor][read] = None

    def _try_inline(self, kernel: LoopKernel, reads: list[_Read]) -> bool:
        if kernel.output in self._stored or len(reads) > _MOST_READS:
            return False
        if self._ledger.limit == 0 or any(is_tangled(read.load) for read in reads):
            return False
        roots = list(dict.fromkeys(read.root for read in reads))
        cost, sources = cost_of(kernel.value), len(loads_in(kernel.value))
        if any(
            root.operations + cost > _MOST_OPERATIONS or len(root.buffers) + sources > _MOST_BUFFERS
            for root in roots
        ):
            return False
        choice = self._choose(kernel, reads, cost, sources)
        if choice is None or not self._ledger.allow(choice[0], kernel.origins):
            return False
        rule, reads = choice
        for root in roots:
            root.origins |= kernel.origins
            root.buffers.discard(kernel.output)
        for read in reads:
            read.root.operations += max(cost, 1)
            if rule == "fuse_rows":
                read.root.rows = read.loops
            self._pass_on(kernel, read)
        return True

    def _pass_on(self, kernel: LoopKernel, read: _Read) -> None:
        """Makes the root a reader of all that the inlined `kernel` reads."""
        loops = (
            read.loops.union(kernel.value.over) if isinstance(kernel.value, ex.Fold) else read.loops
        )
        at = sizes.bind_indices(sizes.loop_indices(kernel.output.shape), read.load.at)
        for load in loads_in(kernel.value):
            moved = transform(load, None, at)
            if isinstance(moved, Load):
                moved = Load(moved.tensor, moved.at, moved.guard & read.load.guard)
                self._add_read(_Read(read.root, moved, loops, read.repeated))

    def _choose(
        self, kernel: LoopKernel, reads: list[_Read], cost: int, sources: int
    ) -> tuple[str, list[_Read]] | None:
        """The rule under which the value is not stored, and its reads as they then are."""
        if is_view(kernel.value):
            return "fuse_view", reads
        has_one_root = all(read.root is reads[0].root for read in reads)
        if kernel.output in self._epilogues:
            # Of two branches that join, the other one should store its bytes and not its sums.
            joined = self._epilogues.get(reads[0].root.kernel.output)
            if kernel.output.dtype is DType.UINT8 and joined not in (
                None,
                self._epilogues[kernel.output],
            ):
                return None
            return ("fuse_map", reads) if has_one_root and _stays_an_epilogue(reads) else None
        is_fold = isinstance(kernel.value, ex.Fold)
        if has_one_root and not is_fold and _is_read_once_a_pass(reads):
            return "fuse_map", reads
        if has_one_root and (rows := self._rows_for(kernel, reads)) is not None:
            return "fuse_rows", [dataclasses.replace(reads[0], loops=rows, repeated=0)]
        if not is_fold and sources <= 1 and all(x.repeated + cost <= _TRIVIAL_COST for x in reads):
            return "fuse_trivial", [
                dataclasses.replace(x, repeated=x.repeated + cost) for x in reads
            ]
        return None

    def _rows_for(self, kernel: LoopKernel, reads: list[_Read]) -> frozenset[Index] | None:
        """The root's rows, if a fold's result can be computed once for each of them."""
        root, load = reads[0].root, reads[0].load
        rows, axes = load.indices, frozenset(root.kernel.axes)
        length = self._fold_lengths.get(kernel.output)
        if length is None or not isinstance(root.kernel, LoopKernel):
            return None
        if (
            any(read.load is not load for read in reads)
            or load.guard is not ex.TRUE
            or load.computed
        ):
            return None
        if not rows <= axes or root.rows not in (None, rows):
            return None
        fits = rows == axes or estimate(volume(tuple(axes - rows))) == estimate(length)
        return rows if fits and _Read(root, load, rows).is_single else None


def _fold_lengths(drafts: Sequence[Kernel]) -> dict[Tensor, Size]:
    """The values that have one element for each result of a fold, with that fold's length."""
    lengths: dict[Tensor, Size] = {}
    for kernel in drafts:
        if isinstance(kernel.value, ex.Fold):
            lengths[kernel.output] = volume(kernel.value.over)
        elif isinstance(kernel, LoopKernel):
            for source in (load.tensor for load in kernel.reads()):
                if source in lengths and source.size == kernel.output.size:
                    lengths[kernel.output] = lengths[source]
    return lengths


def _stays_an_epilogue(reads: list[_Read]) -> bool:
    root = reads[0].root
    if not isinstance(root.kernel, LoopKernel) or root.rows is not None:
        return False
    load = reads[0].load
    return all(read.load is load for read in reads) and invert(load, root.kernel.axes) is not None


def _is_read_once_a_pass(reads: list[_Read]) -> bool:
    loads, passes = {read.load for read in reads}, {read.loops for read in reads}
    return len(loads) <= len(passes) <= _MOST_PASSES and all(read.is_single for read in reads)
