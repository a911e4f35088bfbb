"""Walks a model's nodes and lowers each one, giving one variant of the model."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from lockstep.compiler.frontend import functions
from lockstep.compiler.frontend.model import Body, FunctionKey, Model, Node
from lockstep.compiler.frontend.names import printable
from lockstep.compiler.frontend.schemas import find_schema
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.primitives import Condition, Graph
from lockstep.compiler.ir.sizes import Leaf, Size
from lockstep.compiler.lowering.assumptions import Fork, Undecided
from lockstep.compiler.lowering.branching import branch
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.calling import call_lowering, check_node, explain_failure
from lockstep.compiler.lowering.containers import Container
from lockstep.compiler.lowering.registry import CONVERSION_ADVICE, OLDEST_OPSET, find_lowering
from lockstep.compiler.lowering.user_operators import Trace, lower_user_operator
from lockstep.dtypes import DType
from lockstep.errors import InvalidGraph, LockstepError, UnsupportedModel
from lockstep.program.signature import Port, ValueType, dimension_symbol, rank_symbol

Values: TypeAlias = "list[Tensor | None]"

MOST_NESTING = 64
MOST_RANK = 64  # As in NumPy.
_MOST_FORKS = 6
# What a user's lowering calls must not change with the model or the release.
_USERS_OPSET = 21


@dataclass(frozen=True)
class Lowered:
    """One variant. `inputs` has an entry for each input of the model, None where it is not fed.

    If lowering needed a number that only a run can give, the graph ends there in a failing guard.
    """

    graph: Graph
    inputs: tuple[Tensor | None, ...]
    strings: tuple[str, ...]
    labels: tuple[str, ...]
    # Identifies what users' own operators have added. It is empty if they have had no part.
    user_trace: str = ""
    numpy_keys: str = ""

    @property
    def user_needs(self) -> str:
        """What must be the same for a stored Program to run."""
        return self.user_trace + self.numpy_keys


def lower_model(model: Model, hints: Mapping[str, int]) -> Lowered:
    if unknown := unsupported_operators(model):
        opset = model.opsets.get("", OLDEST_OPSET)
        outdated = [name for name in unknown if find_schema("", name, opset)]
        if outdated and opset < OLDEST_OPSET:
            raise UnsupportedModel(
                f"The model's opset {opset} is too old for {', '.join(outdated)}: "
                f"{CONVERSION_ADVICE}."
            )
        raise UnsupportedModel(
            f"The model uses operators that lockstep does not have: {', '.join(unknown)}. "
            "Export it without them, or add them as docs/own-operators.md shows."
        )
    try:
        return _lower(model, hints)
    except RecursionError:
        raise UnsupportedModel(
            "The model nests its subgraphs and functions too deeply for Python's stack. Raise "
            "`sys.setrecursionlimit`, or inline the functions with `onnx.inliner`."
        ) from None


def _lower(model: Model, hints: Mapping[str, int]) -> Lowered:
    first = Walk(model, hints)
    lowered = first.variant({}, [])
    equalities = first.builder.equalities
    if solutions := equalities.solutions():
        return Walk(model, hints).variant(solutions, equalities.premises)
    return lowered


def unsupported_operators(model: Model) -> list[str]:
    """Every operator without a definition, also those inside subgraphs and functions."""
    unknown: set[str] = set()
    visited: set[tuple[FunctionKey, int]] = set()
    pending = [(model.body, model.opsets)]
    while pending:
        body, opsets = pending.pop()
        for node in body.all_nodes():
            opset = opsets.get(node.domain, 1)
            if (key := (node.callee, opset)) in visited:
                continue
            visited.add(key)
            if (node.domain, node.op_type) in model.user_operators:
                continue
            if local := functions.local_function(model, node):
                pending.append((local.body, local.opsets))
            elif not (
                find_lowering(node.domain, node.op_type, opset)
                or functions.has_standard_function(node, opset)
            ):
                name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
                unknown.add(printable(name)[1:-1])
    return sorted(unknown)


@dataclass(frozen=True)
class Context:
    """What a graph sees. `closures` has that of each graph that a function was given to run."""

    names: ChainMap[str, Tensor | None]
    opsets: Mapping[str, int]
    closures: Mapping[Body, Context]
    depth: int = 0


class Walk:
    """One pass over a model's nodes, which lowers each into `builder`."""

    def __init__(self, model: Model, hints: Mapping[str, int]) -> None:
        self._model = model
        self.builder = Builder(model.labels, hints)
        self._trace = Trace()

    def variant(self, solved: Mapping[Leaf, Size], premises: Sequence[Condition]) -> Lowered:
        builder, body = self.builder, self._model.body
        builder.scope.primitives += premises
        builder.guessed = not builder.hints and any(x.message is None for x in premises)
        inputs: list[Tensor | None] = [None] * len(body.inputs)
        outputs: list[Tensor] = []
        try:
            inputs = [self._input(*entry, solved) for entry in enumerate(body.inputs)]
            context = Context(ChainMap(), self._model.opsets, {})
            outputs = self._graph(body, inputs, context)
        except Undecided as undecided:
            builder.fail(undecided)
        except InvalidGraph as error:
            if not builder.guessed:
                raise
            # The fault may lie in what was assumed, so a run decides.
            builder.fail(error if builder.hints else Undecided())
        graph = builder.scope.graph([x for x in inputs if x is not None], outputs)
        return Lowered(
            graph=graph,
            inputs=tuple(inputs),
            strings=builder.strings.strings,
            labels=self._model.labels,
            user_trace=self._trace.digest,
            numpy_keys=self._trace.keys,
        )

    def _input(self, position: int, port: Port, solved: Mapping[Leaf, Size]) -> Tensor | None:
        rank = self.builder.hints.get(rank_symbol(position))
        if port.has_default and rank is None:
            return None
        declared = port.type.shape if port.type.kind == "tensor" else ()
        # As in onnxruntime, an input that is declared as a scalar takes any shape.
        if declared is None or (declared == () and rank):
            if rank is None:
                raise Undecided
            declared = (None,) * rank
        shape: list[Size] = []
        for axis, extent in enumerate(declared):
            symbol = sizes.extent_symbol(dimension_symbol(position, axis))
            self.builder.equalities.add_unknown(symbol)
            shape.append(extent if isinstance(extent, int) else solved.get(symbol, symbol))
        tensor = self.builder.tensor(port.type.stored, shape)
        if tensor.dtype is DType.OBJECT:
            self.builder.containers[tensor] = Container.declared(port.type)
        return tensor

    def _graph(self, body: Body, inputs: Sequence[Tensor | None], outer: Context) -> list[Tensor]:
        outputs = self._body(body, inputs, outer)
        for port, output in zip(body.outputs, outputs, strict=True):
            if output is None:
                raise InvalidGraph(f"The output {printable(port.name)} of a graph has no value.")
        return [output for output in outputs if output is not None]

    def _body(self, body: Body, inputs: Sequence[Tensor | None], outer: Context) -> Values:
        if outer.depth > MOST_NESTING:
            raise self.builder.unsupported(
                f"nesting deeper than {MOST_NESTING} graphs or functions"
            )
        names = outer.names.new_child({port.name: None for port in body.inputs})
        names.update({name: self.builder.constant(x) for name, x in body.initializers.items()})
        names.update(
            {p.name: x for p, x in zip(body.inputs, inputs, strict=False) if x is not None}
        )
        context = replace(outer, names=names, depth=outer.depth + 1)
        for node in body.nodes:
            results = self._node(node, context)
            names.update(zip(filter(None, node.outputs), results, strict=True))
        return [names.get(port.name) for port in body.outputs]

    def _node(self, node: Node, context: Context, forks: int = 0) -> Sequence[Tensor]:
        """The values of the outputs that have a name."""
        try:
            results = self._operator(node, context, may_fork=forks < _MOST_FORKS)
        except Fork as fork:
            holds, again = fork.condition, functools.partial(self._node, node, context, forks + 1)
            condition = self.builder.map(DType.BOOL, (), lambda: holds)
            return branch(self.builder, condition, again, again)
        values = []
        results = [results] if isinstance(results, Tensor) else results
        for name, result in itertools.zip_longest(node.outputs, results):
            if name and result is None:
                label = self._model.labels[node.origin]
                raise InvalidGraph(f"{label}: it has no value for its output {printable(name)}.")
            if name and result.rank > MOST_RANK:
                raise self.builder.unsupported(f"a rank of {result.rank}, above {MOST_RANK},")
            if name:
                values.append(self.builder.with_shallow_shape(result))
        return values

    def _operator(self, node: Node, context: Context, *, may_fork: bool) -> Any:
        builder, opset = self.builder, context.opsets.get(node.domain, 1)
        forkable = builder.scope if may_fork else None
        inputs = [context.names.get(name) if name else None for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()

        def enter() -> None:
            builder.node, builder.opset = node, opset
            builder.lower_body, builder.forkable = lower_body, forkable

        def lower_body(body: Body, arguments: Sequence[Tensor | None]) -> list[Tensor]:
            outer = replace(context.closures.get(body, context), depth=context.depth)
            try:
                return self._graph(body, arguments, outer)
            finally:
                enter()

        builder.is_standard = functools.partial(_is_standard, self._model)
        enter()
        try:
            if live := self._model.user_operators.get((node.domain, node.op_type)):
                standard = functools.partial(self._standard_operator, context)
                return lower_user_operator(builder, live, inputs, standard, self._trace)
            return self._call(inputs, context)
        except (LockstepError, Undecided, Fork, RecursionError):
            raise
        except Exception as error:
            enter()
            raise explain_failure(builder, inputs, error) from error
        finally:
            enter()

    def _standard_operator(
        self,
        context: Context,
        name: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> Sequence[Tensor]:
        """Lowers a standard operator as a part of the current node, whose lowering is a user's."""
        builder, outer = self.builder, (self.builder.node, self.builder.opset)
        node = replace(
            builder.node,
            domain="",
            op_type=name,
            overload="",
            inputs=tuple("" if x is None else f"input {i}" for i, x in enumerate(inputs)),
            outputs=tuple(f"output {i}" for i in range(outputs)),
            attributes=attributes,
        )
        if find_schema("", name, _USERS_OPSET) is None:
            raise ValueError(f"{name!r} is no operator of opset {_USERS_OPSET}")
        builder.node, builder.opset = node, _USERS_OPSET
        try:
            results = self._call(list(inputs), replace(context, opsets={"": _USERS_OPSET}))
        finally:
            builder.node, builder.opset = outer
        return [results] if isinstance(results, Tensor) else [x for x in results if x is not None]

    def _call(self, inputs: Values, context: Context) -> Any:
        builder, node, opset = self.builder, self.builder.node, self.builder.opset
        expansion = functions.local_function(self._model, node)
        if expansion is None:
            check_node(builder, inputs)
            if lowering := find_lowering(node.domain, node.op_type, opset):
                return call_lowering(builder, lowering, inputs)
            if not functions.has_standard_function(node, opset):
                raise builder.unsupported(f"the operator {printable(node.op_type)} inside it")
            types = [_type_of(x) if x else None for x in inputs]
            expansion = functions.standard_function(self._model, node, opset, types)
        if len(inputs) > len(expansion.body.inputs):
            taken = len(expansion.body.inputs)
            raise builder.invalid(f"it has {len(inputs)} inputs, but its function takes {taken}")
        closures = {body: context.closures.get(body, context) for body in node.bodies}
        isolated = Context(ChainMap(), expansion.opsets, closures, context.depth)
        return self._body(expansion.body, inputs, isolated)


def _is_standard(model: Model, node: Node) -> bool:
    return (
        node.domain,
        node.op_type,
    ) not in model.user_operators and node.callee not in model.functions


def _type_of(tensor: Tensor) -> ValueType:
    shape = tuple(extent if isinstance(extent, int) else None for extent in tensor.shape)
    return ValueType("tensor", tensor.dtype, shape)
