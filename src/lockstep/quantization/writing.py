"""Puts QuantizeLinear and DequantizeLinear nodes around layers, in patterns that engines fuse."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from lockstep.dtypes import Array
from lockstep.quantization import codes
from lockstep.quantization.codes import Grid, Range
from lockstep.quantization.graph import Graph, attribute, kind_of, rewired
from lockstep.quantization.layers import Layer
from lockstep.quantization.placement import shared_ranges


def quantized(graph: Graph, layers: Sequence[Layer], to: str, ranges: Mapping[str, Range]) -> Graph:
    """The graph with these layers quantized. Except for int4, each one's input needs a range."""
    in_bytes = shared_ranges(graph, layers, ranges) if to == "int8" else {}
    writer = _Writer(graph, to, {**ranges, **in_bytes})
    by_output = {layer.node.output[0]: layer for layer in layers}
    drifts: dict[str, Array | None] = {}
    for node in graph.nodes:
        if layer := by_output.get(node.output[0]):
            drifts[node.output[0]] = writer.add_layer(layer, node.output[0])
        else:
            # The model's inputs lie in memory as floats anyway.
            inputs = [
                writer.rounded(x) if x in in_bytes and x not in graph.inputs else x
                for x in node.input
            ]
            for position, name in enumerate(node.input):
                if (drift := drifts.get(name)) is not None:
                    bias = node.input[1 - position]
                    inputs[1 - position] = writer.constant(bias, graph.weights[bias] - drift)
            writer.nodes.append(rewired(node, inputs))
    return writer.result()


def switchable(
    graph: Graph, layers: Sequence[Layer], to: str, ranges: Mapping[str, Range]
) -> tuple[Graph, str]:
    """A graph that computes each layer both ways, and its new input.

    That has a boolean for each layer, which chooses the quantized result.
    """
    in_bytes = shared_ranges(graph, layers, ranges) if to == "int8" else {}
    writer = _Writer(graph, to, {**ranges, **in_bytes})
    switches = writer.fresh("is_quantized")
    numbers = {layer.node.output[0]: number for number, layer in enumerate(layers)}
    for node in graph.nodes:
        if (number := numbers.get(output := node.output[0])) is None:
            writer.nodes.append(node)
            continue
        layer, wide, narrow = layers[number], writer.fresh(output), writer.fresh(output)
        writer.nodes.append(rewired(node, node.input, [wide]))
        if (drift := writer.add_layer(layer, narrow)) is not None:
            narrow = writer.add("Sub", [narrow, writer.constant(f"{output}/drift", drift)], output)
        if layer.is_convolution and layer.result in in_bytes:
            narrow = writer.through(narrow, codes.activation_grid(in_bytes[layer.result], to))
        index = writer.constant(f"{output}/number", np.array(number))
        switch = writer.add("Gather", [switches, index], f"{output}/switch")
        writer.nodes.append(helper.make_node("Where", [switch, narrow, wide], [output]))
    port = helper.make_tensor_value_info(switches, TensorProto.BOOL, [len(layers)])
    return writer.result().with_ports([port]), switches


class _Writer:
    """Collects the nodes and the weights of the new graph."""

    def __init__(self, graph: Graph, to: str, ranges: Mapping[str, Range]) -> None:
        self._graph, self._to, self._ranges = graph, to, ranges
        self.nodes: list[NodeProto] = []
        self.fresh = graph.namer()
        self._weights = dict(graph.weights)
        self._constants: dict[tuple[object, ...], str] = {}
        self._rounded: dict[str, str] = {}

    def result(self) -> Graph:
        return replace(self._graph, nodes=self.nodes, weights=self._weights).pruned()

    def constant(self, wish: str, array: Array) -> str:
        """Layers that share their weights share the codes too."""
        key = wish, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._constants[key] = self.fresh(wish)
            self._weights[self._constants[key]] = array
        return self._constants[key]

    def add(self, kind: str, inputs: Sequence[str], wish: str, **attributes: int) -> str:
        output = self.fresh(wish)
        self.nodes.append(helper.make_node(kind, inputs, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    def through(self, value: str, grid: Grid) -> str:
        """The value as it is once it has been quantized."""
        parameters = self._parameters(value, grid)
        typed = {"output_dtype": int(TensorProto.FLOAT8E4M3FN)} if self._to == "fp8" else {}
        narrow = self.add("QuantizeLinear", [value, *parameters], f"{value}/quantized", **typed)
        return self.add("DequantizeLinear", [narrow, *parameters], f"{value}/dequantized")

    def rounded(self, value: str) -> str:
        if value not in self._rounded:
            span, damped = self._ranges[value], value
            if span.damping is not None:
                factors = self.constant(f"{value}/damping", span.damping)
                damped = self.add("Mul", [value, factors], f"{value}/damped")
            self._rounded[value] = self.through(damped, codes.activation_grid(span, self._to))
        return self._rounded[value]

    def add_layer(self, layer: Layer, output: str) -> Array | None:
        """Adds its quantized form. Gives its drift, if the Add after it has to make up for that."""
        value, weight_name, *rest = layer.node.input
        span, axis = self._ranges.get(value), layer.axis
        if self._to == "int4":
            blocks = codes.block_codes(layer.weight, 1 - axis, span.energy if span else None)
            weight = self._decoded(weight_name, *blocks, axis=1 - axis, block_size=codes.BLOCK_SIZE)
            self.nodes.append(rewired(layer.node, [value, weight, *rest], [output]))
            return None
        assert span is not None
        damping = 1 if span.damping is None else np.expand_dims(span.damping, axis)
        input_scale = codes.activation_grid(span, self._to).scale
        bias, least = self._integer_bias(layer), np.zeros(1)
        if bias is not None:
            # In fp8 too, as onnxruntime's optimizer makes an int32 of a float bias.
            least = codes.least_weight_scale(bias, input_scale, layer.weight.shape[axis])
        narrow, grid = codes.channel_codes(layer.weight / damping, axis, self._to, least)
        drift = _drift(layer, codes.decoded(narrow, grid, axis) * damping, span)
        if bias is not None and self._to == "int8":
            name = rest[0] if any(rest) else f"{layer.node.output[0]}/bias"
            sums = codes.bias_codes(
                bias if drift is None else bias - drift, input_scale, grid.scale
            )
            rest = [self._decoded(name, *sums, axis=0)]
        inputs = [self.rounded(value), self._decoded(weight_name, narrow, grid, axis=axis), *rest]
        self.nodes.append(rewired(layer.node, inputs, [output]))
        return drift if self._has_bias_after(layer) else None

    def _has_bias_after(self, layer: Layer) -> bool:
        reader = self._graph.sole_reader(layer.node.output[0])
        if layer.node.op_type != "MatMul" or reader is None or kind_of(reader) != "Add":
            return False
        biases = (self._graph.constant(name) for name in reader.input)
        return any(x is not None and x.shape == layer.weight.shape[1:] for x in biases)

    def _integer_bias(self, layer: Layer) -> Array | None:
        """The bias, if it can be added to the integer sums. A Conv without one gets zeros."""
        node, channels = layer.node, layer.weight.shape[layer.axis]
        if not any(node.input[2:]):
            return np.zeros(channels, np.float32) if node.op_type == "Conv" else None
        bias = self._graph.constant(node.input[2])
        if bias is None or not np.isfinite(bias).all():
            return None
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        return bias if is_plain and (layer.is_convolution or bias.shape == (channels,)) else None

    def _decoded(self, name: str, narrow: Array, grid: Grid, **attributes: int) -> str:
        inputs = [self.constant(f"{name}/quantized", narrow), *self._parameters(name, grid)]
        return self.add("DequantizeLinear", inputs, f"{name}/dequantized", **attributes)

    def _parameters(self, name: str, grid: Grid) -> list[str]:
        """fp8 gets no zero point, as onnxruntime then drops a Relu before the rounding."""
        scale = self.constant(f"{name}/scale", grid.scale)
        return [scale] if self._to == "fp8" else [scale, self.constant(f"{name}/zero", grid.zero)]


def _drift(layer: Layer, rounded: Array, span: Range) -> Array | None:
    """How far `rounded` weights and a rounded input move the mean of each output channel."""
    # A transposed convolution's taps reach different pixels, so no one bias makes up for them.
    if span.mean is None or span.shift is None or layer.node.op_type == "ConvTranspose":
        return None
    groups = attribute(layer.node, "group", 1)

    def response(weight: Array, means: Array) -> Array:
        rows = np.moveaxis(weight, layer.axis, 0)
        sums = rows.reshape(groups, len(rows) // groups, rows.shape[1], -1).sum(-1)
        return np.ravel(sums @ means.reshape(groups, -1, 1))

    drift: Array = response(rounded - layer.weight, span.mean) + response(rounded, span.shift)
    return drift.astype(np.float32)
