"""Attention for one block of queries at a time, whose scores stay in the cache.

The scores are kept transposed, a query in each lane. Keys are then read where they lie, and the
softmax needs no reduction across lanes.
"""

from __future__ import annotations

import math

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.decoding import build_decoding, values_from
from lockstep.compiler.codegen.cpu.dot_products import DotProduct
from lockstep.compiler.codegen.cpu.epilogues import Row, store_tile
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.microkernel import Microkernel, source_of
from lockstep.compiler.codegen.cpu.prefetching import prefetch_runs
from lockstep.compiler.codegen.cpu.transposing import transposed
from lockstep.compiler.codegen.cpu.vectors import for_each_vector, tail_mask
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.blocked_sums import BLOCK_TERMS, carry, needs_compensation
from lockstep.compiler.codegen.llvm.builder import FLOAT, POINTER, Value
from lockstep.compiler.codegen.llvm.decoding import exponential, key_span, sink_weight
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.scalar_ops import lowest_finite
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.cpu.tiles import lanes_of, panel_width
from lockstep.compiler.schedule.formats import FLOAT32
from lockstep.compiler.schedule.kernels import AttentionKernel, is_decoding, volume
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_FLOAT32 = DType.FLOAT32
_PRODUCTS_IN_A_CYCLE = 16
# The first of some keys, and their end.
_Keys = tuple[Value, Value]


def build_attention(
    template: Template, kernel: AttentionKernel, target: CpuTarget
) -> tuple[Built, ...]:
    """Flash attention's kernels: blocks of one vector for few queries, and of two for more."""
    is_long = sizes.clamp(kernel.row.extent - lanes_of(target, _FLOAT32), 0, 1)
    is_single = is_decoding(kernel)
    in_blocks = tuple(
        _Attention(Frame(template, target), kernel, vectors).build(chosen)
        for vectors, chosen in ((1, 1 - is_long - is_single), (2, is_long))
        if chosen != 0
    )
    return in_blocks + (
        build_decoding(template, kernel, target, is_single) if is_single != 0 else ()
    )


class _Attention:
    def __init__(self, frame: Frame, kernel: AttentionKernel, vectors: int) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._lanes = lanes = frame.lanes
        self._vector = FLOAT.times(lanes)
        product = DotProduct(kernel.product, frame.target)
        self._scoring = Microkernel(product, vectors)
        self._block = block = self._scoring.width
        across = panel_width(frame.target, _FLOAT32, kernel.column.extent) // lanes
        self._is_long = needs_compensation(kernel.position.extent)
        self._mixing = Microkernel(product, across, left_stride=block, is_compensated=self._is_long)

        keys = kernel.position.extent
        scores_at = sizes.round_up(kernel.depth.extent, lanes) * block
        values_at = scores_at + (keys + self._scoring.rows) * block
        keys_at = values_at + keys * sizes.round_up(kernel.column.extent, self._mixing.width)
        # The microkernel reads only float32.
        self._decodes_keys = kernel.key.format is not FLOAT32
        self._key_floats = sizes.high(sizes.round_up(kernel.depth.extent, lanes))
        self._scratch_floats = keys_at + keys * self._key_floats * int(self._decodes_keys)
        self._queries, self._scores, self._values, self._keys = (
            frame.function.offset(frame.scratch, FLOAT, frame.scope.size(at))
            for at in (0, scores_at, values_at, keys_at)
        )
        self._pointers = frame.function.stack(POINTER, max(self._scoring.rows, self._mixing.rows))
        self._sums = frame.function.stack(FLOAT, self._mixing.rows * self._mixing.width)
        self._inverses = frame.function.stack(FLOAT, block)

    def build(self, chosen: Size) -> Built:
        frame, kernel = self._frame, self._kernel
        blocks = sizes.ceil_divide(kernel.row.extent, self._block)
        with frame.tasks_over(kernel.batch, blocks) as (scope, [block]):
            with frame.when_new(block, blocks):
                every_query = scope.size(0), scope.size(kernel.row.extent)
                self._pack_values(scope.at([]), self._keys_seen(scope, *every_query))
            start, stop = frame.span(block, self._block, kernel.row)
            self._pack_queries(scope, start, stop)
            keys = self._keys_seen(scope, start, stop)
            self._multiply_keys(scope, start, keys)
            exists = tail_mask(scope, start, stop, self._block)
            self._softmax(scope.across(Lanes(kernel.row, start, self._block, exists)), keys)
            self._mix_values(scope, start, stop, keys)
        products = kernel.position.extent * (kernel.depth.extent + kernel.column.extent)
        queries = volume(kernel.batch) * (kernel.row.extent + self._lanes)
        work = queries * products // _PRODUCTS_IN_A_CYCLE
        helpers = source_of(self._scoring), source_of(self._mixing)
        return frame.built(work, 4 * self._scratch_floats, *helpers, chosen=chosen)

    def _keys_seen(self, scope: Renderer, start: Value, stop: Value) -> _Keys:
        """By any of these queries."""
        function, kernel = self._function, self._kernel
        if kernel.end_key is None:
            return key_span(scope, kernel)
        first, end = function.variable(scope.size(kernel.position.extent)), function.variable(0)
        with function.loop(start, stop) as row:
            own_first, own_end = key_span(scope.at([(kernel.row, row)]), kernel)
            first.set(function.minimum(first.get(), own_first))
            end.set(function.maximum(end.get(), own_end))
        return function.minimum(first.get(), end.get()), end.get()

    def _pack_values(self, scope: Renderer, seen: _Keys) -> None:
        """As panels `[panel][key][width]`, with zeros past the last column."""
        function, kernel, width = self._function, self._kernel, self._mixing.width
        keys, columns = scope.size(kernel.position.extent), sizes.high(kernel.column.extent)
        with function.loop(*seen) as key:
            row = scope.at([(kernel.position, key)])
            if self._decodes_keys:
                self._decode_key(row, key)
            for column in range(0, math.ceil(columns / width) * width, self._lanes):
                values = llvm.constant(self._vector, 0)
                if column < columns:
                    values = values_from(row, kernel, column, self._lanes)
                line = keys * (column // width) + key
                function.store(values, self._values, line * width + column % width)

    def _decode_key(self, row: Renderer, key: Value) -> None:
        def store(depths: Renderer, first: Value) -> None:
            elements = depths.vector(self._kernel.key.element)
            self._function.store(elements, self._keys, key * self._key_floats + first)

        for_each_vector(row, self._kernel.depth, self._lanes, store)

    def _key_address(self, scope: Renderer, key: Value) -> Value:
        kernel = self._kernel
        if self._decodes_keys:
            return self._function.offset(self._keys, FLOAT, key * self._key_floats)
        return scope.at([(kernel.position, key), (kernel.depth, 0)]).address(kernel.key.load)

    def _pack_queries(self, scope: Renderer, start: Value, stop: Value) -> None:
        """As one panel `[depth][block]`. Past the last query, it repeats."""
        function, kernel, last = self._function, self._kernel, stop - 1
        with function.loop(0, self._block, self._lanes) as offset:

            def pack_square(depths: Renderer, first: Value) -> None:
                base = start + offset
                rows = [function.minimum(base + i, last) for i in range(self._lanes)]
                square = [
                    depths.at([(kernel.row, row)]).vector(kernel.query.element) for row in rows
                ]
                for step, line in enumerate(transposed(function, square)):
                    at = (first + step) * self._block + offset
                    function.store(line, self._queries, at)

            for_each_vector(scope, kernel.depth, self._lanes, pack_square)

    def _multiply_keys(self, scope: Renderer, start: Value, seen: _Keys) -> None:
        function, kernel, micro = self._function, self._kernel, self._scoring
        (first_key, keys), depth = seen, scope.size(kernel.depth.extent)
        with function.loop(0, function.ceil_divide(keys - first_key, micro.rows)) as step:
            first = first_key + step * micro.rows
            for row in range(micro.rows):
                key = function.minimum(first + row, keys - 1)
                function.store(self._key_address(scope, key), self._pointers, row)
            with function.when(step < self._block):
                self._prefetch_next_head(scope, start + step)
            scores = function.offset(self._scores, FLOAT, first * self._block)
            micro.call(function, keys - first, self._pointers, 1, depth, self._queries, scores)

    def _prefetch_next_head(self, scope: Renderer, number: Value) -> None:
        """One row of each operand. The rows of a head lie far apart."""
        kernel = self._kernel
        if not kernel.batch:
            return
        head = kernel.batch[-1], scope.size(kernel.batch[-1]) + 1
        row = scope.at([head, (kernel.row, number), (kernel.position, number)])
        for axis, accesses in (
            (kernel.depth, loads_in(kernel.query.element, kernel.key.element)),
            (kernel.column, [*loads_in(kernel.values.element), kernel.target]),
        ):
            prefetch_runs(row, accesses, axis, 0, sizes.high(axis.extent))

    def _softmax(self, scope: Renderer, keys: _Keys) -> None:
        """Leaves the exponentials in place of the products, and the inverses of their sums."""
        function, kernel = self._function, self._kernel
        vector = FLOAT.times(self._block)
        # Below a finite peak, scores of minus infinity get weights of zero rather than NaN.
        floor = lowest_finite(_FLOAT32) if kernel.allows_empty_rows else -math.inf
        peak = function.variable(llvm.constant(vector, floor))
        with function.loop(*keys) as key:
            place = function.offset(self._scores, FLOAT, key * self._block)
            products = function.load(vector, place)
            score = (
                scope.at([(kernel.position, key)]).given(products, _FLOAT32).vector(kernel.score)
            )
            function.store(score, place)
            # A NaN need not reach the peak, as its own exponential spoils the sum.
            peak.set(function.select(score > peak.get(), score, peak.get()))
        total = function.variable(self._exponentiate(scope, peak.get(), keys))
        if kernel.clears_nan:
            total.set(self._clear_spoiled(keys, total.get()))
        # The sum is at least 1, unless the query sees no key, and then the mean is 0.
        divisor = function.select(total.get() < 1, 1, total.get())
        if kernel.sink is not None:
            divisor += sink_weight(scope, kernel.sink, peak.get())
        function.store(1 / divisor, self._inverses)

    def _exponentiate(self, scope: Renderer, peak: Value, seen: _Keys) -> Value:
        """Two keys at a time, whose chains hide each other's latency. Returns the sums."""
        function, block, (first_key, keys) = self._function, self._block, seen
        # An odd last key is paired with a score that has no weight.
        past_the_end = function.offset(self._scores, FLOAT, keys * block)
        function.store(llvm.constant(peak.type, -math.inf), past_the_end)
        peaks = function.shuffle(peak, peak, range(2 * block))
        partial, totals = (function.variable(llvm.constant(peaks.type, 0)) for _ in range(2))
        with function.loop(first_key, keys, BLOCK_TERMS) as start:
            with function.loop(start, function.minimum(start + BLOCK_TERMS, keys), 2) as key:
                place = function.offset(self._scores, FLOAT, key * block)
                shifted = function.load(peaks.type, place) - peaks
                weights = exponential(scope, shifted)
                function.store(weights, place)
                partial.set(partial.get() + weights)
            total, rest = carry(function, totals.get(), partial.get(), is_compensated=self._is_long)
            totals.set(total)
            partial.set(rest)
        both = totals.get()
        even, odd = (function.shuffle(both, both, range(x, x + block)) for x in (0, block))
        return even + odd

    def _clear_spoiled(self, keys: _Keys, total: Value) -> Value:
        """A sum of NaN makes all the weights of its query NaN. Returns the sums that are left."""
        function = self._function
        is_spoiled = function.compare("uno", total, total)
        with function.when(function.any_lane(is_spoiled)), function.loop(*keys) as key:
            place = function.offset(self._scores, FLOAT, key * self._block)
            function.store(function.select(is_spoiled, 0, function.load(total.type, place)), place)
        return function.select(is_spoiled, 0, total)

    def _mix_values(self, scope: Renderer, start: Value, stop: Value, seen: _Keys) -> None:
        function, kernel, micro = self._function, self._kernel, self._mixing
        keys, count = scope.size(kernel.position.extent), stop - start
        first_key, end_key = seen
        weights = function.offset(self._scores, FLOAT, first_key * self._block)
        with (
            function.loop(0, scope.size(kernel.column.extent), micro.width) as first_column,
            function.loop(0, count, micro.rows) as first,
        ):
            for row in range(micro.rows):
                query = function.minimum(first + row, count - 1)
                function.store(function.offset(weights, FLOAT, query), self._pointers, row)
            height = function.minimum(count - first, micro.rows)
            panel = function.offset(
                self._values, FLOAT, first_column * keys + first_key * micro.width
            )
            micro.call(function, height, self._pointers, 1, end_key - first_key, panel, self._sums)

            def row_at(columns: Renderer, line: Value) -> Row:
                query = first + line
                return Row(
                    columns.at([(kernel.row, start + query)]),
                    function.offset(self._sums, FLOAT, line * micro.width),
                    function.load(FLOAT, self._inverses, query),
                )

            store_tile(scope, kernel, micro.width, first_column, height, row_at)
