"""onnxruntime's mixtures of experts. Only the weights of the experts that are chosen are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ranking import top_k_by_attribute
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.expert_layers import QuantizedLayer, chosen_product, with_bias
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.routing import into_tiles, position_in
from lockstep.compiler.ops.shared.softmax import softmax_over

_INT8_ACCURACY = 4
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
class _Activation:
    """`fusion` is 1 if a gate and its linear part alternate, and 2 if they are two halves."""

    name: str
    fusion: int
    alpha: float
    beta: float
    limit: float
    limits_afterwards: bool

    def of(self, b: Builder, first: Tensor, third: Tensor | None) -> Tensor:
        require_choice(b, "activation_type", self.name, (*_ACTIVATIONS, "swiglu"))
        require_choice(b, "swiglu_fusion", self.fusion, range(3))
        if third is not None:
            require_shape(b, third, first.shape, "the result of fc3")
            return b.map(first.dtype, first.shape, lambda *at: self._gated(first[at], third[at]))
        if self.name not in ("swiglu", "geglu"):
            return b.map(first.dtype, first.shape, lambda *at: _ACTIVATIONS[self.name](first[at]))
        width = first.shape[2]
        b.require(ex.equal(width % 2, 0), "{} outputs of fc1 cannot be paired", width)
        step, gap = (1, width // 2) if self.fusion == 2 else (2, 1)
        return b.map(
            first.dtype,
            (*first.shape[:2], width // 2),
            lambda tile, row, i: self._gated(*(first[tile, row, i * step + x] for x in (0, gap))),
        )

    def _gated(self, gate: Expr, linear: Expr) -> Expr:
        if self.name != "swiglu":
            return _ACTIVATIONS[self.name](gate) * linear
        linear = activations.clip(linear, -self.limit, self.limit) + self.beta
        if self.limits_afterwards:
            return ex.apply("min", activations.swish(gate, self.alpha), self.limit) * linear
        return activations.swish(ex.apply("min", gate, self.limit), self.alpha) * linear


def _routes(
    b: Builder, logits: Tensor, given: Tensor | None, k: int, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """The experts of each token, and their shares in its result."""
    highest, choices = top_k_by_attribute(b, logits, k=k)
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
    activation: _Activation,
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
    hidden = activation.of(b, first(inputs, tiles.experts), linear)
    results = second(views.converted(b, hidden, x.dtype), tiles.experts)
    b.require_equal(results.shape[2], width, "the widths of fc2's result and of the input")

    def term(at: Shape, rank: Shape) -> Expr:
        return results[*tiles.place_of(at[0], rank[0]), at[1]] * shares[at[0], rank[0]]

    return views.reshape(
        b, b.reduce("add", x.dtype, tokens.shape, choices.shape[1:], term), x.shape
    )


def _expert_count(
    b: Builder, logits: Tensor, weights: Tensor, k: int, use_sparse_mixer: int
) -> int:
    if use_sparse_mixer:
        raise b.unsupported("use_sparse_mixer")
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
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    experts = _expert_count(b, logits, weights1, k, use_sparse_mixer)

    def layer(weights: Tensor, bias: Tensor | None, inputs: Tensor, chosen: Tensor) -> Tensor:
        require_one_type(x, weights)
        require_rank(b, weights, 3, "an expert's weights")
        b.require_equal(weights.shape[0], experts, "the numbers of experts in two layers")
        return with_bias(b, chosen_product(b, inputs, weights, chosen), bias, chosen, experts)

    first, second = (functools.partial(layer, *x) for x in ((weights1, bias1), (weights2, bias2)))
    third = functools.partial(layer, weights3, bias3) if weights3 else None
    activation = _Activation(
        name=activation_type,
        fusion=swiglu_fusion,
        alpha=activation_alpha,
        beta=activation_beta,
        limit=swiglu_limit,
        limits_afterwards=bool(swiglu_limit_after_activation),
    )
    routes = _routes(b, logits, None, k, bool(normalize_routing_weights))
    return _mixture(b, x, routes, experts, (first, second, third), activation)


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
    *float_scales: Tensor | None,
    k: int = 1,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """The shape of the scales gives the size of a block."""
    if quant_type != "int" or weights_prepacked == 1:
        raise b.unsupported("a weight in floats, or prepacked for onnxruntime's CUDA kernels,")
    experts = _expert_count(b, logits, codes1, k, use_sparse_mixer)

    def layer(
        bits: int | None, codes: Tensor, scales: Tensor | None, *more: Tensor | None
    ) -> _Layer:
        if scales is None:
            raise b.invalid("integer weights need their scales")
        may_quantize = accuracy_level == _INT8_ACCURACY
        bits = bits or expert_weight_bits
        return QuantizedLayer(b, experts, may_quantize, bits, codes, scales, *more)

    layers = (
        layer(fc1_expert_weight_bits, codes1, scales1, zero_points1, bias1),
        layer(fc2_expert_weight_bits, codes2, scales2, zero_points2, bias2),
        layer(fc3_expert_weight_bits, codes3, scales3, zero_points3, bias3) if codes3 else None,
    )
    activation = _Activation(
        name=activation_type,
        fusion=swiglu_fusion,
        alpha=activation_alpha,
        beta=activation_beta,
        limit=swiglu_limit,
        limits_afterwards=bool(swiglu_limit_after_activation),
    )
    routes = _routes(b, logits, router_weights, k, bool(normalize_routing_weights))
    return _mixture(b, x, routes, experts, layers, activation)
