"""Cuts a map's lines where tests of the index change their outcome, as in a Concat or a Pad.

Within a piece the tests are decided, which leaves plain loads. A masked one is slow where it
reaches far beyond its tensor, into pages that are not mapped.
"""

from __future__ import annotations

import dataclasses

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import postorder, replace
from lockstep.compiler.schedule.addressing import run_as_one
from lockstep.compiler.schedule.kernels import LoopKernel, substitute_in, volume

_MOST_CUTS = 47

# The tests that change at one position, each with its outcome before that.
_Outcomes = dict[Expr, bool]


def pieces_of(kernel: LoopKernel) -> list[LoopKernel]:
    """Kernels with a piece as the last of their rows, or none if nothing cuts that."""
    return _cut(kernel, kernel.rows[-1], _cuts(kernel.value, kernel.rows[-1]))


def joined_pieces_of(kernel: LoopKernel) -> list[LoopKernel]:
    """Likewise, but only where they come from several tensors."""
    sources = {load.tensor for load in kernel.reads() if kernel.rows[-1] in load.guard.indices}
    return pieces_of(kernel) if len(sources) > 1 else []


def merged_pieces_of(kernel: LoopKernel) -> list[LoopKernel]:
    """Likewise for the axis before the last, if the lines of each piece then run as one."""
    if len(kernel.rows) < 2:
        return []
    line, last = kernel.rows[-2:]
    merged = []
    for piece in _cut(kernel, line, _cuts(kernel.value, line)):
        *outer, lines, _ = piece.rows
        run = Index("run", lines.extent * last.extent)
        if not run_as_one(piece, lines, last, run):
            return []
        piece = substitute_in(piece, {lines: 0, last: run})
        merged.append(dataclasses.replace(piece, rows=(*outer, run)))
    return merged


def _cut(kernel: LoopKernel, axis: Index, cuts: dict[Size, _Outcomes]) -> list[LoopKernel]:
    if not 0 < len(cuts) <= _MOST_CUTS:
        return []
    pieces, passed = [], _Outcomes()
    start: Size = 0
    for cut, outcomes in cuts.items():
        stop = sizes.clamp(cut, start, axis.extent)
        pieces.append(_piece(kernel, axis, start, stop, passed | outcomes))
        start, passed = stop, passed | {test: not holds for test, holds in outcomes.items()}
    pieces.append(_piece(kernel, axis, start, axis.extent, passed))
    return [piece for piece in pieces if volume(piece.rows) != 0]


def _cuts(value: Expr, axis: Index) -> dict[Size, _Outcomes]:
    """Any order is right, and the rising one decides most. A Concat tests its free cuts in that."""
    cuts: dict[Size, _Outcomes] = {}
    for test in (node for node in postorder([value]) if node.indices == {axis}):
        if (found := ex.cut_of(test, axis)) is not None:
            cut, holds_before = found
            if not any(isinstance(x, sizes.Computed) for x in sizes.leaves_of(cut)):
                cuts.setdefault(cut, {})[test] = holds_before
    are_fixed = all(isinstance(cut, int) for cut in cuts)
    return {cut: cuts[cut] for cut in sorted(cuts, key=sizes.high)} if are_fixed else cuts


def _piece(
    kernel: LoopKernel, whole: Index, start: Size, stop: Size, outcomes: _Outcomes
) -> LoopKernel:
    axis = Index("piece", sizes.maximum(stop - start, 0))
    rows = tuple(axis if x is whole else x for x in kernel.rows)
    decided = {test: ex.TRUE if holds else ex.FALSE for test, holds in outcomes.items()}
    piece = dataclasses.replace(kernel, value=replace(kernel.value, decided), rows=rows)
    return substitute_in(piece, {whole: axis + start})
