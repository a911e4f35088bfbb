"""Where a tensor keeps the rows of a batch, whose axis a reshape may have folded into others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Shape, Size, Symbol

# The number of rows in a run, and the number of one of them. An empty feed is never merged.
COUNT = Symbol("rows", 1, sizes.LARGEST_EXTENT)
ROW = Index("row", COUNT)


@dataclass(frozen=True)
class Rows:
    """A tensor of which each element is a function of one row, and the same one in every batch.

    Its `axis` is the flattened `[outer, COUNT, inner]`. No other extent depends on `COUNT`.
    """

    axis: int = 0
    outer: Size = 1
    inner: Size = 1

    @property
    def extent(self) -> Size:
        return self.outer * COUNT * self.inner

    def any_index(self) -> Size:
        """The index along the axis of an arbitrary element of `ROW`."""
        before, after = sizes.loop_indices((self.outer, self.inner), "row.")
        return (before * COUNT + ROW) * self.inner + after

    def within_row(self, index: Size) -> Shape | None:
        """The two coordinates beside `ROW` that make up an index which is in bounds.

        The element belongs to `ROW` if they depend neither on `ROW` nor on `COUNT`.
        """
        parts = sizes.split_linear(index - ROW * self.inner, COUNT)
        if parts is None:
            return None
        skipped, after = parts
        if self.outer == 1 and skipped == 0:
            # It is in bounds in a batch of one row too, so `after` is below `inner`.
            return 0, after
        before = skipped // self.inner
        is_inside = sizes.is_nonnegative(after) and sizes.is_less(after, self.inner)
        return (before, after) if is_inside and before * self.inner == skipped else None


def per_row(size: Size) -> Size | None:
    """`size / COUNT`, if it is a multiple."""
    parts = sizes.split_linear(size, COUNT)
    return parts[0] if parts is not None and parts[1] == 0 else None


def foldings(axis: int, length: Size, sources: Sequence[tuple[Rows, Shape]]) -> Iterator[Rows]:
    """The likely ways in which `length` entries for each row lie along an axis.

    Besides the two plain ones, a reshape of a source keeps some of the axes behind its rows.
    """
    inners = [length, 1]
    for rows, shape in sources:
        ends = range(rows.axis + 1, len(shape) + 1)
        inners += [rows.inner * sizes.product(shape[rows.axis + 1 : end]) for end in ends]
    for inner in dict.fromkeys(x for x in inners if x != 0):
        outer = length // inner
        if outer * inner == length:
            yield Rows(axis=axis, outer=outer, inner=inner)
