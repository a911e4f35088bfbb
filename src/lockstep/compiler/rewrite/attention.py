"""Finds `softmax(f(Q @ K)) @ V`, whose scores then never reach memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Apply, Expr, Load, Tensor
from lockstep.compiler.ir.scalar_ops import lowest_finite
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.ir.traversal import inline, inline_all, loads_in, replace, tensors_in
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood, whole
from lockstep.dtypes import DType

# Wider heads stay two products. But those read all of a cache, of which little may be in use.
_WIDEST_HEAD, _WIDEST_HEAD_OF_A_CACHE = 256, 512
_LONGEST_SCORE_CHAIN = 12


def fuse_attention(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    return _fused_plain(graph, step, []) if isinstance(step, prim.MatMul) else None


def fuse_masked_attention(
    graph: Neighbourhood, step: prim.Primitive
) -> list[prim.Primitive] | None:
    """Fuses PyTorch's attention, in which a query with all keys masked gets zeros, not NaN."""
    return _fused_masked(graph, step, []) if isinstance(step, prim.MatMul) else None


def widen_scores(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """Keeps an unfused attention in float32 between its two products, as a fused one is.

    In float16 a small weight would become zero, and its product with an infinite value NaN.
    """
    if not isinstance(step, prim.MatMul) or step.left.dtype is step.left.dtype.computed:
        return None
    for fuse in (_fused_plain, _fused_masked):
        inner: list[Tensor] = []
        if fuse(graph, step, inner) is not None:
            wide = {x: Tensor(f"{x}.wide", x.dtype.computed, x.shape) for x in inner}
            steps = [producer for x, producer in graph.producers.items() if x in wide]
            return [_with_tensors(x, wide) for x in (*steps, step)]
    return None


def _with_tensors(step: prim.Primitive, others: Mapping[Tensor, Tensor]) -> prim.Primitive:
    """The step, reading and defining the `others` in the place of their keys."""
    if isinstance(step, prim.MatMul):
        output, left = (others.get(x, x) for x in (step.output, step.left))
        return dataclasses.replace(step, output=output, left=left)
    assert isinstance(step, prim.Map | prim.Reduce)
    body = inline_all(step.body, {old: whole(new) for old, new in others.items()})
    return dataclasses.replace(step, output=others[step.output], body=body)


def _fused_plain(
    graph: Neighbourhood, step: prim.MatMul, inner: list[Tensor]
) -> list[prim.Primitive] | None:
    return _fused(graph, step, graph.through_views(whole(step.left), inner), inner, False)


def _fused_masked(
    graph: Neighbourhood, step: prim.MatMul, inner: list[Tensor]
) -> list[prim.Primitive] | None:
    cleared = graph.through_views(whole(step.left), inner)
    if not isinstance(cleared, Load) or (body := graph.body_of(cleared.tensor)) is None:
        return None
    match inline(cleared, body):
        case Apply(name="select", operands=(Load() as test, ex.Const(value=0), Load() as weights)):
            test_body = graph.body_of(test.tensor)
            if test_body is not None and inline(test, test_body) is ex.is_nan(weights):
                inner += [cleared.tensor, test.tensor]
                return _fused(graph, step, graph.through_views(weights, inner), inner, True)
    return None


def _fused(
    graph: Neighbourhood, step: prim.MatMul, weights: Expr, inner: list[Tensor], clears_nan: bool
) -> list[prim.Primitive] | None:
    """The attention that takes a product's place. `inner` collects the tensors that it absorbs."""
    scores, allows_empty_rows, sink = _softmax_input(graph, weights, inner) or (None, False, None)
    product = _product_behind(graph, scores, _LONGEST_SCORE_CHAIN) if scores else None
    if scores is None or product is None or not isinstance(weights, Load):
        return None

    shape = (*step.output.shape[:-1], step.left.shape[-1])
    if not (shape == scores.shape == product.output.shape and weights.at == loop_indices(shape)):
        raise Decline("the scores are reshaped or broadcast between the two products")
    score = _score(graph, scores, product, inner)
    head = product.left.shape[-1], step.output.shape[-1]
    widest = _WIDEST_HEAD_OF_A_CACHE if _has_unused_rows(graph, step.right) else _WIDEST_HEAD
    if not all(isinstance(extent, int) and 0 < extent <= widest for extent in head):
        raise Decline(f"the head sizes {head} are not fixed, or not within 1 to {widest}")
    if {score.dtype, product.output.dtype.computed} != {DType.FLOAT32}:
        raise Decline("it is not computed in float32")
    if sink is not None and (
        not sink.indices.isdisjoint(loop_indices(shape)[-2:]) or set(tensors_in(sink)) & set(inner)
    ):
        raise Decline("its sink is not one number for each head")
    steps = [step, *(graph.producers[tensor] for tensor in inner)]
    if any(x in graph.outputs or not set(graph.readers[x]) <= set(steps) for x in inner):
        raise Decline("something else reads the scores or the weights")

    origins = frozenset().union(*(member.origins for member in steps))
    query, query_scale, query_steps = _without_scale(graph, product.left, f"{step.output}.query")
    key, key_scale, key_steps = _without_scale(graph, product.right, f"{step.output}.key")
    products = ex.Accumulator(DType.FLOAT32)
    score = replace(score, {products: products * (query_scale * key_scale)})
    fused = prim.Attention(
        step.output,
        query=query,
        key=key,
        value=step.right,
        score=score,
        clears_nan=clears_nan,
        allows_empty_rows=allows_empty_rows,
        sink=sink,
        origins=origins,
    )
    return [*query_steps, *key_steps, fused]


def _has_unused_rows(graph: Neighbourhood, values: Tensor) -> bool:
    """Whether data, such as a cache's length, says which of them are read."""
    source = graph.through_views(whole(values))
    masked = graph.body_of(source.tensor) if isinstance(source, Load) else None
    return isinstance(masked, Load) and bool(loads_in(masked.guard))


def _softmax_input(
    graph: Neighbourhood, weights: Expr, inner: list[Tensor]
) -> tuple[Tensor, bool, Expr | None] | None:
    """`x`, if `weights` loads from exactly the primitives of a softmax over x's last axis.

    With it come whether the peaks and the sums have the floors that allow empty rows, and a sink.
    """
    if not isinstance(weights, Load) or weights.guard is not ex.TRUE:
        return None
    quotient, sink, sink_shift = _without_sink(graph.body_of(weights.tensor))
    pair = _tensors_joined(quotient, "div")
    if not (pair and isinstance(quotient, Apply) and quotient.dtype.is_float):
        return None
    (shifted, sums), difference = pair, graph.body_of(pair[0])
    if not (pair := _tensors_joined(difference, "sub")):
        return None
    (scores, peak), shape = pair, weights.tensor.shape
    rows = (*shape[:-1], 1)
    if not (scores.shape == shifted.shape == shape and peak.shape == sums.shape == rows):
        return None
    if {x.dtype.computed for x in (scores, shifted, sums, peak)} != {quotient.dtype}:
        return None
    along = loop_indices(peak.shape)[:-1] + loop_indices(shape[-1:], "r")
    divisor, shift = whole(sums), whole(peak)
    if has_floors := isinstance(quotient.operands[1], Apply):
        divisor = ex.apply("max", divisor, 1)
        shift = ex.apply("max", shift, lowest_finite(shift.dtype))
    matches = (
        quotient is ex.apply("exp", whole(shifted)) / divisor
        and difference is whole(scores) - shift
        and (sink is None or (has_floors and sink_shift is shift))
        and _reduces(graph.producers.get(peak), "max", scores[along], shape[-1])
        and _reduces(graph.producers.get(sums), "add", ex.apply("exp", shifted[along]), shape[-1])
    )
    inner += [weights.tensor, shifted, sums, peak]
    return (scores, has_floors, sink) if matches else None


def _tensors_joined(body: Expr | None, operation: str) -> tuple[Tensor, ...] | None:
    """The one tensor that each side of this operation reads."""
    if not (isinstance(body, Apply) and body.name == operation):
        return None
    sides = [tensors_in(side) for side in body.operands]
    return tuple(side[0] for side in sides) if all(len(side) == 1 for side in sides) else None


def _without_sink(quotient: Expr | None) -> tuple[Expr | None, Expr | None, Expr | None]:
    """A softmax's quotient without the `exp(sink - shift)` in its divisor, then those two."""
    match quotient:
        case Apply(
            name="div",
            operands=(
                power,
                Apply(
                    name="add",
                    operands=(sums, Apply(name="exp", operands=(Apply(name="sub") as exponent,))),
                ),
            ),
        ):
            sink, shift = exponent.operands
            return power / sums, sink, shift
    return quotient, None, None


def _reduces(step: prim.Primitive | None, operation: str, body: Expr, extent: object) -> bool:
    expected = (operation, (extent,), body)
    return isinstance(step, prim.Reduce) and (step.operation, step.extents, step.body) == expected


def _product_behind(graph: Neighbourhood, tensor: Tensor, reach: int) -> prim.MatMul | None:
    """A product from which maps lead to `tensor`, keeping the number of elements."""
    level = [tensor]
    for _ in range(reach):
        steps = [graph.producers.get(x) for x in dict.fromkeys(level) if x.size == tensor.size]
        for step in steps:
            if isinstance(step, prim.MatMul):
                return step
        level = [x for step in steps if isinstance(step, prim.Map) for x in step.inputs]
    return None


def _score(graph: Neighbourhood, scores: Tensor, product: prim.MatMul, inner: list[Tensor]) -> Expr:
    """The definition of `scores`, with an accumulator in the place of the product."""
    score = whole(scores)
    for _ in range(_LONGEST_SCORE_CHAIN):
        expansions: dict[Expr, Expr] = {}
        for load in loads_in(score):
            body = graph.body_of(load.tensor)
            if (
                body is not None
                and _product_behind(graph, load.tensor, _LONGEST_SCORE_CHAIN) is product
            ):
                expansions[load] = inline(load, body)
                inner.append(load.tensor)
        score = replace(score, expansions)
    reads = [load for load in loads_in(score) if load.tensor is product.output]
    if reads != [whole(product.output)]:
        raise Decline("a score depends on other elements of the product than its own")
    inner.append(product.output)
    return replace(score, {reads[0]: ex.Accumulator(reads[0].dtype)})


def _without_scale(
    graph: Neighbourhood, operand: Tensor, name: str
) -> tuple[Tensor, float, list[prim.Primitive]]:
    """Moves a constant factor to the scores, so that the operand is read where it lies."""
    value = graph.through_views(whole(operand))
    if isinstance(value, Load) and (body := graph.body_of(value.tensor)) is not None:
        match inline(value, body):
            case Apply(name="mul", operands=(Load() as source, ex.Const(value=scale))) if (
                2**-10 <= abs(scale) <= 2**10 and source.tensor.dtype is operand.dtype
            ):
                unscaled = Tensor(name, operand.dtype, operand.shape)
                origins = graph.producers[value.tensor].origins | graph.producers[operand].origins
                return unscaled, scale, [prim.Map(unscaled, source, origins=origins)]
    return operand, 1.0, []
