"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import attention as attending
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.indexing import index_reader
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.dtypes import DType


def _leading_pairs(b: Builder, cache: Tensor, rotated: Size) -> Tensor:
    require_rank(b, cache, 2, "a cache", or_more=True)
    pairs, given = rotated // 2, cache.shape[-1]
    b.require(ex.at_most(pairs, given), "{} pairs need more than {} angles", pairs, given)
    return views.take_range(b, cache, cache.rank - 1, 0, pairs)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    b: Builder,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: Size = 0,
    rotary_embedding_dim: Size = 0,
) -> Tensor:
    heads = x if x.rank == 4 else attending.split_heads(b, x, num_heads)
    rotated = heads.shape[3] if rotary_embedding_dim == 0 else rotary_embedding_dim
    b.require(ex.at_most(0, rotated), "rotary_embedding_dim is {}, which is below 0", rotated)
    cosines, sines = (_leading_pairs(b, cache, rotated) for cache in (cosines, sines))
    if positions:
        cosines, sines = (
            attending.angles_at(b, cache, positions, heads.shape[2]) for cache in (cosines, sines)
        )
    result = attending.rotate(b, heads, cosines, sines, bool(interleaved))
    return result if x.rank == 4 else attending.merge_heads(b, result)


@operator("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding_with_offset(
    b: Builder,
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Positions of rank 0 or 1 are the first token's. As in onnxruntime, `scale` has no effect."""
    require_rank(b, x, 3, "its input", or_more=True)
    require_rank(b, cosines, 2, "cos_cache")
    if positions.rank < 2:
        first = ex.cast(b.single_value(positions, "position_ids"), DType.INT64)
        positions = b.map(DType.INT64, (1, x.shape[-2]), lambda _, step: first + step)
    rotated = rotary_embedding_dim or 2 * cosines.shape[1]
    return rotary_embedding(
        b,
        x,
        cosines,
        sines,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // rotated,
        rotary_embedding_dim=rotated,
    )


@operator("MRotaryEmbedding", domain="com.microsoft")
def multimodal_rotary_embedding(
    b: Builder,
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a time, a row and a column, and each pair is turned by one of the three."""
    require_choice(b, "mrope_layout", mrope_layout, (0, 1))
    if len(mrope_section) != 3 or min(mrope_section) < 0:
        raise b.invalid("mrope_section must be three numbers that are not negative")
    require_rank(b, x, 3, "its input", or_more=True)
    times, rows, columns = mrope_section
    pairs = times + rows + columns
    heads = (
        x if x.rank == 4 else attending.split_heads(b, x, num_heads or x.shape[2] // (2 * pairs))
    )
    rotated, tokens = rotary_embedding_dim or heads.shape[3], (heads.shape[0], heads.shape[2])
    b.require_equal(rotated, 2 * pairs, "the rotated size and twice the sum of mrope_section")
    require_shape(b, positions, (3, *tokens), "position_ids")

    def position(n: Size, token: Size, pair: Size) -> Expr:
        is_row, is_column = ex.at_most(times, pair), ex.at_most(times + rows, pair)
        if mrope_layout:
            is_row = ex.equal(pair % 3, 1) & ex.less(pair, 3 * rows)
            is_column = ex.equal(pair % 3, 2) & ex.less(pair, 3 * columns)
        time, row, column = (positions[stream, n, token] for stream in range(3))
        return ex.select(is_column, column, ex.select(is_row, row, time))

    def angles(table: Tensor) -> Tensor:
        require_rank(b, table, 2, "a cache")
        table = _leading_pairs(b, table, 2 * pairs)
        row = index_reader(b, chosen, table.shape[0], from_end=False)
        return b.map(table.dtype.computed, chosen.shape, lambda *at: table[row(at), at[2]] * scale)

    chosen = b.map(positions.dtype, (*tokens, pairs), position)
    result = attending.rotate(b, heads, angles(cosines), angles(sines), bool(interleaved))
    return result if x.rank == 4 else attending.merge_heads(b, result)
