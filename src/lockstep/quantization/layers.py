"""Finds the layers that can be quantized: products of a value with constant float32 weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from lockstep.compiler.frontend.model import Model
from lockstep.compiler.frontend.protos import subgraphs
from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument
from lockstep.quantization.graph import Graph, attribute, kind_of

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = (*CONVOLUTIONS, "Gemm", "MatMul")
# How the names of operators start that read codes.
_QUANTIZED = (
    *("DequantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention"),
    *("MatMulInteger", "ConvInteger", "MatMulNBits"),
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with constant weights. `axis` is that of the weight's output channels.

    `result` is the node's output, or that of the Relu or Clip which alone reads it.
    """

    node: NodeProto
    weight: Array
    axis: int
    result: str

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def label(self) -> str:
        return _label(self.node)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS


def _label(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"


def is_quantized(model: Model) -> bool:
    """Whether the model has scales of its own."""
    in_functions = (node for function in model.functions.values() for node in function.node)
    return any(x.op_type.startswith(_QUANTIZED) for x in (*model.body.all_nodes(), *in_functions))


def find_layers(graph: Graph, to: str) -> tuple[list[Layer], dict[str, str]]:
    """The layers to quantize, and by label why each other one stays. Finding none is an error."""
    layers, obstacles = [], {}
    for node in graph.nodes:
        for inner in (x for body in subgraphs(node) for x in body.node if kind_of(x) in PRODUCTS):
            obstacles[_label(inner)] = "it is inside an If, a Loop or a Scan"
        if kind_of(node) not in PRODUCTS:
            continue
        weight = graph.constant(node.input[1])
        if weight is None or node.input[0] in graph.weights:
            # Attention's products have no weights, and are no layers.
            if node.op_type != "MatMul" or node.input[0] in graph.weights:
                obstacles[_label(node)] = "it is no product of a value with constant weights"
        elif obstacle := _obstacle(node, weight, to):
            obstacles[_label(node)] = obstacle
        else:
            is_first = node.op_type == "Conv" or attribute(node, "transB", 0)
            layers.append(Layer(node, weight, 0 if is_first else 1, _result(graph, node)))
    if not layers:
        first = next((f" {label} stays wide, as {why}." for label, why in obstacles.items()), "")
        kinds = "Gemm or MatMul" if to == "int4" else "Conv, Gemm or MatMul"
        raise InvalidArgument(
            f"The model has no layer that can become {to}.{first} Give a float32 model whose main "
            f"graph has {kinds} nodes with constant weights."
        )
    return layers, obstacles


def _obstacle(node: NodeProto, weight: Array, to: str) -> str | None:
    if weight.dtype != np.float32:
        return f"its weights are {weight.dtype}"
    if node.op_type in CONVOLUTIONS and to == "int4":
        return "int4 is for matrix products alone"
    if node.op_type not in CONVOLUTIONS and weight.ndim != 2:
        return "its weights are no matrix"
    if attribute(node, "transA", 0):
        return "its input is transposed"
    if not weight.size or not np.isfinite(weight).all():
        return "its weights are empty or not finite"
    return None


def _result(graph: Graph, node: NodeProto) -> str:
    reader = graph.sole_reader(node.output[0])
    is_clamp = reader is not None and kind_of(reader) in ("Relu", "Clip")
    return str((reader if reader and is_clamp else node).output[0])
