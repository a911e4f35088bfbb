"""The keys that a query sees, from the comparisons under which attention's score hides others."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Apply, Expr
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import has_accumulator
from lockstep.dtypes import DType


def split_score(score: Expr) -> tuple[Expr, list[Expr]]:
    """A visible key's score, and conditions without any one of which it is minus infinity."""
    pending, conditions = [], []
    while isinstance(score, Apply) and score.name == "select":
        condition, visible, otherwise = score.operands
        if otherwise is not ex.const(-math.inf, otherwise.dtype):
            break
        pending.append(condition)
        score = visible
    while pending:
        condition = pending.pop()
        if isinstance(condition, Apply) and condition.name == "and":
            pending += condition.operands
        else:
            conditions.append(condition)
    return score, conditions


def key_bound(condition: Expr, position: Index, side: int) -> Expr | None:
    """The end that a comparison sets if the position is on its left side, or else the start."""
    if not (isinstance(condition, Apply) and condition.name in ("lt", "le")):
        return None
    size, other = ex.exact_size(condition.operands[side]), condition.operands[1 - side]
    if size is None or position in other.indices or position in sizes.indices_of(size - position):
        return None
    if has_accumulator(other):
        return None
    is_past = (condition.name == "le") == (side == 0)
    return ex.cast(other, DType.INT64) + (position - size + is_past)


def span_of(conditions: Sequence[Expr], position: Index) -> tuple[Expr, Expr]:
    """The first key that passes those of the conditions that set a bound, and the end of such."""
    starts, ends = (
        [x for condition in conditions if (x := key_bound(condition, position, side)) is not None]
        for side in (1, 0)
    )
    first = functools.reduce(functools.partial(ex.apply, "max"), starts, ex.scalar(0))
    end = functools.reduce(functools.partial(ex.apply, "min"), ends, ex.scalar(position.extent))
    return first, ex.apply("max", end, 0)


def within_span(score: Expr, position: Index) -> tuple[Expr, tuple[Expr, Expr]]:
    """The score without the conditions that set a bound, and the span in which it holds."""
    score, conditions = split_score(score)
    for condition in conditions:
        if all(key_bound(condition, position, side) is None for side in (0, 1)):
            score = ex.select(condition, score, -math.inf)
    return score, span_of(conditions, position)
