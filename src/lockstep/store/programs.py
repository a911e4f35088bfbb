"""A Program as three sections of a container: its records as JSON, its code, and its weights."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.program import program, signature, steps
from lockstep.program.program import Program
from lockstep.store.container import Container, ContainerWriter

_RECORDS = {
    name: record
    for module in (program, signature, steps)
    for name, record in vars(module).items()
    if isinstance(record, type) and dataclasses.is_dataclass(record)
}


def write_program(writer: ContainerWriter, compiled: Program) -> dict[str, int]:
    """The numbers of its sections, for the manifest."""
    code = bytearray()
    records = json.dumps(_encode(compiled, code), separators=(",", ":")).encode()
    return {
        "records": writer.add(records),
        "code": writer.add(bytes(code)),
        "weights": writer.add(compiled.weights),
    }


def read_program(container: Container, sections: Mapping[str, int]) -> Program:
    records, code = (container.section(sections[name]).tobytes() for name in ("records", "code"))
    compiled: Program = _decode(json.loads(records), code, container.weights(sections["weights"]))
    return compiled


def _encode(value: Any, code: bytearray) -> Any:
    match value:
        case tuple():
            return [_encode(item, code) for item in value]
        case bytes():
            code += value
            return {"bytes": [len(code) - len(value), len(code)]}
        case DType():
            return {"dtype": value.value}
        case Mapping():
            return {"json": dict(value)}
        case np.ndarray():
            return {"weights": None}
    if dataclasses.is_dataclass(value):
        fields = [_encode(getattr(value, field.name), code) for field in dataclasses.fields(value)]
        return {type(value).__name__: fields}
    return value


def _decode(value: Any, code: bytes, weights: Array) -> Any:
    if isinstance(value, list):
        return tuple([_decode(item, code, weights) for item in value])
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "bytes":
            return code[slice(*content)]
        case "dtype":
            return DType(content)
        case "json":
            return content
        case "weights":
            return weights
    return _RECORDS[tag](*_decode(content, code, weights))
