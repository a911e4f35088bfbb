"""Small models for tests, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser


def parse(graph, opset=21, domains=None, **weights):
    """`graph` is `(float[N, 3] x) => (float y) { y = Add(x, w) }`; keywords are initializers."""
    imports = ", ".join(f'"{name}": {n}' for name, n in ({"": opset} | (domains or {})).items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {graph}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return model


def contrib_model(outputs, node, feed, **weights):
    """One node. Inputs have the types of `feed`, and every extent is symbolic."""
    names = [output.split()[-1] for output in outputs.split(",")]
    graph = f"() => ({outputs}) {{ {', '.join(names)} = com.microsoft.{node} }}"
    model = parse(graph, 17, {"com.microsoft": 1}, **weights)
    for name, value in feed.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        shape = [None] * value.ndim
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
    return model


def integers(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(0, limit, shape)


def random(*shape, dtype=np.float32, seed=0):
    """Normal values, seeded by the shape."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def whole(*shape, seed=0):
    """Numbers whose products and sums are exact in every precision."""
    return np.round(random(*shape, seed=seed))
