"""The HTTP routes of the Open Inference Protocol, for one model."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import zlib
from dataclasses import dataclass
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

import lockstep
from lockstep.errors import InvalidArgument, OutOfMemory, UnsupportedModel
from lockstep.ray.batching import Batcher
from lockstep.ray.merging import Merger
from lockstep.ray.models import Model, Recipe
from lockstep.ray.protocol import JSON_LENGTH, describe, read_request, write_response

_VERSION = "1"
_MODEL_ROUTE = re.compile(
    r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<action>/ready|/infer|)"
)
_SERVER_ROUTES: dict[str, dict[str, object]] = {
    "/v2": {
        "name": "lockstep",
        "version": lockstep.__version__,
        "extensions": ["binary_tensor_data"],
    },
    "/v2/health/live": {"live": True},
    "/v2/health/ready": {"ready": True},
}
# Tells zlib to take both gzip's header and its own.
_ANY_HEADER = zlib.MAX_WBITS | 32

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Service:
    recipe: Recipe
    name: str
    most_bytes: int


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, cause: str, **headers: str) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


class Endpoint:
    def __init__(self, service: Service) -> None:
        self._service, self.model = service, Model(service.recipe)
        size = service.recipe.batch_size
        self.merger = Merger(self.model, size)
        self._batcher = Batcher(self.merger, size)
        self._metadata: dict[str, object] = {
            "name": service.name,
            "versions": [_VERSION],
            "platform": "onnx_onnxv1",
            "inputs": list(map(describe, self.model.inputs)),
            "outputs": list(map(describe, self.model.outputs)),
        }

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except _Refusal as error:
            return _json({"error": str(error)}, error.status, error.headers)
        except (InvalidArgument, UnsupportedModel) as error:
            return _json({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        except OutOfMemory as error:
            return _json({"error": str(error)}, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        except ClientDisconnect:
            return _json({"error": "The request was cut off."}, HTTPStatus.BAD_REQUEST)
        except Exception as error:
            _log.exception("A request failed.")
            cause = f"lockstep failed with {type(error).__name__}: {error}"
            return _json({"error": cause}, HTTPStatus.INTERNAL_SERVER_ERROR)

    async def _route(self, request: Request) -> Response:
        path, name = request.scope["path"].rstrip("/"), self._service.name
        if path in _SERVER_ROUTES:
            _require_method(request, "GET")
            return _json(_SERVER_ROUTES[path])
        if (route := _MODEL_ROUTE.fullmatch(path)) is None:
            raise _Refusal(
                HTTPStatus.NOT_FOUND,
                f"There is no route {path!r:.100}. Send requests to /v2/models/{name}/infer.",
            )
        if route["name"] != name or route["version"] not in (None, _VERSION):
            raise _Refusal(
                HTTPStatus.NOT_FOUND, f"The only model here is {name!r}, in version {_VERSION}."
            )
        if route["action"] == "/infer":
            _require_method(request, "POST")
            return await self._infer(request)
        _require_method(request, "GET")
        return _json({"name": name, "ready": True} if route["action"] else self._metadata)

    async def _infer(self, request: Request) -> Response:
        body, json_length = await self._read_body(request), request.headers.get(JSON_LENGTH)
        # Large bodies take long to read and write, and must not hold up the health routes.
        inference = await asyncio.to_thread(read_request, self.model, body, json_length)
        results = await self._batcher.run(inference.feed)
        about = {"model_name": self._service.name, "model_version": _VERSION}
        answer, length = await asyncio.to_thread(write_response, about, inference, results)
        if length is None:
            return Response(answer, media_type="application/json")
        headers = {JSON_LENGTH: str(length)}
        return Response(answer, headers=headers, media_type="application/octet-stream")

    async def _read_body(self, request: Request) -> bytes:
        if (declared := request.headers.get("Content-Length", "")).isdecimal():
            self._require_room(int(declared))
        body = bytearray()
        async for chunk in request.stream():
            self._require_room(len(body) + len(chunk))
            body += chunk
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding == "identity":
            return bytes(body)
        if encoding not in ("gzip", "deflate"):
            raise _Refusal(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"The encoding {encoding!r:.40} is unknown here. Use gzip, deflate or none.",
            )
        stream = zlib.decompressobj(_ANY_HEADER)
        try:
            plain = stream.decompress(body, self._service.most_bytes + 1)
        except zlib.error as error:
            raise InvalidArgument(f"The request is not valid {encoding}: {error}.") from None
        self._require_room(len(plain))
        if not stream.eof:
            raise InvalidArgument(f"The request is not valid {encoding}: its checksum is cut off.")
        return plain

    def _require_room(self, size: int) -> None:
        if size > self._service.most_bytes:
            raise _Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request is larger than the limit of {self._service.most_bytes} bytes. "
                "Split it, or start the server with a higher --max-request-mb.",
            )


def _require_method(request: Request, method: str) -> None:
    if request.method != method:
        cause = f"This route takes {method}, not {request.method}."
        raise _Refusal(HTTPStatus.METHOD_NOT_ALLOWED, cause, Allow=method)


def _json(
    content: dict[str, object], status: int = HTTPStatus.OK, headers: dict[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), int(status), headers, "application/json")
