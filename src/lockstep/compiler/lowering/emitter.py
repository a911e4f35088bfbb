"""Where a lowering's primitives go: scopes, their symbols, and the conditions that hold there."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.compiler.frontend.model import Node
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.sizes import Shape, Size, Symbol
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.lowering import contents
from lockstep.compiler.lowering.assumptions import (
    Fork,
    InputEqualities,
    Undecided,
    symbols_in,
    value_under,
)
from lockstep.dtypes import DType
from lockstep.errors import InvalidGraph, UnsupportedModel
from lockstep.text import harmless

_CHECK_THE_INPUT = "Check the input that holds it"


@dataclass
class Scope:
    """What has been emitted into one graph, and what is therefore known inside it.

    `symbols` are bound in this graph and mean nothing after it. `changing` are those, of this
    graph or one around it, that each iteration of a loop binds anew. `renamed` has the symbols
    that stand for deep sizes.
    """

    primitives: list[prim.Primitive] = field(default_factory=list)
    holding: MutableMapping[Expr, bool] = field(default_factory=dict)
    known: MutableMapping[Tensor, Sequence[Expr]] = field(default_factory=dict)
    renamed: MutableMapping[Size, Size] = field(default_factory=dict)
    depth: int = 0
    repeats: bool = False
    changing: set[Symbol] = field(default_factory=set)
    symbols: set[Symbol] = field(default_factory=set)

    def binds(self, size: Size) -> bool:
        """Whether `size` has a value only inside this graph."""
        return not self.symbols.isdisjoint(symbols_in(ex.scalar(size)))

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> prim.Graph:
        primitives = prim.live_primitives(self.primitives, outputs)
        return prim.Graph(tuple(inputs), tuple(primitives), tuple(outputs))


class Emitter:
    """Collects the primitives of a model. `node` and `opset` are those being lowered.

    `hints` are the symbols' values in the run that asked for this variant; there are none at load.
    While `forkable` is the current scope, the node can be lowered for each outcome of `assume`.
    """

    node: Node
    opset: int

    def __init__(self, labels: Sequence[str], hints: Mapping[str, int]) -> None:
        self.labels, self.hints = labels, hints
        self.scope = Scope()
        self.forkable: Scope | None = None
        self.equalities = InputEqualities()
        # Whether anything rests on an assumption that no run has confirmed.
        self.guessed = False
        self._stems: list[str] = []
        self._stem_counts: Counter[str] = Counter()

    # The node being lowered

    @property
    def label(self) -> str:
        return self.labels[self.node.origin]

    def wants(self, position: int) -> bool:
        """Whether the node has a named output at this position."""
        return position < len(self.node.outputs) and bool(self.node.outputs[position])

    def invalid(self, problem: str) -> InvalidGraph:
        return InvalidGraph(f"{self.label}: {harmless(problem)}.")

    def unsupported(self, what: str) -> UnsupportedModel:
        return UnsupportedModel(f"{self.label}: {harmless(what)} is not supported.")

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the front."""
        if not -rank <= axis < rank:
            raise self.invalid(f"axis {axis} is out of range for a tensor of rank {rank}")
        return axis % rank

    # Symbols and scopes

    def symbol(self, low: int = 0, high: int = sizes.LARGEST_EXTENT, role: str = "") -> Symbol:
        """A fresh symbol. Its name is the same in every variant, so that hints apply to it."""
        stem = f"{self.node.site}.{role}"
        self._stems.append(stem)
        self._stem_counts[stem] += 1
        symbol = Symbol(f"{stem}{self._stem_counts[stem]}", low, high)
        self.scope.symbols.add(symbol)
        if self.scope.repeats:
            self.scope.changing.add(symbol)
        return symbol

    @property
    def symbols_drawn(self) -> int:
        return len(self._stems)

    def return_symbols(self, kept: int) -> None:
        """Frees all but the first `kept` symbols, so that another attempt draws the same names."""
        while len(self._stems) > kept:
            self._stem_counts[self._stems.pop()] -= 1

    def varies(self, *values: Operand) -> bool:
        """Whether any of these may differ between the iterations of a loop."""
        changing = self.scope.changing
        return bool(changing) and any(changing & symbols_in(ex.scalar(x)) for x in values)

    def emit(self, primitive: prim.Primitive) -> None:
        origins = frozenset([self.node.origin])
        self.scope.primitives.append(dataclasses.replace(primitive, origins=origins))

    def compute(self, primitive: prim.Compute) -> Tensor:
        self.emit(primitive)
        return primitive.output

    @contextlib.contextmanager
    def nested(self, *, repeats: bool) -> Iterator[Scope]:
        """Emit into a new graph: a branch, or a loop's body if it `repeats`."""
        outer = self.scope
        self.scope = Scope(
            holding=_layer_over(outer.holding),
            known=_layer_over(outer.known),
            renamed=_layer_over(outer.renamed),
            depth=outer.depth + 1,
            repeats=repeats or outer.repeats,
            changing=set(outer.changing),
        )
        try:
            yield self.scope
        finally:
            self.scope = outer

    # Conditions on sizes

    def require(self, holds: Expr, problem: str, *values: Size | Shape) -> None:
        """Emits a check on sizes. `problem` has a pair of braces for each size or shape."""
        places = [
            f"[{', '.join(['{}'] * len(x))}]" if isinstance(x, tuple) else "{}" for x in values
        ]
        flat = tuple(size for x in values for size in (x if isinstance(x, tuple) else [x]))
        template = problem.format(*places)
        if holds is ex.FALSE and contents.is_static(flat):
            raise self.invalid(template.format(*flat))
        self._state(prim.Condition(holds, f"{_without_fields(self.label)}: {template}.", flat))
        if holds is ex.FALSE:
            # No run gets past this, and what follows could not be given consistent shapes.
            raise Undecided

    def require_equal(self, left: Size, right: Size, what: str) -> None:
        self.require(ex.equal(left, right), what + " must be equal, but are {} and {}", left, right)

    def assume(self, usual: Expr) -> bool:
        """Whether `usual` holds in this variant, which a guard ensures. At load it does.

        No guard covers a condition that flips between the iterations of a loop. Once a run has
        left the first variant, the node is lowered both ways instead.
        """
        is_open = self._settled(usual) is None and self.forkable is self.scope
        if is_open and self.varies(usual) and value_under(self.hints, usual) is not None:
            raise Fork(usual)
        return self.guard(usual)

    def guard(self, usual: Expr) -> bool:
        """Like `assume`, for a choice that only separate variants can make, such as a rank."""
        if (settled := self._settled(usual)) is not None:
            return settled
        seen = value_under(self.hints, usual)
        self.guessed |= seen is None
        self._state(prim.Condition(~usual if seen == 0 else usual))
        return seen != 0

    def fail(self, reason: Exception) -> None:
        """End the current graph, whose lowering `reason` has stopped, in a failing condition."""
        self.guessed = True
        message = None if isinstance(reason, Undecided) else _without_fields(str(reason))
        self.scope.primitives.append(condition := prim.Condition(ex.FALSE, message))
        self.equalities.note_inner(condition)

    def fixed(self, size: Size) -> int:
        """A size as a number. Each new value of a symbolic one costs a variant."""
        if isinstance(size, int):
            return size
        value = value_under(self.hints, ex.scalar(size))
        if value is None:
            raise Undecided
        self._state(prim.Condition(ex.equal(size, value)))
        return value

    def checked_index(self, index: Expr, extent: Size) -> Size:
        """An index from data, negative ones counting from the end. A bad one fails the run.

        It is 0 then, so a load at it needs the guard `extent > 0`.
        """
        index = ex.cast(index, DType.INT64)
        if (known := _known_at_launch(index)) is not None:
            problem = "index {} is out of range for an axis of length {}"
            self.require(
                ex.at_most(-extent, known) & ex.less(known, extent), problem, known, extent
            )
            return known + extent * sizes.if_negative(known)
        site = self._fault_site("index {index} is out of range (valid: {valid})")
        return ex.to_size(ex.checked(index, extent, ex.TRUE, site))

    def checked_position(
        self, value: Expr, extent: Size, name: str = "index", advice: str = _CHECK_THE_INPUT
    ) -> Size:
        """Like `checked_index`, for a position or a length, which is never negative."""
        value = ex.cast(value, DType.INT64)
        if (known := _known_at_launch(value)) is not None:
            problem = f"{name} {{}} is out of range (valid: from 0 to {{}})"
            self.require(ex.within(known, extent), problem, known, extent - 1)
            return known
        site = self._fault_site(
            name + " {position} is out of range (valid: from 0 to {last})", advice
        )
        beyond_the_start = ex.select(value < 0, value - extent, value)
        return ex.to_size(ex.checked(beyond_the_start, extent, ex.TRUE, site))

    def checked_value(self, value: Expr, is_bad: Expr, problem: str) -> Expr:
        """`value`, whose use fails the run wherever it `is_bad`."""
        if isinstance(is_bad, ex.Const):
            self.require(~is_bad, problem)
            return value
        # No index lies in an empty axis, so this records a fault under its guard, and gives zero.
        zero = ex.checked(ex.const(0, DType.INT64), 0, is_bad, self._fault_site(problem))
        return ex.select(ex.equal(zero, 0), value, 0)

    def _fault_site(self, problem: str, advice: str = _CHECK_THE_INPUT) -> sizes.FaultSite:
        """Where kernels record a bad value. `problem` may have the fields of `describe_fault`."""
        message = f"{_without_fields(self.label)}: {problem}. {advice}."
        return sizes.FaultSite(message, 0, sizes.INT64_MAX)

    def _settled(self, condition: Expr) -> bool | None:
        if condition is ex.TRUE or condition in self.scope.holding:
            return True
        return False if condition is ex.FALSE or ~condition in self.scope.holding else None

    def _state(self, condition: prim.Condition) -> None:
        if condition.holds is not ex.TRUE and condition.holds not in self.scope.holding:
            self.scope.holding[condition.holds] = True
            self.emit(condition)
            if self.scope.depth == 0:
                self.equalities.learn(condition)
            else:
                self.equalities.note_inner(condition)


def _layer_over(outer: MutableMapping[Any, Any]) -> ChainMap[Any, Any]:
    """A mapping that reads through to `outer`. Copies for subgraphs would take quadratic time."""
    return outer.new_child() if isinstance(outer, ChainMap) else ChainMap({}, outer)


def _without_fields(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _known_at_launch(value: Expr) -> Size | None:
    """The size that `value` is, unless only a kernel can evaluate it."""
    return None if value.indices or loads_in(value) else ex.exact_size(value)
