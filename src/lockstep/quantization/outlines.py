"""A model without its large weights, on which onnx's inliner and converter work."""

from __future__ import annotations

from dataclasses import replace

import onnx
from onnx import helper, numpy_helper

from lockstep.quantization.graph import LEAST_EXTERNAL_BYTES, Graph

# Before it, every initializer had to be listed as an input.
IR_WITH_CONSTANTS = 4


def outline_of(graph: Graph) -> onnx.ModelProto:
    """The model for onnx's tools, which copy it whole, with its large weights as inputs."""
    small = {name: x for name, x in graph.weights.items() if x.nbytes < LEAST_EXTERNAL_BYTES}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in graph.weights.items()
        if name not in small and name not in graph.inputs
    ]
    outline = replace(graph.with_ports(declared), weights=small).proto()
    outline.ir_version = max(outline.ir_version, IR_WITH_CONSTANTS)
    return outline


def following(graph: Graph, outline: onnx.ModelProto) -> Graph:
    """The graph with the nodes and opsets of an `outline` that one of onnx's tools changed."""
    del graph.frame.opset_import[:]
    graph.frame.opset_import.extend(outline.opset_import)
    added = {x.name: numpy_helper.to_array(x) for x in outline.graph.initializer}
    return replace(graph, nodes=list(outline.graph.node), weights={**added, **graph.weights})
