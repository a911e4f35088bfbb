"""Vector loads and stores whose lanes are not neighbours in memory.

Lanes that lie close together are shuffled out of plain loads. All others move one element at a
time: the gather and scatter instructions are microcoded on many processors, and there a cache miss
in one holds up the next, which makes them up to ten times slower.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from lockstep.compiler.codegen.cpu.byte_packing import PACKED_LANES, packed_codes
from lockstep.compiler.codegen.cpu.byte_tables import has_shuffles, looked_up
from lockstep.compiler.codegen.cpu.lane_indices import from_the_first_lane
from lockstep.compiler.codegen.cpu.masks import has_slow_masks, read_within_a_page
from lockstep.compiler.codegen.cpu.prefetching import STREAM_BYTES_AHEAD
from lockstep.compiler.codegen.cpu.runs import quotients_to_hold
from lockstep.compiler.codegen.cpu.shuffles import picked
from lockstep.compiler.codegen.elementary.exponential import parts_of_scaled
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import I64, Function, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer, is_contiguous
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.byte_rounding import rounded_from
from lockstep.compiler.ir.byte_tables import code_looked_up
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import postorder
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# The lanes of a shuffled load span at most so many vectors.
_MOST_SHUFFLED_VECTORS = 4
_WIDE_LANES = 16


@functools.lru_cache(maxsize=1024)
def lane_pattern(offset: Size, index: Index, lanes: int) -> tuple[int, ...] | None:
    """How far each lane lies from the first, if that is near and the same in every vector."""
    if any(isinstance(x, sizes.Computed) and index in x.indices for x in sizes.leaves_of(offset)):
        return None
    vector = Index("vector", sizes.ceil_divide(index.extent, lanes))
    first, pattern = sizes.substitute(offset, {index: vector * lanes}), []
    for lane in range(lanes):
        distance = sizes.substitute(offset, {index: vector * lanes + lane}) - first
        if not isinstance(distance, int):
            return None
        pattern.append(distance)
    return tuple(pattern) if max(pattern) - min(pattern) < _MOST_SHUFFLED_VECTORS * lanes else None


def read_pattern(
    function: Function, dtype: DType, address: Value, pattern: Sequence[int], mask: Value | None
) -> Value:
    """The elements at these distances from `address`. Lanes that share one obey the first's mask.

    Nothing before the lowest or after the highest element is touched.
    """
    lanes, lowest, end = len(pattern), min(pattern), max(pattern) + 1
    width = min(lanes, 1 << (end - lowest).bit_length() - 1)
    starts = [min(start, end - width) for start in range(lowest, end, width)]
    pieces = []
    for start in starts:
        needed = None if mask is None else _mask_of_piece(function, mask, pattern, start, width)
        piece = function.offset(address, memory.stored_type(dtype), start)
        pieces.append(memory.read(function, dtype, piece, width, needed))
    if width == 1:
        return function.splat(pieces[0], lanes)
    numbers = [(distance - lowest) // width for distance in pattern]
    picks = [n * width + distance - starts[n] for n, distance in zip(numbers, pattern, strict=True)]
    return picked(function, pieces, picks)


def _mask_of_piece(
    function: Function, mask: Value, pattern: Sequence[int], start: int, width: int
) -> Value:
    lanes = len(pattern)
    users = [pattern.index(x) if x in pattern else lanes for x in range(start, start + width)]
    # LLVM shuffles the bits of a mask one at a time.
    words = function.convert("sext", function.splat(mask, lanes), llvm.I32)
    return function.shuffle(words, llvm.constant(words.type, 0), users) < 0


def _operations(size: Size, bound: Sequence[Index]) -> Iterator[sizes.Operation]:
    """Its outermost divisions, minima and maxima that need no data and only the `bound` loops."""
    for atom in sizes.atoms_of(size):
        if isinstance(atom, sizes.Operation):
            is_data = any(isinstance(x, sizes.Computed) for x in sizes.leaves_of(atom))
            if atom.indices.issubset(bound) and not is_data:
                yield atom
            else:
                yield from (*_operations(atom.left, bound), *_operations(atom.right, bound))


def _scaled(function: Function, values: Value, exponents: Value) -> Value:
    """With the bits that two multiplications give, which are slow where they underflow."""
    lanes, pieces = values.type.lanes, []
    every_lane, usual_rounding = llvm.constant(llvm.Type("i16"), -1), llvm.constant(llvm.I32, 4)
    for first in range(0, lanes, _WIDE_LANES):
        x, n = (
            function.shuffle(v, v, range(first, first + _WIDE_LANES)) for v in (values, exponents)
        )
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        pieces.append(function.call(x.type, name, x, n, x, every_lane, usual_rounding))
    return picked(function, pieces, range(lanes))


class VectorRenderer(Renderer):
    """A renderer for the CPU, which emits no scatter, and gathers only by a contraction's sums.

    One that `is_staging` does little but copy, so that a masked load would be most of its time.
    In one that `has_no_nan`, a maximum is a single instruction.
    """

    target: CpuTarget
    is_staging = has_no_nan = False

    def combine(self, operation: str, left: Value, right: Value, dtype: DType) -> Value:
        if self.has_no_nan and operation == "max":
            return self.function.select(left > right, left, right)
        return super().combine(operation, left, right, dtype)

    def hoist(self, root: ex.Expr, *, only_folds: bool = False) -> None:
        """Hoists divisions and choices of indices too. LLVM moves only sums and products."""
        super().hoist(root, only_folds=only_folds)
        for node in () if only_folds else postorder([root], self._values.__contains__):
            for operation in (x for size in node.sizes for x in _operations(size, self._bound)):
                self.size(operation)

    def _node(self, node: ex.Expr) -> Value:
        is_wide = self.target.has("avx512f") and self.width_of(node) % _WIDE_LANES == 0
        if is_wide and node.dtype is DType.FLOAT32 and (parts := parts_of_scaled(node)):
            return _scaled(self.function, *map(self.vector, parts))
        if has_slow_masks(self.target) and (value := self._for_avx2(node)) is not None:
            return value
        return super()._node(node)

    def _for_avx2(self, node: ex.Expr) -> Value | None:
        if self._is_shared_choice(node):
            test, *arms = node.operands
            return self.function.select(self.value(test), *self._alike(*map(self.value, arms)))
        if (rounding := rounded_from(node)) is None:
            return from_the_first_lane(self, node)
        steps, zero = self.value(rounding[0]), rounding[1]
        return (
            packed_codes(self.function, steps, zero) if steps.type.lanes in PACKED_LANES else None
        )

    def _is_shared_choice(self, node: ex.Expr) -> bool:
        """Whether it selects a guarded load for all lanes alike. That needs no mask."""
        match node:
            case ex.Apply(name="select", operands=(test, ex.Load() as chosen, _)):
                return test is chosen.guard and self.value(test).type.lanes == 1
        return False

    def load(self, load: ex.Load) -> Value:
        if (code := code_looked_up(load)) is not None:
            return self._look_up(load, self.value(code))
        function, dtype, count = self.function, load.tensor.dtype, self.width_of(load)
        if count == 1 or self._follows_sums(load):
            return super().load(load)
        if self._is_contiguous(load):
            return self._load_neighbours(load)
        assert self.lanes is not None
        pattern = lane_pattern(load.at[0], self.lanes.index, count)
        # Of the lanes that share an element, a tail keeps the first longest. A guard may not.
        if pattern and (len(set(pattern)) == count or self.lanes.index not in load.guard.indices):
            mask = self._mask(load.guard, count)
            return read_pattern(function, dtype, self._lane(0).address(load), pattern, mask)
        if (held := quotients_to_hold(load.at[0], self.lanes.index)) is not None:
            return self._load_run_if_any(load, held)
        return self._load_each_lane(load)

    def _load_neighbours(self, load: ex.Load) -> Value:
        function, dtype, count = self.function, load.tensor.dtype, self.width()
        is_costly = has_slow_masks(self.target) and (self.is_staging or dtype.itemsize < 4)
        if not is_costly or (mask := self._mask(load.guard, count)) is None:
            return super().load(load)
        address = self._addresses(load, count)
        return read_within_a_page(function, dtype, address, function.splat(mask, count))

    def _look_up(self, load: ex.Load, codes: Value) -> Value:
        """Any byte is a position in the table, so no lane needs a mask."""
        function, table = self.function, self.buffers[load.tensor]
        lanes = max(codes.type.lanes, self.width_of(load))
        codes = function.splat(codes, lanes)
        if lanes > 1 and has_shuffles(self.target):
            entries = looked_up(function, self.target, table, codes)
        else:
            each = function.scalars(function.convert("zext", codes, I64))
            entries = function.joined([function.load(llvm.I8, table, x) for x in each])
        if load.guard is ex.TRUE:
            return entries
        return function.select(function.splat(self.value(load.guard), lanes), entries, 0)

    def _load_run_if_any(self, load: ex.Load, held: list[Size]) -> Value:
        assert self.lanes is not None
        function, count, (offset,) = self.function, self.lanes.count, load.at
        first, last, mask = self._lane(0), self._lane(count - 1), self._mask(load.guard, count)
        is_run = (last.size(offset) - first.size(offset)).equals(count - 1)
        for quotient in held:
            is_run &= first.size(quotient).equals(last.size(quotient))
        result = function.variable(llvm.constant(llvm.type_of(load.dtype).times(count), 0))
        with function.when(is_run):
            address = first.address(load)
            function.prefetch(address + STREAM_BYTES_AHEAD, is_soon=True)
            result.set(memory.read(function, load.tensor.dtype, address, count, mask))
        with function.when(~is_run):
            result.set(self._load_each_lane(load))
        return result.get()

    def _load_each_lane(self, load: ex.Load) -> Value:
        function, dtype = self.function, load.tensor.dtype
        stored = memory.stored_type(dtype)
        elements = [function.load(stored, address) for address in self._lane_addresses(load)]
        return memory.decoded(function, dtype, function.joined(elements))

    def store(self, place: ex.Load, value: Value) -> None:
        function, count = self.function, self.width()
        if count == 1 or self._is_contiguous(place):
            super().store(place, value)
            return
        encoded = memory.encoded(function, place.tensor.dtype, function.splat(value, count))
        for address, element in zip(self._lane_addresses(place), self._apart(encoded), strict=True):
            function.store(element, address)

    def _is_contiguous(self, access: ex.Load) -> bool:
        assert self.lanes is not None
        return is_contiguous(access.at[0], self.lanes.index, self.lanes.count)

    def _lane(self, number: int) -> Renderer:
        assert self.lanes is not None
        scope = self.at([(self.lanes.index, self.lanes.first + number)])
        scope.lanes = None
        return scope

    def _lane_addresses(self, access: ex.Load) -> list[Value]:
        """A lane that is masked gets the address of a zero on the stack."""
        assert self.lanes is not None
        function, count = self.function, self.lanes.count
        mask, stride = (
            self._mask(access.guard, count),
            sizes.stride_along(access.at[0], self.lanes.index),
        )
        if stride is None or (mask is not None and mask.type.lanes > 1):
            addresses = self.address(access, function.splat(self.size(access.at[0]), count))
            if mask is not None:
                addresses = function.select(mask, addresses, function.splat(self._zero(), count))
            return self._apart(addresses)
        first, step = (
            self._lane(0).address(access),
            self.size(stride * access.tensor.dtype.itemsize),
        )
        if mask is not None:
            first, step = function.select(mask, first, self._zero()), function.select(mask, step, 0)
        addresses_so_far = [first]
        for _ in range(count - 1):
            addresses_so_far.append(addresses_so_far[-1] + step)
        return addresses_so_far

    def _zero(self) -> Value:
        slot = self.function.stack(I64)
        self.function.store(0, slot)
        return slot

    def _apart(self, vector: Value) -> list[Value]:
        """Its lanes, by way of the stack: there are more ports for loads than for extracts."""
        function, lanes = self.function, vector.type.lanes
        element = vector.type.times(1)
        slot = function.stack(element, lanes)
        function.emit(llvm.VOID, f"store volatile {vector}, {slot}, align 64")
        places = [function.offset(slot, element, lane) for lane in range(lanes)]
        return [function.emit(element, f"load volatile {element}, {place}") for place in places]


def target_of(scope: Renderer) -> CpuTarget:
    """The processor that a scope of a CPU kernel emits code for."""
    assert isinstance(scope, VectorRenderer)
    return scope.target


def staging(scope: Renderer) -> Renderer:
    """An inner scope that `is_staging`."""
    inner = scope.at([])
    assert isinstance(inner, VectorRenderer)
    inner.is_staging = True
    return inner


def without_nan(scope: Renderer) -> Renderer:
    """An inner scope that `has_no_nan`."""
    inner = scope.at([])
    assert isinstance(inner, VectorRenderer)
    inner.has_no_nan = True
    return inner


def read_masked(scope: Renderer, dtype: DType, address: Value, mask: Value) -> Value:
    """Neighbouring elements, for a kernel that does little else."""
    if has_slow_masks(target_of(scope)):
        return read_within_a_page(scope.function, dtype, address, mask)
    return memory.read(scope.function, dtype, address, mask.type.lanes, mask)
