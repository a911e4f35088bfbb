"""A loaded model as protobuf again, for the tools that edit or save one."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import numpy_helper

from lockstep.compiler.frontend.model import Model


def whole_proto(model: Model, *, with_initializers: bool = True) -> onnx.ModelProto:
    """The model as protobuf with every weight inside it, those of the session's options too.

    The main graph's initializers may be left out, for a caller that takes them as arrays.
    """
    proto: onnx.ModelProto = onnx.ModelProto.FromString(bytes(model.reader.own_bytes))
    model.reader.override(proto.graph)
    if not with_initializers:
        del proto.graph.initializer[:], proto.graph.sparse_initializer[:]
    in_functions = (x for function in proto.functions for x in _in_nodes(function))
    sparse = (x for graph in all_graphs(proto.graph) for x in graph.sparse_initializer)
    sparse_parts = (part for x in sparse for part in (x.values, x.indices))
    for tensor in (*stored_tensors(proto.graph), *in_functions, *sparse_parts):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(model.reader.dense(tensor), tensor.name))
    return proto


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute):
        for inner in _subgraphs(attribute):
            yield from all_graphs(inner)


def stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The initializers and the tensors in attributes, of subgraphs too."""
    yield from graph.initializer
    yield from _in_nodes(graph)


def _in_nodes(owner: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    for attribute in (x for node in owner.node for x in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        for inner in _subgraphs(attribute):
            yield from stored_tensors(inner)


def _subgraphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)
