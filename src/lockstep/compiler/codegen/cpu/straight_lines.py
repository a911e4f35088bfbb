"""Maps over short lines that reflect, repeat or wrap at both ends, as in a Pad of RGB pixels.

Between those ends, the lines follow each other in memory, and run as one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.loops import built_loops
from lockstep.compiler.codegen.cpu.maps import emit_pieces
from lockstep.compiler.codegen.cpu.ways import Way
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Atom, Index, Operation, Size
from lockstep.compiler.ir.traversal import transform
from lockstep.compiler.schedule.addressing import run_as_one
from lockstep.compiler.schedule.kernels import LoopKernel, is_at_most, substitute_in, volume

_LONGEST_LINE = 24
# The ends are gathered element by element, so they must be a small part.
_FEWEST_LINES_FOR_ONE_AT_AN_END = 8


def ways_for_straight_lines(kernel: LoopKernel) -> Iterator[Way]:
    if kernel.folds or kernel.inner or len(kernel.rows) < 2:
        return
    line, last = kernel.rows[-2:]
    stretch = _Stretch(line)
    straight = dataclasses.replace(kernel, value=transform(kernel.value, stretch.straightened))
    whole = Index("run", volume((line, last)))
    if straight.value is kernel.value or not run_as_one(straight, line, last, whole):
        return
    start, stop = stretch.bounds()
    ends = line.extent - (stop - start)
    are_few = sizes.clamp(line.extent - _FEWEST_LINES_FOR_ONE_AT_AN_END * ends + 1, 0, 1)

    def build(frame: Frame) -> Built:
        pieces = [
            _as_one_run(kernel, 0, start),
            _as_one_run(straight, start, stop),
            _as_one_run(kernel, stop, line.extent),
        ]
        emit_pieces(frame, [x for x in pieces if volume(x.rows) != 0], whole.extent)
        return built_loops(frame, kernel)

    yield are_few * is_at_most(last, _LONGEST_LINE), build


def _as_one_run(kernel: LoopKernel, start: Size, stop: Size) -> LoopKernel:
    """The lines from `start` to `stop`."""
    *outer, line, last = kernel.rows
    run = Index("run", sizes.maximum(stop - start, 0) * last.extent)
    lines, within = run // last.extent, run - run // last.extent * last.extent
    piece = substitute_in(kernel, {line: start + lines, last: within})
    return dataclasses.replace(piece, rows=(*outer, run))


class _Stretch:
    """The positions along an `axis` at which each choice or remainder just follows that."""

    def __init__(self, axis: Index) -> None:
        self._axis = axis
        self._starts: list[Size] = [0]
        self._stops: list[Size] = [axis.extent]

    def bounds(self) -> tuple[Size, Size]:
        start = sizes.minimum(functools.reduce(sizes.maximum, self._starts), self._axis.extent)
        return start, sizes.maximum(functools.reduce(sizes.minimum, self._stops), start)

    def straightened(self, node: ex.Expr) -> ex.Expr:
        """A load as it is within the stretch, which may shrink for that."""
        if not isinstance(node, ex.Load) or node.computed:
            return node
        return ex.Load(node.tensor, tuple(map(self._size, node.at)), node.guard)

    def _size(self, size: Size) -> Size:
        return sizes.total(
            coefficient * sizes.product(map(self._atom, monomial))
            for monomial, coefficient in sizes.terms_of(size)
        )

    def _atom(self, atom: Atom) -> Size:
        if not isinstance(atom, Operation) or atom.indices != {self._axis} or atom.name == "//":
            return atom
        rising, other = self._size(atom.left), self._size(atom.right)
        if atom.name != "%" and self._slope(other) == 1:
            rising, other = other, rising
        slopes = (0,) if atom.name == "%" else (0, -1)
        if self._slope(rising) != 1 or self._slope(other) not in slopes:
            return atom
        if atom.name == "%":
            # A known dividend may have gained a multiple of the divisor.
            middle = sizes.substitute(rising, {self._axis: self._axis.extent // 2}) // other
            rising -= middle * other if isinstance(middle, int) else 0
            self._require(rising)
            self._require(other - 1 - rising)
        else:
            self._require(other - rising if atom.name == "min" else rising - other)
        return rising

    def _slope(self, size: Size) -> Size | None:
        return sizes.stride_along(size, self._axis)

    def _require(self, nonnegative: Size) -> None:
        slope, first = self._slope(nonnegative), sizes.substitute(nonnegative, {self._axis: 0})
        assert isinstance(slope, int) and slope != 0
        if slope > 0:
            self._starts.append(sizes.ceil_divide(-first, slope))
        else:
            self._stops.append(first // -slope + 1)
