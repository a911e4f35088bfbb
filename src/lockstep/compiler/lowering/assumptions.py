"""Decides what lowering cannot prove, and learns which input dimensions are equal."""

from __future__ import annotations

from collections.abc import Mapping

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.evaluation import Unbound, evaluate_scalar
from lockstep.compiler.ir.expressions import Apply, Expr, exact_size
from lockstep.compiler.ir.primitives import Condition
from lockstep.compiler.ir.sizes import Leaf, Size, Symbol
from lockstep.compiler.ir.traversal import postorder, values_in


class Undecided(Exception):
    """Lowering needs a number that only a run can give."""


class Fork(Exception):
    """The node has to be lowered for both outcomes of `condition`."""

    def __init__(self, condition: Expr) -> None:
        super().__init__()
        self.condition = condition


def symbols_in(*values: Expr) -> set[Symbol]:
    leaves = (x for node in postorder(values) for size in node.sizes for x in sizes.leaves_of(size))
    return {leaf for leaf in leaves if isinstance(leaf, Symbol)}


def value_under(hints: Mapping[str, int], value: Expr) -> int | None:
    """What `value` was in the run that asked for this variant, if that run got so far."""
    try:
        return int(evaluate_scalar(value, hints))
    except Unbound:
        return None


class InputEqualities:
    """Solves equalities between input dimensions as conditions state them.

    A second lowering with the `solutions` in place sees one batch size instead of one for each
    input, which lets indices simplify. It is valid behind `premises`.
    """

    def __init__(self) -> None:
        self._ranks: dict[Leaf, int] = {}
        self._solved: dict[Leaf, Size] = {}
        self.premises: list[Condition] = []
        self._pending: list[Condition] = []
        self._closed = False

    def add_unknown(self, symbol: Symbol) -> None:
        """Adds an input dimension to solve for. Later ones are solved for first."""
        self._ranks[symbol] = len(self._ranks)

    def learn(self, condition: Condition) -> None:
        if self._closed:
            return
        if not symbols_in(condition.holds, *values_in(condition.values)) <= self._ranks.keys():
            # What follows a guard on data holds only behind that guard.
            self._closed = condition.message is None
            return
        self._pending.append(condition)
        if isinstance(condition.holds, Apply) and condition.holds.name == "eq":
            left, right = map(exact_size, condition.holds.operands)
            if left is not None and right is not None and self._solve(left - right):
                self.premises += self._pending
                self._pending = []

    def note_inner(self, condition: Condition) -> None:
        """Stops learning at a guard in a subgraph.

        It cannot be hoisted, and later conditions may rest on it.
        """
        self._closed |= condition.message is None

    def solutions(self) -> dict[Leaf, Size]:
        """Each unknown that was solved for, in terms of those that were not."""
        return {unknown: self._resolved(unknown) for unknown in reversed(list(self._solved))}

    def _resolved(self, size: Size) -> Size:
        """`size` without solved unknowns. Solutions that name later ones are updated on the way."""
        pending = self._solved_in(size)
        while pending:
            stale = self._solved_in(self._solved[pending[-1]])
            if deeper := [x for x in stale if self._solved_in(self._solved[x])]:
                pending += deeper
            else:
                unknown = pending.pop()
                self._solved[unknown] = sizes.substitute(self._solved[unknown], self._solved)
        return sizes.substitute(size, self._solved)

    def _solved_in(self, size: Size) -> list[Leaf]:
        return [leaf for leaf in sizes.leaves_of(size) if leaf in self._solved]

    def _solve(self, difference: Size) -> bool:
        difference = self._resolved(difference)
        present = [leaf for leaf in sizes.leaves_of(difference) if leaf in self._ranks]
        for unknown in sorted(present, key=self._ranks.__getitem__, reverse=True):
            slope, rest = sizes.split_linear(difference, unknown) or (0, 0)
            solution = -slope * rest
            if (
                slope in (1, -1)
                and unknown not in sizes.leaves_of(rest)
                and sizes.low(solution) >= 0
            ):
                if any(isinstance(leaf, sizes.Computed) for leaf in sizes.leaves_of(rest)):
                    return False
                self._solved[unknown] = solution
                return True
        return False
