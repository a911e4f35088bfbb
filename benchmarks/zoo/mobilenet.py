"""A MobileNetV2 look-alike with seeded weights, written without an exporter."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.zoo.cache import Cache, seeded

# Of each stage: the expansion, the channels, the blocks, and the first block's stride.
_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
_FEATURES, _CLASSES = 1280, 1000


class _Network:
    def __init__(self) -> None:
        self.nodes, self.weights, self._rng = [], [], seeded("mobilenet-v2")

    def constant(self, values) -> str:
        self.weights.append(numpy_helper.from_array(np.float32(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def layer(self, *shape: int, gain: float) -> tuple[str, str]:
        """Weights and a bias."""
        weights = self._rng.normal(0, math.sqrt(gain / math.prod(shape[1:])), shape)
        return self.constant(weights), self.constant(self._rng.normal(0, 0.1, shape[0]))

    def node(self, kind: str, *inputs: str, **attributes) -> str:
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def conv(self, x, channels, filters, window=1, stride=1, *, is_linear=False) -> str:
        """Under a window, it is depthwise if it keeps the number of channels."""
        groups = channels if window > 1 and channels == filters else 1
        layer = self.layer(filters, channels // groups, window, window, gain=1 if is_linear else 2)
        geometry = {"group": groups, "strides": [stride] * 2, "pads": [window // 2] * 4}
        y = self.node("Conv", x, *layer, kernel_shape=[window] * 2, **geometry)
        return y if is_linear else self.node("Clip", y, self.constant(0), self.constant(6))


def build_mobilenet(cache: Cache, out: Path) -> None:
    network, channels = _Network(), 32
    x = network.conv("images", 3, channels, 3, 2)
    for expansion, filters, blocks, first_stride in _STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = channels * expansion
            y = network.conv(x, channels, hidden) if expansion > 1 else x
            y = network.conv(y, hidden, hidden, 3, stride)
            y = network.conv(y, hidden, filters, is_linear=True)
            x = network.node("Add", x, y) if (stride, channels) == (1, filters) else y
            channels = filters
    x = network.node("GlobalAveragePool", network.conv(x, channels, _FEATURES))
    dense = network.layer(_CLASSES, _FEATURES, gain=1)
    logits = network.node("Gemm", network.node("Flatten", x), *dense, transB=1)
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in (("images", (3, 224, 224)), (logits, (_CLASSES,)))
    ]
    graph = helper.make_graph(network.nodes, "mobilenet-v2", *ports, network.weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), out)
