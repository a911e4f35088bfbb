"""The layers of decoders that keep a state of fixed size in place of a key-value cache."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import activations, caches, views
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import normalization as normalizing
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.quantization import as_real
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.dtypes import DType

_RULES = ("linear", "gated", "delta", "gated_delta")


def _in_place_of(b: Builder, past: Tensor | None, state: Tensor) -> Tensor:
    """The new state as an update of the past, so that the caller may bind both to one buffer."""
    if past is None or 0 in state.shape:
        return state
    return caches.scattered(b, past, state, sizes.loop_indices(state.shape, "r"), ex.TRUE, None)


def _require_multiple(b: Builder, count: Size, divisor: Size, what: str) -> None:
    divides = ex.less(0, divisor) & ex.less(0, count) & ex.equal(sizes.modulo(count, divisor), 0)
    b.require(divides, what + " is {}, which is no multiple of {}", count, divisor)


def _for_each_head(b: Builder, x: Tensor, heads: int, name: str) -> Tensor:
    """`[batch, tokens, own heads, ...]` as `[batch, heads, tokens, ...]` in float32."""
    _require_multiple(b, heads, x.shape[2], f"beside the heads of {name}, kv_num_heads")
    shape = (x.shape[0], heads, x.shape[1], *x.shape[3:])
    sharing = heads // x.shape[2]
    return b.map(DType.FLOAT32, shape, lambda n, h, t, *at: as_real(x[n, t, h // sharing, *at]))


def _decays(b: Builder, gates: Tensor, key: Tensor) -> Tensor:
    """The factor by which each row of the state decays.

    There is a gate for each head, or for each of its rows.
    """
    batch, heads, tokens, depth = key.shape
    require_rank(b, gates, 3, "decay")
    each = 1 if b.guard(ex.equal(gates.shape[2], heads)) else depth
    require_shape(b, gates, (batch, tokens, heads * each), "decay")
    powers = b.map(DType.FLOAT32, gates.shape, lambda *at: ex.apply("exp", as_real(gates[at])))
    return b.map(DType.FLOAT32, key.shape, lambda n, h, t, k: powers[n, t, h * each + k % each])


@operator("LinearAttention", domain="com.microsoft")
def linear_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    gates: Tensor | None = None,
    rates: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """Attention as a recurrence over a state of fixed size.

    Several heads of the state may share a query and a key, or several queries one of them.
    """
    require_choice(b, "update_rule", update_rule, _RULES)
    is_gated, corrects = "gated" in update_rule, "delta" in update_rule
    if (is_gated and gates is None) or (corrects and rates is None):
        raise b.invalid(f"the rule {update_rule!r} lacks its decay or its beta")
    dtype, heads = query.dtype, kv_num_heads
    query, value = (
        attending.split_heads(b, query, q_num_heads),
        attending.split_heads(b, value, heads),
    )
    (batch, _, tokens, _), depth, columns = query.shape, b.fixed(query.shape[3]), value.shape[3]
    if state_window or not 0 < depth <= prim.DEEPEST_STATE or dtype.computed is not DType.FLOAT32:
        raise b.unsupported(
            f"state_window, float64, or a head size not in 1 to {prim.DEEPEST_STATE}"
        )
    _require_multiple(b, max(q_num_heads, heads), min(q_num_heads, heads), "a number of heads")
    require_rank(b, key, 3, "the key")
    _require_multiple(b, key.shape[2], depth, "the key's width")
    require_shape(b, key, (batch, tokens, key.shape[2]), "the key")
    require_shape(b, value, (batch, heads, tokens, columns), "the value")
    key = views.reshape(b, key, (*key.shape[:2], key.shape[2] // depth, depth))
    key, readers = _for_each_head(b, key, heads, "the key"), max(q_num_heads // heads, 1)
    if corrects and rates:
        require_rank(b, rates, 3, "beta")
        require_shape(b, rates, (batch, tokens, rates.shape[2]), "beta")
    if past:
        require_shape(b, past, (batch, heads, depth, columns), "past_state")

    def over_heads(shape: Shape, read: Tensor | None) -> Tensor:
        return b.map(
            DType.FLOAT32, (batch, heads, *shape), lambda *at: as_real(read[at]) if read else 0
        )

    recurrence = prim.Recurrence(
        b.tensor(DType.FLOAT32, (batch, heads, depth + tokens * readers, columns)),
        initial=over_heads((depth, columns), past),
        query=b.map(
            DType.FLOAT32,
            (batch, heads, tokens, readers, depth),
            lambda n, h, t, i, k: as_real(query[n, h * q_num_heads // heads + i, t, k]),
        ),
        key=key,
        value=over_heads((tokens, columns), value),
        decay=_decays(b, gates, key) if is_gated and gates else None,
        rate=_for_each_head(b, rates, heads, "beta") if corrects and rates else None,
    )
    rows, factor = b.compute(recurrence), attending.scale_for(query, scale or None)
    output = b.map(
        dtype,
        (batch, tokens, heads, readers, columns),
        lambda n, t, h, i, c: rows[n, h, depth + t * readers + i, c] * factor,
    )
    state = b.map(past.dtype if past else dtype, recurrence.initial.shape, lambda *at: rows[at])
    merged = views.reshape(b, output, (batch, tokens, heads * readers * columns))
    return [merged, _in_place_of(b, past, state)]


@operator("LinearAttentionGate", domain="com.microsoft")
def linear_attention_gate(
    b: Builder, x: Tensor, bias: Tensor, scale: Tensor, rates: Tensor | None = None
) -> list[Tensor]:
    require_rank(b, x, 1, "a", or_more=True)
    for name, parameter in (("dt_bias", bias), ("decay_scale", scale)):
        require_shape(b, parameter, x.shape[-1:], name)
    gates = b.map(
        x.dtype, x.shape, lambda *at: scale[at[-1]] * activations.softplus(x[at] + bias[at[-1]])
    )
    if rates is None:
        if b.wants(1):
            raise b.invalid("the output beta needs the input b")
        return [gates]
    return [gates, b.map(rates.dtype, rates.shape, lambda *at: activations.sigmoid(rates[at]))]


@operator("CausalConvWithState", domain="com.microsoft")
def causal_convolution(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    """A depthwise causal convolution. Its state is the inputs that later steps still reach."""
    require_choice(b, "activation", activation, ("none", "silu", "swish"))
    if ndim != 1 or state_window:
        raise b.unsupported("state_window, or more than one spatial axis")
    require_rank(b, x, 3, "its input")
    require_rank(b, weights, 3, "the weight")
    require_one_type(x, weights)
    along, across = (1, 2) if channels_last else (2, 1)
    channels, length, taps = x.shape[across], x.shape[along], weights.shape[2]
    require_shape(b, weights, (channels, 1, taps), "the weight")
    b.require(ex.less(0, taps) & ex.less(0, dilation), "{} taps lie {} apart", taps, dilation)
    kept = views.replaced(x.shape, along, sizes.maximum((taps - 1) * dilation, 0))
    if past:
        require_one_type(x, past)
        require_shape(b, past, kept, "past_state")
    if bias:
        require_shape(b, bias, (channels,), "the bias")
    joined = views.concatenate(b, [past or b.map(x.dtype, kept, lambda *at: 0), x], along)

    def term(at: Shape, tap: Shape) -> Expr:
        source = views.replaced(at, along, at[along] + tap[0] * dilation)
        return joined[source] * weights[at[across], 0, tap[0]]

    def result(*at: Size) -> Expr:
        total = sums[at] + bias[at[across]] if bias else sums[at]
        return total if activation == "none" else activations.swish(total)

    sums = b.reduce("add", x.dtype.computed, x.shape, [taps], term)
    output = b.map(x.dtype, x.shape, result)
    state = views.take_range(b, joined, along, length, kept[along])
    return [output, _in_place_of(b, past, b.map(x.dtype, kept, lambda *at: state[at]))]


@operator("GatedRMSNorm", domain="com.microsoft")
def gated_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Tensor:
    """RMS normalization times a gate.

    Each stretch of the last axis that is as long as `scale` is normalized by itself.
    """
    require_choice(b, "activation", activation, ("silu", "swish", "sigmoid"))
    require_rank(b, x, 1, "X", or_more=True)
    require_rank(b, scale, 1, "scale")
    require_shape(b, gate, x.shape, "gate")
    _require_multiple(b, x.shape[-1], scale.size, "the width of X")
    shape = (*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    groups, gates = (views.reshape(b, y, shape) for y in (x, gate))
    values, _ = normalizing.divide_by_root_mean_square(b, groups, [x.rank], epsilon)
    opening = activations.sigmoid if activation == "sigmoid" else activations.swish
    gated = b.map(x.dtype, shape, lambda *at: values[at] * scale[at[-1]] * opening(gates[at]))
    return views.reshape(b, gated, x.shape)


@operator("GatedAdd", domain="com.microsoft")
def gated_add(
    b: Builder, x: Tensor, y: Tensor, gate: Tensor, projection: Tensor | None = None
) -> Tensor:
    if projection:
        raise b.unsupported("gate_weight")
    require_rank(b, x, 1, "X", or_more=True)
    require_shape(b, y, x.shape, "Y")
    require_shape(b, gate, (*x.shape[:-1], 1), "gate")
    return b.map(x.dtype, x.shape, lambda *at: x[at] + y[at] * gate[*at[:-1], 0])
