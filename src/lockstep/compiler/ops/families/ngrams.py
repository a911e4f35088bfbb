"""TfIdfVectorizer. Strings are integers here, so the pool is a trie of sorted integer tables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.searching import look_up
from lockstep.dtypes import Array, DType

_ABSENT = -1
# float32 counts exactly up to this.
_EXACT_COUNT = 1 << 24


def _entry(table: Tensor, position: Expr) -> Expr:
    return table[sizes.clamp(ex.to_size(position), 0, table.shape[0] - 1)]


def _find(b: Builder, ordered: Array, keys: Tensor) -> Tensor:
    """The position of each key in a sorted table."""
    whole = keys if keys.dtype.is_handle else views.converted(b, keys, DType.INT64)
    return look_up(b, whole, ordered, np.arange(len(ordered)), _ABSENT)


def _match(b: Builder, words: Tensor, grams: Array, skips: int) -> tuple[Tensor, Array]:
    """For each row, skip and start, the number of the n-gram there; and that of each of `grams`."""
    rows, length = words.shape
    base = int(grams.max()) + 1
    found = b.map(DType.INT64, (rows, skips + 1, length), lambda *_: 0)
    numbers = np.zeros(len(grams), np.int64)

    def extend(prefixes: Tensor, depth: int) -> Tensor:
        def key(row: Size, skip: Size, start: Size) -> Expr:
            place = start + (skip + 1) * depth
            inside = ex.less(place, length)
            prefix, word = prefixes[row, skip, start], ex.load(words, (row, place), inside)
            is_known = inside & (prefix >= 0) & (word >= 0) & (word < base)
            return ex.select(is_known, prefix * base + word, _ABSENT)

        return b.map(DType.INT64, prefixes.shape, key)

    for depth, column in enumerate(grams.T):
        keys, numbers = np.unique(numbers * base + column, return_inverse=True)
        found = _find(b, keys, extend(found, depth))
    return found, numbers


def _count(b: Builder, counts: Tensor, found: Tensor, columns: Array) -> Tensor:
    at = sizes.loop_indices(found.shape, "r")
    column = _entry(b.constant(columns, DType.INT64), found[at])
    target = at[0], sizes.clamp(ex.to_size(column), 0, counts.shape[1] - 1)
    output, one = b.tensor(counts.dtype, counts.shape), ex.const(1, counts.dtype)
    return b.compute(prim.Scatter(output, counts, found.shape, target, one, found[at] >= 0, "add"))


def _split_pool(b: Builder, pool: Array, starts: Sequence[int], total: int) -> list[Array]:
    """The 1-grams, the 2-grams and so on, each as a matrix with a row for each."""
    parts = np.split(pool, starts)[1:]
    shapes = [divmod(len(part), size) for size, part in enumerate(parts, 1)]
    if any(rest for _, rest in shapes) or sum(count for count, _ in shapes) != total:
        raise b.invalid("ngram_counts and ngram_indexes do not fit the pool")
    return [part.reshape(-1, size) for size, part in enumerate(parts, 1)]


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    b: Builder,
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    require_choice(b, "mode", mode, ("TF", "IDF", "TFIDF"))
    is_text = x.dtype is DType.STRING
    if x.rank > 2 or not (pool_strings if is_text else x.dtype.is_integer and pool_int64s):
        raise ex.TypeMismatch("its input must have rank 1 or 2, and the type of its pool")
    if min(ngram_indexes, default=-1) < 0 or max_skip_count < 0:
        raise b.invalid("ngram_indexes must be given, and they and max_skip_count be 0 or more")
    pool = b.strings.encode(pool_strings, DType.STRING) if is_text else np.array(pool_int64s)
    vocabulary, pool = np.unique(pool, return_inverse=True)
    words = _find(b, vocabulary, views.reshape(b, x, (1, 1, *x.shape)[-2:]))
    width, first = max(ngram_indexes) + 1, 0
    # Counts that are the result need no second pass over it.
    most = words.shape[1] * (max_skip_count + 1) * len(ngram_counts)
    is_result = mode != "IDF" and not (weights and mode == "TFIDF")
    is_result = is_result and b.guard(ex.less(most, _EXACT_COUNT))
    counts = b.map(
        DType.FLOAT32 if is_result else DType.INT32, (words.shape[0], width), lambda *_: 0
    )
    for grams in _split_pool(b, pool, ngram_counts, len(ngram_indexes)):
        count, size = grams.shape
        if count and min_gram_length <= size <= max_gram_length:
            found, numbers = _match(b, words, grams, max_skip_count if size > 1 else 0)
            columns = np.zeros(count, np.int64)
            columns[numbers] = ngram_indexes[first : first + count]
            counts = _count(b, counts, found, columns)
        first += count
    scales = _column_weights(b, ngram_indexes, weights) if weights and mode != "TF" else None
    result = counts if is_result else _weighted(b, counts, mode, scales)
    return views.reshape(b, result, (*x.shape[:-1], width))


def _column_weights(b: Builder, columns: Sequence[int], weights: Sequence[float]) -> Tensor:
    """The weight of each column of the output. `weights` are in the order of the pool."""
    if len(weights) != len(columns):
        raise b.invalid(f"it has {len(weights)} weights for {len(columns)} n-grams")
    if len(set(zip(columns, weights, strict=True))) > len(set(columns)):
        raise b.unsupported("a column that counts n-grams of different weights")
    scales = np.zeros(max(columns) + 1, np.float32)
    scales[list(columns)] = weights
    return b.constant(scales)


def _weighted(b: Builder, counts: Tensor, mode: str, scales: Tensor | None) -> Tensor:
    def element(row: Size, column: Size) -> Expr:
        count = counts[row, column]
        value = ex.cast(count > 0 if mode == "IDF" else count, DType.FLOAT32)
        return value * scales[column] if scales else value

    return b.map(DType.FLOAT32, counts.shape, element)
