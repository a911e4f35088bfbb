"""Converts ONNX's protocol buffers to the objects of `model.py`."""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from lockstep.compiler.frontend.model import DEFAULT_DOMAIN, Body, Node
from lockstep.compiler.frontend.names import printable, text_of
from lockstep.compiler.frontend.tensors import TensorReader, element_type
from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidGraph, UnsupportedModel
from lockstep.program.signature import Port, ValueType


def canonical_domain(domain: str) -> str:
    return DEFAULT_DOMAIN if domain == "ai.onnx" else text_of(domain)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {canonical_domain(entry.domain): entry.version for entry in imports}
    if opsets.get(DEFAULT_DOMAIN, 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedModel(
            f"The model uses opset {opsets[DEFAULT_DOMAIN]}, and the newest known is {newest}. "
            "Upgrade lockstep and onnx, or export with an older opset."
        )
    return opsets


def value_type(proto: onnx.TypeProto, owner: str) -> ValueType:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return ValueType("seq", element=value_type(proto.sequence_type.elem_type, owner))
        case "optional_type":
            return ValueType("optional", element=value_type(proto.optional_type.elem_type, owner))
        case "map_type":
            keys = element_type(proto.map_type.key_type, owner)
            return ValueType("map", keys, element=value_type(proto.map_type.value_type, owner))
    tensor = proto.tensor_type
    dtype = element_type(tensor.elem_type, owner) if tensor.elem_type else None
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueType("tensor", dtype, shape)


def _dimension(proto: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return text_of(proto.dim_param) or None


class Converter:
    """Converts graphs, adding a label for each node to `labels`.

    Inside a function, every node stands for the `caller`, whose attributes fill the references.
    `labels` then holds only the caller's.
    """

    def __init__(
        self,
        reader: TensorReader,
        labels: list[str],
        caller: Node | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._reader, self._labels = reader, labels
        self._caller, self._arguments = caller, arguments or {}
        self._numbers = itertools.count()

    def graph(self, proto: onnx.GraphProto) -> Body:
        initializers = {text_of(x.name): self._reader.dense(x) for x in proto.initializer}
        for sparse in proto.sparse_initializer:
            initializers[text_of(sparse.values.name)] = self._reader.sparse(sparse)
        inputs = tuple(self._port(x, initializers.get(text_of(x.name))) for x in proto.input)
        outputs = tuple(self._port(info) for info in proto.output)
        return self.body(inputs, outputs, initializers, proto.node)

    def body(
        self,
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        initializers: Mapping[str, Any],
        protos: Iterable[onnx.NodeProto],
    ) -> Body:
        nodes = [self._node(proto) for proto in protos]
        defined = {port.name for port in inputs} | set(initializers)
        for node in nodes:
            for name in filter(None, node.outputs):
                if name in defined:
                    raise InvalidGraph(
                        f"{self._label_of(node)} writes {printable(name)}, which already has "
                        "a value. Give every value its own name."
                    )
                defined.add(name)
        read = {port.name for port in outputs}.union(*map(names_read, nodes))
        return Body(inputs, outputs, initializers, self._sorted(nodes), frozenset(read - defined))

    def attributes(self, protos: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            name, reference = text_of(proto.name), text_of(proto.ref_attr_name)
            if not reference:
                attributes[name] = self._value(onnx.helper.get_attribute_value(proto))
            elif reference in self._arguments:
                attributes[name] = self._arguments[reference]
        return attributes

    def _label_of(self, node: Node) -> str:
        return self._labels[0 if self._caller else node.origin]

    def _port(self, info: onnx.ValueInfoProto, default: Array | None = None) -> Port:
        declared = value_type(info.type, f"Value {printable(info.name)}")
        if default is not None and declared.dtype is None:
            declared = ValueType("tensor", DType.of(default.dtype), declared.shape)
        return Port(text_of(info.name), declared, default is not None)

    def _node(self, proto: onnx.NodeProto) -> Node:
        if self._caller is None:
            origin, site = len(self._labels), f"n{len(self._labels)}"
            self._labels.append(_label(proto))
        else:
            origin, site = self._caller.origin, f"{self._caller.site}/{next(self._numbers)}"
        return Node(
            origin=origin,
            site=site,
            domain=canonical_domain(proto.domain),
            op_type=text_of(proto.op_type),
            overload=text_of(proto.overload),
            inputs=tuple(map(text_of, proto.input)),
            outputs=tuple(map(text_of, proto.output)),
            attributes=self.attributes(proto.attribute),
        )

    def _value(self, value: Any) -> Any:
        match value:
            # The numbers of a tree ensemble run into millions, and need no visit.
            case [int() | float(), *_]:
                return value
            case list():
                return [self._value(item) for item in value]
            case bytes():
                return text_of(value)
            case onnx.TensorProto():
                return self._reader.dense(value)
            case onnx.SparseTensorProto():
                return self._reader.sparse(value)
            case onnx.GraphProto():
                return self.graph(value)
            case onnx.TypeProto():
                return value_type(value, "An attribute")
        return value

    def _sorted(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        """A topological order that keeps the file's order wherever that is one."""
        writer = {name: position for position, node in enumerate(nodes) for name in node.outputs}
        sorter = graphlib.TopologicalSorter[int]()
        for position, node in enumerate(nodes):
            sorter.add(position, *[writer[name] for name in names_read(node) if name in writer])
        try:
            sorter.prepare()
        except graphlib.CycleError as cycle:
            label = self._label_of(nodes[min(cycle.args[1])])
            raise InvalidGraph(
                f"{label} depends on its own output: the graph has a cycle."
            ) from None
        ready, order = list[int](), []
        while sorter.is_active():
            for position in sorter.get_ready():
                heapq.heappush(ready, position)
            sorter.done(first := heapq.heappop(ready))
            order.append(nodes[first])
        return tuple(order)


def names_read(node: Node) -> set[str]:
    return set(filter(None, node.inputs)).union(*(body.captured for body in node.bodies))


def check_closed(body: Body, labels: Sequence[str]) -> None:
    for name in sorted(body.captured):
        readers = (labels[node.origin] for node in body.nodes if name in names_read(node))
        raise InvalidGraph(
            f"{next(readers, 'The graph')} needs {printable(name)}, which is neither an input, "
            "an initializer nor a node's output."
        )


def _label(proto: onnx.NodeProto) -> str:
    kind = printable(proto.op_type)[1:-1]
    if proto.name:
        return f"{kind} node {printable(proto.name)}"
    return f"{kind} node with output {printable(next(filter(None, proto.output), ''))}"
