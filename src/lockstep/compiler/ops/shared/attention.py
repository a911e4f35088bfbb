"""Scaled dot-product attention and rotary embedding over `[batch, heads, positions, depth]`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import stretch
from lockstep.compiler.ops.shared.caches import require_past
from lockstep.compiler.ops.shared.indexing import take
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.softmax import softmax_over
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType

# The final score, given the product and its batch, head, query position and key position.
Score = Callable[[Expr, Shape], Expr]


class Attended(NamedTuple):
    """Attention's output, the `products` of queries and keys, and their scores' softmax."""

    output: Tensor
    products: Tensor
    weights: Tensor


def split_heads(b: Builder, x: Tensor, heads: Size) -> Tensor:
    """`[batch, positions, heads * depth]` as `[batch, heads, positions, depth]`."""
    require_rank(b, x, 3, "an input whose heads are not split")
    batch, length, width = x.shape
    divides = ex.less(0, heads) & ex.equal(sizes.modulo(width, heads), 0)
    b.require(divides, "a width of {} cannot be divided among {} heads", width, heads)
    split = views.reshape(b, x, (batch, length, heads, width // heads))
    return views.transpose(b, split, (0, 2, 1, 3))


def merge_heads(b: Builder, x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return views.reshape(b, views.transpose(b, x, (0, 2, 1, 3)), (batch, length, heads * depth))


def after_past(b: Builder, past: Tensor | None, x: Tensor) -> Tensor:
    """The cache `past` with the positions of `x` appended."""
    if past is None:
        return x
    require_past(b, past, x)
    return views.concatenate(b, [past, x], 2)


def scale_for(query: Tensor, scale: float | None) -> Expr:
    """The factor for the products: `scale` if it is given, or else the usual one."""
    if scale is not None:
        return ex.const(scale, query.dtype)
    return 1 / ex.apply("sqrt", ex.scalar(query.shape[3], query.dtype))


def soft_capped(score: Expr, cap: float) -> Expr:
    return ex.apply("tanh", score / cap) * cap if cap > 0 else score


def scores_shape(query: Tensor, key: Tensor) -> Shape:
    return (*query.shape[:3], key.shape[2])


def grouped(b: Builder, x: Tensor, shared_heads: Size) -> Tensor:
    """`x` with an axis for the heads that share a key, over which that key is broadcast."""
    heads = x.shape[1]
    return views.reshape(b, x, replaced(x.shape, 1, shared_heads, heads // shared_heads))


def require_attendable(b: Builder, query: Tensor, key: Tensor, value: Tensor) -> None:
    require_one_type(query, key)
    for name, x in (("the query", query), ("the key", key), ("the value", value)):
        require_rank(b, x, 4, name)
    (batch, heads, _, depth), (_, shared_heads, length, _) = query.shape, key.shape
    require_shape(b, key, (batch, shared_heads, length, depth), "the key")
    require_shape(b, value, (batch, shared_heads, length, value.shape[3]), "the value")
    divides = ex.less(0, shared_heads) & ex.equal(heads % shared_heads, 0)
    b.require(divides, "{} query heads cannot share {} key heads", heads, shared_heads)


def attend(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: Score,
    precision: DType | None = None,
    *,
    may_hide_a_row: bool,
    lengths: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Attended:
    """Attention with scores of the type `precision`, by default the one that queries compute in.

    If `score` `may_hide_a_row`, a query that sees no key gives zeros. A NaN there would reach
    every token in the next layer. With `lengths`, each sequence has only so many keys, and the rows
    after them may hold anything. `sinks` has one more score for each head, with a value of zero.
    """
    require_attendable(b, query, key, value)
    if lengths:
        value = _in_use(b, value, lengths)
    shape, depth, shared_heads = scores_shape(query, key), value.shape[3], key.shape[1]
    if query.shape[1] != shared_heads:
        query, key, value = (grouped(b, x, shared_heads) for x in (query, key, value))
    products = matrix_product(b, query, views.swap_last_axes(b, key), query.dtype.computed)
    precision = precision or products.dtype

    def head_at(at: Shape) -> Size:
        return sizes.flatten_index(at[1:-2], products.shape[1:-2])

    def body(*at: Size) -> Expr:
        result = ex.cast(score(products[at], (at[0], head_at(at), *at[-2:])), precision)
        return ex.select(ex.less(at[-1], lengths[at[0]]), result, -math.inf) if lengths else result

    scores = b.map(precision, products.shape, body)
    weights = softmax_over(
        b,
        scores,
        [scores.rank - 1],
        value.dtype,
        allows_empty_rows=may_hide_a_row or bool(lengths or sinks),
        sink=None if sinks is None else lambda at: sinks[head_at(at)],
    )
    output = views.reshape(b, matrix_product(b, weights, value), (*shape[:3], depth))
    return Attended(output, views.reshape(b, products, shape), views.reshape(b, weights, shape))


def _in_use(b: Builder, x: Tensor, lengths: Tensor) -> Tensor:
    """`x` with zeros past each sequence's length, as a weight of zero would not clear a NaN."""
    return b.map(x.dtype, x.shape, lambda *at: ex.load(x, at, ex.less(at[2], lengths[at[0]])))


def angles_at(b: Builder, cache: Tensor, positions: Tensor, tokens: Size) -> Tensor:
    """The rows of a cache of cosines or sines, for a position of each of the `tokens`."""
    require_rank(b, positions, 1, "position_ids", or_more=True)
    b.require_equal(positions.shape[-1], tokens, "the numbers of position_ids and of tokens")
    return take(b, cache, positions, 0, from_end=False)


def rotate(b: Builder, x: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """Turns the leading pairs of each head by angles of the shape `[batch, positions, pairs]`."""
    (batch, _, length, depth), pairs = x.shape, cosines.shape[-1]
    b.require(ex.at_most(2 * pairs, depth), "a head of size {} has no {} pairs", depth, pairs)
    angles = (batch, length, pairs)
    cosines, sines = stretch(b, cosines, angles), stretch(b, sines, angles)
    leading = x.shape[:3]

    def turned(at: Shape, part: Size, pair: Size) -> Expr:
        own, other = (
            x[*at, 2 * pair + which if interleaved else which * pairs + pair]
            for which in (part, 1 - part)
        )
        cosine, sine = cosines[at[0], at[2], pair], sines[at[0], at[2], pair]
        return own * cosine + other * ex.select(ex.equal(part, 0), -sine, sine)

    def part_of_pairs(part: int) -> Tensor:
        half = b.map(x.dtype, (*leading, pairs), lambda *at: turned(at[:3], part, at[3]))
        return views.reshape(b, half, (*leading, pairs, 1))

    if interleaved:
        both = views.concatenate(b, [part_of_pairs(0), part_of_pairs(1)], 4)
    else:
        both = b.map(x.dtype, (*leading, 2, pairs), lambda *at: turned(at[:3], *at[3:]))
    rest = views.take_range(b, x, 3, 2 * pairs, depth - 2 * pairs)
    return views.concatenate(b, [views.reshape(b, both, (*leading, 2 * pairs)), rest], 3)
