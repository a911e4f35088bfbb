"""Finds the rows of a key-value cache that attention has to read, from what its score hides."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Apply, Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, loop_indices
from lockstep.compiler.ir.traversal import has_accumulator, inline, substitute
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood, whole
from lockstep.dtypes import DType


def bound_keys(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """Gives attention a span of keys, where its score hides the rows whose values are zero."""
    if not (isinstance(step, prim.Attention) and step.allows_empty_rows):
        return None
    value, position = graph.through_views(whole(step.value)), loop_indices(step.scores_shape)[-1]
    if not (isinstance(value, Load) and isinstance(position, Index)):
        return None
    masked = graph.body_of(value.tensor)
    if not (isinstance(masked, Load) and _is_in_place(masked, value.tensor)):
        return None
    *leading, row, column = loop_indices(step.value.shape)
    guard = inline(value, masked.guard)
    renamed = sizes.bind_indices((*leading, row), (*loop_indices(step.scores_shape)[:-2], position))
    is_used, conditions = substitute(guard, renamed), list(_needed_to_see(step.score))
    if value.guard is not ex.TRUE or column in guard.indices or is_used not in conditions:
        return None
    if _bound(is_used, position, side=0) is None:
        return None
    starts, ends = (
        [x for condition in conditions if (x := _bound(condition, position, side)) is not None]
        for side in (1, 0)
    )
    first = functools.reduce(functools.partial(ex.apply, "max"), starts, ex.scalar(0))
    end = functools.reduce(functools.partial(ex.apply, "min"), ends, ex.scalar(position.extent))
    values = Tensor(f"{step.output}.values", step.value.dtype, step.value.shape)
    return [
        prim.Map(values, ex.load(masked.tensor, value.at), origins=step.origins),
        replace(step, value=values, span=(first, ex.apply("max", end, 0))),
    ]


def _is_in_place(load: Load, result: Tensor) -> bool:
    """Whether the map that it defines takes each element from its own position."""
    is_alike = (load.tensor.dtype, load.tensor.shape) == (result.dtype, result.shape)
    return is_alike and load.at == loop_indices(result.shape)


def _needed_to_see(score: Expr) -> Iterator[Expr]:
    """Conditions without any one of which the score is minus infinity."""
    pending = []
    while isinstance(score, Apply) and score.name == "select":
        condition, score, otherwise = score.operands
        if otherwise is not ex.const(-math.inf, otherwise.dtype):
            break
        pending.append(condition)
    while pending:
        condition = pending.pop()
        if isinstance(condition, Apply) and condition.name == "and":
            pending += condition.operands
        else:
            yield condition


def _bound(condition: Expr, position: Index, side: int) -> Expr | None:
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
