"""Code motion that reads the counts of independent compactions back together.

A detector selects its boxes class by class, and each read-back waits for the device and ends a
segment. What a later count needs moves ahead of an earlier read-back, unless it depends on that.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Leaf
from lockstep.compiler.ir.traversal import is_view, substitute
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood
from lockstep.dtypes import DType

RULE = "merge_read_backs"
# What the merged steps pass on is alive all at once, so their number and its size are bounded.
_MOST_MERGED = 32
_MOST_ELEMENTS = 1 << 18


def merge_read_backs(graph: prim.Graph, ledger: Ledger) -> prim.Graph:
    inside = functools.partial(merge_read_backs, ledger=ledger)
    steps = [prim.with_subgraphs(step, inside) for step in graph.primitives]
    graph = dataclasses.replace(graph, primitives=tuple(steps))
    counting = {x for x, following in itertools.pairwise(steps) if _counts_for(x, following)}
    if len(counting) < 2:
        return graph
    group = _Group(Neighbourhood(graph), ledger)
    for step in steps:
        if isinstance(step, prim.ReadBack) and step in counting:
            group.add_read_back(step)
        else:
            group.add(step)
    group.close()
    return dataclasses.replace(graph, primitives=tuple(group.placed))


def _counts_for(step: prim.Primitive, following: prim.Primitive) -> bool:
    if not (isinstance(step, prim.ReadBack) and isinstance(following, prim.Compact)):
        return False
    return not sizes.leaves_of(following.output.size).isdisjoint(step.symbols)


class _Group:
    """Takes a graph's steps in order, and holds back those behind the read-backs that it has."""

    def __init__(self, around: Neighbourhood, ledger: Ledger) -> None:
        self._around, self._ledger = around, ledger
        self.placed: list[prim.Primitive] = []
        self._reads: list[prim.ReadBack] = []
        self._held: list[prim.Primitive] = []
        self._symbols: set[Leaf] = set()

    def add(self, step: prim.Primitive) -> None:
        if self._reads and self._may_be_overtaken(step):
            self._held.append(step)
        else:
            self.close()
            self.placed.append(step)

    def add_read_back(self, step: prim.ReadBack) -> None:
        ahead = self._needed_for(step) if 0 < len(self._reads) < _MOST_MERGED else None
        if ahead is not None and self._ledger.allow(RULE, self._reads[-1].origins | step.origins):
            self.placed += [x for x in self._held if x in ahead]
            self._held = [x for x in self._held if x not in ahead]
        else:
            self.close()
        self._reads.append(step)
        self._symbols.update(step.symbols)

    def close(self) -> None:
        self.placed += _merged(self._reads) if len(self._reads) > 1 else self._reads
        self.placed += self._held
        self._reads, self._held, self._symbols = [], [], set()

    def _uses_counts(self, step: prim.Primitive) -> bool:
        return not self._symbols.isdisjoint(symbols_in(*step.expressions))

    def _may_be_overtaken(self, step: prim.Primitive) -> bool:
        """A check that holds for counts of zero says nothing that other steps could rely on."""
        if not isinstance(step, prim.Condition):
            return isinstance(step, prim.Compute)
        if not self._uses_counts(step):
            return True
        at_zero = substitute(step.holds, dict.fromkeys(self._symbols, 0))
        return step.message is not None and at_zero is ex.TRUE

    def _needed_for(self, step: prim.ReadBack) -> set[prim.Primitive] | None:
        """The held steps that would have to move for it, unless one of them should not."""
        needed, ahead = {step.source}, set[prim.Primitive]()
        for held in reversed(self._held):
            if isinstance(held, prim.Condition):
                ahead |= set() if self._uses_counts(held) else {held}
            elif not needed.isdisjoint(held.outputs):
                if self._uses_counts(held):
                    return None
                ahead.add(held)
                needed.update(held.inputs)
        return None if any(map(_is_large, self._passed_on(ahead))) else ahead

    def _passed_on(self, ahead: set[prim.Primitive]) -> set[Tensor]:
        """What these steps store for later ones, but for the counts of chunks."""
        stored, viewed = set[Tensor](), set[Tensor]()
        for step in reversed(self._held):
            if step not in ahead or not isinstance(step, prim.Compute):
                continue
            readers = self._around.readers[step.output]
            if any(_are_counts(step.output, x) for x in readers):
                continue
            if step.output in viewed or not ahead.issuperset(readers):
                if isinstance(step, prim.Map) and is_view(step.body):
                    viewed.update(step.inputs)
                else:
                    stored.add(step.output)
        return stored


def _are_counts(tensor: Tensor, reader: prim.Primitive) -> bool:
    return isinstance(reader, prim.Compact) and reader.counts is tensor


def _is_large(tensor: Tensor) -> bool:
    return tensor.dtype is not DType.BOOL and sizes.high(tensor.size) > _MOST_ELEMENTS


def _merged(reads: Sequence[prim.ReadBack]) -> list[prim.Primitive]:
    """One read-back of the sources, laid end to end."""
    symbols = tuple(symbol for x in reads for symbol in x.symbols)
    joined = Tensor(f"{reads[0].source}.joined", DType.INT64, (len(symbols),))
    (position,) = sizes.loop_indices(joined.shape)
    parts = []
    for read in reads:
        at = sizes.unflatten_index(position, read.source.shape)
        parts.append(ex.load(read.source, at, ex.within(position, len(read.symbols))))
        position -= len(read.symbols)
    origins = frozenset().union(*(x.origins for x in reads))
    return [
        prim.Map(joined, functools.reduce(operator.add, parts), origins=origins),
        prim.ReadBack((), frozenset(), joined, symbols, origins=origins),
    ]
