"""What the standard says about a node's attributes and inputs."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx

from lockstep.compiler.frontend.model import Body, Node
from lockstep.compiler.frontend.names import printable
from lockstep.program.signature import ValueType

# Exporters hang notes of their own on these, and the standard lets them.
TAKES_ANY_ATTRIBUTE = frozenset(["LayerNormalization", "SimplifiedLayerNormalization"])

_VALUE_CLASSES: dict[str, type | tuple[type, ...]] = {
    "FLOAT": (float, int),
    "INT": int,
    "STRING": str,
    "TENSOR": np.ndarray,
    "SPARSE_TENSOR": np.ndarray,
    "GRAPH": Body,
    "TYPE_PROTO": ValueType,
}


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # A name that is not UTF-8, or an absurd opset.
        return None


def mistyped_attribute(node: Node, opset: int) -> str | None:
    """What is wrong with the first attribute that has another type than the standard gives it."""
    schema = find_schema(node.domain, node.op_type, opset)
    declared = schema.attributes if schema and node.attributes else {}
    for name, value in node.attributes.items():
        if value is None:
            return f"its attribute {printable(name)} has no value"
        if name in declared and not _has_type(value, kind := declared[name].type.name):
            return f"its attribute {name} must have the type {kind.lower()}"
    return None


def takes_more_than_numbers(node: Node, opset: int, position: int, strings: bool) -> bool:
    """Whether an input may be `strings`, or else a container, in this opset or in the newest."""
    for version in (opset, onnx.defs.onnx_opset_version()):
        schema = find_schema(node.domain, node.op_type, version)
        if schema is not None and schema.inputs:
            types = schema.inputs[min(position, len(schema.inputs) - 1)].types
            if any(x == "tensor(string)" if strings else not x.startswith("tensor") for x in types):
                return True
    return False


def _has_type(value: Any, kind: str) -> bool:
    if kind in _VALUE_CLASSES:
        return isinstance(value, _VALUE_CLASSES[kind])
    return isinstance(value, list) and all(_has_type(item, kind[:-1]) for item in value[:1])
