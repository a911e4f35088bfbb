"""Applies the rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Decision, Ledger
from lockstep.compiler.ir.verify import verify_primitives
from lockstep.compiler.rewrite import read_backs, suppression
from lockstep.compiler.rewrite.attention import fuse_attention, fuse_masked_attention, widen_scores
from lockstep.compiler.rewrite.block_weights import keep_packed
from lockstep.compiler.rewrite.key_spans import bound_keys
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood
from lockstep.compiler.rewrite.quantized import (
    bytes_between,
    float8,
    pairs,
    quotients,
    requantization,
    siblings,
    sums,
    tables,
)
from lockstep.compiler.rewrite.quantized.codes import has_codes
from lockstep.compiler.rewrite.siblings import merge_siblings
from lockstep.errors import CompilerError

# A rule gives the primitives that take a step's place, or None if its pattern is not there. They
# may define tensors of later steps too. Whatever is left without a reader is dropped.
Rule = Callable[[Neighbourhood, prim.Primitive], list[prim.Primitive] | None]

# Each builds on those before it.
_ON_CODES: dict[str, Rule] = {
    "unsigned_codes": bytes_between.store_unsigned,
    "quantized_siblings": siblings.merge_quantized,
    "fp8_products": float8.multiply_codes,
    "integer_products": sums.multiply_codes,
    "integer_windows": sums.slide_over_codes,
    "integer_sums": sums.add_codes,
    "move_codes": bytes_between.move_codes,
    "byte_tables": tables.tabulate,
    "requantize": requantization.fold_scales,
    "pairs_of_codes": pairs.shorten,
    "multiply_by_inverse": quotients.multiply_by_inverse,
    "round_by_adding": requantization.round_by_adding,
    "read_codes": bytes_between.read_codes,
}
RULES: dict[str, Rule] = {
    "block_weights": keep_packed,
    "attention": fuse_attention,
    "masked_attention": fuse_masked_attention,
    "wide_scores": widen_scores,
    "key_spans": bound_keys,
    **_ON_CODES,
    "sibling_matmuls": merge_siblings,
}


def rewrite(graph: prim.Graph, ledger: Ledger, unwanted: Collection[str] = ()) -> prim.Graph:
    """Applies all rules but the `unwanted`, for whose results the target has no kernel."""
    graph = _try_pass(suppression.RULE, suppression.limit_suppressions, graph, ledger)
    graph = _apply_rules(graph, ledger, unwanted)
    return _try_pass(read_backs.RULE, read_backs.merge_read_backs, graph, ledger)


def _try_pass(
    name: str, change: Callable[[prim.Graph, Ledger], prim.Graph], graph: prim.Graph, ledger: Ledger
) -> prim.Graph:
    """Applies a rule that takes a whole graph. Like any other, it is undone if it crashes."""
    start = len(ledger.applied)
    try:
        changed = change(graph, ledger)
        if len(ledger.applied) > start:
            verify_primitives(changed.primitives, changed.inputs)
    except Exception as error:
        origins = frozenset().union(*(x.origins for x in ledger.applied[start:]))
        del ledger.applied[start:]
        ledger.report_undone(name, origins, error)
        return graph
    return changed


def _apply_rules(graph: prim.Graph, ledger: Ledger, unwanted: Collection[str]) -> prim.Graph:
    inside = functools.partial(_apply_rules, ledger=ledger, unwanted=unwanted)
    steps = tuple(prim.with_subgraphs(step, inside) for step in graph.primitives)
    graph = dataclasses.replace(graph, primitives=steps)
    unwanted = unwanted if has_codes(graph) else [*unwanted, *_ON_CODES]
    for name in RULES:
        if name not in unwanted and ledger.is_enabled(name):
            graph = _apply_everywhere(graph, name, ledger)
    return graph


def _apply_everywhere(graph: prim.Graph, name: str, ledger: Ledger) -> prim.Graph:
    neighbourhood = Neighbourhood(graph)
    defined = {*graph.inputs, *graph.captured()}
    steps: list[prim.Primitive] = []
    for step in graph.primitives:
        if defined.isdisjoint(step.outputs):
            replacement = _try_rule(name, neighbourhood, step, defined, ledger) or [step]
            steps += replacement
            defined.update(tensor for new in replacement for tensor in new.outputs)
    return dataclasses.replace(graph, primitives=tuple(prim.live_primitives(steps, graph.outputs)))


def _try_rule(
    name: str, graph: Neighbourhood, step: prim.Primitive, defined: set[Tensor], ledger: Ledger
) -> list[prim.Primitive] | None:
    try:
        if (replacement := RULES[name](graph, step)) is None:
            return None
        verify_primitives(replacement, defined)
        _verify_readers(graph, step, replacement)
    except Decline as reason:
        ledger.declined.append(Decision(name, step.origins, str(reason)))
        return None
    except Exception as error:
        ledger.report_undone(name, step.origins, error)
        return None
    origins = frozenset().union(*(new.origins for new in replacement))
    return replacement if ledger.allow(name, origins) else None


def _verify_readers(
    graph: Neighbourhood, step: prim.Primitive, replacement: list[prim.Primitive]
) -> None:
    """Checks that a replacement drops a tensor only together with all that reads it."""
    made = {tensor for new in replacement for tensor in new.outputs}
    for tensor in set(step.outputs) - made:
        if tensor in graph.outputs or any(
            made.isdisjoint(x.outputs) for x in graph.readers[tensor]
        ):
            raise CompilerError(f"it does not define {tensor}")
