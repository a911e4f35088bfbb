"""Attention for a single query, split over its keys (flash decoding): what both devices share.

A first pass leaves a partial result for each piece of the keys, and a second one merges them. The
pieces depend only on the keys in use, so a cache's capacity changes no result.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.scalar_ops import lowest_finite
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import AttentionKernel, Axes, volume
from lockstep.dtypes import DType

# Below a finite peak, scores of minus infinity get weights of zero rather than NaN.
LOWEST_PEAK = lowest_finite(DType.FLOAT32)
# Pieces start at multiples of the most lanes that a vector has.
_ALIGNMENT = 16
_EXPONENTIAL = legalize(ex.apply("exp", ex.Accumulator(DType.FLOAT32)))


class Partial(NamedTuple):
    """The highest score of some keys, and the sums of their weights and their weighted values."""

    peak: Value
    total: Value
    sums: Value


def key_span(scope: Renderer, kernel: AttentionKernel) -> tuple[Value, Value]:
    """The first key that the scope's query may see, and the end of them."""
    if kernel.first_key is None or kernel.end_key is None:
        return scope.size(0), scope.size(kernel.position.extent)
    return scope.value(kernel.first_key), scope.value(kernel.end_key)


def exponential(scope: Renderer, argument: Value, formula: Expr = _EXPONENTIAL) -> Value:
    return scope.given(argument, DType.FLOAT32).value(formula)


def sink_weight(scope: Renderer, sink: Expr, peak: Value) -> Value:
    return exponential(scope, scope.function.splat(scope.value(sink), peak.type.lanes) - peak)


@dataclass(frozen=True)
class Split:
    """Flash decoding's split of each head's keys into at most `most_pieces`.

    All but the last have `shortest_piece` keys or more.
    """

    kernel: AttentionKernel
    most_pieces: int
    shortest_piece: int

    @property
    def sharers(self) -> Axes:
        """The axes along which queries have the same keys and values, and so read them together."""
        kernel = self.kernel
        reads = kernel.key.element, kernel.values.element, kernel.first_key, kernel.end_key
        moving = frozenset().union(*(x.indices for x in reads if x is not None))
        return tuple(x for x in kernel.batch if x not in moving and isinstance(x.extent, int))

    @property
    def heads(self) -> Axes:
        return tuple(axis for axis in self.kernel.batch if axis not in self.sharers)

    @property
    def group(self) -> int:
        """The queries of each head."""
        return sizes.high(volume(self.sharers))

    @property
    def pieces(self) -> Size:
        """The number of pieces in a full cache. Even an empty one has a record to merge."""
        whole = sizes.ceil_divide(self.kernel.position.extent, self.shortest_piece)
        return sizes.clamp(whole, 1, self.most_pieces)

    @property
    def padded_columns(self) -> int:
        return sizes.high(sizes.round_up(self.kernel.column.extent, _ALIGNMENT))

    @property
    def record_floats(self) -> int:
        """The length of a partial result in memory: the sums, then the peak and the total."""
        return self.padded_columns + _ALIGNMENT

    @property
    def nbytes(self) -> Size:
        return volume(self.kernel.batch) * self.pieces * self.record_floats * FLOAT.bits // 8

    def at_head(self, scope: Renderer, head: Value) -> Renderer:
        return at_position(scope, self.heads, head).at([(self.kernel.row, 0)])

    def at_query(self, scope: Renderer, member: Value) -> Renderer:
        return at_position(scope, self.sharers, member)

    def records(self, scope: Renderer, memory: Value, head: Value, member: Value) -> Value:
        """The partial results of one query, which follow each other."""
        first = (head * self.group + member) * scope.size(self.pieces)
        return self.record(scope, memory, first)

    def record(self, scope: Renderer, records: Value, number: Value) -> Value:
        return scope.function.offset(records, FLOAT, number * self.record_floats)

    def piece(self, scope: Renderer, number: Value) -> tuple[Value, Value]:
        """The start and the end of its keys. It is empty if it is not among those in use."""
        start, stop, length = self._geometry(scope)
        first = start + number * length
        return first, scope.function.minimum(first + length, stop)

    def pieces_in_use(self, scope: Renderer) -> Value:
        start, stop, length = self._geometry(scope)
        return scope.function.ceil_divide(stop - start, length)

    def _geometry(self, scope: Renderer) -> tuple[Value, Value, Value]:
        function, (start, stop) = scope.function, key_span(scope, self.kernel)
        start = function.minimum(start, stop) & -_ALIGNMENT
        multiples = function.ceil_divide(stop - start, self.most_pieces * self.shortest_piece)
        return start, stop, function.maximum(multiples, 1) * self.shortest_piece

    def cleared(self, scope: Renderer, weight: Value) -> Value:
        """A weight, or 0 for a NaN that is cleared. The total keeps it, so that the end sees it."""
        if not self.kernel.clears_nan:
            return weight
        return scope.function.select(weight > 0, weight, 0)

    def factor(self, scope: Renderer, peak: Value, total: Value) -> Value:
        """What turns the sums over all keys into their mean."""
        function, kernel = scope.function, self.kernel
        if kernel.clears_nan:
            return function.select(total > 0, 1 / total, 0)
        # The total is at least 1, unless the query sees no key.
        is_empty = total < 1
        if not kernel.allows_empty_rows:
            is_empty = scope.size(kernel.position.extent).equals(0)
        total = function.select(is_empty, 1, total)
        return 1 / (total if kernel.sink is None else total + sink_weight(scope, kernel.sink, peak))
