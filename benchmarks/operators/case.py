"""A model of one operator, with the inputs that it is timed on."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx.parser
from onnx import helper

from benchmarks.operators.operands import Operand

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
# The opset that exporters write most, and that onnxruntime has the most GPU kernels for.
USUAL_OPSET = 17
_SETTINGS = "opset", "ml_opset", "random", "steps", "tolerance", "has_gpu_peer"


@dataclass(frozen=True)
class Case:
    """`inputs` are operands and small constants by name. The results' names begin with `y`.

    Results that are `random` are compared by their mean and deviation. Quantized ones may round
    the other way, by so many `steps`. A `tolerance` replaces that of the element type. A case
    that breaks onnxruntime-gpu's context `has_gpu_peer` off.
    """

    name: str
    nodes: Callable[[], list[onnx.NodeProto]]
    inputs: dict[str, object]
    opset: int = USUAL_OPSET
    ml_opset: int = 3
    random: bool = False
    steps: int = 0
    tolerance: float | None = None
    has_gpu_peer: bool = True

    def about(self, remark):
        return replace(self, name=f"{self.name} ({remark})")

    def arrays(self):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return {
            name: x.make(rng) if isinstance(x, Operand) else _constant(x)
            for name, x in self.inputs.items()
        }

    @property
    def fed(self):
        return {name: x for name, x in self.inputs.items() if isinstance(x, Operand) and x.is_fed}

    def model(self, arrays, is_free, examples=()):
        """Serialized. Its outputs are declared with the types of the `examples` that are arrays."""
        nodes, fed = self.nodes(), self.fed
        results = [name for node in nodes for name in node.output if name.startswith("y")]
        graph = helper.make_graph(
            nodes,
            "case",
            [_declaration(name, x, is_free) for name, x in fed.items()],
            list(itertools.starmap(_result, itertools.zip_longest(results, examples))),
            [
                onnx.numpy_helper.from_array(x, name)
                for name, x in arrays.items()
                if name not in fed
            ],
        )
        versions = {"": self.opset, ML: self.ml_opset, MICROSOFT: 1}
        imports = [helper.make_opsetid(*entry) for entry in versions.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()

    def least_bytes(self, arrays, results):
        """With each input read once and each result written once."""
        written = sum(x.nbytes for x in results)
        sampled = {name for name, x in self.inputs.items() if getattr(x, "is_sampled", False)}
        return written + sum(
            min(x.nbytes, written) if name in sampled else x.nbytes for name, x in arrays.items()
        )


def _constant(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _declaration(name, operand, is_free):
    shape = [
        f"{name}_{axis}" if is_free and axis in operand.free else extent
        for axis, extent in enumerate(operand.shape)
    ]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype))
    return helper.make_tensor_value_info(name, element, shape)


def _result(name, example):
    if not isinstance(example, np.ndarray):
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)


def _title(operator, inputs, about):
    operands = [x for x in inputs if isinstance(x, Operand)][:2]
    shapes = ", ".join(dict.fromkeys("x".join(map(str, x.shape)) or "scalar" for x in operands))
    return " ".join(filter(None, [operator, shapes, about and f"({about})"]))


def single(operator, *inputs, about="", outputs=1, domain="", lazy=dict, **keywords):
    """A case of one node. None leaves an input out.

    The keywords are fields of `Case`, or else attributes. `lazy` returns further attributes that
    take long to make.
    """
    fields = {x: keywords.pop(x) for x in _SETTINGS if x in keywords}
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    results = [f"y{position}" for position in range(outputs)]

    def nodes():
        return [helper.make_node(operator, names, results, domain=domain, **keywords, **lazy())]

    title = _title(f"ms.{operator}" if domain == MICROSOFT else operator, inputs, about)
    named = {name: x for name, x in zip(names, inputs, strict=True) if name}
    return Case(name=title, nodes=nodes, inputs=named, **fields)


def several(operator, text, about="", opset=USUAL_OPSET, **inputs):
    """A case whose nodes are given in ONNX's text syntax, for an operator that needs company."""

    def nodes():
        return list(onnx.parser.parse_graph(f"case () => () {{ {text} }}").node)

    return Case(
        name=_title(operator, inputs.values(), about), nodes=nodes, inputs=inputs, opset=opset
    )
