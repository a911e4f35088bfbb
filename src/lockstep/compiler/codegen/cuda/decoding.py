"""Attention for a single query. It is bound by memory, so it needs no tensor cores.

A team of threads reads a key and its value in whole vectors, and keeps a running softmax for each
of the queries that share them. A second pass merges the pieces of the keys.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.approximations import rough_exp
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import LINE_BYTES, Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, Function, Value, Variable
from lockstep.compiler.codegen.llvm.decoding import LOWEST_PEAK, Partial, Split, exponential
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import AttentionKernel, volume
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES

# A warp merges the pieces, one in each thread.
_MOST_PIECES, _MERGING_THREADS = WARP, 128
# A lone query has less to compute for each key, and takes more of them.
_SHORTEST_PIECE, _SHORTEST_LONE_PIECE = 32, 64
_THREADS = 128
_MERGED_COLUMNS = 4
_WARPS = _THREADS // WARP
# A thread's registers hold so many queries with their sums, and so many elements of each.
_MOST_QUERIES, _MOST_LANES = 8, 8
# The shared memory that a block's partial results may take.
_MOST_SHARED_FLOATS = 8 << 10
_EXPONENTIAL = rough_exp(ex.Accumulator(DType.FLOAT32))


def build_decoding(request: Request, kernel: AttentionKernel, chosen: Size) -> list[Built]:
    split = Split(kernel, most_pieces=_MOST_PIECES, shortest_piece=_SHORTEST_PIECE)
    if split.group == 1:
        split = replace(split, shortest_piece=_SHORTEST_LONE_PIECE)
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


def _over(
    frame: Frame, bits: range, combine: Callable[[Value, Value], Value], value: Value
) -> Value:
    """Combined over the threads whose numbers differ in these bits."""
    for bit in bits:
        value = combine(value, frame.exchange(value, 1 << bit))
    return value


def _picked(function: Function, values: Sequence[Value], number: Value) -> Value:
    """Indexing a vector would put it into local memory."""
    picked = values[0]
    for place, value in enumerate(values[1:], 1):
        picked = function.select(number.equals(place), value, picked)
    return picked


def _read(scope: Renderer, split: Split, record: Value, column: Value) -> Partial:
    places = split.padded_columns, split.padded_columns + 1, column
    return Partial(*(scope.function.load(FLOAT, record, at) for at in places))


def _queries_together(split: Split) -> int:
    """Two blocks share a large group, as a step takes as long as one block does."""
    share = split.group // 2 if split.group % 2 == 0 and split.group > 2 else split.group
    most = min(share, _MOST_QUERIES, _MOST_SHARED_FLOATS // (_WARPS * split.record_floats))
    return max(x for x in range(1, most + 1) if split.group % x == 0)


class _Pieces:
    """A block takes one piece of a head's keys, for the queries that it holds `together`."""

    def __init__(self, request: Request, split: Split) -> None:
        self._frame = frame = Frame(request, _THREADS, waits_later=True)
        self._overlaps = request.target.overlaps_kernels
        self._function, self._split, self._kernel = frame.function, split, split.kernel
        extents = [sizes.high(x.extent) for x in (split.kernel.depth, split.kernel.column)]
        self._lanes = math.gcd(*extents, _MOST_LANES)
        vectors = max(extents) // self._lanes
        self._team = min(1 << (vectors - 1).bit_length(), WARP)
        self._together = _queries_together(split)
        self._in_team, self._teams = frame.thread & (self._team - 1), _THREADS // self._team
        has_room = 2 * self._together <= _MOST_QUERIES and 4 * self._teams <= split.shortest_piece
        self._keys_in_flight = 4 if has_room else 2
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
            if self._overlaps:
                self._prefetch(split.at_head(frame.scope, head), piece)
            frame.take_over()
            scope = split.at_head(frame.scope, head)
            queries = [split.at_query(scope, first_member + i) for i in range(self._together)]
            start, stop = split.piece(scope, piece)
            for query in queries:
                query.hoist(self._kernel.score)
            loaded = self._prepare(scope, first_member, (start < stop) | piece.equals(0))
            with function.when(start < stop):
                self._attend(scope, queries, loaded, start, stop)
                frame.barrier()
                self._merge_warps(scope, head, first_member, piece)
            frame.barrier()
        return frame.built(blocks * chosen, scratch=split.nbytes * chosen)

    def _prepare(self, scope: Renderer, first_member: Value, writes: Value) -> list[list[Value]]:
        """Gives this thread's elements of the queries, once the cache has its new rows.

        Each block that reads a head `writes` its rows, so none has to wait for another.
        """
        function, kernel, split = self._function, self._kernel, self._split
        stores = [
            (element, place, self._loaded_now(element, value))
            for place, value, axis in (
                (kernel.new_key_place, kernel.new_key, kernel.depth),
                (kernel.new_value_place, kernel.new_value, kernel.column),
            )
            if isinstance(place, ex.Load) and value is not None
            for element in (scope.at([(axis, x)]) for x in self._spread(sizes.high(axis.extent)))
        ]
        if kernel.rotated is not None:
            self._rotate(scope, first_member, kernel.rotated)
        with function.when(writes):
            for element, place, value in stores:
                element.store(place, value)
        if stores or kernel.rotated is not None:
            self._frame.barrier()
        if kernel.rotated is not None:
            return [self._rotated_row(x) for x in range(self._together)]
        queries = (split.at_query(scope, first_member + x) for x in range(self._together))
        return [self._row(x, kernel.query.element, kernel.depth) for x in queries]

    def _spread(self, count: int) -> list[Value]:
        """This thread's share of so many items. Past the end, it repeats the last one."""
        items = [self._frame.thread + first for first in range(0, count, _THREADS)]
        return [self._function.minimum(item, count - 1) for item in items]

    def _loaded_now(self, scope: Renderer, root: Expr) -> Value:
        """LLVM would move its loads behind the test for its place, which needs a load too."""
        self._function.assembly("", "f", value := scope.value(root))
        return value

    def _rotate(self, scope: Renderer, first_member: Value, rotated: Expr) -> None:
        """The block's queries go into shared memory."""
        axis, depth = self._kernel.depth, sizes.high(self._kernel.depth.extent)
        items = self._spread(self._together * depth)
        queries = [self._split.at_query(scope, first_member + x // depth) for x in items]
        values = [
            x.at([(axis, y % depth)]).value(rotated) for x, y in zip(queries, items, strict=True)
        ]
        self._queries = self._frame.shared(FLOAT, self._together * depth)
        for item, value in zip(items, values, strict=True):
            self._function.store(value, self._queries, item)

    def _rotated_row(self, query: int) -> list[Value]:
        function, axis = self._function, self._kernel.depth
        type, first = FLOAT.times(self._lanes), query * sizes.high(axis.extent)
        aligned = min(self._lanes, VECTOR_BYTES // DType.FLOAT32.itemsize)
        return self._own(
            axis, lambda x: function.load(type, self._queries, x + first, aligned=aligned)
        )

    def _prefetch(self, scope: Renderer, piece: Value) -> None:
        """Asks for the piece's first keys and values while the kernel before this one still runs.

        That one may yet change the lengths. Then other rows are asked for, which does no harm.
        """
        function, kernel = self._function, self._kernel
        span = [x for x in (kernel.first_key, kernel.end_key) if x is not None]
        rows = (kernel.key.load, kernel.depth), (kernel.values.load, kernel.column)
        loads = [*loads_in(*span), kernel.key.load, kernel.values.load]
        if any(x.may_fault for x in span) or any(x.computed for x in loads):
            return
        start, stop = self._split.piece(scope, piece)
        with function.when((position := start + self._frame.thread) < stop):
            for load, axis in rows:
                for first in range(
                    0, sizes.high(axis.extent), LINE_BYTES // load.tensor.dtype.itemsize
                ):
                    element = scope.at([(kernel.position, position), (axis, first)])
                    function.assembly("prefetch.L2 [$0];", "l", element.address(load))

    def _starts(self, axis: Index) -> list[tuple[Value, Value | None]]:
        """Where this thread's vectors of a row start, and whether they exist, unless all do."""
        extent, step = sizes.high(axis.extent), self._team * self._lanes
        starts = [self._in_team * self._lanes + base for base in range(0, extent, step)]
        return [(x, None if extent % step == 0 else x < extent) for x in starts]

    def _row(self, scope: Renderer, element: Expr, axis: Index) -> list[Value]:
        return self._own(axis, lambda x: scope.across(Lanes(axis, x, self._lanes)).vector(element))

    def _own(self, axis: Index, vector_at: Callable[[Value], Value]) -> list[Value]:
        """This thread's elements of a row, with zeros past its end."""
        function, elements = self._function, []
        for start, exists in self._starts(axis):
            own = function.scalars(
                vector_at(start if exists is None else function.select(exists, start, 0))
            )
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
        product = _over(self._frame, range(self._team.bit_length() - 1), Value.__add__, product)
        score = scope.given(product, DType.FLOAT32).value(self._kernel.score)
        return function.select(exists, score, llvm.constant(FLOAT, -math.inf))

    def _over_teams(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        bits = range(self._team.bit_length() - 1, WARP.bit_length() - 1)
        return _over(self._frame, bits, combine, value)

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
    """A warp takes a few elements of the result, and each of its threads one piece."""
    frame, kernel = Frame(request, _MERGING_THREADS, is_pass=True, waits_later=True), split.kernel
    function, columns = frame.function, sizes.high(kernel.column.extent)
    vectors, warps = math.ceil(columns / _MERGED_COLUMNS), frame.threads // WARP
    items, lane = volume(kernel.batch) * vectors, frame.thread & WARP - 1
    blocks = sizes.ceil_divide(items, warps)
    with frame.pieces(blocks) as block:
        # Warps past the end repeat the last one, as a branch would slow their exchanges.
        item = function.minimum(block * warps + frame.thread // WARP, frame.scope.size(items - 1))
        query, first = item // vectors, item % vectors * _MERGED_COLUMNS
        head, member = query // split.group, query % split.group
        scope = split.at_query(split.at_head(frame.scope, head), member)
        records = split.records(scope, frame.scratch, head, member)
        peak, total, sums = _merged_in_a_warp(frame, scope, split, records, first)
        mean = _picked(function, function.scalars(sums), lane) * split.factor(scope, peak, total)
        with function.when((lane < _MERGED_COLUMNS) & (first + lane < columns)):
            result = scope.at([(kernel.column, first + lane)]).given(mean, DType.FLOAT32)
            result.store(kernel.target, result.value(kernel.value))
    return frame.built(blocks * chosen, scratch=split.nbytes * chosen)


def _merged_in_a_warp(
    frame: Frame, scope: Renderer, split: Split, records: Value, first: Value
) -> Partial:
    """A thread loads its piece without waiting to know whether that is in use."""
    function, piece, bits = frame.function, frame.thread & WARP - 1, range(WARP.bit_length() - 1)
    record = split.record(scope, records, function.minimum(piece, scope.size(split.pieces - 1)))
    frame.take_over()
    peak, total = (function.load(FLOAT, record, split.padded_columns + x) for x in range(2))
    sums = function.load(FLOAT.times(_MERGED_COLUMNS), record, first, aligned=_MERGED_COLUMNS)
    start, stop = split.piece(scope, piece)
    is_used = start < stop
    own = function.select(is_used, peak, llvm.constant(FLOAT, LOWEST_PEAK))
    highest = _over(frame, bits, function.maximum, own)
    decay = exponential(scope, own - highest, _EXPONENTIAL)
    terms = [total * decay]
    terms += [x * split.cleared(scope, decay) for x in function.scalars(sums)]
    whole, *added = (
        _over(frame, bits, Value.__add__, function.select(is_used, x, 0)) for x in terms
    )
    return Partial(highest, whole, function.joined(added))
