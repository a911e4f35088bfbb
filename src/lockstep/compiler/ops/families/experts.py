"""onnxruntime's mixtures of experts. Only the weights of the experts that are chosen are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ranking import top_k_by_attribute
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.expert_layers import (
    FLOAT4_BLOCKS,
    Float4Layer,
    QuantizedLayer,
    chosen_product,
    with_bias,
)
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.routing import into_tiles, position_in
from lockstep.compiler.ops.shared.softmax import softmax_over

_INT8_ACCURACY = 4
# Twice the jitter with which Phi-3.5-MoE was trained, as onnxruntime fixes it.
_NEARLY_A_TIE = 0.02
_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": activations.relu,
    "relu2": lambda x: activations.relu(x) * activations.relu(x),
    "gelu": activations.gelu_tanh,
    "geglu": activations.gelu_tanh,
    "silu": activations.swish,
    "identity": lambda x: x,
}

# One layer of all the experts: its result for tiles of inputs, given the expert of each tile.
_Layer = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class _Attributes:
    """Those that `MoE` and `QMoE` share.

    `swiglu_fusion` is 1 if a gate and its linear part alternate, and 2 if they are two halves.
    """

    k: int = 1
    normalize_routing_weights: int = 0
    use_sparse_mixer: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0


def _activated(b: Builder, given: _Attributes, first: Tensor, third: Tensor | None) -> Tensor:
    name, gated = given.activation_type, functools.partial(_gated, given)
    require_choice(b, "activation_type", name, (*_ACTIVATIONS, "swiglu"))
    require_choice(b, "swiglu_fusion", given.swiglu_fusion, range(3))
    if third is not None:
        require_shape(b, third, first.shape, "the result of fc3")
        return b.map(first.dtype, first.shape, lambda *at: gated(first[at], third[at]))
    if name not in ("swiglu", "geglu"):
        return b.map(first.dtype, first.shape, lambda *at: _ACTIVATIONS[name](first[at]))
    width = first.shape[2]
    b.require(ex.equal(width % 2, 0), "{} outputs of fc1 cannot be paired", width)
    step, gap = (1, width // 2) if given.swiglu_fusion == 2 else (2, 1)
    return b.map(
        first.dtype,
        (*first.shape[:2], width // 2),
        lambda tile, row, i: gated(*(first[tile, row, i * step + x] for x in (0, gap))),
    )


def _gated(given: _Attributes, gate: Expr, linear: Expr) -> Expr:
    if given.activation_type != "swiglu":
        return _ACTIVATIONS[given.activation_type](gate) * linear
    alpha, limit = given.activation_alpha, given.swiglu_limit
    linear = activations.clip(linear, -limit, limit) + given.activation_beta
    if given.swiglu_limit_after_activation:
        return ex.apply("min", activations.swish(gate, alpha), limit) * linear
    return activations.swish(ex.apply("min", gate, limit), alpha) * linear


def _sparse_shares(b: Builder, logits: Tensor, highest: Tensor, choices: Tensor) -> Tensor:
    """SparseMixer, as in Phi-3.5-MoE: a softmax over the experts that nearly tie with a choice."""

    def weight(at: Shape, over: Shape) -> Expr:
        (token, rank), (expert,) = at, over
        score, peak = logits[token, expert], highest[token, rank]
        is_far = (peak - score) / ex.apply("max", abs(score), peak) > _NEARLY_A_TIE
        is_taken = ex.less(0, rank) & ex.equal(choices[token, 0], expert)
        return ex.select(is_far | is_taken, 0, ex.apply("exp", score - peak))

    sums = b.reduce("add", logits.dtype.computed, choices.shape, logits.shape[1:], weight)
    return b.map(sums.dtype, sums.shape, lambda *at: 1 / sums[at])


def _routes(
    b: Builder, logits: Tensor, given: Tensor | None, attributes: _Attributes
) -> tuple[Tensor, Tensor]:
    """The experts of each token, and their shares in its result."""
    k, normalizes = attributes.k, attributes.normalize_routing_weights
    highest, choices = top_k_by_attribute(b, logits, k=k)
    if attributes.use_sparse_mixer:
        if k != 2 or given is not None:
            raise b.invalid(f"use_sparse_mixer needs no router_weights, and a k of 2, not {k}")
        return choices, _sparse_shares(b, logits, highest, choices)
    if given is None and normalizes:
        return choices, softmax_over(b, highest, [1], logits.dtype.computed)
    every = given or softmax_over(b, logits, [1], logits.dtype.computed)
    require_shape(b, every, logits.shape, "router_weights")

    def share(token: Size, rank: Size) -> Expr:
        return every[token, position_in(choices[token, rank], logits.shape[1])]

    wide = every.dtype.computed
    if not normalizes:
        return choices, b.map(wide, choices.shape, share)
    sums = b.reduce("add", wide, choices.shape[:1], [k], lambda at, rank: share(*at, *rank))
    return choices, b.map(
        wide, choices.shape, lambda t, rank: ex.select(sums[t] > 0, share(t, rank) / sums[t], 0)
    )


def _mixture(
    b: Builder,
    x: Tensor,
    routes: tuple[Tensor, Tensor],
    experts: int,
    layers: tuple[_Layer, _Layer, _Layer | None],
    attributes: _Attributes,
) -> Tensor:
    require_rank(b, x, 2, "its input", or_more=True)
    (choices, shares), (first, second, third) = routes, layers
    count, width = choices.shape[0], x.shape[-1]
    b.require_equal(sizes.product(x.shape[:-1]), count, "the numbers of tokens and of their routes")
    if count == 0:
        return x
    tokens, tiles = views.reshape(b, x, (count, width)), into_tiles(b, choices, experts)
    inputs = b.map(
        x.dtype,
        (tiles.experts.size, tiles.rows, width),
        lambda tile, row, i: tokens[tiles.token_at(tile, row), i],
    )
    linear = third(inputs, tiles.experts) if third else None
    hidden = _activated(b, attributes, first(inputs, tiles.experts), linear)
    results = second(views.converted(b, hidden, x.dtype), tiles.experts)
    b.require_equal(results.shape[2], width, "the widths of fc2's result and of the input")

    def term(at: Shape, rank: Shape) -> Expr:
        return results[*tiles.place_of(at[0], rank[0]), at[1]] * shares[at[0], rank[0]]

    return views.reshape(
        b, b.reduce("add", x.dtype, tokens.shape, choices.shape[1:], term), x.shape
    )


def _expert_count(b: Builder, logits: Tensor, weights: Tensor, k: int) -> int:
    if k < 1:
        raise b.invalid(f"k is {k}, but must be at least 1")
    require_rank(b, logits, 2, "router_probs")
    require_rank(b, weights, 3, "fc1_experts_weights")
    b.require_equal(logits.shape[1], weights.shape[0], "the numbers of routes and of experts")
    return b.fixed(weights.shape[0])


@operator("MoE", domain="com.microsoft")
def mixture_of_experts(
    b: Builder,
    x: Tensor,
    logits: Tensor,
    weights1: Tensor,
    bias1: Tensor | None,
    weights2: Tensor,
    bias2: Tensor | None = None,
    weights3: Tensor | None = None,
    bias3: Tensor | None = None,
    **shared: Any,
) -> Tensor:
    attributes = _Attributes(**shared)
    experts = _expert_count(b, logits, weights1, attributes.k)

    def layer(weights: Tensor, bias: Tensor | None, inputs: Tensor, chosen: Tensor) -> Tensor:
        require_one_type(x, weights)
        require_rank(b, weights, 3, "an expert's weights")
        b.require_equal(weights.shape[0], experts, "the numbers of experts in two layers")
        return with_bias(b, chosen_product(b, inputs, weights, chosen), bias, chosen, experts)

    first, second = (functools.partial(layer, *x) for x in ((weights1, bias1), (weights2, bias2)))
    third = functools.partial(layer, weights3, bias3) if weights3 else None
    routes = _routes(b, logits, None, attributes)
    return _mixture(b, x, routes, experts, (first, second, third), attributes)


@operator("QMoE", domain="com.microsoft")
def quantized_mixture_of_experts(
    b: Builder,
    x: Tensor,
    logits: Tensor,
    codes1: Tensor,
    scales1: Tensor | None,
    bias1: Tensor | None,
    codes2: Tensor,
    scales2: Tensor | None = None,
    bias2: Tensor | None = None,
    codes3: Tensor | None = None,
    scales3: Tensor | None = None,
    bias3: Tensor | None = None,
    zero_points1: Tensor | None = None,
    zero_points2: Tensor | None = None,
    zero_points3: Tensor | None = None,
    router_weights: Tensor | None = None,
    expert_scales1: Tensor | None = None,
    expert_scales2: Tensor | None = None,
    *activation_scales: Tensor | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **shared: Any,
) -> Tensor:
    """The shape of the scales gives the size of a block.

    onnxruntime's default layout of integers depends on its provider. Here the shapes tell.
    """
    if quant_type not in ("int", *FLOAT4_BLOCKS):
        raise b.unsupported(f"the quant_type {quant_type!r}")
    require_choice(b, "weights_prepacked", weights_prepacked, (-1, 0, 1))
    attributes = _Attributes(**shared)
    experts = _expert_count(b, logits, codes1, attributes.k)
    is_transposed = any(
        scales is not None and codes.shape[1:2] != scales.shape[1:2] and codes.data is not None
        for codes, scales in ((codes1, scales1), (codes2, scales2))
    )

    def layer(bits: int | None, *tensors: Tensor | None) -> _Layer:
        codes, scales, zero_points, bias, expert_scales = tensors
        if codes is None or scales is None:
            raise b.invalid("quantized weights need their scales")
        if quant_type == "int":
            return QuantizedLayer(
                b=b,
                experts=experts,
                may_quantize=accuracy_level == _INT8_ACCURACY,
                bits=bits or expert_weight_bits,
                codes=codes,
                scales=scales,
                zero_points=zero_points,
                bias=bias,
                is_prepacked=is_transposed if weights_prepacked == -1 else weights_prepacked == 1,
            )
        if expert_scales is None or zero_points is not None:
            raise b.invalid(f"{quant_type} needs global scales, and has no zero points or fc3")
        return Float4Layer(
            b=b,
            experts=experts,
            kind=quant_type,
            codes=codes,
            scales=scales,
            expert_scales=expert_scales,
            bias=bias,
            are_in_rows=quant_type == "nvfp4" and weights_prepacked == 1,
        )

    layers = (
        layer(fc1_expert_weight_bits, codes1, scales1, zero_points1, bias1, expert_scales1),
        layer(fc2_expert_weight_bits, codes2, scales2, zero_points2, bias2, expert_scales2),
        layer(fc3_expert_weight_bits, codes3, scales3, zero_points3, bias3, None)
        if codes3
        else None,
    )
    routes = _routes(b, logits, router_weights, attributes)
    return _mixture(b, x, routes, experts, layers, attributes)
