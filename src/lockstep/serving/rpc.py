"""The gRPC form of the Open Inference Protocol."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument
from lockstep.scoring.model import Model, TensorPort, Tensors
from lockstep.serving.bodies import Body, Budget
from lockstep.serving.catalog import SERVER, Catalog, Served
from lockstep.serving.messages import message_classes
from lockstep.serving.protocol import (
    Inference,
    by_effort,
    describe,
    read_inference,
    writing_effort,
)
from lockstep.serving.refusals import Refusal, refusal_for
from lockstep.serving.tensors import to_bytes
from lockstep.text import harmless

_SERVICE = "inference.GRPCInferenceService"
_NAMED = ["string name", "string version"]
_TENSOR = ["string name", "string datatype", "int64[] shape"]
_HEADER = ["string model_name", "string model_version", "string id", "Entry[] parameters"]
# On the wire, a map is a list of entries, and only the numbers and types of fields count.
MESSAGES = message_classes(
    {
        "ServerLiveRequest": [],
        "ServerLiveResponse": ["bool live"],
        "ServerReadyRequest": [],
        "ServerReadyResponse": ["bool ready"],
        "ModelReadyRequest": _NAMED,
        "ModelReadyResponse": ["bool ready"],
        "ServerMetadataRequest": [],
        "ServerMetadataResponse": [*_NAMED, "string[] extensions"],
        "ModelMetadataRequest": _NAMED,
        "ModelMetadataResponse": [
            *("string name", "string[] versions", "string platform"),
            *("Tensor[] inputs", "Tensor[] outputs"),
        ],
        "ModelInferRequest": [*_HEADER, "Tensor[] inputs", "Wanted[] outputs", "bytes[] raw"],
        "ModelInferResponse": [*_HEADER, "Tensor[] outputs", "bytes[] raw"],
        "Tensor": [*_TENSOR, "Entry[] parameters", "Contents contents"],
        "Wanted": ["string name", "Entry[] parameters"],
        "Entry": ["string key", "Parameter value"],
        "Parameter": ["bool flag", "int64 integer", "string text", "double real", "uint64 count"],
        "Contents": [
            *("bool[] bools", "int32[] ints", "int64[] longs", "uint32[] uints", "uint64[] ulongs"),
            *("float[] floats", "double[] doubles", "bytes[] texts"),
        ],
    }
)
_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
# Clients refuse trailers above 8 KiB, and a character may take nine bytes in them.
_MOST_DETAILS = 800
_LARGEST_MESSAGE_BYTES = 2**31 - 1
# Their requests have no fields.
_OPEN_TO_ALL = ("ServerLive", "ServerReady")

_Method = Callable[[Any], Awaitable[dict[str, Any]]]


def new_server(catalog: Catalog, budget: Budget) -> Any:
    """A `grpc.aio` server that has no port yet."""
    policy, service = catalog.policy, _Service(catalog, budget)
    milliseconds = int(1000 * policy.seconds)
    options = {
        "grpc.max_receive_message_length": min(policy.most_bytes, _LARGEST_MESSAGE_BYTES),
        # Otherwise a second server would silently get half of this one's connections.
        "grpc.so_reuseport": 0,
        "grpc.server_handshake_timeout_ms": milliseconds,
    }
    methods: dict[str, _Method] = {
        "ServerLive": service.live,
        "ServerReady": service.ready,
        "ModelReady": service.model_ready,
        "ServerMetadata": service.server_metadata,
        "ModelMetadata": service.model_metadata,
        "ModelInfer": service.infer,
    }
    handlers = {name: _handler(name, x, catalog) for name, x in methods.items()}
    generic = grpc.method_handlers_generic_handler(_SERVICE, handlers)
    return grpc.aio.server(handlers=[generic], options=list(options.items()))


def _handler(name: str, method: _Method, catalog: Catalog) -> Any:
    """The request is read as a stream, which is the same on the wire, to time a slow one out."""
    asked, answered = MESSAGES[f"{name}Request"], MESSAGES[f"{name}Response"]

    async def handle(_: Any, context: Any) -> bytes:
        try:
            content = b"" if name in _OPEN_TO_ALL else await _receive(name, catalog, context)
            return bytes(answered(**await method(_parse(asked, content))).SerializeToString())
        except TimeoutError:
            code, cause = grpc.StatusCode.DEADLINE_EXCEEDED, "The request did not arrive in time."
        except Exception as error:
            refusal = refusal_for(error)
            code, cause = _CODES.get(refusal.status, grpc.StatusCode.INTERNAL), str(refusal)
        await context.abort(code, harmless(cause[:_MOST_DETAILS]))
        raise AssertionError("`abort` raises")

    return grpc.stream_unary_rpc_method_handler(handle)


async def _receive(name: str, catalog: Catalog, context: Any) -> Any:
    """Only a client with the token has its request read, which takes memory."""
    try:
        catalog.policy.authorize(dict(context.invocation_metadata()).get("authorization"))
    except Refusal as refusal:
        raise catalog.refuse("grpc", None, refusal) if name == "ModelInfer" else refusal from None
    return await asyncio.wait_for(context.read(), catalog.policy.seconds)


def _parse(kind: Any, content: Any) -> Any:
    try:
        return kind.FromString(content)
    except (DecodeError, TypeError):
        raise InvalidArgument(f"The request is no {kind.DESCRIPTOR.name}.") from None


class _Service:
    def __init__(self, catalog: Catalog, budget: Budget) -> None:
        self._catalog, self._budget, self._policy = catalog, budget, catalog.policy

    async def live(self, request: Any) -> dict[str, Any]:
        return {"live": True}

    async def ready(self, request: Any) -> dict[str, Any]:
        with contextlib.suppress(Refusal):
            self._catalog.require_ready()
            return {"ready": True}
        return {"ready": False}

    async def model_ready(self, request: Any) -> dict[str, Any]:
        with contextlib.suppress(Refusal):
            self._catalog.find(request.name, request.version)
            return {"ready": True}
        return {"ready": False}

    async def server_metadata(self, request: Any) -> dict[str, Any]:
        return SERVER

    async def model_metadata(self, request: Any) -> dict[str, Any]:
        return self._catalog.metadata(request.name, request.version)

    async def infer(self, request: Any) -> dict[str, Any]:
        start, served = time.perf_counter(), None
        try:
            served = self._catalog.find(request.model_name, request.model_version)
            answer = await self._run(request, served)
        except Exception as error:
            raise self._catalog.refuse("grpc", served, error) from None
        served.meters.count_success("grpc", start)
        return answer

    async def _run(self, request: Any, served: Served) -> dict[str, Any]:
        with Body(self._policy, self._budget) as held:
            held.hold(size := request.ByteSize())
            effort = served.reader.effort(size, is_raw=bool(request.raw))
            inference = await by_effort(effort, _read, served.model, request)
            results = await served.batcher.run(inference.feed)
        outputs = await by_effort(writing_effort(inference, results), _write, inference, results)
        return {
            "model_name": served.name,
            "model_version": served.version,
            "id": request.id,
        } | outputs


def _read(model: Model, request: Any) -> Inference:
    """By way of the HTTP form, so that both are held to the same rules."""
    if request.raw and len(request.raw) != len(request.inputs):
        raise InvalidArgument(
            f"There are {len(request.raw)} raw_input_contents for {len(request.inputs)} inputs."
        )
    inputs, raw = [], []
    for position, tensor in enumerate(request.inputs):
        entry = _entry(tensor)
        entry.update(datatype=tensor.datatype, shape=list(tensor.shape))
        lists = [values for _, values in tensor.contents.ListFields()]
        if len(lists) + bool(request.raw) > 1:
            raise InvalidArgument(f"Input {tensor.name!r} has its elements twice. Keep one form.")
        if request.raw or tensor.contents.texts:
            texts = np.array(list(tensor.contents.texts), object)
            raw.append(request.raw[position] if request.raw else to_bytes(texts))
            entry["parameters"]["binary_data_size"] = len(raw[-1])
        else:
            entry["data"] = list(lists[0]) if lists else []
        inputs.append(entry)
    wanted = {"inputs": inputs, "outputs": list(map(_entry, request.outputs))}
    all_raw = {"parameters": {"binary_data_output": True}}
    return read_inference(model, wanted | all_raw, memoryview(b"".join(raw)))


def _entry(message: Any) -> dict[str, Any]:
    parameters = {x.key: value for x in message.parameters for _, value in x.value.ListFields()}
    return {"name": message.name, "parameters": parameters}


def _write(inference: Inference, results: Tensors) -> dict[str, Any]:
    arrays = {name: results[name] for name in inference.outputs}
    ports = [TensorPort(name, DType.of(x.dtype), x.shape) for name, x in arrays.items()]
    return {"outputs": list(map(describe, ports)), "raw": list(map(to_bytes, arrays.values()))}
