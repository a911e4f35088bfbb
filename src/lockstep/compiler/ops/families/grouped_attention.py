"""onnxruntime's GroupQueryAttention, in which each sequence fills its cache to its own length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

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
from lockstep.compiler.ops.shared.caches import Coding, require_past
from lockstep.compiler.ops.shared.filling import Filling, Step, filling_of
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


def _heads(
    b: Builder, query: Tensor, key: Tensor | None, value: Tensor | None, counts: Sequence[int]
) -> list[Tensor]:
    """The query, the key and the value, split into heads.

    Without a key and a value, the query's heads are followed by theirs.
    """
    if key is None or value is None:
        return views.split(b, attending.split_heads(b, query, sum(counts)), 1, counts)
    heads = [attending.split_heads(b, *x) for x in zip((query, key, value), counts, strict=True)]
    b.require_equal(query.shape[0], key.shape[0], "the batch sizes of the query and the key")
    for axis, name in enumerate(["batch sizes", "lengths"]):
        b.require_equal(key.shape[axis], value.shape[axis], f"the {name} of the key and the value")
    return heads


def _head_norm(b: Builder, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    values, _ = normalizing.divide_by_root_mean_square(b, x, [3], epsilon)
    return normalizing.scale_and_shift(b, values, weight, None, x.dtype)


def _bias_reader(b: Builder, bias: Tensor, query: Tensor, total: Size) -> Callable[[Shape], Expr]:
    """Reads the attention bias of a score.

    The bias covers the total length, which a preallocated cache exceeds.
    """
    require_rank(b, bias, 4, "attention_bias")
    shape = (*query.shape[:3], bias.shape[3])
    b.require(ex.at_most(total, shape[3]), "attention_bias covers {} of {} keys", shape[3], total)
    require_stretchable(b, bias, shape)
    stretched = stretch(b, bias, shape)
    return lambda at: ex.load(stretched, at, ex.within(at[3], shape[3]))


def _angles(b: Builder, table: Tensor, positions: Tensor | None, filling: Filling) -> Tensor:
    step, firsts = filling.step, filling.positions

    def position(n: Size, token: Size) -> Expr:
        # Padding may lie past the end of the table.
        is_real = ex.less(filling.before[n] + token, filling.after[n]) if step.counts else ex.TRUE
        return ex.select(is_real, firsts[n] + token, 0)

    positions = positions or b.map(DType.INT64, (step.batch, step.tokens), position)
    return attending.angles_at(b, table, positions, step.tokens)


def _stored_rows(b: Builder, past_key: Tensor | None, past_value: Tensor | None) -> Size:
    if past_key is None and past_value is None:
        return 0
    if past_key is None or past_value is None:
        raise b.invalid("past_key and past_value go together")
    for past in (past_key, past_value):
        require_rank(b, past, 4, "the past")
    b.require_equal(past_key.shape[2], past_value.shape[2], "the lengths of the two pasts")
    return past_key.shape[2]


def _capacities(b: Builder, lasts: Tensor, window: int | None) -> list[Size]:
    """The list of cache lengths that layers with these `lasts` and this window share."""
    return []


def _like_an_earlier_layer(b: Builder, stored: Size, earlier: list[Size]) -> Size:
    """A past's length, as an earlier layer's size if they are equal.

    Layers whose pasts have one length share their positions and their angles.
    """
    for other in earlier:
        if b.guard(ex.equal(stored, other)):
            return other
    earlier.append(stored)
    return stored


def _has_own_keys(b: Builder, query: Tensor, key: Tensor) -> bool:
    """Whether a layer brings new keys.

    A layer that shares another's cache has none, and attends to its past alone.
    """
    queries, keys = query.shape[2], key.shape[2]
    if keys == 0:
        return False
    if b.guard(ex.equal(queries, keys)):
        return True
    b.require(ex.equal(keys, 0), "it has {} queries, but {} new keys", queries, keys)
    return False


def _cached(
    b: Builder, filling: Filling | None, past: Tensor | None, new: Tensor, coding: Coding | None
) -> tuple[Tensor, Tensor]:
    """What attention reads, and the present. Without a `filling`, the past is complete."""
    codes = coding.encode(b, new) if coding else new
    if filling is not None:
        extended = filling.extended(b, past, codes)
        present = filling.present(b, past, extended)
    elif past is None:
        raise b.invalid("without new keys, it needs a past")
    else:
        require_past(b, past, codes)
        extended = present = past
    return coding.steps(b, extended) if coding else extended, present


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
    if qk_output:
        raise b.unsupported("qk_output")
    query, key, value = _heads(b, query, key, value, [num_heads, kv_num_heads, kv_num_heads])
    query = _head_norm(b, query, query_norm, q_norm_epsilon or qk_norm_epsilon)
    key = _head_norm(b, key, key_norm, k_norm_epsilon or qk_norm_epsilon)
    has_keys, stored = _has_own_keys(b, query, key), _stored_rows(b, past_key, past_value)
    b.single_value(total, "total_sequence_length")
    length, window = b.sizes(total)[0], local_window_size if sliding_window_cache else None
    if has_keys:
        stored = _like_an_earlier_layer(b, stored, b.shared(_capacities, lasts, window))
    limit = sizes.maximum(length, stored) if has_keys else stored
    if window is not None:
        if window <= 0 or not has_keys:
            raise b.invalid("a cache that slides needs a local_window_size and new keys")
        b.require(ex.at_most(window, stored), "a cache of {} holds no window of {}", stored, window)
        limit = length
    read_bias = _bias_reader(b, bias, query, length) if bias else None
    step = Step(
        batch=query.shape[0],
        tokens=query.shape[2],
        total=length,
        stored=stored,
        limit=sizes.minimum(limit, bias.shape[3]) if bias else limit,
        lasts=lasts,
        counts=counts,
        window=window,
    )
    filling = b.shared(filling_of, step)
    if do_rotary:
        if cosines is None or sines is None:
            raise b.invalid("do_rotary needs cos_cache and sin_cache")
        cosines, sines = (b.shared(_angles, x, positions, filling) for x in (cosines, sines))

    def rotated(x: Tensor) -> Tensor:
        if not (do_rotary and cosines and sines):
            return x
        return attending.rotate(b, x, cosines, sines, bool(rotary_interleaved))

    key = rotated(key) if has_keys else key
    key_coding = Coding.of(b, key, past_key, key_scale, k_quant_type, kv_cache_bit_width)
    value_coding = Coding.of(b, value, past_value, value_scale, v_quant_type, kv_cache_bit_width)
    if (key_coding is None) != (value_coding is None):
        raise b.invalid("keys and values are quantized together")
    key, present_key = _cached(b, filling if has_keys else None, past_key, key, key_coding)
    value, present_value = _cached(
        b, filling if has_keys else None, past_value, value, value_coding
    )
    # Last, so that on the GPU it runs beside the cache's updates.
    query, dtype = rotated(query), query.dtype
    query = key_coding.for_keys(b, query) if key_coding else query
    factor = attending.scale_for(query, scale or None)

    def score(product: Expr, at: Shape) -> Expr:
        n, row = at[0], at[3]
        result = attending.soft_capped(product * factor, softcap)
        newest = filling.after[n] - 1
        visible: Expr = ex.TRUE
        if causal:
            newest = ex.apply("min", filling.before[n] + at[2], newest)
            visible = ex.at_most(row, filling.before[n] + at[2])
        if local_window_size >= 0:
            visible &= ex.less(newest, row + local_window_size)
        if read_bias:
            evicted = ex.to_size(filling.positions[n] - filling.before[n]) if window else 0
            result += read_bias(replaced(at, 3, row + evicted))
        return ex.select(visible, result, -math.inf)

    if sinks:
        require_shape(b, sinks, query.shape[1:2], "head_sink")
    elif smooth_softmax == 1:
        sinks = b.map(query.dtype, [num_heads], lambda head: 0)
    attended = attending.attend(
        b, query, key, value, score, may_hide_a_row=True, lengths=filling.after, sinks=sinks
    )
    output = attended.output
    output = value_coding.from_values(b, output, dtype) if value_coding else output
    return [attending.merge_heads(b, output), present_key, present_value]
