"""A loaded model. Annotations of inner values are left out, because they are never trusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lockstep.dtypes import Array
from lockstep.host.definitions import LiveDefinition
from lockstep.program.signature import Metadata, Port, Signature
from lockstep.program.target import Options

if TYPE_CHECKING:
    import onnx

    from lockstep.compiler.frontend.tensors import TensorReader

DEFAULT_DOMAIN = ""

# A domain, a name and an overload.
FunctionKey = tuple[str, str, str]


@dataclass(frozen=True, eq=False)
class Node:
    """A node of a graph.

    `origin` is the position of its label. A left-out input or output has an empty name. An
    attribute is a number, a string, an array, a `Body`, a `ValueType`, or a list of those. `site`
    tells the node apart from all others, also from itself in another call of its function.
    """

    origin: int
    site: str
    domain: str
    op_type: str
    overload: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def callee(self) -> FunctionKey:
        return self.domain, self.op_type, self.overload

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]


@dataclass(frozen=True, eq=False)
class Body:
    """A graph whose nodes are sorted. `captured` names what it reads from enclosing graphs."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]
    captured: frozenset[str]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()


@dataclass(frozen=True, eq=False)
class Model:
    """A parsed and checked model.

    `labels` name the nodes in messages. `denotations` say what each input's dimensions stand for.
    """

    body: Body
    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    labels: tuple[str, ...]
    reader: TensorReader
    metadata: Metadata
    denotations: Mapping[str, tuple[str, ...]]
    user_operators: Mapping[tuple[str, str], LiveDefinition]

    @property
    def signature(self) -> Signature:
        return Signature(self.body.inputs, self.body.outputs, self.metadata)

    def with_fixed_dimensions(self, options: Options) -> Model:
        """The model with the sizes that the options choose for its inputs' free dimensions."""
        by_name, by_denotation = dict(options.sizes_by_name), dict(options.sizes_by_denotation)

        def fixed(port: Port) -> Port:
            if not port.type.shape:
                return port
            shape = tuple(
                x if isinstance(x, int) else by_name.get(x or "", by_denotation.get(denotation, x))
                for x, denotation in zip(port.type.shape, self.denotations[port.name], strict=True)
            )
            return replace(port, type=replace(port.type, shape=shape))

        return replace(self, body=replace(self.body, inputs=tuple(map(fixed, self.body.inputs))))
