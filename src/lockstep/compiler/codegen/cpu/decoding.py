"""Attention for a single query. Keys and values stream by once, a vector along their depth."""

from __future__ import annotations

import math

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, tail_mask
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.blocked_sums import BLOCK_TERMS
from lockstep.compiler.codegen.llvm.builder import FLOAT, POINTER, Function, Value
from lockstep.compiler.codegen.llvm.decoding import LOWEST_PEAK, Split, exponential
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import AttentionKernel, volume
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_MOST_PIECES, _SHORTEST_PIECE = 16, 64
# The registers that hold sums of values at once.
_SUMMING_REGISTERS = 8
_BYTES_IN_A_CYCLE = 4


def build_decoding(
    template: Template, kernel: AttentionKernel, target: CpuTarget, chosen: Size
) -> tuple[Built, ...]:
    split = Split(kernel, most_pieces=_MOST_PIECES, shortest_piece=_SHORTEST_PIECE)
    return _Pieces(template, split, target).build(chosen), _merge(template, split, target, chosen)


def values_from(key: Renderer, kernel: AttentionKernel, column: int, lanes: int) -> Value:
    """A vector of one key's values from a column on, with zeros past the last."""
    first, end = key.size(column), sizes.high(kernel.column.extent)
    mask = tail_mask(key, first, key.size(end), lanes) if column + lanes > end else None
    return key.across(Lanes(kernel.column, first, lanes, mask)).vector(kernel.values.element)


def _shared_memory(frame: Frame, template: Template) -> Value:
    function, position = frame.function, len(template.buffers) + len(template.sizes)
    return function.load(POINTER, function.load(POINTER, function.arguments[0], position))


def _sums_of_lanes(function: Function, vectors: list[Value]) -> Value:
    """A lane for each vector's sum. There are as many vectors as lanes."""
    count = len(vectors)
    while len(vectors) > 1:
        vectors = [
            function.shuffle(first, second, range(0, 2 * count, 2))
            + function.shuffle(first, second, range(1, 2 * count, 2))
            for first, second in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


class _Pieces:
    """Flash decoding's first pass. A task is a piece of a head's keys, for all its queries."""

    def __init__(self, template: Template, split: Split, target: CpuTarget) -> None:
        self._frame = frame = Frame(template, target)
        self._function, self._split, self._kernel = frame.function, split, split.kernel
        self._lanes, self._columns = frame.lanes, sizes.high(split.kernel.column.extent)
        self._vector = FLOAT.times(self._lanes)
        self._depth = sizes.high(sizes.round_up(split.kernel.depth.extent, self._lanes))
        self._memory = _shared_memory(frame, template)
        self._queries = frame.scratch
        self._scores = frame.function.offset(frame.scratch, FLOAT, split.group * self._depth)

    def build(self, chosen: Size) -> Built:
        frame, function, split, kernel = self._frame, self._function, self._split, self._kernel
        with frame.tasks([volume(split.heads), split.pieces]) as (head, piece):
            scope = split.at_head(frame.scope, head)
            start, stop = split.piece(scope, piece)

            def record_of(member: Value) -> Value:
                return split.record(scope, split.records(scope, self._memory, head, member), piece)

            with function.when(start < stop):
                with function.loop(0, split.group) as member:
                    self._begin(split.at_query(scope, member), member, record_of(member))
                with function.loop(start, stop, BLOCK_TERMS) as first:
                    end = function.minimum(first + BLOCK_TERMS, stop)
                    self._score_block(scope, first, end)
                    with function.loop(0, split.group) as member:
                        scores = function.offset(self._scores, FLOAT, member * BLOCK_TERMS)
                        self._include_block(scope.at([]), first, end, scores, record_of(member))
        floats = kernel.position.extent * (kernel.depth.extent + kernel.column.extent)
        return frame.built(
            chosen=chosen,
            work=volume(split.heads) * floats * 4 // _BYTES_IN_A_CYCLE,
            scratch=4 * split.group * (self._depth + BLOCK_TERMS),
            shared=split.nbytes * chosen,
        )

    def _begin(self, scope: Renderer, member: Value, record: Value) -> None:
        function, kernel, columns = self._function, self._kernel, self._split.padded_columns

        def pack(depths: Renderer, first: Value) -> None:
            query = depths.vector(kernel.query.element)
            function.store(query, self._queries, member * self._depth + first)

        for_each_vector(scope, kernel.depth, self._lanes, pack)
        function.store(llvm.constant(FLOAT.times(columns), 0), record)
        function.store(llvm.constant(FLOAT, LOWEST_PEAK), record, columns)
        function.store(llvm.constant(FLOAT, 0), record, columns + 1)

    def _score_block(self, scope: Renderer, start: Value, stop: Value) -> None:
        """A vector of keys at a time, whose values are fetched meanwhile."""
        function, kernel, split, lanes = self._function, self._kernel, self._split, self._lanes
        with function.loop(start, stop, lanes) as first:
            keys = [function.minimum(first + lane, stop - 1) for lane in range(lanes)]
            with function.loop(first, first + lanes) as key:
                row = scope.at([(kernel.position, key)])
                prefetch_runs(row, loads_in(kernel.values.element), kernel.column, 0, self._columns)
            exists = tail_mask(scope, first, stop, lanes)
            with function.loop(0, split.group) as member:
                query = split.at_query(scope, member)
                products = self._products(query, member, keys)
                across = query.across(Lanes(kernel.position, first, lanes, exists))
                scores = across.given(products, DType.FLOAT32).vector(kernel.score)
                scores = function.select(exists, scores, llvm.constant(scores.type, -math.inf))
                function.store(scores, self._scores, member * BLOCK_TERMS + (first - start))

    def _products(self, scope: Renderer, member: Value, keys: list[Value]) -> Value:
        function, kernel = self._function, self._kernel
        sums = [function.variable(llvm.constant(self._vector, 0)) for _ in keys]

        def multiply(depths: Renderer, first: Value) -> None:
            query = function.load(self._vector, self._queries, member * self._depth + first)
            for key, total in zip(keys, sums, strict=True):
                element = depths.at([(kernel.position, key)]).vector(kernel.key.element)
                after = function.multiply_add(query, element, total.get())
                tail = depths.tail
                total.set(after if tail is None else function.select(tail, after, total.get()))

        for_each_vector(scope, kernel.depth, self._lanes, multiply)
        return _sums_of_lanes(function, [total.get() for total in sums])

    def _include_block(
        self, scope: Renderer, start: Value, stop: Value, scores: Value, record: Value
    ) -> None:
        """Online softmax: what the record holds decays by as much as its peak rises."""
        function, split, lanes = self._function, self._split, self._lanes
        before, total = (function.load(FLOAT, record, split.padded_columns + i) for i in (0, 1))
        peaks = function.variable(function.splat(before, lanes))
        with function.loop(0, stop - start, lanes) as at:
            # A NaN need not reach the peak, as its own exponential spoils the total.
            peaks.set(function.maximum(function.load(self._vector, scores, at), peaks.get()))
        peak = function.reduce_lanes(peaks.get(), function.maximum)
        totals = function.variable(llvm.constant(self._vector, 0))
        with function.loop(0, stop - start, lanes) as at:
            shifted = function.load(self._vector, scores, at) - function.splat(peak, lanes)
            weights = exponential(scope, shifted)
            totals.set(totals.get() + weights)
            function.store(split.cleared(scope, weights), scores, at)
        decay = exponential(scope, before - peak)
        total = total * decay + function.reduce_lanes(totals.get(), Value.__add__)
        function.store(peak, record, split.padded_columns)
        function.store(total, record, split.padded_columns + 1)
        decay, vectors = split.cleared(scope, decay), range(0, self._columns, lanes)
        for first in range(0, len(vectors), _SUMMING_REGISTERS):
            columns = vectors[first : first + _SUMMING_REGISTERS]
            for at_column, sums in zip(
                columns, self._mix(scope, start, stop, scores, columns), strict=True
            ):
                earlier = function.load(self._vector, record, at_column)
                sums = function.multiply_add(earlier, function.splat(decay, lanes), sums)
                function.store(sums, record, at_column)

    def _mix(
        self, scope: Renderer, start: Value, stop: Value, weights: Value, columns: range
    ) -> list[Value]:
        function, kernel, lanes = self._function, self._kernel, self._lanes
        sums = [function.variable(llvm.constant(self._vector, 0)) for _ in columns]
        with function.loop(start, stop) as key:
            weight = function.splat(function.load(FLOAT, weights, key - start), lanes)
            row = scope.at([(kernel.position, key)])
            for column, total in zip(columns, sums, strict=True):
                values = values_from(row, kernel, column, lanes)
                total.set(function.multiply_add(weight, values, total.get()))
        return [total.get() for total in sums]


def _merge(template: Template, split: Split, target: CpuTarget, chosen: Size) -> Built:
    """A task takes one query."""
    frame, kernel = Frame(template, target), split.kernel
    function, lanes, memory = frame.function, frame.lanes, _shared_memory(frame, template)
    extents, columns = [volume(split.heads), split.group], split.padded_columns
    with frame.tasks(extents) as (head, member):
        scope = split.at_query(split.at_head(frame.scope, head), member)
        records, count = split.records(scope, memory, head, member), split.pieces_in_use(scope)
        peak = function.variable(llvm.constant(FLOAT, LOWEST_PEAK))
        with function.loop(0, count) as piece:
            own = function.load(FLOAT, split.record(scope, records, piece), columns)
            peak.set(function.maximum(own, peak.get()))
        total, decays = function.variable(llvm.constant(FLOAT, 0)), frame.scratch
        with function.loop(0, count) as piece:
            record = split.record(scope, records, piece)
            decay = exponential(scope, function.load(FLOAT, record, columns) - peak.get())
            total.set(total.get() + function.load(FLOAT, record, columns + 1) * decay)
            function.store(split.cleared(scope, decay), decays, piece)
        factor = function.splat(split.factor(scope, peak.get(), total.get()), lanes)

        def store(across: Renderer, first: Value) -> None:
            sums = function.variable(llvm.constant(factor.type, 0))
            with function.loop(0, count) as piece:
                decay = function.splat(function.load(FLOAT, decays, piece), lanes)
                part = function.load(factor.type, split.record(scope, records, piece), first)
                sums.set(function.multiply_add(part, decay, sums.get()))
            result = across.given(sums.get() * factor, DType.FLOAT32)
            result.store(kernel.target, result.value(kernel.value))

        for_each_vector(scope, kernel.column, lanes, store)
    return frame.built(
        chosen=chosen,
        work=volume(kernel.batch) * split.pieces * columns // lanes,
        scratch=4 * split.most_pieces,
        shared=split.nbytes * chosen,
    )
