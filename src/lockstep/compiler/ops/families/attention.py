"""The standard's attention operators, in the form that is fused into one kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lockstep.compiler.frontend.model import Body
from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.broadcasting import read_broadcast, require_stretchable
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.reduction import reduce_axes
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.softmax import softmax_over
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType


@dataclass(frozen=True)
class _Masking:
    """Which keys a query sees. `behind` and `ahead` limit their distance unless they are -1."""

    b: Builder
    shape: Shape
    mask: Tensor | None
    lengths: Tensor | None
    past_length: Size
    behind: int
    ahead: int

    @property
    def may_hide_a_row(self) -> bool:
        return bool(self.mask or self.lengths) or self.behind >= 0

    def apply(self, score: Expr, at: Shape) -> Expr:
        batch, _, row, column = at
        position, visible = ex.scalar(row + self.past_length), []
        if self.lengths:
            position = self.lengths[batch] + (row - self.shape[2])
            visible.append(ex.less(column, self.lengths[batch]))
        if self.behind >= 0:
            visible.append(ex.at_most(position, column + self.behind))
        if self.ahead >= 0:
            visible.append(ex.at_most(column - self.ahead, position))
        if self.mask:
            entry = read_broadcast(self.b, self.mask, at, self.shape)
            if entry.dtype is DType.BOOL:
                visible.append(entry)
            else:
                score = score + ex.cast(entry, score.dtype)
        return ex.select(ex.all_of(visible), score, -math.inf)

    def zero_hidden_rows(self, x: Tensor) -> Tensor:
        """`x` with zeros for each query that sees no key, even if it or hidden values are NaN."""
        if not self.may_hide_a_row:
            return x

        if self.lengths and not self.mask and self.behind < 0:
            # A query that sees any key sees the first.
            def cleared(*at: Size) -> Expr:
                first = self.apply(ex.const(0, x.dtype), replaced(at, 3, 0))
                return ex.select(ex.apply("ne", first, -math.inf), x[at], 0)

            return self.b.map(x.dtype, x.shape, cleared)

        def is_visible(at: Shape) -> Expr:
            return ex.apply("ne", self.apply(ex.const(0, x.dtype), at), -math.inf)

        # Most masks are the same for every head, and are then scanned only once.
        per_head = self.mask is not None and self.mask.shape[-3:-2] not in ((), (1,))
        shape = self.shape if per_head else replaced(self.shape, 1, 1)
        sees = reduce_axes(self.b, "or", DType.BOOL, shape, [3], is_visible)
        return self.b.map(x.dtype, x.shape, lambda *at: ex.select(sees[at], x[at], 0))


def _full_mask(b: Builder, mask: Tensor, shape: Shape, score_type: DType) -> Tensor:
    """A mask over all keys, of which a short one hides the rest. Integers add, as floats do."""
    require_rank(b, mask, 1, "attn_mask", or_more=True)
    given, length = mask.shape[-1], shape[3]
    b.require(ex.at_most(given, length), "attn_mask covers {} of {} keys", given, length)
    if mask.dtype.is_integer:
        mask = views.converted(b, mask, score_type)
    hidden = 0 if mask.dtype is DType.BOOL else -math.inf

    def body(*at: Size) -> Expr:
        covered = ex.less(at[-1], given)
        return ex.select(covered, ex.load(mask, at, covered), hidden)

    padded = b.map(mask.dtype, (*mask.shape[:-1], length), body)
    require_stretchable(b, padded, shape)
    return padded


def _checked_lengths(b: Builder, lengths: Tensor, shape: Shape) -> Tensor:
    name = "nonpad_kv_seqlen"
    require_shape(b, lengths, shape[:1], name)
    return b.map(
        DType.INT64, shape[:1], lambda n: b.checked_position(lengths[n], shape[3] + 1, name)
    )


@operator("Attention", since=23)
def attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    require_choice(b, "qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise b.invalid("past_key and past_value go together, and not with nonpad_kv_seqlen")
    is_merged = query.rank == 3
    if is_merged:
        query = attending.split_heads(b, query, q_num_heads)
        key, value = (attending.split_heads(b, x, kv_num_heads) for x in (key, value))
    attending.require_attendable(b, query, key, value)
    key, value = attending.after_past(b, past_key, key), attending.after_past(b, past_value, value)
    shape, factor = attending.scores_shape(query, key), attending.scale_for(query, scale)
    lengths = lengths and _checked_lengths(b, lengths, shape)
    mask = mask and _full_mask(b, mask, shape, query.dtype.computed)
    past_length = past_key.shape[2] if past_key else 0
    ahead = 0 if is_causal else right_window_size
    masking = _Masking(b, shape, mask, lengths, past_length, left_window_size, ahead)
    stages: list[attending.Score] = [
        lambda product, at: product * factor,
        lambda product, at: attending.soft_capped(stages[0](product, at), softcap),
        lambda product, at: masking.apply(stages[1](product, at), at),
    ]
    precision = DType.FLOAT64 if softmax_precision == DType.FLOAT64.value else None
    output, products, weights = attending.attend(
        b,
        query,
        key,
        value,
        stages[2],
        precision,
        may_hide_a_row=masking.may_hide_a_row,
        lengths=lengths,
    )
    output = views.converted(b, masking.zero_hidden_rows(output), query.dtype)
    if qk_matmul_output_mode == 3:
        scores = views.converted(b, masking.zero_hidden_rows(weights), query.dtype)
    else:
        stage = stages[qk_matmul_output_mode]
        scores = b.map(query.dtype, shape, lambda *at: stage(products[at], at))
    return [attending.merge_heads(b, output) if is_merged else output, key, value, scores]


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    score_mod: Body | None = None,
    prob_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    attending.require_attendable(b, query, key, value)
    shape, shared_heads = attending.scores_shape(query, key), key.shape[1]
    precision = query.dtype.computed
    if softmax_precision is not None:
        precision = element_type(softmax_precision, b.label)

    def per_head(left: Tensor, right: Tensor) -> Tensor:
        first, second = (attending.grouped(b, x, shared_heads) for x in (left, right))
        product = matrix_product(b, first, second, left.dtype.computed)
        return views.reshape(b, product, (*left.shape[:3], right.shape[3]))

    def modified(x: Tensor, modifier: Body | None) -> Tensor:
        if modifier is None:
            return x
        results = b.lower_body(modifier, [x])
        if len(results) != 1:
            raise b.invalid("score_mod and prob_mod must have one output")
        require_shape(b, results[0], shape, "the result of score_mod or prob_mod")
        return results[0]

    products = per_head(query, views.swap_last_axes(b, key))
    factor = attending.scale_for(query, scale)
    scores = b.map(precision, shape, lambda *at: ex.cast(products[at] * factor, precision))
    weights = modified(softmax_over(b, modified(scores, score_mod), [3]), prob_mod)
    output = per_head(weights, views.converted(b, value, weights.dtype))
    return views.converted(b, output, query.dtype)
