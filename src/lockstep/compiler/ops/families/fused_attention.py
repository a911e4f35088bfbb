"""The attention operators that onnxruntime's optimizers write for encoders and older decoders."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.quantized_products import matmul_integer_to_float
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import (
    elementwise,
    read_broadcast,
    require_stretchable,
)
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.dtypes import DType

_MASKED = -10000.0


@dataclass(frozen=True)
class _Scoring:
    """What these operators do to the products. A mask only lowers a score, by `masked`."""

    mask: Tensor | None
    bias: Tensor | None
    scale: float
    masked: float
    causal: bool

    @property
    def may_hide_a_row(self) -> bool:
        return bool(self.bias or self.mask)

    def function(self, b: Builder, query: Tensor, key: Tensor, past: Size) -> attending.Score:
        shape = attending.scores_shape(query, key)
        factor = attending.scale_for(query, self.scale or None)
        is_kept = _mask_reader(b, self.mask, shape) if self.mask else None
        if self.bias:
            require_stretchable(b, self.bias, shape)

        def score(product: Expr, at: Shape) -> Expr:
            result = product * factor
            if self.bias:
                result = result + read_broadcast(b, self.bias, at, shape)
            if is_kept:
                result = result + ex.select(is_kept(at), ex.const(0, result.dtype), self.masked)
            if self.causal:
                # The last query sees every key, even if there are more keys than tokens.
                visible = ex.at_most(at[3], at[2] + past) | ex.equal(at[2], shape[2] - 1)
                result = ex.select(visible, result, -math.inf)
            return result

        return score


def _mask_reader(b: Builder, mask: Tensor, shape: Shape) -> Callable[[Shape], Expr]:
    """A vector holds each sequence's end, perhaps followed by its start. Others hold flags."""
    batch = shape[0]
    if mask.rank == 1:
        entries = mask.shape[0]
        forms = [ex.equal(entries, count) for count in (batch, 2 * batch, 3 * batch + 2)]
        problem = "a mask of {} entries does not fit a batch of {}"
        b.require(forms[0] | forms[1] | forms[2], problem, entries, batch)

        def end(n: Size) -> Expr:
            return b.checked_value(mask[n], mask[n] < 0, "a length in the mask is negative")

        ends = b.map(mask.dtype, [batch], end)

        def is_inside(at: Shape) -> Expr:
            start = ex.load(mask, (batch + at[0],), forms[1])
            return ex.at_most(start, at[3]) & ex.less(at[3], ends[at[0]])

        return is_inside
    if mask.rank not in (2, 3):
        raise b.unsupported(f"a mask of rank {mask.rank}")
    flags = views.reshape(b, mask, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    require_stretchable(b, flags, shape)
    return lambda at: read_broadcast(b, flags, at, shape) > 0


def _plus_bias(b: Builder, x: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return views.converted(b, x, dtype)
    require_shape(b, bias, x.shape[-1:], "the bias")
    return elementwise(b, Expr.__add__, x, bias, dtype=dtype)


def _component(b: Builder, x: Tensor, axis: int, position: int) -> Tensor:
    return views.drop_axes(b, views.take_range(b, x, axis, position, 1), [axis])


def _attend_to_projection(
    b: Builder,
    projected: Tensor,
    widths: Sequence[Size],
    heads: int,
    past: Tensor | None,
    scoring: _Scoring,
) -> list[Tensor]:
    """`projected` holds query, key and value side by side, and `past` keys above values."""
    widths = widths or [projected.shape[-1] // 3] * 3
    if len(widths) != 3:
        raise b.invalid("qkv_hidden_sizes must have three entries")
    pieces = views.split(b, projected, projected.rank - 1, widths)
    query, key, value = (attending.split_heads(b, piece, heads) for piece in pieces)
    if past:
        require_rank(b, past, 5, "past")
        b.require_equal(past.shape[0], 2, "the first extent of past and 2")
        key = attending.after_past(b, _component(b, past, 0, 0), key)
        value = attending.after_past(b, _component(b, past, 0, 1), value)
    score = scoring.function(b, query, key, past.shape[3] if past else 0)
    attended = attending.attend(b, query, key, value, score, may_hide_a_row=scoring.may_hide_a_row)
    output = attending.merge_heads(b, attended.output)
    if not b.wants(1):
        return [output]
    require_shape(b, value, key.shape, "the value")
    present = [views.reshape(b, x, (1, *x.shape)) for x in (key, value)]
    return [output, views.concatenate(b, present, 0)]


@operator("Attention", domain="com.microsoft")
def self_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer:
        raise b.unsupported("do_rotary or past_present_share_buffer")
    projected = _plus_bias(b, matrix_product(b, x, weights, x.dtype.computed), bias, x.dtype)
    scoring = _Scoring(mask, attention_bias, scale, mask_filter_value, bool(unidirectional))
    return _attend_to_projection(b, projected, qkv_hidden_sizes, num_heads, past, scoring)


@operator("QAttention", domain="com.microsoft")
def quantized_self_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer:
        raise b.unsupported("do_rotary or past_present_share_buffer")
    real = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    scoring = _Scoring(mask, None, scale, mask_filter_value, bool(unidirectional))
    return _attend_to_projection(b, real, (), num_heads, past, scoring)


def _unpacked(b: Builder, packed: Tensor, count: int) -> list[Tensor]:
    """The parts of `[batch, positions, heads, count, depth]`, each with its heads merged."""
    require_rank(b, packed, 5, "a packed input")
    batch, length, heads, parts, depth = packed.shape
    b.require_equal(parts, count, "the numbers of packed and of missing inputs")
    merged = (batch, length, heads * depth)
    return [views.reshape(b, _component(b, packed, 3, part), merged) for part in range(count)]


@operator("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
) -> list[Tensor]:
    if past_length or cache_indirection:
        raise b.unsupported("past_sequence_length or cache_indirection")
    if key is None:
        query, key, value = _unpacked(b, query, 3)
    elif value is None:
        key, value = _unpacked(b, key, 2)
    require_rank(b, query, 3, "the query")
    require_rank(b, value, 3, "the value", or_more=True)
    width = query.shape[2]
    widths = [width, width, value.shape[2] if value.rank == 3 else width]
    biases = views.split(b, bias, 0, widths) if bias else [None] * 3
    # Keys and values whose heads are split come from a cache, and have had their bias.
    query, key, value = (
        x if x.rank == 4 else attending.split_heads(b, _plus_bias(b, x, own, x.dtype), num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    )
    key, value = attending.after_past(b, past_key, key), attending.after_past(b, past_value, value)
    scoring = _Scoring(mask, attention_bias, scale, mask_filter_value, bool(unidirectional))
    score = scoring.function(b, query, key, past_key.shape[2] if past_key else 0)
    output, products, _ = attending.attend(
        b, query, key, value, score, may_hide_a_row=scoring.may_hide_a_row
    )
    scores = b.map(query.dtype, products.shape, lambda *at: score(products[at], at))
    return [attending.merge_heads(b, output), key, value, scores]
