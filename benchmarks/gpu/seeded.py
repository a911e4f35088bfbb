"""ResNet-50 and BERT-base with seeded weights, written node by node, which takes no PyTorch."""

import numpy as np
from onnx import TensorProto, helper

from lockstep.quantization.graph import Graph

_OPSET, _IR_VERSION = 21, 10
# The width, the number of blocks and the stride of each of ResNet-50's stages.
_STAGES = (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)
_HIDDEN, _HEADS, _LAYERS, _WORDS, _POSITIONS = 768, 12, 12, 30522, 512


class _Writer:
    def __init__(self):
        self._nodes, self._weights, self._rng = [], {}, np.random.default_rng(0)

    def constant(self, values):
        self._weights[name := f"weight{len(self._weights)}"] = np.asarray(values)
        return name

    def random(self, *shape, spread=0.02):
        return self.constant(self._rng.standard_normal(shape, np.float32) * np.float32(spread))

    def node(self, kind, *inputs, name=None, **attributes):
        """An input is a name, a float, or a list of integers."""
        arrays = (np.float32(x) if isinstance(x, float) else x for x in inputs)
        names = [x if isinstance(x, str) else self.constant(x) for x in arrays]
        name = name or f"{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def graph(self, inputs, outputs):
        """Both map a name to an element type and a shape."""
        ports = (
            [helper.make_tensor_value_info(name, *port) for name, port in side.items()]
            for side in (inputs, outputs)
        )
        frame = helper.make_model(
            helper.make_graph([], "seeded", *ports),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        return Graph(frame, self._nodes, self._weights, {})


def resnet50():
    """Its batch norms are folded, as in an export."""
    w = _Writer()

    def conv(x, channels, filters, window, stride=1, gain=2.0):
        spread = (gain / (channels * window**2)) ** 0.5
        weights = w.random(filters, channels, window, window, spread=spread)
        geometry = {"strides": [stride] * 2, "pads": [window // 2] * 4}
        return w.node("Conv", x, weights, w.random(filters), **geometry)

    x, channels = w.node("Relu", conv("images", 3, 64, 7, stride=2)), 64
    x = w.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks, first_stride in _STAGES:
        for stride in (first_stride, *[1] * (blocks - 1)):
            y = w.node("Relu", conv(x, channels, width, 1))
            y = w.node("Relu", conv(y, width, width, 3, stride))
            y = conv(y, width, 4 * width, 1, gain=0.25)
            if channels != 4 * width:
                x, channels = conv(x, channels, 4 * width, 1, stride, gain=1.0), 4 * width
            x = w.node("Relu", w.node("Add", y, x))
    x = w.node("Flatten", w.node("GlobalAveragePool", x))
    w.node("Gemm", x, w.random(1000, channels), w.random(1000), transB=1, name="logits")
    return w.graph(
        {"images": (TensorProto.FLOAT, ["batch", 3, "height", "width"])},
        {"logits": (TensorProto.FLOAT, ["batch", 1000])},
    )


def bert_base():
    w = _Writer()

    def dense(x, rows=_HIDDEN, columns=_HIDDEN):
        return w.node("Add", w.node("MatMul", x, w.random(rows, columns)), w.random(columns))

    def norm(x, y, name=None):
        scale, total = np.ones(_HIDDEN, np.float32), w.node("Add", x, y)
        return w.node("LayerNormalization", total, scale, w.random(_HIDDEN), name=name)

    def heads(x, *order):
        split = w.node("Reshape", dense(x), [0, 0, _HEADS, _HIDDEN // _HEADS])
        return w.node("Transpose", split, perm=order)

    def attention(x, penalty):
        scores = w.node("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1))
        scores = w.node("Add", w.node("Mul", scores, (_HIDDEN / _HEADS) ** -0.5), penalty)
        mixed = w.node("MatMul", w.node("Softmax", scores), heads(x, 0, 2, 1, 3))
        return w.node("Reshape", w.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, _HIDDEN])

    def gelu(x):
        ramp = w.node("Add", w.node("Erf", w.node("Div", x, 2**0.5)), 1.0)
        return w.node("Mul", w.node("Mul", x, ramp), 0.5)

    words = w.node("Gather", w.random(_WORDS, _HIDDEN), "input_ids")
    types = w.node("Gather", w.random(2, _HIDDEN), "token_type_ids")
    length = w.node("Shape", "input_ids", start=1)
    places = w.node("Slice", w.random(_POSITIONS, _HIDDEN), [0], length)
    x = norm(w.node("Add", words, types), places)
    mask = w.node("Cast", w.node("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.FLOAT)
    penalty = w.node("Mul", w.node("Sub", 1.0, mask), float(np.finfo(np.float32).min))
    for layer in range(1, _LAYERS + 1):
        x = norm(dense(attention(x, penalty)), x)
        wide = gelu(dense(x, columns=4 * _HIDDEN))
        x = norm(dense(wide, rows=4 * _HIDDEN), x, "states" if layer == _LAYERS else None)
    text = TensorProto.INT64, ["batch", "sequence"]
    return w.graph(
        dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), text),
        {"states": (TensorProto.FLOAT, ["batch", "sequence", _HIDDEN])},
    )
