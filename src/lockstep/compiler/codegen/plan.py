"""The one function of a segment that evaluates its sizes, guards and offsets."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import DOUBLE, I64, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.interning import by_digest
from lockstep.compiler.ir.primitives import Condition
from lockstep.compiler.ir.sizes import Shape, Size, Symbol
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.schedule.parameters import Instance
from lockstep.program.abi import ALIGNMENT, MOST_ELEMENTS, Table
from lockstep.program.steps import Check, SizeCheck

# Counts up to this can be added in 64 bits without wrapping around.
_SAFE = 1 << 61
# LLVM's optimizing back end takes more than linear time for a long block of straight code.
_MOST_OPTIMIZED_LINES = 10_000


class Plan:
    """Hands out the slots of a segment's table, and writes the code that fills them."""

    def __init__(self) -> None:
        self._module = llvm.Module()
        self._function = self._module.function(PLACEHOLDER, I64, [llvm.POINTER])
        (self._table,) = self._function.arguments
        self._scope = Renderer(self._function, {})
        self._slots: dict[Hashable, int] = {}
        self._kernel_scopes: dict[Hashable, Renderer] = {}
        self._arena_bytes = self._scratch_bytes = self._function.constant(I64, 0)
        self.slot_count = int(Table.FIRST_FREE)
        self.symbols: dict[Symbol, int] = {}
        self.weights: list[tuple[int, int, int]] = []
        self.checks: list[Check | SizeCheck] = []
        self._defined: set[sizes.Leaf] = set()
        self._checked_shapes: set[Shape] = set()
        self._true_values: dict[Size, Value] = {}
        self._reported_extents: list[int] = []

    def new_slot(self, value: Value | None = None) -> int:
        """Adds a slot to the table. Without a value, the runtime fills it."""
        self.slot_count += 1
        if value is not None:
            self._function.store(value, self._table, self.slot_count - 1)
        return self.slot_count - 1

    def size_slot(self, size: Size) -> int:
        if size not in self._slots:
            self._slots[size] = self.new_slot(self._size(size))
        return self._slots[size]

    def size_in(self, kernel: Instance, size: Size) -> Size:
        """A size of a kernel's template, as a symbol that stands for it in this plan.

        Substituting the kernel's own sizes would simplify it anew, which takes long for a grid.
        """
        if isinstance(size, int):
            return size
        pairs = zip(kernel.template.sizes, kernel.sizes, strict=True)
        parameters = tuple(pair for pair in pairs if pair[0] in size.leaves)
        if parameters not in self._kernel_scopes:
            scope = self._kernel_scopes[parameters] = Renderer(self._function, {})
            for parameter, own in parameters:
                scope.define(parameter, self._size(own))
        value = self._kernel_scopes[parameters].size(size)
        symbol = Symbol(f"(plan) {value.text}", sizes.INT64_MIN, sizes.INT64_MAX)
        self._scope.define(symbol, value)
        self._defined.add(symbol)
        return symbol

    def slots_in_a_row(self, values: Sequence[Size]) -> int:
        """Puts the values into consecutive slots, and returns the first."""
        computed = [self._size(size) for size in values]
        return min([self.new_slot(value) for value in computed])

    def require(self, condition: Condition) -> None:
        values = tuple(self.size_slot(size) for size in condition.values)
        self.checks.append(Check(condition.message, values))
        with self._function.when(~self._value(condition.holds)):
            self._function.finish(len(self.checks))

    def require_countable(self, shape: Shape, origin: int | None) -> None:
        """Checks that a shape has at most `MOST_ELEMENTS`, in floats, since integers may wrap."""
        most = math.prod([max(sizes.high(extent), 1) for extent in shape])
        if most <= MOST_ELEMENTS or shape in self._checked_shapes:
            return
        self._checked_shapes.add(shape)
        function, count = self._function, self._function.constant(DOUBLE, 1)
        extents = [function.intrinsic("fabs", self._true_value(extent)) for extent in shape]
        for extent in extents:
            count *= function.select(extent.equals(0), 1, extent)
        while len(self._reported_extents) < len(shape):
            self._reported_extents.append(self.new_slot())
        slots = tuple(self._reported_extents[: len(shape)])
        self.checks.append(SizeCheck(origin, slots))
        with function.when(function.compare("ugt", count, MOST_ELEMENTS)):
            for extent, slot in zip(extents, slots, strict=True):
                function.store(extent, self._table, slot)
            function.finish(len(self.checks))

    def _true_value(self, size: Size) -> Value:
        """A size as a double: exact, or an estimate where the integer may have wrapped around."""
        if isinstance(size, int):
            return self._function.constant(DOUBLE, size)
        if size not in self._true_values:
            function = self._function
            value = function.convert("sitofp", self._size(size), DOUBLE)
            if not isinstance(size, sizes.Leaf) and max(size.high, -size.low) > _SAFE:
                estimate = self._estimate(size)
                is_small = function.intrinsic("fabs", estimate) < _SAFE
                value = function.select(is_small, value, estimate)
            self._true_values[size] = value
        return self._true_values[size]

    def _estimate(self, size: Size) -> Value:
        function = self._function
        if isinstance(size, sizes.Operation):
            left, right = self._true_value(size.left), self._true_value(size.right)
            if size.name in ("min", "max"):
                return (function.minimum if size.name == "min" else function.maximum)(left, right)
            if size.name == "%":
                # It is below its divisor whatever the dividend.
                return function.convert("sitofp", self._size(size), DOUBLE)
            divisor = function.select(right < 1, 1, right)
            return left / divisor
        total = self._function.constant(DOUBLE, 0)
        for monomial, coefficient in sizes.terms_of(size):
            term = self._function.constant(DOUBLE, coefficient)
            for atom in monomial:
                term *= self._true_value(atom)
            total += term
        return total

    def weights_slot(self, piece: int, offset: int) -> int:
        self.weights.append((slot := self.new_slot(), piece, offset))
        return slot

    def bin_slot(self, nbytes: Sequence[Size]) -> int:
        """The address of the next stretch of the arena, which fits the largest of `nbytes`."""
        function, start = self._function, self._arena_bytes
        largest = self._function.constant(I64, 0)
        for size in dict.fromkeys(nbytes):
            largest = function.maximum(largest, self._size(size))
        padded = (largest + (ALIGNMENT - 1)) & -ALIGNMENT
        self._arena_bytes = function.minimum(start + padded, _SAFE)
        return self.new_slot(self._read(Table.ARENA) + start)

    def need_scratch(self, nbytes: Size) -> None:
        """Reserves at least so much scratch memory for each thread of the CPU."""
        if nbytes != 0:
            self._scratch_bytes = self._function.maximum(self._scratch_bytes, self._size(nbytes))

    def finish(self) -> Source:
        self._function.store(self._arena_bytes, self._table, Table.ARENA_BYTES)
        self._function.store(self._scratch_bytes, self._table, Table.SCRATCH_BYTES)
        text = str(self._module)
        if text.count("\n") > _MOST_OPTIMIZED_LINES:
            text = text.replace(" nounwind {", " nounwind noinline optnone {")
        return named_source("host", "plan", text)

    def _read(self, slot: int) -> Value:
        return self._function.load(I64, self._table, slot)

    def _size(self, size: Size) -> Value:
        """Renders a size. Many have a computed leaf in common, which is legalized only once."""
        for leaf in sorted(sizes.leaves_of(size) - self._defined, key=by_digest):
            if isinstance(leaf, sizes.Computed):
                self._scope.define(leaf, self._value(leaf.value))
            elif isinstance(leaf, Symbol):
                self._define_symbol(leaf)
            self._defined.add(leaf)
        return self._scope.size(size)

    def _define_symbol(self, symbol: Symbol) -> None:
        if symbol not in self.symbols and symbol not in self._defined:
            self.symbols[symbol] = self.new_slot()
            self._scope.define(symbol, self._read(self.symbols[symbol]))

    def _value(self, value: Expr) -> Value:
        value = legalize(value)
        for symbol in sorted(symbols_in(value), key=by_digest):
            self._define_symbol(symbol)
        return self._scope.value(value)
