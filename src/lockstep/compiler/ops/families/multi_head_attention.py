"""onnxruntime's MultiHeadAttention, and its form for one token of a decoder such as Whisper's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import step_slice
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import caches, views
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.compiler.ops.shared.scoring import MASKED, Scoring, plus_bias
from lockstep.dtypes import DType


@dataclass(frozen=True)
class _Past:
    """With a `length`, the keys and values are buffers that are filled so far.

    `origins` is `[batches, beams, rows]`, and has the beam whose buffers hold each earlier token.
    """

    keys: Tensor | None
    values: Tensor | None
    length: Tensor | None
    origins: Tensor | None


@dataclass(frozen=True)
class _Rows:
    """Where each sequence's new tokens start and end, and the `targets` of their writes."""

    starts: Tensor
    ends: Tensor
    targets: Tensor


def _rows(b: Builder, length: Tensor, batch: Size, tokens: Size, capacity: Size) -> _Rows:
    name = "past_sequence_length"
    given = ex.cast(b.single_value(length, name), DType.INT64)
    b.require(ex.at_most(tokens, capacity), "{} tokens exceed {} rows", tokens, capacity)
    room = capacity - tokens + 1
    starts = b.map(DType.INT64, [batch], lambda n: b.checked_position(given, room, name))
    return _Rows(
        starts=starts,
        ends=b.map(DType.INT64, [batch], lambda n: starts[n] + tokens),
        targets=b.map(
            DType.INT64,
            [batch],
            lambda n: ex.select(ex.equal(starts[n], given), given, caches.NOWHERE),
        ),
    )


def _over_all_rows(b: Builder, x: Tensor | None, rows: Size) -> Tensor | None:
    """A mask or a bias covers only the rows that are in use."""
    if x is None or x.rank < 2:
        return x
    return b.map(
        x.dtype, (*x.shape[:-1], rows), lambda *at: ex.load(x, at, ex.less(at[-1], x.shape[-1]))
    )


def _from_beams(b: Builder, cache: Tensor, origins: Tensor, starts: Tensor) -> Tensor:
    """The tokens that each beam has descended from."""
    require_rank(b, origins, 3, "cache_indirection")
    batches, beams, covered = origins.shape
    b.require_equal(batches * beams, cache.shape[0], "the numbers of beams and of sequences")
    if b.guard(ex.equal(beams, 1)):
        return cache
    b.require_equal(covered, cache.shape[2], "the lengths of cache_indirection and of the past")

    def source(n: Size, row: Size) -> Size:
        origin = ex.cast(origins[n // beams, n % beams, row], DType.INT64)
        beam = ex.select(ex.less(row, starts[n]), origin, n % beams)
        return n // beams * beams + b.checked_position(beam, beams, "in cache_indirection, beam")

    sources = b.map(DType.INT64, (cache.shape[0], cache.shape[2]), source)
    return b.map(
        cache.dtype, cache.shape, lambda *at: cache[ex.to_size(sources[at[0], at[2]]), *at[1:]]
    )


def _split_with_biases(
    b: Builder, parts: Sequence[Tensor], bias: Tensor | None, heads: int
) -> list[Tensor]:
    query, _, value = parts
    require_rank(b, query, 3, "the query")
    require_rank(b, value, 3, "the value", or_more=True)
    width = query.shape[2]
    widths = [width, width, value.shape[2] if value.rank == 3 else width]
    biases = views.split(b, bias, 0, widths) if bias else [None] * 3
    # Keys and values whose heads are split come from a cache, and have had their bias.
    return [
        x if x.rank == 4 else attending.split_heads(b, plus_bias(b, x, own, x.dtype), heads)
        for x, own in zip(parts, biases, strict=True)
    ]


def _attend(b: Builder, parts: Sequence[Tensor], past: _Past, scoring: Scoring) -> list[Tensor]:
    """The output, the present keys and values, and the scores."""
    query, key, value = parts
    lengths, tokens = None, key.shape[2]
    earlier: Size = past.keys.shape[2] if past.keys else 0
    if past.keys is None or past.values is None or past.length is None:
        key = attending.after_past(b, past.keys, key)
        value = attending.after_past(b, past.values, value)
        present, total = [key, value], key.shape[2]
    else:
        caches.require_past(b, past.keys, key)
        caches.require_past(b, past.values, value)
        total = room = earlier
        for x in filter(None, (scoring.mask, scoring.bias)):
            room = sizes.minimum(room, x.shape[-1]) if x.rank > 1 else room
        rows = b.shared(_rows, past.length, key.shape[0], tokens, room)
        present = [
            caches.with_rows(b, old, new, rows.targets)
            for old, new in ((past.keys, key), (past.values, value))
        ]
        key, value = (
            _from_beams(b, x, past.origins, rows.starts) if past.origins else x for x in present
        )
        mask, bias = (_over_all_rows(b, x, total) for x in (scoring.mask, scoring.bias))
        scoring, lengths = replace(scoring, mask=mask, bias=bias), rows.ends
        earlier = ex.to_size(b.single_value(past.length, "past_sequence_length"))
        if b.wants(3):
            total = sizes.clamp(b.sizes(past.length)[0] + tokens, 0, total)
    score = scoring.function(b, query, key, earlier)
    output, products, _ = attending.attend(
        b, query, key, value, score, may_hide_a_row=scoring.may_hide_a_row, lengths=lengths
    )
    scores = b.map(query.dtype, (*products.shape[:3], total), lambda *at: score(products[at], at))
    return [attending.merge_heads(b, output), *present, scores]


def _unpacked(b: Builder, packed: Tensor, count: int) -> list[Tensor]:
    """The parts of `[batch, positions, heads, count, depth]`, each with its heads merged."""
    require_rank(b, packed, 5, "a packed input")
    batch, length, heads, parts, depth = packed.shape
    b.require_equal(parts, count, "the numbers of packed and of missing inputs")
    merged = (batch, length, heads * depth)
    return [views.reshape(b, step_slice(b, packed, 3, part), merged) for part in range(count)]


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
    mask_filter_value: float = MASKED,
) -> list[Tensor]:
    if key is None:
        query, key, value = _unpacked(b, query, 3)
    elif value is None:
        key, value = _unpacked(b, key, 2)
    parts = _split_with_biases(b, (query, key, value), bias, num_heads)
    scoring = Scoring(mask, attention_bias, scale, mask_filter_value, bool(unidirectional))
    return _attend(b, parts, _Past(past_key, past_value, past_length, cache_indirection), scoring)


@operator("DecoderMaskedMultiHeadAttention", domain="com.microsoft")
def decoder_attention(
    b: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
) -> list[Tensor]:
    """Keys lie as in onnxruntime's CPU kernel. `cache_indirection` has the beams' number too."""
    require_rank(b, query, 3, "the query")
    if key is None or value is None:
        query, key, value = views.split(b, query, 2, [query.shape[2] // 3] * 3)
    if past_key and not (past_present_share_buffer and past_value and past_length):
        raise b.invalid("a past needs past_present_share_buffer and past_sequence_length")
    parts = _split_with_biases(b, (query, key, value), bias, num_heads)
    scoring = Scoring(mask, attention_bias, scale, mask_filter_value, causal=False)
    return _attend(b, parts, _Past(past_key, past_value, past_length, cache_indirection), scoring)
