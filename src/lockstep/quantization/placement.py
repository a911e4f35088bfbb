"""Chooses the values that lie in memory as bytes in an int8 model.

They are the values around convolutions, which engines then run from bytes to bytes. A matrix
product rounds a private copy of its input instead, so a transformer's residual stream stays exact.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import NodeProto

from lockstep.quantization.codes import Range
from lockstep.quantization.graph import Graph, attribute, kind_of, names_read
from lockstep.quantization.layers import Layer

# Their outputs hold elements of their first input, and its largest one.
_MOVES = (
    *("MaxPool", "Split", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
    *("Identity", "DepthToSpace", "SpaceToDepth"),
)
# From here down, SiLU stays within 0.003 of 0.
_FLAT_SILU = -8


def byte_values(graph: Graph, layers: Sequence[Layer]) -> dict[str, str]:
    """Each with the value whose range it takes. Values that share a range are rounded only once."""
    convolutions = [layer for layer in layers if layer.is_convolution]
    # The heads of a network keep their sums, as no layer after them would gain from bytes.
    inner = _ancestors(graph, {layer.input for layer in layers}).difference(graph.outputs)
    chosen = {x.input for x in convolutions} | ({x.result for x in convolutions} & inner)
    owners: dict[str, str] = {}
    for node in reversed(graph.nodes):
        if not chosen.issuperset(node.output):
            continue
        if _is_move(node) and node.input[0] not in graph.weights:
            if node.input[0] not in chosen and not graph.sole_reader(node.input[0]):
                continue
            chosen.add(node.input[0])
            owners |= dict.fromkeys(node.output, node.input[0])
        elif kind_of(node) == "Concat" and graph.weights.keys().isdisjoint(node.input):
            chosen.update(node.input)
            owners |= {x: node.output[0] for x in node.input if graph.sole_reader(x)}

    def owner(name: str) -> str:
        return owner(owners[name]) if name in owners else name

    return {name: owner(name) for name in sorted(chosen)}


def shared_ranges(
    graph: Graph, layers: Sequence[Layer], ranges: Mapping[str, Range]
) -> dict[str, Range]:
    """The ranges of the byte values, each with the ends of the range that it takes."""
    shared = {}
    for name, owner in byte_values(graph, layers).items():
        if ends := ranges.get(owner) or ranges.get(name):
            shared[name] = replace(ranges.get(name, ends), low=ends.low, high=ends.high)
    return shared


def lowest_that_matters(graph: Graph, name: str) -> float:
    """The value below which the activation function that alone reads it gives about 0."""
    readers = {kind_of(node): node for node in graph.readers[name]}
    if len(readers) < len(graph.readers[name]):
        return -math.inf
    if readers.keys() == {"HardSwish"}:
        return -3
    is_silu = readers.keys() == {"Sigmoid", "Mul"} and (
        graph.sole_reader(readers["Sigmoid"].output[0]) is readers["Mul"]
    )
    return _FLAT_SILU if is_silu else -math.inf


def _is_move(node: NodeProto) -> bool:
    if kind_of(node) == "Resize":
        extrapolates = (
            attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
        )
        return attribute(node, "mode", b"nearest") == b"nearest" and not extrapolates
    return kind_of(node) in _MOVES


def _ancestors(graph: Graph, values: set[str]) -> set[str]:
    """The `values`, and all that they are computed from."""
    found = set(values)
    for node in reversed(graph.nodes):
        if kind_of(node) != "Shape" and not found.isdisjoint(node.output):
            found.update(names_read(node))
    return found
