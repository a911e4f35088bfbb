"""onnxruntime's GroupQueryAttention, in which each sequence fills its cache to its own length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import normalization as normalizing
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import require_stretchable, stretch
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


@dataclass(frozen=True)
class _Cache:
    """Each sequence has `starts` tokens before this step and `ends` after it."""

    starts: Tensor
    ends: Tensor
    capacity: Size

    def updated(self, b: Builder, past: Tensor | None, new: Tensor) -> Tensor:
        """The past tokens, then the new ones, then zeros."""
        if past:
            require_one_type(past, new)
            require_shape(b, past, replaced(new.shape, 2, past.shape[2]), "the past")

        def body(*at: Size) -> Expr:
            step = at[2] - ex.to_size(self.starts[at[0]])
            fresh = ex.load(new, replaced(at, 2, step), ex.within(step, new.shape[2]))
            if past is None:
                return fresh
            is_old = ex.less(step, 0) & ex.less(at[2], past.shape[2])
            return ex.select(is_old, ex.load(past, at, is_old), fresh)

        return b.map(new.dtype, replaced(new.shape, 2, self.capacity), body)


def _cache(
    b: Builder,
    query: Tensor,
    lasts: Tensor,
    counts: Tensor | None,
    bias: Tensor | None,
    total: Size,
    stored: Size,
) -> _Cache:
    """`lasts` are the positions of the newest tokens, and `counts` the numbers of new ones.

    Only `starts` checks them, which keeps the checks out of the attention kernel.
    """
    batch, _, length, _ = query.shape
    b.require_equal(lasts.size, batch, "the size of seqlens_k and the batch's")
    b.require(ex.at_most(length, total), "{} tokens exceed the total length {}", length, total)
    if counts:
        require_shape(b, counts, (batch,), "query_seqlens")
    lasts, capacity = views.reshape(b, lasts, [batch]), sizes.maximum(total, stored)
    covered = sizes.minimum(capacity, bias.shape[3]) if bias else capacity
    ends = b.map(DType.INT64, [batch], lambda n: ex.cast(lasts[n], DType.INT64) + 1)

    def start(n: Size) -> Size:
        new = b.checked_position(counts[n], length + 1, "query_seqlens") if counts else length
        past = ex.scalar(b.checked_position(lasts[n], covered, "seqlens_k") + 1 - new)
        # A first prompt may be padded on the right, and so have fewer tokens than positions.
        past = ex.select(ex.equal(length, total), ex.apply("max", past, 0), past)
        return b.checked_position(past, stored + 1, "by seqlens_k, the length of the past")

    return _Cache(b.map(DType.INT64, [batch], start), ends, capacity)


def _heads(
    b: Builder, query: Tensor, key: Tensor | None, value: Tensor | None, counts: Sequence[int]
) -> list[Tensor]:
    """Without a key and a value, the query's heads are followed by theirs."""
    if key is None or value is None:
        return views.split(b, attending.split_heads(b, query, sum(counts)), 1, counts)
    return [attending.split_heads(b, *x) for x in zip((query, key, value), counts, strict=True)]


def _head_norm(b: Builder, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    values, _ = normalizing.divide_by_root_mean_square(b, x, [3], epsilon)
    return normalizing.scale_and_shift(b, values, weight, None, x.dtype)


def _attend_with_sinks(
    b: Builder, query: Tensor, key: Tensor, value: Tensor, score: attending.Score, sinks: Tensor
) -> attending.Attended:
    """A sink adds to the softmax's denominator alone, as one more key with a zero value does."""
    require_shape(b, sinks, query.shape[1:2], "head_sink")
    length = key.shape[2]
    key, value = (
        views.concatenate(b, [x, b.map(x.dtype, replaced(x.shape, 2, 1), lambda *at: 0)], 2)
        for x in (key, value)
    )

    def score_or_sink(product: Expr, at: Shape) -> Expr:
        return ex.select(ex.less(at[3], length), score(product, at), sinks[at[1]])

    return attending.attend(b, query, key, value, score_or_sink, may_hide_a_row=True)


def _bias_reader(b: Builder, bias: Tensor, query: Tensor, total: Size) -> Callable[[Shape], Expr]:
    """The bias covers the total length, which a preallocated cache exceeds."""
    require_rank(b, bias, 4, "attention_bias")
    shape = (*query.shape[:3], bias.shape[3])
    b.require(ex.at_most(total, shape[3]), "attention_bias covers {} of {} keys", shape[3], total)
    require_stretchable(b, bias, shape)
    stretched = stretch(b, bias, shape)
    return lambda at: ex.load(stretched, at, ex.less(at[3], shape[3]))


@operator("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    b: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lasts: Tensor,
    total: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    counts: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Tensor]:
    if sliding_window_cache or qk_output or {k_quant_type, v_quant_type} != {"NONE"}:
        raise b.unsupported("qk_output, or a cache that slides or is quantized")
    query, key, value = _heads(b, query, key, value, [num_heads, kv_num_heads, kv_num_heads])
    query = _head_norm(b, query, query_norm, q_norm_epsilon or qk_norm_epsilon)
    key = _head_norm(b, key, key_norm, k_norm_epsilon or qk_norm_epsilon)
    b.require_equal(query.shape[2], key.shape[2], "the numbers of queries and of new keys")
    for past in filter(None, (past_key, past_value)):
        require_rank(b, past, 4, "the past")
    if (past_key is None) != (past_value is None):
        raise b.invalid("past_key and past_value go together")
    if past_key and past_value:
        b.require_equal(past_key.shape[2], past_value.shape[2], "the lengths of the two pasts")
    b.single_value(total, "total_sequence_length")
    length, stored = b.sizes(total)[0], past_key.shape[2] if past_key else 0
    read_bias = _bias_reader(b, bias, query, length) if bias else None
    cache = _cache(b, query, lasts, counts, bias, length, stored)
    if do_rotary:
        if cosines is None or sines is None:
            raise b.invalid("do_rotary needs cos_cache and sin_cache")
        positions = positions or b.map(
            DType.INT64, (query.shape[0], query.shape[2]), lambda n, step: cache.starts[n] + step
        )
        cosines, sines = (
            attending.angles_at(b, x, positions, query.shape[2]) for x in (cosines, sines)
        )
        query, key = (
            attending.rotate(b, x, cosines, sines, bool(rotary_interleaved)) for x in (query, key)
        )
    key, value = cache.updated(b, past_key, key), cache.updated(b, past_value, value)
    factor = attending.scale_for(query, scale or None)

    def score(product: Expr, at: Shape) -> Expr:
        result = attending.soft_capped(product * factor, softcap)
        newest = cache.ends[at[0]] - 1
        if causal:
            newest = ex.apply("min", cache.starts[at[0]] + at[2], newest)
        visible = ex.at_most(at[3], newest)
        if local_window_size >= 0:
            visible &= ex.less(newest, at[3] + local_window_size)
        return ex.select(visible, result + read_bias(at) if read_bias else result, -math.inf)

    if smooth_softmax == 1 or sinks:
        sinks = sinks or b.map(query.dtype, [num_heads], lambda head: 0)
        attended = _attend_with_sinks(b, query, key, value, score, sinks)
    else:
        attended = attending.attend(b, query, key, value, score, may_hide_a_row=True)
    return [attending.merge_heads(b, attended.output), key, value]
