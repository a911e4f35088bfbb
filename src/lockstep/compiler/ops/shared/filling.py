"""Where GroupQueryAttention's tokens lie in a cache that each sequence fills to its own length."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared import caches, views
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.dtypes import DType

# What a step copies of a cache that slides grows by so many rows, so most steps launch the same.
_GROWTH = 256


@dataclass(frozen=True)
class Step:
    """A step of `tokens` for each of `batch` sequences, on a past with `stored` rows.

    `lasts` are the positions of the newest tokens, which are below `limit`, and `counts` the
    numbers of new ones. A cache that slides keeps at least a `window` of positions.
    """

    batch: Size
    tokens: Size
    total: Size
    stored: Size
    limit: Size
    lasts: Tensor
    counts: Tensor | None
    window: int | None

    def reached(self, rows: Size) -> Size:
        """At least those of so many rows that any sequence has filled."""
        return sizes.minimum(rows, sizes.round_up(self.total, _GROWTH))

    def evicted(self, length: Expr) -> Expr:
        """The positions that a cache has dropped by then. A full one drops all that it may."""
        if self.window is None:
            return ex.const(0, DType.INT64)
        gap = ex.scalar(self.stored - self.window + 1)
        return (ex.apply("max", length - self.stored, 0) + gap - 1) / gap * gap


@dataclass(frozen=True)
class Filling:
    """For each sequence, the position of the first new token, and the rows before and after.

    `targets` is `before`, but nowhere if the step's lengths are wrong.
    """

    step: Step
    positions: Tensor
    before: Tensor
    after: Tensor
    targets: Tensor

    def extended(self, b: Builder, past: Tensor | None, new: Tensor) -> Tensor:
        """The past rows and the new ones. No position has been evicted yet."""
        step = self.step
        rows = sizes.maximum(step.total, step.stored)
        if step.window:
            rows = step.reached(step.stored + step.tokens)
        if past is None:
            zeros = b.map(new.dtype, views.replaced(new.shape, 2, rows), lambda *at: 0)
            return caches.with_rows(b, zeros, new, self.targets)
        caches.require_past(b, past, new)
        base = caches.rows_before(b, past, self.before, rows)
        return caches.with_rows(b, base, new, self.targets, None if step.window else past)

    def present(self, b: Builder, past: Tensor | None, extended: Tensor) -> Tensor:
        """The cache after the step. Rows of a cache that slides move only in a step that evicts."""
        if past is None or self.step.window is None:
            return extended
        shifts = b.shared(_shifts, self)
        shape = views.replaced(past.shape, 2, self.step.reached(past.shape[2]))
        over = sizes.loop_indices(shape, "r")

        def kept(*at: Size) -> Expr:
            row = ex.to_size(shifts[at[0]]) + at[2]
            is_used = ex.less(row, self.after[at[0]]) & ex.within(row, extended.shape[2])
            return ex.load(extended, views.replaced(at, 2, row), is_used)

        target = self.targets[over[0]]
        is_new = ex.at_most(target, over[2]) & ex.less(over[2], self.after[over[0]])
        changes = is_new | (ex.less(0, shifts[over[0]]) & ex.less(target, caches.NOWHERE))
        base = caches.rows_before(b, past, self.before, past.shape[2])
        return caches.scattered(b, base, b.map(past.dtype, shape, kept), over, changes, past)


def _shifts(b: Builder, filling: Filling) -> Tensor:
    def shift(n: Size) -> Expr:
        earlier = filling.positions[n] - filling.before[n]
        return filling.step.evicted(filling.after[n] + earlier) - earlier

    return b.map(DType.INT64, [filling.step.batch], shift)


def filling_of(b: Builder, step: Step) -> Filling:
    """The `Filling` of a step.

    Only `positions` checks the lengths, which keeps the checks out of the attention kernel.
    """
    batch, tokens, total, counts = step.batch, step.tokens, step.total, step.counts
    b.require_equal(step.lasts.size, batch, "the size of seqlens_k and the batch's")
    if step.window is None:
        b.require(ex.at_most(tokens, total), "{} tokens exceed the total length {}", tokens, total)
    if counts:
        require_shape(b, counts, (batch,), "query_seqlens")
    lasts = views.reshape(b, step.lasts, [batch])

    def length(n: Size) -> Expr:
        return ex.cast(lasts[n], DType.INT64) + 1

    def past_length(end: Expr, new: Expr) -> Expr:
        # A first prompt may be padded on the right, and so have fewer tokens than positions.
        is_padded = ex.FALSE if counts else ex.equal(tokens, total)
        return ex.select(is_padded, ex.apply("max", end - new, 0), end - new)

    def position(n: Size) -> Size:
        new = b.checked_position(counts[n], tokens + 1, "query_seqlens") if counts else tokens
        end = b.checked_position(lasts[n], step.limit, "seqlens_k") + 1
        most = step.limit if step.window else step.stored
        past = past_length(ex.scalar(end), ex.scalar(new))
        return b.checked_position(past, most + 1, "by seqlens_k, the length of the past")

    def target(n: Size) -> Expr:
        new = ex.cast(counts[n], DType.INT64) if counts else ex.scalar(tokens)
        is_valid = ex.within(ex.to_size(lasts[n]), step.limit)
        is_valid &= ex.within(ex.to_size(new), tokens + 1)
        is_valid &= ex.equal(positions[n], past_length(length(n), new))
        return ex.select(is_valid, before[n], caches.NOWHERE)

    positions = before = b.map(DType.INT64, [batch], position)
    if step.window:
        before = b.map(DType.INT64, [batch], lambda n: positions[n] - step.evicted(positions[n]))
    after = b.map(DType.INT64, [batch], lambda n: length(n) - step.evicted(positions[n]))
    return Filling(step, positions, before, after, b.map(DType.INT64, [batch], target))
