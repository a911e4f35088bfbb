"""Renders sizes and legalized expressions, one element at a time or a vector at a time."""

from __future__ import annotations

import copy
import functools
import heapq
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from lockstep.compiler.codegen.legalize import combine
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import I64, Function, Operand, Value
from lockstep.compiler.codegen.llvm.operations import emit_operation
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Size, Symbolic
from lockstep.compiler.ir.traversal import has_accumulator, postorder
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES, Fault

# A sum of more terms is halved, which keeps the recursion shallow.
_LONGEST_CHAIN = 64


@dataclass(frozen=True)
class Lanes:
    """`count` consecutive values of `index` from `first` on, which is a multiple of `count`.

    Those outside `mask` do not exist.
    """

    index: Index
    first: Value
    count: int
    mask: Value | None = None


class Renderer:
    """One scope of a function. What it has rendered is reused by the scopes made from it.

    A value that does not depend on the lanes' index stays a scalar. The `aligned` buffers start at
    a multiple of 16 bytes, which lets a GPU move whole vectors.
    """

    def __init__(self, function: Function, buffers: Mapping[Tensor, Value]) -> None:
        self.function, self.buffers = function, buffers
        self.aligned: Collection[Tensor] = ()
        self.lanes: Lanes | None = None
        self.fold: Callable[[Renderer, ex.Fold], Value] | None = None
        self._values: dict[Expr | Symbolic, Value] = {}
        self._bound: tuple[Index, ...] = ()
        self._region = function.region

    @classmethod
    def over(cls, function: Function, template: Template, arguments: Sequence[Value]) -> Self:
        """The outermost scope of a kernel, whose arguments are its buffers and then its sizes."""
        scope = cls(function, dict(zip(template.buffers, arguments, strict=False)))
        scope._values.update(zip(template.sizes, arguments[len(template.buffers) :], strict=True))
        return scope

    def define(self, known: Symbolic | Expr, value: Value) -> None:
        self._values[known] = value

    def hide(self, size: Symbolic) -> None:
        """Keeps LLVM from analysing how it is computed, which takes long for nested minima."""
        self._values[size] = self.function.emit(llvm.I64, f"freeze {self.size(size)}")

    def _without(self, stale: Callable[[Expr | Symbolic], bool]) -> Renderer:
        scope = copy.copy(self)
        scope._region = self.function.region
        scope._values = {key: value for key, value in self._values.items() if not stale(key)}
        return scope

    def _here(self) -> Renderer:
        """The scope to render into. No outer one may keep what a branch or a loop has rendered."""
        return self if self._region == self.function.region else self.at([])

    def at(self, indices: Iterable[tuple[Index, Operand]]) -> Renderer:
        """An inner scope in which loop variables have these values."""
        values = {index: x if isinstance(x, Value) else self.size(x) for index, x in indices}
        scope = self._without(lambda key: not key.indices.isdisjoint(values))
        scope._values.update(values.items())
        scope._bound = (*[index for index in self._bound if index not in values], *values)
        return scope

    def across(self, lanes: Lanes) -> Renderer:
        """An inner scope that works on a vector of iterations."""
        scope = self.at([(lanes.index, lanes.first)])
        if lanes.count > 1:
            del scope._values[lanes.index]
            scope.lanes = lanes
        return scope

    def given(self, sums: Value, dtype: DType) -> Renderer:
        """An inner scope with a value for the accumulator. None outside it may have one."""
        scope = self.at([])
        scope._values[ex.Accumulator(dtype)] = sums
        return scope

    def binds(self, node: Expr) -> bool:
        return node.indices.issubset(self._bound)

    def hoist(self, root: Expr, *, only_folds: bool = False) -> None:
        """Render here all that `root` needs and that no inner loop changes."""
        self._hoist(root, only_folds, set())

    def _hoist(self, root: Expr, only_folds: bool, entered: set[Expr]) -> None:
        """It has `entered` the usual operand of these lazy nodes, which once is enough."""
        waiting: set[Expr] = set()
        for node in postorder([root], self._values.__contains__, _branches):
            ready = self.binds(node) and not isinstance(node, ex.Accumulator)
            if _is_lazy(node):
                if node not in entered:
                    entered.add(node)
                    self._hoist(node.children[0], only_folds, entered)
                ready = ready and (node.children[0] in self._values or not has_accumulator(node))
            # A fold binds its own variables, even where its body also occurs outside it.
            if not ready or not (_is_fold(node) or waiting.isdisjoint(node.children)):
                waiting.add(node)
            elif _is_fold(node) or not only_folds:
                self.value(node)

    def width(self) -> int:
        return self.lanes.count if self.lanes else 1

    @property
    def tail(self) -> Value | None:
        """The mask of the lanes that exist, unless all do."""
        return self.lanes.mask if self.lanes else None

    def width_of(self, node: Expr) -> int:
        return self.lanes.count if self.lanes and self.lanes.index in node.indices else 1

    def _alike(self, *values: Value) -> list[Value]:
        lanes = max(value.type.lanes for value in values)
        return [self.function.splat(value, lanes) for value in values]

    # Sizes

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.function.constant(I64, size)
        if size in self._values:
            return self._values[size]
        scope = self._here()
        value = scope._values[size] = scope._size(size)
        return value

    def _size(self, size: Symbolic) -> Value:
        function = self.function
        if self.lanes and size is self.lanes.index:
            steps = llvm.vector_of(I64, range(self.lanes.count))
            return function.splat(self.lanes.first, self.lanes.count) + steps
        if isinstance(size, sizes.Computed):
            return self.value(size.value)
        if isinstance(size, sizes.Operation):
            return self._operation(size)
        assert isinstance(size, sizes.Sum), f"{size} is not bound"
        if len(size.terms) == 1:
            ((monomial, coefficient),) = size.terms
            parts: sizes.Shape = (*monomial, coefficient)
            factors = [self.size(x) for x in parts if x != 1]
            return functools.reduce(lambda a, b: operator.mul(*self._alike(a, b)), factors)
        # The term that changes most often is added last, so that the rest can leave the loop.
        count = len(size.terms) // 2 if len(size.terms) > _LONGEST_CHAIN else 1
        last = sizes.from_terms(heapq.nlargest(count, size.terms, lambda x: self._depth(x[0])))
        rest, term = self._alike(self.size(size - last), self.size(last))
        return rest + term

    def _depth(self, monomial: sizes.Monomial) -> int:
        used = [index for atom in monomial for index in atom.indices]
        if self.lanes and self.lanes.index in used:
            return len(self._bound)
        return max((self._bound.index(index) for index in used), default=-1)

    def _operation(self, size: sizes.Operation) -> Value:
        function = self.function
        left, right = self._alike(self.size(size.left), self.size(size.right))
        if size.name in ("min", "max"):
            return (function.minimum if size.name == "min" else function.maximum)(left, right)
        if sizes.low(size.right) < 1:
            right = function.maximum(right, 1)
        if sizes.low(size.left) >= 0:
            quotient = left // right
        else:
            # Complementing a negative dividend before and after rounds its quotient down.
            sign = function.binary("ashr", left, 63)
            quotient = ((left ^ sign) // right) ^ sign
        return quotient if size.name == "//" else left - quotient * right

    # Expressions

    def value(self, root: Expr) -> Value:
        scope = self._here()
        for node in postorder([root], scope._values.__contains__, _branches):
            if node not in scope._values:
                scope._values[node] = scope._node(node)
        return scope._values[root]

    def vector(self, root: Expr) -> Value:
        return self.function.splat(self.value(root), self.width())

    def combine(self, operation: str, left: Value, right: Value, dtype: DType) -> Value:
        """One step of a fold, on values."""
        first, second = (ex.load(Tensor(name, dtype, ()), ()) for name in ("left", "right"))
        scope = self.at([])
        scope._values.update({first: left, second: right})
        return scope.value(combine(operation, first, second))

    def _node(self, node: Expr) -> Value:
        match node:
            case ex.Const():
                return self.function.constant(llvm.type_of(node.dtype), node.value)
            case ex.SizeValue():
                return self.function.convert(
                    "trunc", self.size(node.size), llvm.type_of(node.dtype)
                )
            case ex.Load():
                return self.load(node)
            case ex.Checked():
                return self._checked(node)
            case ex.Fold() if self.fold is not None:
                assert set(node.over).isdisjoint(self._bound), "a fold was not hoisted"
                return self.fold(self, node)
            case ex.Apply(name="unless_nan"):
                return self._unless_nan(*node.operands)
        assert isinstance(node, ex.Apply), f"{node} is not bound"
        operands = self._alike(*[self._values[operand] for operand in node.operands])
        return emit_operation(self.function, node, operands)

    def _unless_nan(self, usual: Expr, rare: Expr) -> Value:
        function, is_nan = self.function, self.value(ex.is_nan(usual))
        result = function.variable(self.value(usual))
        with function.when(function.any_lane(is_nan), is_rare=True):
            result.set(function.select(*self._alike(is_nan, self.value(rare), result.get())))
        return result.get()

    def _mask(self, guard: Expr, lanes: int) -> Value | None:
        masks = [] if guard is ex.TRUE else [self.value(guard)]
        if lanes > 1 and self.tail is not None:
            masks.append(self.tail)
        if len(masks) == 2:
            return self.function.binary("and", *self._alike(*masks))
        return masks[0] if masks else None

    def address(self, load: ex.Load, offset: Value | None = None) -> Value:
        offset = self.size(load.at[0]) if offset is None else offset
        element = memory.stored_type(load.tensor.dtype)
        return self.function.offset(self.buffers[load.tensor], element, offset)

    def _addresses(self, load: ex.Load, lanes: int) -> Value:
        """One address if the lanes are contiguous, otherwise one for each."""
        (offset,) = load.at
        if lanes > 1 and self.lanes and sizes.stride_along(offset, self.lanes.index) == 1:
            start = self.size(offset - self.lanes.index)
            return self.address(load, start + self.lanes.first)
        if lanes > 1 and self.lanes and is_contiguous(offset, self.lanes.index, lanes):
            first_lane = self.at([(self.lanes.index, self.lanes.first)])
            first_lane.lanes = None
            return first_lane.address(load)
        return self.address(load, self.function.splat(self.size(offset), lanes))

    def _follows_sums(self, node: ex.Load | ex.Checked) -> bool:
        """Whether it needs an accumulator, which has no indices and yet differs between lanes."""
        return self.width() > 1 and has_accumulator(node)

    def load(self, load: ex.Load) -> Value:
        if self._follows_sums(load):
            lanes = self.width()
            address = self.address(load, self.function.splat(self.size(load.at[0]), lanes))
        else:
            lanes = self.width_of(load)
            address = self._addresses(load, lanes)
        mask = self._mask(load.guard, lanes)
        aligned = self._alignment(load)
        return memory.read(self.function, load.tensor.dtype, address, lanes, mask, aligned)

    def store(self, place: ex.Load, value: Value) -> None:
        lanes = self.width()
        address, mask = self._addresses(place, lanes), self._mask(place.guard, lanes)
        vector, aligned = self.function.splat(value, lanes), self._alignment(place)
        memory.write(self.function, place.tensor.dtype, address, vector, mask, aligned)

    def _alignment(self, load: ex.Load) -> int:
        """The number of elements that the offset of a contiguous vector is a multiple of."""
        if self.lanes is None or load.tensor not in self.aligned:
            return 1
        index, most = self.lanes.index, VECTOR_BYTES // load.tensor.dtype.itemsize
        if sizes.stride_along(load.at[0], index) != 1:
            return 1
        return math.gcd(sizes.content(load.at[0] - index), self.lanes.count, most)

    def _checked(self, node: ex.Checked) -> Value:
        function = self.function
        lanes = self.width() if self._follows_sums(node) else self.width_of(node)
        given, length = function.splat(self._values[node.value], lanes), self.size(node.extent)
        extent = function.splat(length, lanes)
        index = function.select(given < 0, given + extent, given)
        outside = faulty = function.compare("uge", index, extent)
        if (mask := self._mask(node.guard, lanes)) is not None:
            faulty = function.binary("and", *self._alike(outside, mask))
        # The first faulty lane is the one to report.
        bits = function.bits_of(faulty)
        with function.when(bits.differs_from(0), is_rare=True):
            first = function.intrinsic("cttz", bits, llvm.constant(llvm.I1, 0)) if lanes > 1 else 0
            record = function.convert("inttoptr", self.size(node.site), llvm.POINTER)
            function.store(function.lane(given, first), record, Fault.INDEX)
            function.store(length + 1, record, Fault.EXTENT_PLUS_ONE)
        return function.select(outside, 0, index)


def is_contiguous(offset: Size, index: Index, lanes: int) -> bool:
    """Whether each vector along `index` is one piece of memory, even if the whole axis is not."""
    if (stride := sizes.stride_along(offset, index)) is not None:
        return stride == 1
    vector, lane = Index("vector", sizes.ceil_divide(index.extent, lanes)), Index("lane", lanes)
    split = sizes.substitute(offset, {index: vector * lanes + lane})
    return index not in sizes.indices_of(split) and sizes.stride_along(split, lane) == 1


def _is_fold(node: Expr) -> bool:
    return isinstance(node, ex.Fold)


def _is_lazy(node: Expr) -> bool:
    return isinstance(node, ex.Apply) and node.name == "unless_nan"


def _branches(node: Expr) -> bool:
    """Whether it renders its children itself, in a loop or a branch."""
    return _is_fold(node) or _is_lazy(node)
