"""Attention for a single query. It is bound by memory, so it needs no tensor cores.

A team of threads reads a key and its value in whole vectors, and keeps a running softmax for each
of the queries that share them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.approximations import rough_exp
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value, Variable
from lockstep.compiler.codegen.llvm.decoding import LOWEST_PEAK, Partial, Split, exponential
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.kernels import AttentionKernel, volume
from lockstep.dtypes import DType

_MOST_PIECES, _SHORTEST_PIECE = 32, 64
_THREADS, _MERGING_THREADS = 128, 64
_WARPS = _THREADS // WARP
# A thread's registers hold so many queries with their sums, and so many elements of each.
_MOST_QUERIES, _MOST_LANES = 8, 8
# The shared memory that a block's partial results may take.
_MOST_SHARED_FLOATS = 8 << 10
_PARTIALS_IN_FLIGHT = 16
_EXPONENTIAL = rough_exp(ex.Accumulator(DType.FLOAT32))


def build_decoding(request: Request, kernel: AttentionKernel, chosen: Size) -> list[Built]:
    split = Split(kernel, most_pieces=_MOST_PIECES, shortest_piece=_SHORTEST_PIECE)
    return [_Pieces(request, split).build(chosen), _merge(request, split, chosen)]


def _merged(scope: Renderer, split: Split, parts: Sequence[Partial]) -> Partial:
    function = scope.function
    peak = functools.reduce(function.maximum, [part.peak for part in parts])
    total = sums = function.constant(FLOAT, 0)
    for part in parts:
        decay = exponential(scope, part.peak - peak, _EXPONENTIAL)
        total = function.multiply_add(part.total, decay, total)
        sums = function.multiply_add(part.sums, split.cleared(scope, decay), sums)
    return Partial(peak, total, sums)


def _read(scope: Renderer, split: Split, record: Value, column: Value) -> Partial:
    places = split.padded_columns, split.padded_columns + 1, column
    return Partial(*(scope.function.load(FLOAT, record, at) for at in places))


class _Pieces:
    """A block takes one piece of a head's keys, for the queries that it holds `together`."""

    def __init__(self, request: Request, split: Split) -> None:
        self._frame = frame = Frame(request, _THREADS)
        self._function, self._split, self._kernel = frame.function, split, split.kernel
        extents = [sizes.high(x.extent) for x in (split.kernel.depth, split.kernel.column)]
        self._lanes = math.gcd(*extents, _MOST_LANES)
        vectors = max(extents) // self._lanes
        self._team = min(1 << (vectors - 1).bit_length(), WARP)
        most = min(_MOST_QUERIES, _MOST_SHARED_FLOATS // (_WARPS * split.record_floats))
        self._together = max(x for x in range(1, most + 1) if split.group % x == 0)
        self._keys_in_flight = 4 if 2 * self._together <= _MOST_QUERIES else 2
        self._in_team, self._teams = frame.thread & (self._team - 1), _THREADS // self._team
        self._shared = frame.shared(FLOAT, self._together * _WARPS * split.record_floats)

    def build(self, chosen: Size) -> Built:
        frame, function, split = self._frame, self._function, self._split
        parties = split.group // self._together
        blocks = volume(split.heads) * parties * split.pieces
        with frame.pieces(blocks) as block:
            # The pieces in use come first, and so spread over the multiprocessors.
            each = frame.scope.size(volume(split.heads) * parties)
            piece, party = block // each, block % each
            head, first_member = party // parties, party % parties * self._together
            scope = split.at_head(frame.scope, head)
            queries = [split.at_query(scope, first_member + i) for i in range(self._together)]
            loaded = [self._row(x, self._kernel.query.element, self._kernel.depth) for x in queries]
            for query in queries:
                query.hoist(self._kernel.score)
            start, stop = split.piece(scope, piece)
            with function.when(start < stop):
                self._attend(scope, queries, loaded, start, stop)
                frame.barrier()
                self._merge_warps(scope, head, first_member, piece)
                frame.barrier()
        return frame.built(blocks * chosen, scratch=split.nbytes * chosen)

    def _starts(self, axis: Index) -> list[tuple[Value, Value | None]]:
        """Where this thread's vectors of a row start, and whether they exist, unless all do."""
        extent, step = sizes.high(axis.extent), self._team * self._lanes
        starts = [self._in_team * self._lanes + base for base in range(0, extent, step)]
        return [(x, None if extent % step == 0 else x < extent) for x in starts]

    def _row(self, scope: Renderer, element: Expr, axis: Index) -> list[Value]:
        """This thread's elements of a row, with zeros past its end."""
        function, lanes, elements = self._function, self._lanes, []
        for start, exists in self._starts(axis):
            first = start if exists is None else function.select(exists, start, 0)
            own = function.scalars(scope.across(Lanes(axis, first, lanes)).vector(element))
            elements += own if exists is None else [function.select(exists, x, 0) for x in own]
        return elements

    def _attend(
        self,
        scope: Renderer,
        queries: Sequence[Renderer],
        loaded: Sequence[list[Value]],
        start: Value,
        stop: Value,
    ) -> None:
        """Leaves each warp's partial results in shared memory."""
        function, kernel = self._function, self._kernel
        aliases = [x for x in (kernel.position, kernel.padded) if x is not None]
        floats = 1 + len(self._starts(kernel.column)) * self._lanes
        initial = [llvm.constant(FLOAT, x) for x in (LOWEST_PEAK, *[0] * floats)]
        states = [list(map(function.variable, initial)) for _ in queries]
        with function.loop(start, stop, self._teams * self._keys_in_flight) as first:
            own = first + self._frame.thread // self._team
            wanted = [own + turn * self._teams for turn in range(self._keys_in_flight)]
            # Past the end, the last key is repeated without a weight.
            positions = [function.minimum(x, stop - 1) for x in wanted]
            rows = [scope.at([(kernel.position, x)]) for x in positions]
            keys = [self._row(row, kernel.key.element, kernel.depth) for row in rows]
            values = [self._row(row, kernel.values.element, kernel.column) for row in rows]
            for query, elements, state in zip(queries, loaded, states, strict=True):
                scores = [
                    self._score(query.at((y, position) for y in aliases), elements, key, x < stop)
                    for position, key, x in zip(positions, keys, wanted, strict=True)
                ]
                self._include(scope, state, scores, values)
        for number, state in enumerate(states):
            self._leave(scope, number, state)

    def _score(self, scope: Renderer, query: list[Value], key: list[Value], exists: Value) -> Value:
        function = self._function
        product = function.constant(FLOAT, 0)
        for left, right in zip(query, key, strict=True):
            product = function.multiply_add(left, right, product)
        product = self._over(range(self._team.bit_length() - 1), Value.__add__, product)
        score = scope.given(product, DType.FLOAT32).value(self._kernel.score)
        return function.select(exists, score, llvm.constant(FLOAT, -math.inf))

    def _over(self, bits: range, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Combined over the threads whose numbers differ in these bits."""
        for bit in bits:
            value = combine(value, self._frame.exchange(value, 1 << bit))
        return value

    def _over_teams(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        bits = range(self._team.bit_length() - 1, WARP.bit_length() - 1)
        return self._over(bits, combine, value)

    def _include(
        self, scope: Renderer, state: list[Variable], scores: list[Value], values: list[list[Value]]
    ) -> None:
        """The teams of a warp keep one peak, so their sums can simply be added at the end."""
        function, (peak, total, *sums) = self._function, state
        # A NaN need not reach the peak, as its own exponential spoils the total.
        higher = before = peak.get()
        for score in scores:
            higher = function.maximum(score, higher)
        higher = self._over_teams(function.maximum, higher)
        factors = [exponential(scope, x - higher, _EXPONENTIAL) for x in (before, *scores)]
        peak.set(higher)
        total.set(functools.reduce(Value.__add__, factors[1:], total.get() * factors[0]))
        decay, *weights = (self._split.cleared(scope, x) for x in factors)
        for column, variable in enumerate(sums):
            result = variable.get() * decay
            for weight, row in zip(weights, values, strict=True):
                result = function.multiply_add(weight, row[column], result)
            variable.set(result)

    def _leave(self, scope: Renderer, query: int, state: list[Variable]) -> None:
        function, split, thread = self._function, self._split, self._frame.thread
        total, *sums = (self._over_teams(Value.__add__, x.get()) for x in state[1:])
        record = split.record(scope, self._shared, thread // WARP + query * _WARPS)
        with function.when((thread & (WARP - 1)).equals(0)):
            function.store(state[0].get(), record, split.padded_columns)
            function.store(total, record, split.padded_columns + 1)
        is_first_team = (thread & (WARP - 1)) < self._team
        for number, (start, exists) in enumerate(self._starts(self._kernel.column)):
            with function.when(is_first_team if exists is None else is_first_team & exists):
                for lane in range(self._lanes):
                    function.store(sums[number * self._lanes + lane], record, start + lane)

    def _merge_warps(self, scope: Renderer, head: Value, first_member: Value, piece: Value) -> None:
        function, split, frame = self._function, self._split, self._frame
        columns = sizes.high(self._kernel.column.extent)
        with function.loop(frame.thread, self._together * columns, _THREADS) as item:
            query, column = item // columns, item % columns
            shared = [split.record(scope, self._shared, query * _WARPS + x) for x in range(_WARPS)]
            merged = _merged(scope, split, [_read(scope, split, x, column) for x in shared])
            records = split.records(scope, frame.scratch, head, first_member + query)
            record = split.record(scope, records, piece)
            function.store(merged.sums, record, column)
            with function.when(column.equals(0)):
                function.store(merged.peak, record, split.padded_columns)
                function.store(merged.total, record, split.padded_columns + 1)


def _merge(request: Request, split: Split, chosen: Size) -> Built:
    """A thread takes one element of the result."""
    frame, kernel = Frame(request, _MERGING_THREADS, is_pass=True), split.kernel
    function, columns = frame.function, sizes.high(kernel.column.extent)
    items = volume(kernel.batch) * columns
    blocks = sizes.ceil_divide(items, frame.threads)
    nothing = Partial(*(function.constant(FLOAT, x) for x in (LOWEST_PEAK, 0, 0)))
    with frame.pieces(blocks) as block:
        item = block * frame.threads + frame.thread
        with function.when(item < frame.scope.size(items)):
            query, column = item // columns, item % columns
            head, member = query // split.group, query % split.group
            scope = split.at_query(split.at_head(frame.scope, head), member)
            records = split.records(scope, frame.scratch, head, member)
            count, state = split.pieces_in_use(scope), list(map(function.variable, nothing))
            with function.loop(0, count, _PARTIALS_IN_FLIGHT) as first:
                parts = [Partial(*(x.get() for x in state))]
                for piece in (first + turn for turn in range(_PARTIALS_IN_FLIGHT)):
                    record = split.record(scope, records, function.minimum(piece, count - 1))
                    pairs = zip(_read(scope, split, record, column), nothing, strict=True)
                    parts.append(Partial(*(function.select(piece < count, *x) for x in pairs)))
                for variable, value in zip(state, _merged(scope, split, parts), strict=True):
                    variable.set(value)
            peak, total, sums = (x.get() for x in state)
            mean = sums * split.factor(scope, peak, total)
            result = scope.at([(kernel.column, column)]).given(mean, DType.FLOAT32)
            result.store(kernel.target, result.value(kernel.value))
    return frame.built(blocks * chosen, scratch=split.nbytes * chosen)
