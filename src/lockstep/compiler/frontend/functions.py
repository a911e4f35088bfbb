"""The bodies of operators that the model or the standard defines as functions."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lockstep.compiler.frontend.convert import Converter, check_closed, opsets_of
from lockstep.compiler.frontend.model import Body, FunctionKey, Model, Node
from lockstep.compiler.frontend.names import printable, text_of
from lockstep.compiler.frontend.schemas import find_schema
from lockstep.compiler.frontend.tensors import TensorReader
from lockstep.errors import InvalidGraph, UnsupportedModel
from lockstep.program.signature import Port, ValueType

MOST_NODES = 10_000_000


@dataclass(frozen=True)
class Expansion:
    body: Body
    opsets: Mapping[str, int]


def check_functions(
    protos: Mapping[FunctionKey, onnx.FunctionProto], main: Body, reader: TensorReader
) -> None:
    """Finds what is wrong whoever the caller is, and has `reader` find their external data."""
    calls = {
        key: [node.callee for node in _checked_body(proto, reader).all_nodes()]
        for key, proto in protos.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        _, name, _ = error.args[1][0]
        raise InvalidGraph(
            f"The function {printable(name)} calls itself, which ONNX does not allow. Use a Loop."
        ) from None
    counts: dict[FunctionKey, int] = {}
    for key in order:
        counts[key] = 1 + sum(counts[callee] for callee in calls.get(key, ()))
    if (count := sum(counts.get(node.callee, 1) for node in main.all_nodes())) > MOST_NODES:
        raise UnsupportedModel(
            f"With its functions written out, the model has {count} nodes, and the limit is "
            f"{MOST_NODES}. Express what repeats as a Loop."
        )


def _checked_body(proto: onnx.FunctionProto, reader: TensorReader) -> Body:
    labels: list[str] = []
    converter = Converter(reader, labels)
    try:
        converter.attributes(proto.attribute_proto)
        check_closed(body := _body_of(proto, converter), labels)
    except InvalidGraph as error:
        raise InvalidGraph(f"In the function {printable(proto.name)}: {error}") from None
    return body


def local_function(model: Model, node: Node) -> Expansion | None:
    proto = model.functions.get(node.callee)
    return proto and _instantiate(model, node, proto, proto.attribute_proto)


def has_standard_function(node: Node, opset: int) -> bool:
    schema = find_schema(node.domain, node.op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_function(
    model: Model, node: Node, opset: int, input_types: Sequence[ValueType | None]
) -> Expansion:
    """The definition in force at `opset`, specialised for the node's attributes and types."""
    schema = find_schema(node.domain, node.op_type, opset)
    if schema.has_function:
        version = _in_force(schema.function_opset_versions, opset)
        raw = schema.get_function_with_opset_version(version)
    else:
        raw = schema.get_context_dependent_function_with_opset_version(
            _in_force(schema.context_dependent_function_opset_versions, opset),
            _node_proto(node).SerializeToString(),
            [_type_proto(x).SerializeToString() for x in input_types],
        )
    defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
    return _instantiate(model, node, onnx.FunctionProto.FromString(raw), defaults)


def _in_force(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _instantiate(model: Model, node: Node, proto: onnx.FunctionProto, defaults: Any) -> Expansion:
    labels = [model.labels[node.origin]]
    arguments = Converter(model.reader, labels, node).attributes(defaults) | dict(node.attributes)
    body = _body_of(proto, Converter(model.reader, labels, node, arguments))
    return Expansion(body, dict(model.opsets) | opsets_of(proto.opset_import))


def _body_of(proto: onnx.FunctionProto, converter: Converter) -> Body:
    inputs, outputs = (
        tuple(Port(text_of(name), ValueType("tensor")) for name in names)
        for names in (proto.input, proto.output)
    )
    return converter.body(inputs, outputs, {}, proto.node)


def _node_proto(node: Node) -> onnx.NodeProto:
    attributes: dict[str, Any] = {
        name: onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
        if not isinstance(value, Body) and not (isinstance(value, list) and not value)
    }
    # A body depends only on which values are present, and protobuf would refuse some names.
    inputs, outputs = ([name and "value" for name in x] for x in (node.inputs, node.outputs))
    return onnx.helper.make_node(node.op_type, inputs, outputs, **attributes)


def _type_proto(value_type: ValueType | None) -> onnx.TypeProto:
    if value_type is None or value_type.dtype is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(value_type.dtype.value, value_type.shape)
