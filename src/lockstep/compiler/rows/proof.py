"""Proves for one variant that each output row is what its input row would give alone.

An abstract interpretation gives each tensor a fact: `Shared`, `Rows` or `Mixed`. A run must also
fail exactly if one of its rows would, so a step that can fail may not be mixed, and no check or
guard may depend on the number of rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes, traversal
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS
from lockstep.compiler.ir.sizes import Leaf, Size
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.lowering.walk import Lowered
from lockstep.compiler.rows.elements import (
    COMBINES,
    COUNTS,
    UNKNOWN,
    Fact,
    Knowledge,
    Mixed,
    Shared,
    may_fail,
)
from lockstep.compiler.rows.folding import COUNT, Rows, per_row
from lockstep.compiler.rows.footprints import footprint_of
from lockstep.dtypes import DType
from lockstep.program.signature import Port, Signature, dimension_symbol, has_rows

_ELEMENTWISE_ON_HOST = (
    "format_floats",
    "format_integers",
    "parse_numbers",
    "string_concat",
    "full_match",
)
_SIZED_BY_DATA = "takes a size from the rows' values"
_CHOSEN_BY_DATA = "needs other code for other values"


@dataclass(frozen=True)
class Proof:
    """Whether rows are independent: `obstacle` says in a clause why that is not proved.

    Either holds for feeds with inputs of these `ranks` whose other extents pass the `guards`.
    A variant that `is_partial` ends before its outputs.
    """

    obstacle: str | None
    ranks: tuple[int | None, ...]
    guards: tuple[Expr, ...]
    is_partial: bool


def prove(signature: Signature, lowered: Lowered, outputs: Sequence[str] = ()) -> Proof:
    """Tries to prove that rows are independent in the named outputs, or in all."""
    graph, walk = lowered.graph, _Walk(signature, lowered)
    walk.graph(graph)
    is_partial = ex.FALSE in walk.guards
    if is_partial:
        walk.refuse(Mixed("what the model computes depends on its inputs' ranks or values"))
    for port, tensor in zip(signature.outputs, graph.outputs, strict=False):
        if port.name in outputs or not outputs:
            walk.output(port.name, tensor)
    walk.settle_conditions()
    obstacle = None
    if (found := walk.obstacle) is not None:
        nodes = [lowered.labels[origin] for origin in sorted(found.origins)[:1]]
        obstacle = " ".join([*nodes, found.reason])
    return Proof(
        obstacle=obstacle,
        ranks=tuple(None if x is None else x.rank for x in lowered.inputs),
        guards=tuple(guard for guard in walk.guards if guard is not ex.FALSE),
        is_partial=is_partial,
    )


class _Walk:
    """The abstract interpreter.

    It goes on after an `obstacle`, since the guards say to which feeds that applies.
    """

    def __init__(self, signature: Signature, lowered: Lowered) -> None:
        self.obstacle: Mixed | None = None
        self.guards: dict[Expr, None] = {}
        self._unsettled: list[tuple[Expr, frozenset[int]]] = []
        self._input_symbols: set[sizes.Symbol] = set()
        self._is_partial = len(lowered.graph.outputs) < len(signature.outputs)
        pairs = enumerate(zip(signature.inputs, lowered.inputs, strict=True))
        fed = [(position, port, x) for position, (port, x) in pairs if x is not None]
        aliases: dict[Leaf, Size] = {}
        for position, port, tensor in fed:
            for axis in range(tensor.rank):
                symbol = sizes.extent_symbol(dimension_symbol(position, axis))
                if axis == 0 and has_rows(port.type.shape, tensor.rank):
                    aliases[symbol] = COUNT
                else:
                    self._input_symbols.add(symbol)
        self._known = Knowledge(self._input_symbols, aliases)
        if not aliases and not self._is_partial:
            self.refuse(Mixed("no input has a first axis of open length"))
        for _, port, tensor in fed:
            self._known.facts[tensor] = self._input(port, tensor)

    def refuse(self, obstacle: Mixed) -> None:
        self.obstacle = self.obstacle or obstacle

    def _input(self, port: Port, tensor: Tensor) -> Fact:
        if tensor.dtype is DType.OBJECT:
            self.refuse(Mixed(f"input {port.name!r} is not a tensor"))
        fact: Fact = Rows() if has_rows(port.type.shape, tensor.rank) else Shared()
        if not self._fits(tensor, fact):
            fact = Mixed(f"input {port.name!r} ties the number of rows to another extent")
            self.refuse(fact)
        return fact

    def output(self, name: str, tensor: Tensor) -> None:
        fact = self._known.fact_of(tensor)
        if isinstance(fact, Mixed):
            self.refuse(fact)
        elif fact != Rows():
            self.refuse(Mixed(f"output {name!r} does not have one entry for each row"))

    def graph(self, graph: prim.Graph) -> None:
        for step in graph.primitives:
            if isinstance(step, prim.Condition):
                self._condition(step)
            elif isinstance(step, prim.Compute):
                self._compute(step)
            elif (objection := self._barrier(step)) is not None:
                objection = _blaming(objection, step)
                self._known.facts.update(dict.fromkeys(step.outputs, objection))
                self.refuse(objection)

    # Checks and guards

    def _condition(self, step: prim.Condition) -> None:
        holds = traversal.transform(step.holds, _without_common_count, self._known.aliases)
        is_guard = step.message is None
        if self._known.objection([holds]):
            self._unsettled.append((holds, step.origins))
        elif is_guard and symbols_in(holds) <= self._input_symbols:
            # One in a subgraph is demanded even if that does not run, which errs on the safe side.
            self.guards[holds] = None
        elif is_guard:
            self.refuse(Mixed(_CHOSEN_BY_DATA, step.origins))

    def settle_conditions(self) -> None:
        """Refuses each check that the guards do not imply.

        A check that shapes broadcast is settled by the guard that they are equal.
        """
        granted: Mapping[Expr, Expr] = {x: ex.TRUE for x in self.guards if x is not ex.FALSE}
        for holds, origins in self._unsettled:
            if traversal.replace(holds, granted) is not ex.TRUE:
                reason = COUNTS if COUNT in symbols_in(holds) else _SIZED_BY_DATA
                # A condition that was hoisted to the start has lost its node.
                self.refuse(Mixed(reason if origins else f"a shape {reason}", origins))

    # Generated code

    def _compute(self, step: prim.Compute) -> None:
        footprint = footprint_of(step)
        fact = Mixed(UNKNOWN) if footprint is None else self._known.judge(footprint)
        if isinstance(step, prim.Scatter) and not isinstance(fact, Mixed):
            base = self._known.fact_of(step.base)
            is_alike = isinstance(base, Mixed | type(fact))
            fact = base if is_alike else Mixed(COMBINES)
        if isinstance(fact, Mixed):
            fact = _blaming(fact, step)
            if footprint is None or may_fail(footprint.reads):
                self.refuse(fact)
            elif isinstance(step, prim.Map):
                self._known.remember_body(step.output, step.body)
        self._known.facts[step.output] = fact

    # Steps on the host. Each method states the facts of the results, or returns why it cannot.

    def _barrier(self, step: prim.Primitive) -> Mixed | None:
        match step:
            case prim.ReadBack():
                objection = self._unless_shared([step.source], _SIZED_BY_DATA)
                self._known.steady.update(() if objection else step.symbols)
                return objection
            case prim.Host():
                return self._host(step)
            case prim.If():
                return self._if(step)
            case prim.Loop():
                return self._loop(step)
        return Mixed(UNKNOWN)

    def _host(self, step: prim.Host) -> Mixed | None:
        facts = list(map(self._known.fact_of, step.arguments))
        if all(isinstance(fact, Shared) for fact in facts):
            self._known.steady |= step.binds
            return self._state(step.results, [Shared()] * len(step.results))
        if mixed := next((fact for fact in facts if isinstance(fact, Mixed)), None):
            return mixed
        if step.function in _ELEMENTWISE_ON_HOST and len(set(facts)) == 1:
            return self._state(step.results, facts[:1])
        if step.function == "zip_map" and facts == [Rows()]:
            # A list with an entry for each row. No primitive but one on the host can look into it.
            self._known.facts[step.results[0]] = Rows()
            return None
        keeps_all = step.function == "normalize_strings" and not step.attributes["stopwords"]
        if keeps_all and facts == [Rows()] and step.arguments[0].rank == 1:
            self._known.aliases.update(dict.fromkeys(step.binds, COUNT))
            return self._state(step.results, facts)
        return Mixed("works on the whole batch at once")

    def _if(self, step: prim.If) -> Mixed | None:
        if objection := self._unless_shared([step.condition], "chooses one branch for all rows"):
            return objection
        for branch in step.branches:
            self.graph(branch)
        first, second = (list(map(self._known.fact_of, x.outputs)) for x in step.branches)
        self._known.steady |= step.binds
        return _disagreement(first, second) or self._state(step.results, first)

    def _loop(self, step: prim.Loop) -> Mixed | None:
        known, reason = self._known, "takes one number of steps for all rows"
        if objection := self._unless_shared(filter(None, [step.trips, step.condition]), reason):
            return objection
        known.steady |= {step.iteration, *step.varying, *step.binds}
        carried = list(map(known.fact_of, step.initial))
        if objection := self._state(step.body.inputs, carried):
            return objection
        self.graph(step.body)
        start = int(step.condition is not None)
        facts = list(map(known.fact_of, step.body.outputs[start:]))
        stacks = [
            replace(fact, axis=fact.axis + 1) if isinstance(fact, Rows) else fact
            for fact in facts[len(carried) :]
        ]
        return (
            self._unless_shared(step.body.outputs[:start], reason)
            or _disagreement(carried, facts[: len(carried)])
            or self._state(step.results, carried + stacks)
        )

    def _unless_shared(self, tensors: Iterable[Tensor], reason: str) -> Mixed | None:
        for fact in map(self._known.fact_of, tensors):
            if not isinstance(fact, Shared):
                return fact if isinstance(fact, Mixed) else Mixed(reason)
        return None

    def _state(self, tensors: Sequence[Tensor], facts: Sequence[Fact]) -> Mixed | None:
        for tensor, fact in zip(tensors, facts, strict=True):
            if isinstance(fact, Mixed):
                return fact
            if not self._fits(tensor, fact):
                return Mixed("changes the number of rows")
            self._known.facts[tensor] = fact
        return None

    def _fits(self, tensor: Tensor, fact: Fact) -> bool:
        shape = list(self._known.shape_of(tensor))
        if isinstance(fact, Rows) and (
            fact.axis >= len(shape) or shape.pop(fact.axis) != fact.extent
        ):
            return False
        return self._known.is_steady(*shape)


def _blaming(fact: Mixed, step: prim.Primitive) -> Mixed:
    return fact if fact.origins else replace(fact, origins=step.origins)


def _disagreement(first: Sequence[Fact], second: Sequence[Fact]) -> Mixed | None:
    if mixed := next((fact for fact in (*first, *second) if isinstance(fact, Mixed)), None):
        return mixed
    return None if first == second else Mixed("moves the rows to other places")


def _without_common_count(node: Expr) -> Expr:
    """Cancels `COUNT` on both sides of a comparison."""
    if isinstance(node, ex.Apply) and node.name in SCALAR_OPS and SCALAR_OPS[node.name].compares:
        extents = map(ex.exact_size, node.operands)
        left, right = (None if size is None else per_row(size) for size in extents)
        if left is not None and right is not None:
            return ex.apply(node.name, ex.scalar(left), ex.scalar(right))
    return node
