"""Opens a model, and explains what a file is when it is not one."""

from __future__ import annotations

import contextlib
from copy import deepcopy
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from lockstep.compiler.frontend.convert import Converter, canonical_domain, check_closed, opsets_of
from lockstep.compiler.frontend.functions import check_functions
from lockstep.compiler.frontend.lookalikes import HEAD_BYTES, describe_file, known_format
from lockstep.compiler.frontend.model import DEFAULT_DOMAIN, Body, Model
from lockstep.compiler.frontend.names import printable, text_of
from lockstep.compiler.frontend.protos import all_graphs
from lockstep.compiler.frontend.tensors import TensorReader
from lockstep.compiler.frontend.wire import parse_in_place
from lockstep.errors import InvalidGraph, InvalidProtobuf, UnsupportedModel
from lockstep.program.signature import Metadata
from lockstep.store.source import Source

# Protobuf's own limits.
MOST_BYTES, MOST_SUBGRAPH_DEPTH = (1 << 31) - 1, 30
_WORTH_PARSING_IN_PLACE = 1 << 20


def load_model(given: Source | Path | bytes) -> Model:
    """Parses and checks a model, or the portable model in an engine."""
    source = Source.of(given)
    if source.size > MOST_BYTES:
        problem = "larger than protobuf allows. Save its weights as external data"
        kind = known_format(source.head(HEAD_BYTES)) or problem
        raise InvalidProtobuf(f"{source.subject}, with {source.size} bytes, is {kind}.")
    reader = TensorReader(source)
    proto = _parse(reader.own_bytes.data, source.subject)
    reader.override(all_graphs(proto.graph))
    opsets = opsets_of(proto.opset_import)
    labels: list[str] = []
    body = Converter(reader, labels).graph(proto.graph)
    check_closed(body, labels)
    # Copies, since a part of a message keeps all of the message's memory alive.
    functions = {
        (canonical_domain(f.domain), text_of(f.name), text_of(f.overload)): deepcopy(f)
        for f in proto.functions
    }
    check_functions(functions, body, reader)
    _check_interface(body, opsets)
    denotations = {
        text_of(x.name): tuple(text_of(d.denotation).lower() for d in x.type.tensor_type.shape.dim)
        for x in proto.graph.input
    }
    return Model(
        body=body,
        opsets=opsets,
        functions=functions,
        labels=tuple(labels),
        reader=reader,
        metadata=_metadata(proto),
        denotations=denotations,
        user_operators=source.operators,
    )


def _metadata(proto: onnx.ModelProto) -> Metadata:
    def text(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="replace")

    return Metadata(
        producer_name=text(proto.producer_name),
        graph_name=text(proto.graph.name),
        domain=text(proto.domain),
        description=text(proto.doc_string),
        graph_description=text(proto.graph.doc_string),
        version=proto.model_version if proto.HasField("model_version") else (1 << 63) - 1,
        custom_metadata_map={text(x.key): text(x.value) for x in proto.metadata_props},
    )


def _check_interface(body: Body, opsets: dict[str, int]) -> None:
    if DEFAULT_DOMAIN not in opsets and any(x.domain == DEFAULT_DOMAIN for x in body.all_nodes()):
        raise InvalidGraph(
            "The model does not say which opset it uses. Its end may be cut off: fetch it again, "
            "or add an `opset_import`."
        )
    for port in body.inputs:
        if port.type.kind == "tensor" and port.type.dtype is None:
            raise InvalidGraph(
                f"Input {printable(port.name)} has no element type. Declare it as a dense tensor."
            )


def _parse(content: memoryview, subject: str) -> onnx.ModelProto:
    if len(content) >= _WORTH_PARSING_IN_PLACE:
        with contextlib.suppress(ValueError, DecodeError):
            if (slim := parse_in_place(content)).HasField("graph"):
                return slim
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(bytes(content))
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnsupportedModel(
                f"{subject} nests subgraphs more than {MOST_SUBGRAPH_DEPTH} deep, which protobuf "
                "cannot read. Move the inner ones into functions."
            ) from None
    else:
        if proto.HasField("graph"):
            return proto
    raise InvalidProtobuf(f"{subject} is {describe_file(bytes(content))}.")
