"""Decides whether the elements that one primitive computes stay within their rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Leaf, Shape, Size, Symbol
from lockstep.compiler.ir.traversal import (
    inline_all,
    is_tangled,
    loads_in,
    postorder,
    substitute,
    tensors_in,
    values_in,
)
from lockstep.compiler.rows.folding import COUNT, ROW, Rows, foldings, per_row
from lockstep.compiler.rows.footprints import Footprint

# The expressions that are functions of their operands and sizes, and cannot fail.
_PURE = (ex.Const, ex.SizeValue, ex.Load, ex.Apply)
_MOST_INLINED_NODES = 64

COMBINES = "combines values from several rows"
COUNTS = "depends on the number of rows"
_MISREADS = "reads or writes at a place that may belong to another row"
_POSITION = "depends on a row's position in the batch"
_UNSTEADY = "is random, or depends on a size that varies with the data"
_SHAPE = "gives a shape in which the rows cannot be told apart"
UNKNOWN = "is a step that the analysis does not follow"


@dataclass(frozen=True)
class Shared:
    """A tensor whose shape and value are the same, whatever rows are in the batch."""


@dataclass(frozen=True)
class Mixed:
    """A tensor of which nothing is proved. `reason` is what the nodes at `origins` do."""

    reason: str
    origins: frozenset[int] = frozenset()


Fact: TypeAlias = Shared | Rows | Mixed


class Knowledge:
    """What is proved so far about tensors and symbols.

    `steady` symbols are the same in every batch, and `aliases` are put in the place of others.
    """

    def __init__(self, steady: Iterable[Symbol], aliases: dict[Leaf, Size]) -> None:
        self.steady, self.aliases = set(steady), aliases
        self.facts: dict[Tensor, Fact] = {}
        self._bodies: dict[Tensor, Expr] = {}

    def fact_of(self, tensor: Tensor) -> Fact:
        return Shared() if tensor.data is not None else self.facts[tensor]

    def normal(self, size: Size) -> Size:
        """`size` in terms of `COUNT`."""
        if isinstance(size, int):
            return size
        return ex.to_size(substitute(ex.scalar(size), self.aliases))

    def shape_of(self, tensor: Tensor) -> Shape:
        return tuple(map(self.normal, tensor.shape))

    def is_steady(self, *extents: Size) -> bool:
        return self.objection(values_in(extents)) is None

    def remember_body(self, tensor: Tensor, body: Expr) -> None:
        """Lets readers see through a mixed map, such as a Range that indexes each row itself."""
        body = self._inlined(body)
        is_rounded = tensor.dtype is not tensor.dtype.computed and not (
            isinstance(body, ex.Load) and body.tensor.dtype is tensor.dtype
        )
        is_small = len(postorder([body])) <= _MOST_INLINED_NODES
        if is_small and not is_rounded and not any(map(is_tangled, loads_in(body))):
            self._bodies[tensor] = body

    def _inlined(self, root: Expr) -> Expr:
        return inline_all(root, self._bodies) if self._bodies.keys() & tensors_in(root) else root

    def judge(self, footprint: Footprint) -> Fact:
        """The fact of a tensor with this footprint. An earlier cause of mixing is passed on."""
        fact = self._judge(replace(footprint, reads=tuple(map(self._inlined, footprint.reads))))
        sources = map(self.fact_of, tensors_in(*footprint.reads))
        if isinstance(fact, Mixed):
            return next((x for x in sources if isinstance(x, Mixed)), fact)
        return fact

    def _judge(self, footprint: Footprint) -> Fact:
        variables = [x for x in footprint.at + footprint.over if isinstance(x, Index)]
        extents = {x: self.normal(x.extent) for x in variables}
        moving = [x for x in variables if not self.is_steady(extents[x])]
        renamed = self.aliases | {x: Index(x.name, extent) for x, extent in extents.items()}
        if not moving:
            return self._objection_to(footprint, renamed) or Shared()
        if any(x in footprint.over for x in moving):
            return Mixed(COMBINES)
        length = per_row(extents[moving[0]])
        if len(moving) > 1 or length is None or not self.is_steady(length):
            return Mixed(_SHAPE)
        facts = {x: self.fact_of(x) for x in tensors_in(*footprint.reads)}
        sources = [(fact, self.shape_of(x)) for x, fact in facts.items() if isinstance(fact, Rows)]
        objections = []
        for rows in foldings(footprint.at.index(moving[0]), length, sources):
            objection = self._objection_to(footprint, renamed | {moving[0]: rows.any_index()})
            if objection is None:
                return rows
            objections.append(objection)
        return objections[0]

    def _objection_to(self, footprint: Footprint, replacements: dict[Leaf, Size]) -> Mixed | None:
        return self.objection(substitute(read, replacements) for read in footprint.reads)

    def objection(self, roots: Iterable[Expr]) -> Mixed | None:
        """Why the expressions may mix rows.

        None if they use only steady symbols, shared tensors and the data of `ROW`.
        """
        for node in postorder(roots):
            if not isinstance(node, (*_PURE, ex.Checked)):
                return Mixed(UNKNOWN)
            if isinstance(node, ex.Load):
                if objection := self._objection_to_load(node):
                    return objection
            elif reason := self._unsteadiness(node.sizes):
                is_index = isinstance(node, ex.Checked) and reason == COUNTS
                return Mixed(_MISREADS if is_index else reason)
        return None

    def _objection_to_load(self, load: ex.Load) -> Mixed | None:
        fact = self.fact_of(load.tensor)
        if isinstance(fact, Mixed):
            return fact
        if isinstance(fact, Shared):
            reason = self._unsteadiness(load.at)
            return Mixed(reason) if reason else None
        within = fact.within_row(load.at[fact.axis]) if load.at else None
        if within is None or self._unsteadiness(within):
            return Mixed(_MISREADS)
        reason = self._unsteadiness(load.at[: fact.axis] + load.at[fact.axis + 1 :])
        return Mixed(reason) if reason else None

    def _unsteadiness(self, values: Shape) -> str | None:
        """Why these sizes may differ between batches, if they may.

        A computed leaf is passed over, as the walk of an expression visits what is in it.
        """
        leaves = frozenset().union(*map(sizes.leaves_of, values))
        symbols = {
            x for x in leaves if isinstance(x, Symbol) and not isinstance(x, sizes.FaultSite)
        }
        if symbols - self.steady - {COUNT}:
            return _UNSTEADY
        if ROW in leaves:
            return _POSITION
        return COUNTS if COUNT in leaves else None


def may_fail(roots: Iterable[Expr]) -> bool:
    return not all(isinstance(node, _PURE) for node in postorder(roots))
