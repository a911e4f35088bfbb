"""A Program as sections of a container: its records as JSON, its code, and its weights."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

from lockstep.dtypes import DType
from lockstep.errors import NoSuchFile
from lockstep.program import program, signature, steps
from lockstep.program.program import Program, Weight
from lockstep.store.container import Container, ContainerWriter

_RECORDS = {
    name: record
    for module in (program, signature, steps)
    for name, record in vars(module).items()
    if isinstance(record, type) and dataclasses.is_dataclass(record)
}


def write_program(
    writer: ContainerWriter, compiled: Program, elsewhere: Collection[str] = ()
) -> dict[str, Any]:
    """Writes a Program's sections, and gives their numbers. Weights `elsewhere` get None."""
    code = bytearray()
    records = json.dumps(_encode(compiled, code), separators=(",", ":")).encode()
    return {
        "records": writer.add(records),
        "code": writer.add(bytes(code)),
        "weights": {
            x.digest: None if x.digest in elsewhere else writer.add(x.content)
            for x in compiled.weights
        },
    }


def read_program(
    container: Container,
    sections: Mapping[str, Any],
    loaded: MutableMapping[str, Weight],
    others: Iterable[tuple[Container, Mapping[str, Any]]] = (),
) -> Program:
    """Reads a Program, with weights that are `loaded`, in its own sections, or in `others`."""
    records, code = (container.section(sections[name]).tobytes() for name in ("records", "code"))
    weights = {x: known for x in sections["weights"] if (known := loaded.get(x))}
    for holder, held in itertools.chain([(container, sections)], others):
        lacking = sections["weights"].keys() - weights.keys()
        numbers = {x: at for x in lacking if (at := held["weights"].get(x)) is not None}
        contents = holder.weights(numbers.values())
        weights |= {x: loaded.setdefault(x, Weight(x, contents[at])) for x, at in numbers.items()}
        if len(numbers) == len(lacking):
            break
    else:
        raise NoSuchFile("The file that held some of a Program's weights is gone.")
    compiled: Program = _decode(json.loads(records), code, weights)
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
        case Weight():
            return {"weight": value.digest}
    if dataclasses.is_dataclass(value):
        fields = [_encode(getattr(value, field.name), code) for field in dataclasses.fields(value)]
        return {type(value).__name__: fields}
    return value


def _decode(value: Any, code: bytes, weights: Mapping[str, Weight]) -> Any:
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
        case "weight":
            return weights[content]
    return _RECORDS[tag](*_decode(content, code, weights))
