"""The attention operators that onnxruntime's optimizers write for encoders and older decoders."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import step_slice
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.quantized_products import matmul_integer_to_float
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.scoring import MASKED, Scoring, plus_bias


def _attend_to_projection(
    b: Builder,
    projected: Tensor,
    widths: Sequence[Size],
    heads: int,
    past: Tensor | None,
    scoring: Scoring,
) -> list[Tensor]:
    """Attention on a packed projection of query, key and value. `past` has keys above values."""
    widths = widths or [projected.shape[-1] // 3] * 3
    if len(widths) != 3:
        raise b.invalid("qkv_hidden_sizes must have three entries")
    pieces = views.split(b, projected, projected.rank - 1, widths)
    query, key, value = (attending.split_heads(b, piece, heads) for piece in pieces)
    if past:
        require_rank(b, past, 5, "past")
        b.require_equal(past.shape[0], 2, "the first extent of past and 2")
        key = attending.after_past(b, step_slice(b, past, 0, 0), key)
        value = attending.after_past(b, step_slice(b, past, 0, 1), value)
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
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer:
        raise b.unsupported("do_rotary or past_present_share_buffer")
    projected = plus_bias(b, matrix_product(b, x, weights, x.dtype.computed), bias, x.dtype)
    scoring = Scoring(mask, attention_bias, scale, mask_filter_value, bool(unidirectional))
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
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer:
        raise b.unsupported("do_rotary or past_present_share_buffer")
    real = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    scoring = Scoring(mask, None, scale, mask_filter_value, bool(unidirectional))
    return _attend_to_projection(b, real, (), num_heads, past, scoring)
