"""What a model says about itself beside its graph. Only a compile imports this module."""

from __future__ import annotations

import contextlib
import dataclasses

import onnx

from lockstep.compiler.frontend.model import Model
from lockstep.compiler.frontend.wire import fields
from lockstep.program.signature import Metadata, Port
from lockstep.program.target import Options

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_BULK_OF_A_MODEL = (_GRAPH, onnx.ModelProto.FUNCTIONS_FIELD_NUMBER)
_BULK_OF_A_GRAPH = (
    onnx.GraphProto.NODE_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.GraphProto.SPARSE_INITIALIZER_FIELD_NUMBER,
)


def metadata_of(outline: onnx.ModelProto) -> Metadata:
    return Metadata(
        _text(outline.producer_name),
        _text(outline.graph.name),
        _text(outline.domain),
        _text(outline.doc_string),
        _text(outline.graph.doc_string),
        outline.model_version if outline.HasField("model_version") else (1 << 63) - 1,
        {_text(entry.key): _text(entry.value) for entry in outline.metadata_props},
    )


def with_fixed_dimensions(model: Model, outline: onnx.ModelProto, options: Options) -> Model:
    """The inputs' free dimensions get the sizes that the options choose for them."""
    by_name, by_denotation = dict(options.sizes_by_name), dict(options.sizes_by_denotation)
    declared = {info.name: info.type.tensor_type.shape.dim for info in outline.graph.input}

    def fixed(port: Port) -> Port:
        if not port.type.shape:
            return port
        shape = tuple(
            extent
            if isinstance(extent, int)
            else by_name.get(extent or "", by_denotation.get(dimension.denotation.lower(), extent))
            for extent, dimension in zip(port.type.shape, declared[port.name], strict=True)
        )
        return dataclasses.replace(port, type=dataclasses.replace(port.type, shape=shape))

    if not (by_name or by_denotation):
        return model
    body = dataclasses.replace(model.body, inputs=tuple(map(fixed, model.body.inputs)))
    return dataclasses.replace(model, body=body)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def read_outline(content: memoryview) -> onnx.ModelProto:
    """A model that has parsed before, without its nodes and weights, which are never touched."""
    outline = onnx.ModelProto()
    # ONNX has no groups, so what follows one is not its own.
    with contextlib.suppress(ValueError):
        for field in fields(content, 0, len(content)):
            if field.number == _GRAPH and field.is_bytes:
                for inner in fields(content, field.payload, field.end):
                    if inner.number not in _BULK_OF_A_GRAPH:
                        outline.graph.MergeFromString(bytes(content[inner.start : inner.end]))
            elif field.number not in _BULK_OF_A_MODEL:
                outline.MergeFromString(bytes(content[field.start : field.end]))
    return outline
