"""Converts a model to a later opset, and mends the nodes whose meaning onnx's converter changes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
import onnx.version_converter
from onnx import NodeProto, helper

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.frontend.protos import subgraphs
from lockstep.compiler.lowering.inference import inferred_signature
from lockstep.compiler.lowering.walk import lower_model
from lockstep.errors import UnsupportedModel
from lockstep.quantization.graph import Graph, attribute, kind_of, rewired
from lockstep.quantization.outlines import following, outline_of

# Before it, PRelu applied a vector of slopes to the channels.
_BROADCAST_OPSET = 7
_FIRST_RESIZE_OPSET = 10
# Before it, a softmax ran over all axes from the given one on.
_AXIS_OPSET = 13
# Before it, a GroupNormalization had parameters for each group.
_CHANNEL_NORM_OPSET = 21


def upgraded(graph: Graph, own: int, opset: int) -> Graph:
    """An equivalent graph of a later `opset` than its `own`."""
    inner = [x for node in graph.nodes for body in subgraphs(node) for x in body.node]
    beyond_repair = [*inner, *(x for x in graph.nodes if not _can_be_mended(x, graph))]
    if node := next((x for x in beyond_repair if _changes_meaning(x, own, opset)), None):
        raise _refusal(own, opset, f"the {node.op_type} for {node.output[0]!r} would change")
    if opset >= _CHANNEL_NORM_OPSET:
        graph = _without_group_parameters(graph)
    graph = _converted(_with_last_axes(graph) if own < _AXIS_OPSET else graph, own, opset)
    return _shrinking_upwards(graph) if own == _FIRST_RESIZE_OPSET else graph


def _changes_meaning(node: NodeProto, own: int, opset: int) -> bool:
    if kind_of(node) == "GroupNormalization":
        return opset >= _CHANNEL_NORM_OPSET
    if kind_of(node) == "PRelu":
        return own < _BROADCAST_OPSET
    return own == _FIRST_RESIZE_OPSET and _is_nearest(node)


def _can_be_mended(node: NodeProto, graph: Graph) -> bool:
    if kind_of(node) == "GroupNormalization":
        return node.input[1] in graph.weights
    return kind_of(node) != "PRelu" or np.size(graph.weights.get(node.input[1], ())) == 1


def _is_nearest(node: NodeProto) -> bool:
    return kind_of(node) == "Resize" and attribute(node, "mode", b"nearest") == b"nearest"


def _with_last_axes(graph: Graph) -> Graph:
    """A softmax over the last axis calls that -1.

    Where onnx does not know the rank, it would flatten the input, which hides attention.
    """
    nodes = [x for x in graph.nodes if kind_of(x) == "Softmax" and attribute(x, "axis", 1) > 0]
    if not nodes:
        return graph
    model = load_model(graph.with_ports(outputs=[x.input[0] for x in nodes]).source())
    ports = inferred_signature(model, lower_model(model, {}), {}).outputs
    ranks = {port.name: len(port.type.shape or ()) for port in ports}
    for node in nodes:
        if attribute(node, "axis", 1) == ranks[node.input[0]] - 1:
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("axis", -1))
    return graph


def _without_group_parameters(graph: Graph) -> Graph:
    """Such norms become instance norms of the groups, as onnx leaves their parameters too short."""
    weights, nodes, fresh = dict(graph.weights), [], graph.namer()
    for node in graph.nodes:
        groups = attribute(node, "num_groups", 0) if kind_of(node) == "GroupNormalization" else 0
        if not groups or weights[node.input[1]].shape != (groups,):
            nodes.append(node)
            continue
        x, *parameters = node.input
        rows, grouped, normed, shape = (fresh(f"{node.output[0]}/groups") for _ in range(4))
        weights[rows], epsilon = np.array([0, groups, -1]), attribute(node, "epsilon", 1e-5)
        nodes += [
            helper.make_node("Reshape", [x, rows], [grouped]),
            helper.make_node(
                "InstanceNormalization", [grouped, *parameters], [normed], epsilon=epsilon
            ),
            helper.make_node("Shape", [x], [shape]),
            helper.make_node("Reshape", [normed, shape], node.output),
        ]
    return replace(graph, nodes=nodes, weights=weights)


def _shrinking_upwards(graph: Graph) -> Graph:
    """Opset 10's nearest Resize rounds up along axes that shrink, and onnx makes it round down."""
    weights, nodes, fresh = dict(graph.weights), [], graph.namer()
    for node in graph.nodes:
        if _is_nearest(node):
            x, region, scales = node.input[:3]
            if (known := graph.constant(scales)) is None or (known < 1).any():
                one, less, more, shrunk = (fresh(f"{node.output[0]}/shrink") for _ in range(4))
                weights[one] = np.ones((), np.float32)
                rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
                nodes += [
                    helper.make_node("Min", [scales, one], [less]),
                    helper.make_node("Max", [scales, one], [more]),
                    helper.make_node("Resize", [x, region, less], [shrunk], **rounding),
                ]
                node = rewired(node, [shrunk, region, more])
        nodes.append(node)
    return replace(graph, nodes=nodes, weights=weights)


def _converted(graph: Graph, own: int, opset: int) -> Graph:
    try:
        return following(graph, onnx.version_converter.convert_version(outline_of(graph), opset))
    except Exception as error:  # Those of onnx's native code have no common base.
        raise _refusal(own, opset, str(error).rstrip(".")) from None


def _refusal(own: int, opset: int, cause: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"These quantized types need opset {opset}, and onnx cannot convert the model from "
        f"opset {own}: {cause}. Export it with opset {opset} or later."
    )
