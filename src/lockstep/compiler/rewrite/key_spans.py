"""Finds the rows of a key-value cache that attention has to read, from what its score hides."""

from __future__ import annotations

from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Load, Tensor
from lockstep.compiler.ir.sizes import Index, loop_indices
from lockstep.compiler.ir.traversal import inline, substitute
from lockstep.compiler.ir.visibility import key_bound, span_of, split_score
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood, whole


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
    is_used, conditions = substitute(guard, renamed), split_score(step.score)[1]
    if value.guard is not ex.TRUE or column in guard.indices or is_used not in conditions:
        return None
    if key_bound(is_used, position, side=0) is None:
        return None
    values = Tensor(f"{step.output}.values", step.value.dtype, step.value.shape)
    return [
        prim.Map(values, ex.load(masked.tensor, value.at), origins=step.origins),
        replace(step, value=values, span=span_of(conditions, position)),
    ]


def _is_in_place(load: Load, result: Tensor) -> bool:
    """Whether the map that it defines takes each element from its own position."""
    is_alike = (load.tensor.dtype, load.tensor.shape) == (result.dtype, result.shape)
    return is_alike and load.at == loop_indices(result.shape)
