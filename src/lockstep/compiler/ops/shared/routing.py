"""Sorts the tokens of a mixture of experts into tiles, each of which one expert multiplies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import DType

# Each expert's last tile is partly empty. With so many for an average one, that wastes little.
_TILES_OF_AN_EXPERT, _MOST_ROWS = 3, 128


@dataclass(frozen=True)
class Tiles:
    """`experts` has the expert of each tile of so many `rows`.

    `token_at` a tile and a row is the token that it holds, and `place_of` a token and a rank among
    its choices gives that tile and row. A row that no choice needs holds the first token.
    """

    experts: Tensor
    rows: Size
    token_at: Callable[[Size, Size], Size]
    place_of: Callable[[Size, Size], tuple[Size, Size]]


def position_in(index: Expr, extent: Size) -> Size:
    """An index that lowering has computed, and that is in range."""
    return sizes.maximum(sizes.minimum(ex.to_size(index), extent - 1), 0)


def into_tiles(b: Builder, choices: Tensor, experts: int) -> Tiles:
    """`choices` has the experts of each token.

    With few tokens, as in decoding, each choice is a tile of its own. What sorts them is then
    empty, and launches nothing.
    """
    (tokens, each), count = choices.shape, choices.size
    rows = sizes.clamp(count // (_TILES_OF_AN_EXPERT * experts), 1, _MOST_ROWS)
    tiles, sorts = sizes.minimum(count, count // rows + experts), sizes.minimum(rows - 1, 1)
    is_sorted = ex.less(1, rows)

    def expert_of(choice: Size) -> Expr:
        return choices[choice // each, choice % each]

    if sorts == 0:
        own = b.map(DType.INT64, [count], expert_of)
        return Tiles(own, 1, lambda tile, row: tile // each, lambda t, rank: (t * each + rank, 0))
    slots, ends = _sorted_slots(b, expert_of, count * sorts, experts * sorts, rows)
    (choice,) = sizes.loop_indices(slots.shape, "r")
    first = b.map(DType.INT64, [tiles * rows * sorts], lambda slot: 0)
    at, token = (position_in(slots[choice], first.size),), ex.scalar(choice // each)
    holders = b.tensor(DType.INT64, first.shape)
    b.emit(prim.Scatter(holders, first, slots.shape, at, token, ex.TRUE, None, is_injective=True))
    passed = b.reduce(
        "add",
        DType.INT64,
        [tiles * sorts],
        ends.shape,
        lambda tile, expert: ex.cast(ex.at_most(ends[expert], tile[0]), DType.INT64),
    )

    def expert_at(tile: Size) -> Expr:
        after = ex.apply("min", ex.load(passed, (tile,), is_sorted), experts - 1)
        return ex.select(is_sorted, after, expert_of(tile))

    def token_at(tile: Size, row: Size) -> Size:
        holder = ex.load(holders, (tile * rows + row,), is_sorted)
        return position_in(ex.select(is_sorted, holder, tile // each), tokens)

    def place_of(token: Size, rank: Size) -> tuple[Size, Size]:
        choice = token * each + rank
        slot = ex.select(is_sorted, ex.load(slots, (choice,), is_sorted), choice)
        position = position_in(slot, tiles * rows)
        return position // rows, position % rows

    return Tiles(b.map(DType.INT64, [tiles], expert_at), rows, token_at, place_of)


def _sorted_slots(
    b: Builder, expert_of: Callable[[Size], Expr], count: Size, experts: Size, rows: Size
) -> tuple[Tensor, Tensor]:
    """A counting sort: each choice's row among those of all tiles, and each expert's last tile."""
    marks = b.map(
        DType.INT32,
        (experts, count),
        lambda expert, choice: ex.cast(ex.equal(expert_of(choice), expert), DType.INT32),
    )
    ranks = b.compute(prim.Scan(b.tensor(DType.INT32, marks.shape), "add", marks, 1))

    def tiles_of(expert: Size) -> Expr:
        return (ex.cast(ranks[expert, count - 1], DType.INT64) + (rows - 1)) / rows

    needed = b.map(DType.INT64, [experts], tiles_of)
    ends = b.compute(prim.Scan(b.tensor(DType.INT64, [experts]), "add", needed, 0))

    def slot(choice: Size) -> Expr:
        expert = position_in(expert_of(choice), experts)
        rank = ex.cast(ranks[expert, choice], DType.INT64) - 1
        return (ends[expert] - needed[expert]) * rows + rank

    return b.map(DType.INT64, [count], slot), ends
