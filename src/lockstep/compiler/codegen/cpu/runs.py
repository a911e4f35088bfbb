"""Offsets that are contiguous in most vectors, as those of a reflection or a tiling are."""

from __future__ import annotations

import math

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Atom, Index, Operation, Size

_ANY = (-math.inf, math.inf)


def quotients_to_hold(offset: Size, index: Index) -> list[Size] | None:
    """Sizes such that, where they stay the same, no step of the index adds more than 1 to `offset`.

    A vector is then contiguous if its ends are as far apart as its lanes.
    """
    held: list[Size] = []
    return held if _steps(offset, index, held)[1] == 1 else None


def _steps(size: Size, index: Index, held: list[Size]) -> tuple[float, float]:
    """The least and the most by which one step of the index changes the size."""
    least = most = 0.0
    for monomial, coefficient in sizes.terms_of(size):
        moving = [x for atom in monomial if any(x := _steps_of_atom(atom, index, held))]
        if moving and len(monomial) > 1:
            return _ANY
        for ends in moving:
            least += min(coefficient * end for end in ends)
            most += max(coefficient * end for end in ends)
    return least, most


def _steps_of_atom(atom: Atom, index: Index, held: list[Size]) -> tuple[float, float]:
    if atom is index or index not in atom.indices:
        return (1, 1) if atom is index else (0, 0)
    if not isinstance(atom, Operation):
        return _ANY
    left, right = (_steps(x, index, held) for x in (atom.left, atom.right))
    if atom.name in ("min", "max"):
        return min(left[0], right[0]), max(left[1], right[1])
    if any(right) or left[0] < 0 < left[1]:
        return _ANY
    # The dividend is monotonic, so a quotient that is the same at both ends never changes.
    held.append(Operation("//", atom.left, atom.right))
    return (0, 0) if atom.name == "//" else left
