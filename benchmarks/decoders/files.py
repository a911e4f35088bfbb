"""Writes Llama-shaped decoders with seeded weights, in the graph of onnxruntime-genai's builder."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

_BLOCK, _POSITIONS, _EPSILON = 32, 8192, 1e-5
# Weights are stretches of so many seeded numbers, as drawing billions would take minutes.
_POOL = 1 << 24
_ALIGNMENT = 64


@dataclass(frozen=True, kw_only=True)
class Shape:
    width: int
    layers: int
    heads: int
    shared_heads: int
    feed_forward: int
    vocabulary: int

    @property
    def head_size(self):
        return self.width // self.heads


SHAPES = {
    "tiny": Shape(width=512, layers=2, heads=8, shared_heads=2, feed_forward=1024, vocabulary=1000),
    "135m": Shape(
        width=576, layers=30, heads=9, shared_heads=3, feed_forward=1536, vocabulary=49152
    ),
    "360m": Shape(
        width=960, layers=32, heads=15, shared_heads=5, feed_forward=2560, vocabulary=49152
    ),
    "1b": Shape(
        width=2048, layers=16, heads=32, shared_heads=8, feed_forward=8192, vocabulary=128256
    ),
    "8b": Shape(
        width=4096, layers=32, heads=32, shared_heads=8, feed_forward=14336, vocabulary=128256
    ),
}


def write_decoder(path, shape, *, is_quantized, dtype, accuracy_level=0):
    """The weights go into a file beside it, one at a time."""
    with path.with_suffix(".data").open("wb") as data:
        graph = _Writer(data, shape, is_quantized, np.dtype(dtype), accuracy_level).graph()
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), path)


class _Writer:
    def __init__(self, data, shape, is_quantized, dtype, accuracy_level):
        self._data, self._shape, self._dtype = data, shape, dtype
        self._is_quantized, self._accuracy_level = is_quantized, accuracy_level
        self._generator = generator = np.random.default_rng(0)
        self._normal = generator.standard_normal(_POOL, np.float32)
        # Codes from 1 to 15, whose levels have a mean of zero.
        self._codes = generator.integers(1, 16, (2, _POOL), np.uint8).T @ np.uint8([1, 16])
        self._nodes, self._constants = [], []

    def _constant(self, values):
        name = f"constant{len(self._constants)}"
        if values.size < _ALIGNMENT:
            self._constants.append(onnx.numpy_helper.from_array(values, name))
            return name
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = TensorProto(name=name, dims=values.shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        location = self._data.name.rsplit("/", 1)[-1]
        place = {"location": location, "offset": self._data.tell(), "length": values.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(values.data)
        self._constants.append(tensor)
        return name

    def _drawn(self, pool, *shape):
        return self._constant(np.resize(np.roll(pool, self._generator.integers(_POOL)), shape))

    def _floats(self, deviation, *shape):
        count, key = int(np.prod(shape)), self._generator.integers(_POOL // 2)
        values = (self._normal[key : key + count] * deviation).astype(self._dtype)
        return self._constant(np.resize(values, shape))

    def _node(self, operator, *inputs, outputs=None, domain="", **attributes):
        outputs = outputs or [f"value{len(self._nodes)}"]
        node = helper.make_node(operator, inputs, outputs, f"{operator}{len(self._nodes)}")
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        node.domain = domain
        self._nodes.append(node)
        return outputs[0]

    def _linear(self, x, depth, columns, outputs=None):
        if not self._is_quantized:
            weights = self._floats(depth**-0.5, depth, columns)
            return self._node("MatMul", x, weights, outputs=outputs)
        return self._node(
            "MatMulNBits",
            x,
            self._drawn(self._codes, columns, depth // _BLOCK, _BLOCK // 2),
            self._floats(depth**-0.5 / 4, columns, depth // _BLOCK),
            outputs=outputs,
            domain="com.microsoft",
            K=depth,
            N=columns,
            bits=4,
            block_size=_BLOCK,
            accuracy_level=self._accuracy_level,
        )

    def _embedding(self):
        tokens, width = self._shape.vocabulary, self._shape.width
        if not self._is_quantized:
            return self._node("Gather", self._floats(1, tokens, width), "input_ids")
        codes = self._drawn(self._codes, tokens, width // 2)
        inputs = codes, "input_ids", self._floats(0.25, tokens, width // _BLOCK)
        return self._node(
            "GatherBlockQuantized", *inputs, domain="com.microsoft", block_size=_BLOCK
        )

    def _norm(self, residual, addend=None):
        """The normalized sum, and the sum."""
        gain = self._generator.uniform(0.5, 1.5, self._shape.width).astype(self._dtype)
        if addend is None:
            inputs = residual, self._constant(gain)
            return self._node("SimplifiedLayerNormalization", *inputs, epsilon=_EPSILON), residual
        outputs = [f"normalized{len(self._nodes)}", "", "", f"sum{len(self._nodes)}"]
        inputs = residual, addend, self._constant(gain)
        operator = "SkipSimplifiedLayerNormalization"
        self._node(operator, *inputs, outputs=outputs, domain="com.microsoft", epsilon=_EPSILON)
        return outputs[0], outputs[3]

    def _attention(self, x, layer, shared_inputs):
        shape = self._shape
        packed = self._linear(
            x, shape.width, shape.width + 2 * shape.shared_heads * shape.head_size
        )
        mixed = self._node(
            "GroupQueryAttention",
            *(packed, "", "", *_cache_names("past_key_values", layer), *shared_inputs),
            outputs=[f"mixed{layer}", *_cache_names("present", layer)],
            domain="com.microsoft",
            num_heads=shape.heads,
            kv_num_heads=shape.shared_heads,
            do_rotary=1,
        )
        return self._linear(mixed, shape.width, shape.width)

    def _feed_forward(self, x):
        width, inner = self._shape.width, self._shape.feed_forward
        gate, up = self._linear(x, width, inner), self._linear(x, width, inner)
        activated = self._node("Mul", gate, self._node("Sigmoid", gate))
        return self._linear(self._node("Mul", activated, up), inner, width)

    def _lengths_and_rotations(self):
        one, size = self._constant(np.int64([1])), self._shape.head_size
        used = self._node("Sub", self._node("ReduceSum", "attention_mask", one, keepdims=0), one)
        extents = self._node("Shape", "attention_mask")
        total = self._node("Gather", extents, self._constant(np.array(1, np.int64)))
        angles = np.outer(np.arange(_POSITIONS), 1e4 ** (-np.arange(0, size, 2) / size))
        return [
            *(self._node("Cast", x, to=TensorProto.INT32) for x in (used, total)),
            *(self._constant(turn(angles).astype(self._dtype)) for turn in (np.cos, np.sin)),
        ]

    def graph(self):
        shape, shared_inputs = self._shape, self._lengths_and_rotations()
        x, residual = self._norm(self._embedding())
        for layer in range(shape.layers):
            x, residual = self._norm(residual, self._attention(x, layer, shared_inputs))
            x, residual = self._norm(residual, self._feed_forward(x))
        self._linear(x, shape.width, shape.vocabulary, ["logits"])
        port, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(self._dtype)

        def caches(prefix, length):
            extents = ["batch", shape.shared_heads, length, shape.head_size]
            names = [x for layer in range(shape.layers) for x in _cache_names(prefix, layer)]
            return [port(name, kind, extents) for name in names]

        inputs = [
            port("input_ids", TensorProto.INT64, ["batch", "new"]),
            port("attention_mask", TensorProto.INT64, ["batch", "total"]),
            *caches("past_key_values", "past"),
        ]
        outputs = [
            port("logits", kind, ["batch", "new", shape.vocabulary]),
            *caches("present", "all"),
        ]
        return helper.make_graph(self._nodes, "decoder", inputs, outputs, self._constants)


def _cache_names(prefix, layer):
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]
