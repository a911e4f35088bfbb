"""A loaded model as protobuf again, for the tools that edit or save one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import onnx
from onnx import numpy_helper

from lockstep.compiler.frontend.model import Model

_Owner: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def whole_proto(model: Model, *, with_initializers: bool = True) -> onnx.ModelProto:
    """The model as protobuf with every weight inside it, those of the session's options too.

    The main graph's initializers may be left out, for a caller that takes them as arrays.
    """
    proto: onnx.ModelProto = onnx.ModelProto.FromString(bytes(model.reader.own_bytes))
    model.reader.override(all_graphs(proto.graph))
    if not with_initializers:
        del proto.graph.initializer[:], proto.graph.sparse_initializer[:]
    owners = proto.graph, *proto.functions
    stored = (x for owner in owners for x in stored_tensors(owner))
    sparse = (x for owner in owners for x in _sparse_tensors(owner))
    sparse_parts = (part for x in sparse for part in (x.values, x.indices))
    for tensor in (*stored, *sparse_parts):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(model.reader.dense(tensor), tensor.name))
    return proto


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        yield from subgraphs(node)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """A node's graphs, at any depth."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from all_graphs(graph)


def stored_tensors(owner: _Owner) -> Iterator[onnx.TensorProto]:
    """The initializers and the tensors in attributes, of subgraphs too."""
    for graph in _with_subgraphs(owner):
        yield from getattr(graph, "initializer", ())
        yield from (x.t for node in graph.node for x in node.attribute if x.HasField("t"))


def _sparse_tensors(owner: _Owner) -> Iterator[onnx.SparseTensorProto]:
    for graph in _with_subgraphs(owner):
        yield from getattr(graph, "sparse_initializer", ())
        attributes = (x for node in graph.node for x in node.attribute)
        yield from (x.sparse_tensor for x in attributes if x.HasField("sparse_tensor"))


def _with_subgraphs(owner: _Owner) -> list[_Owner]:
    return [owner, *(inner for node in owner.node for inner in subgraphs(node))]
