"""Shuffles whose lanes come from more than two vectors."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.codegen.llvm.builder import Function, Value


def picked(function: Function, pieces: list[Value], picks: Sequence[int]) -> Value:
    """Lanes of several vectors, which are numbered as if those were one."""
    pieces = pieces + pieces[-1:] * ((1 << (len(pieces) - 1).bit_length()) - len(pieces))
    while len(pieces) > 2:
        both = range(2 * pieces[0].type.lanes)
        pieces = [
            function.shuffle(pieces[i], pieces[i + 1], both) for i in range(0, len(pieces), 2)
        ]
    return function.shuffle(pieces[0], pieces[-1], picks)
