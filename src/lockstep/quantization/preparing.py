"""Brings a model into the form that is quantized: one graph, a late opset and plain weights."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import NodeProto, helper, numpy_helper

from lockstep.compiler.frontend.model import DEFAULT_DOMAIN, Model
from lockstep.compiler.frontend.protos import whole_proto
from lockstep.dtypes import Array
from lockstep.quantization.graph import Graph, attribute, kind_of, rewired
from lockstep.quantization.layers import PRODUCTS
from lockstep.quantization.outlines import IR_WITH_CONSTANTS, following, outline_of
from lockstep.quantization.upgrading import upgraded


def prepare(model: Model, opset: int) -> Graph:
    """An equivalent graph of at least that `opset`. Values keep their names."""
    graph = _opened(model)
    if model.functions:
        graph = _inlined(graph)
    if (own := model.opsets.get(DEFAULT_DOMAIN, opset)) < opset:
        graph = upgraded(graph, own, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid(DEFAULT_DOMAIN, opset)])
    graph.frame.ir_version = max(graph.frame.ir_version, needed)
    return _with_folded_channels(_with_folded_constants(graph)).pruned()


def _opened(model: Model) -> Graph:
    whole = whole_proto(model, with_initializers=False)
    writers = {name: node for node in whole.graph.node for name in node.output if name}
    firsts = (next(filter(None, node.outputs), "") for node in model.body.nodes)
    nodes = [rewired(writers[name], writers[name].input) for name in firsts if name]
    # Exporters have long listed weights as inputs, though nobody feeds them.
    layers = (x for x in nodes if kind_of(x) in (*PRODUCTS, "BatchNormalization"))
    frozen = set(model.body.initializers)
    if whole.ir_version >= IR_WITH_CONSTANTS:
        frozen &= {name for node in layers for name in node.input[1:]}
    inputs = [info for info in whole.graph.input if info.name not in frozen]
    for field in ("node", "value_info", "input"):
        whole.graph.ClearField(field)
    whole.graph.input.extend(inputs)
    # A copy lets go of the memory that the weights took in the message.
    frame = onnx.ModelProto.FromString(whole.SerializeToString())
    graph = Graph(frame, nodes, dict(model.body.initializers), model.user_operators)
    return _with_folded_constants(graph)


def _inlined(graph: Graph) -> Graph:
    """Functions that the user's own operators replace stay."""
    outline = onnx.inliner.inline_selected_functions(
        outline_of(graph), list(graph.operators), exclude=True
    )
    del graph.frame.functions[:]
    graph.frame.functions.extend(outline.functions)
    return following(graph, outline)


def _with_folded_constants(graph: Graph) -> Graph:
    """The values of Constant nodes become weights, as do copies and transposes of weights."""
    weights, nodes = dict(graph.weights), []
    for node in graph.nodes:
        kind = kind_of(node)
        is_of_weight = bool(node.input) and node.input[0] in weights
        is_of_weight = is_of_weight and node.input[0] not in graph.inputs
        if not set(node.output).isdisjoint(graph.outputs):
            nodes.append(node)
        elif kind == "Constant" and (value := attribute(node, "value", None)) is not None:
            weights[node.output[0]] = numpy_helper.to_array(value)
        elif kind == "Identity" and is_of_weight:
            weights[node.output[0]] = weights[node.input[0]]
        elif kind == "Transpose" and is_of_weight:
            weights[node.output[0]] = weights[node.input[0]].transpose(
                attribute(node, "perm", None)
            )
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes, weights=weights)


def _with_folded_channels(graph: Graph) -> Graph:
    """Convolutions absorb the batch norms, biases and factors that follow them.

    Each would otherwise cost a rounding of its own, and a pass in floats.
    """
    weights, nodes, fresh = dict(graph.weights), [], graph.namer()
    for node in graph.nodes:
        if (folded := _folded(graph, node)) is not None:
            names = [fresh(f"{node.output[0]}/{role}") for role in ("weight", "bias")]
            result, *arrays = folded
            weights |= dict(zip(names, arrays, strict=True))
            node = rewired(node, [node.input[0], *names], [result])
        nodes.append(node)
    # The last of the absorbed nodes writes the same name, and pruning drops those before it.
    writers = {node.output[0]: node for node in reversed(nodes)}
    kept = [x for x in nodes if not x.output[0] or writers[x.output[0]] is x]
    return replace(graph, nodes=kept, weights=weights)


def _folded(graph: Graph, conv: NodeProto) -> tuple[str, Array, Array] | None:
    """The value that the convolution then writes, its weight and its bias."""
    if kind_of(conv) != "Conv":
        return None
    weight, *biases = (graph.constant(name) for name in conv.input[1:] if name)
    if weight is None or weight.dtype != np.float32:
        return None
    if (bias := biases[0] if biases else np.zeros(len(weight))) is None:
        return None
    result, factor = conv.output[0], np.ones(len(weight))
    while (node := graph.sole_reader(result)) and (step := _affine(graph, node, result, weight)):
        result, factor, bias = node.output[0], factor * step[0], bias * step[0] + step[1]
    if result == conv.output[0]:
        return None
    scaled = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    return result, scaled.astype(np.float32), bias.astype(np.float32)


def _affine(graph: Graph, node: NodeProto, value: str, weight: Array) -> tuple[Array, Array] | None:
    """The factor and the offset, if that is all that the node does to each channel of `value`."""
    kind, given = kind_of(node), [graph.constant(name) for name in node.input if name != value]
    others = [x.astype(np.float64) for x in given if x is not None]
    if len(others) < len(given):
        return None
    if kind == "BatchNormalization" and [x.shape for x in others] == [(len(weight),)] * 4:
        if any(node.output[1:]) or attribute(node, "training_mode", 0):
            return None
        scale, offset, mean, variance = others
        factor = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factor, offset - mean * factor
    if kind in ("Add", "Mul") and len(others) == 1 and others[0].ndim <= weight.ndim:
        shape = (1,) * (weight.ndim - others[0].ndim) + others[0].shape
        if others[0].size == shape[1] and shape[1] in (1, len(weight)):
            operand = others[0].reshape(-1)
            return (np.ones(1), operand) if kind == "Add" else (operand, np.zeros(1))
    return None
