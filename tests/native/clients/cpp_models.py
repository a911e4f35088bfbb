"""The models that the C++ programs load. All their arithmetic is exact."""

import numpy as np
import onnx
from support.models import parse, whole

_TYPES = [
    *("uint8", "int8", "uint16", "int16", "int32", "int64", "uint32", "uint64", "bool"),
    *("float16", "bfloat16", "double", "float8e4m3fn", "float8e5m2"),
]


def _dense():
    model = parse(
        """(float[N, 8] x, float[8] bias) => (float y, float total) {
            product = MatMul(x, w)  sum = Add(product, bias)  y = Relu(sum)
            total = ReduceSum<keepdims = 0>(y, last)
        }""",
        w=whole(8, 8),
        bias=whole(8),
        last=[1],
    )
    model.producer_name, model.doc_string, model.model_version = "tests", "Größe", 7
    onnx.helper.set_model_props(model, {"names": "{0: 'person'}"})
    return model


def _choice():
    return parse("""(float[N, 8] x, bool flag, int64[1] index) => (float y) {
        row = Gather(x, index)
        y = If(flag) <
            then_branch = negate () => (float[1, 8] a) { a = Neg(row) },
            else_branch = square () => (float[1, 8] b) { b = Mul(row, row) }
        >
    }""")


def _types():
    """Each type becomes float, and a float becomes each type."""
    numbers = {name: getattr(onnx.TensorProto, name.upper()) for name in _TYPES}
    inputs = [f"{name}[3] in_{name}" for name in (*_TYPES, "int4", "uint4")]
    outputs = [f"float from_{x}, {x} to_{x}" for x in (*_TYPES, "int4", "uint4")]
    nodes = [
        f"from_{name} = Cast<to = 1>(in_{name})  to_{name} = Cast<to = {number}>(from_bool)"
        for name, number in sorted(numbers.items(), key=lambda x: x[0] != "bool")
    ]
    nodes += [
        f"from_{name} = DequantizeLinear(in_{name}, one)  longer_{name} = Pad(from_{name}, pads)"
        f"  to_{name} = QuantizeLinear<output_dtype = {number}>(longer_{name}, one)"
        for name, number in (("int4", 22), ("uint4", 21))
    ]
    graph = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {'  '.join(nodes)} }}"
    return parse(graph, one=np.float32(1), pads=[1, 0])


def _containers():
    return parse(
        """(string[W] words, seq(float[R, 8]) list, map(string, float) counts,
            optional(float[1, 8]) maybe)
        => (string doubled, seq(float[]) longer, seq(map(int64, float)) scores,
            optional(float[1, 8]) same) {
            doubled = StringConcat(words, words)
            vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c"]>(counts)
            longer = SequenceInsert(list, vector)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(vector)
            same = Identity(maybe)
        }""",
        domains={"ai.onnx.ml": 3},
    )


def _endless():
    return parse("""(int64 trips, float start) => (float end) {
        end = Loop(trips, "", start) <
            body = step (int64 i, bool more, float before) => (bool still, float after) {
                still = Identity(more)
                one = Constant<value_float = 1.0>()
                after = Add(before, one)
            }
        >
    }""")


def _tally():
    return parse("""(float[R, 8] sums, int64[K, 1] index, float[K, 8] x) => (float updated) {
        updated = ScatterND<reduction = "add">(sums, index, x)
    }""")


def save_all(folder):
    for make in (_dense, _choice, _types, _containers, _endless, _tally):
        onnx.save(make(), folder / f"{make.__name__[1:]}.onnx")
