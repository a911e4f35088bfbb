"""Random operators. Each value is a hash of a seed, the run's number and its position."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow, sizes
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape, Size, Symbol
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.attributes import require_known
from lockstep.compiler.ops.shared.reduction import reduce_axes
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.dtypes import DType
from lockstep.host.randomness import RUN_SYMBOL, SEED_SYMBOL

_SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}
# Of the search for the class that a draw falls into.
_BRANCHES = 48


def _hash(key: Expr, counter: Operand) -> Expr:
    """The output number `counter` of the generator SplitMix64, started from `key`."""
    word = key + (ex.cast(ex.scalar(counter), DType.UINT64) + 1) * 0x9E37_79B9_7F4A_7C15
    word = (word ^ (word >> 30)) * 0xBF58_476D_1CE4_E5B9
    word = (word ^ (word >> 27)) * 0x94D0_49BB_1331_11EB
    return word ^ (word >> 31)


def _key(b: Builder, seed: float | None) -> Expr:
    """The key of a node's stream, which differs between runs, nodes and iterations of a loop."""
    if seed is None:
        source = ex.scalar(Symbol(SEED_SYMBOL, 0, sizes.INT64_MAX), DType.UINT64)
    else:
        start = ex.const(zlib.crc32(repr(float(seed)).encode()), DType.UINT64)
        source = _hash(start, Symbol(RUN_SYMBOL, 0, sizes.INT64_MAX))
    key = _hash(source, zlib.crc32(str(b.node.site).encode()))
    for symbol in sorted(b.scope.changing, key=lambda symbol: symbol.name):
        key = _hash(key, symbol)
    return key


def _uniform(key: Expr, position: Size, dtype: DType) -> Expr:
    """A uniform sample from 0 up to but excluding 1, in steps that `dtype` holds exactly."""
    return _fraction(_hash(key, position), dtype)


def _fraction(word: Expr, dtype: DType) -> Expr:
    """The leading bits of a word, behind the point."""
    bits = _SIGNIFICANT_BITS[dtype]
    whole = ex.cast(word >> 64 - bits, DType.INT32 if bits < 32 else DType.INT64)
    return ex.cast(whole, dtype) * 2.0**-bits


def _normal(key: Expr, position: Size, dtype: DType) -> Expr:
    """A standard normal sample, by the transform of Box and Muller.

    Two neighbours are the coordinates of one point, so a thread that has both finds it once.
    """
    pair, side = position // 2, position % 2
    word = _hash(key, 2 * pair)
    # One word has bits enough for two float32 numbers.
    other = _hash(key, 2 * pair + 1) if dtype is DType.FLOAT64 else word << 32
    first, second = (_fraction(x, dtype.computed) for x in (word, other))
    turns = second - ex.cast(ex.scalar(side, DType.INT32), second.dtype) * 0.25
    return ex.apply("sqrt", -2 * ex.apply("log", 1 - first)) * ex.apply("cos", turns * math.tau)


def _samples(
    b: Builder, dtype: DType, shape: Shape, seed: float | None, draw: Callable[[Expr, Size], Expr]
) -> Tensor:
    if dtype not in _SIGNIFICANT_BITS:
        raise b.invalid(f"it cannot draw values of the type {dtype}")
    if any(sizes.high(extent) < 0 for extent in shape):
        raise b.invalid(f"the shape {list(shape)} has a negative entry")
    key = _key(b, seed)
    return b.map(
        dtype, shape, lambda *at: narrow.round_to(draw(key, sizes.flatten_index(at, shape)), dtype)
    )


@operator("RandomUniform")
def random_uniform(
    b: Builder,
    *,
    shape: Sequence[Size],
    dtype: int = DType.FLOAT32.value,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    drawn = element_type(dtype, b.label)
    return _samples(
        b, drawn, tuple(shape), seed, lambda key, at: _uniform(key, at, drawn) * (high - low) + low
    )


@operator("RandomNormal")
def random_normal(
    b: Builder,
    *,
    shape: Sequence[Size],
    dtype: int = DType.FLOAT32.value,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    drawn = element_type(dtype, b.label)
    return _samples(
        b, drawn, tuple(shape), seed, lambda key, at: _normal(key, at, drawn) * scale + mean
    )


@operator("RandomUniformLike")
def random_uniform_like(b: Builder, like: Tensor, *, dtype: int = 0, **others: Any) -> Tensor:
    require_known(b, others, "low", "high", "seed")
    return random_uniform(b, shape=like.shape, dtype=dtype or like.dtype.value, **others)


@operator("RandomNormalLike")
def random_normal_like(b: Builder, like: Tensor, *, dtype: int = 0, **others: Any) -> Tensor:
    require_known(b, others, "mean", "scale", "seed")
    return random_normal(b, shape=like.shape, dtype=dtype or like.dtype.value, **others)


@operator("Bernoulli")
def bernoulli(b: Builder, chances: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    draws = random_uniform_like(b, chances, dtype=chances.dtype.computed.value, seed=seed)
    result = element_type(dtype, b.label) if dtype else chances.dtype
    return b.map(result, chances.shape, lambda *at: ex.cast(draws[at] < chances[at], result))


@operator("Multinomial")
def multinomial(
    b: Builder,
    logits: Tensor,
    *,
    dtype: int = DType.INT32.value,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    require_rank(b, logits, 2, "the input")
    (batch, classes), wide = logits.shape, DType.FLOAT64
    b.require(ex.less(0, classes), "there are no classes to draw from in {}", logits.shape)
    peaks = reduce_axes(b, "max", logits.dtype, logits.shape, [1], logits.__getitem__)
    weights = b.map(
        wide, logits.shape, lambda i, j: ex.cast(ex.apply("exp", logits[i, j] - peaks[i, 0]), wide)
    )
    totals = b.compute(prim.Scan(b.tensor(wide, logits.shape), "add", weights, 1))
    draws = random_uniform(b, shape=(batch, sample_size), dtype=wide.value, seed=seed)
    result = element_type(dtype, b.label)

    def lies_before(at: Shape, candidate: Size) -> Expr:
        exists = ex.less(candidate, classes - 1)
        total = ex.load(totals, (at[0], candidate), exists)
        return ex.cast(exists & (total <= draws[at] * totals[at[0], classes - 1]), DType.INT64)

    # Each level of the search counts the blocks that end before the draw, in the one found so far.
    def narrowed(starts: Tensor, block: int, blocks: Size) -> Tensor:
        def ends_before(at: Shape, number: Shape) -> Expr:
            return lies_before(at, ex.to_size(starts[at]) + (number[0] + 1) * block - 1)

        counts = b.reduce("add", DType.INT64, draws.shape, [blocks], ends_before)
        return b.map(DType.INT64, draws.shape, lambda *at: starts[at] + counts[at] * block)

    found = b.map(DType.INT64, draws.shape, lambda *at: 0)
    found = narrowed(found, _BRANCHES**2, classes // _BRANCHES**2)
    found = narrowed(narrowed(found, _BRANCHES, _BRANCHES), 1, _BRANCHES)
    return b.map(result, draws.shape, lambda *at: ex.cast(found[at], result))


def _unchanged(b: Builder, x: Tensor, mask_type: DType) -> list[Tensor]:
    return [x, b.map(mask_type, x.shape, lambda *at: 1)] if b.wants(1) else [x]


@operator("Dropout")
def dropout_for_inference(
    b: Builder, x: Tensor, *, ratio: float = 0.5, is_test: int = 1
) -> list[Tensor]:
    return _unchanged(b, x, x.dtype if b.opset < 10 else DType.BOOL)


@operator("Dropout", since=12)
def dropout(
    b: Builder,
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    training = b.single_value(training_mode, "training_mode") if training_mode else ex.FALSE
    if training is ex.FALSE:
        return _unchanged(b, x, DType.BOOL)
    given = ex.cast(b.single_value(ratio, "ratio"), x.dtype) if ratio else ex.const(0.5, x.dtype)
    is_bad = training & ~((given >= 0) & (given < 1))
    given = b.checked_value(given, is_bad, "the ratio must be at least 0 and below 1")
    dropped = ex.select(training, given, 0)
    draws = random_uniform_like(b, x, dtype=x.dtype.computed.value, seed=seed)
    kept = b.map(DType.BOOL, x.shape, lambda *at: draws[at] >= dropped)
    return [
        b.map(x.dtype, x.shape, lambda *at: ex.select(kept[at], x[at] / (1 - dropped), 0)),
        kept,
    ]
