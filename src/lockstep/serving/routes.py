"""The ASGI application: the HTTP routes of the Open Inference Protocol, and `/metrics`."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from lockstep.errors import InvalidArgument, LockstepError
from lockstep.serving.bodies import Body, Budget
from lockstep.serving.catalog import SERVER, Catalog, first_failure
from lockstep.serving.connections import HAS_ARRIVED
from lockstep.serving.protocol import JSON_LENGTH_KEY, by_effort, writing_effort
from lockstep.serving.refusals import Refusal, refusal_for

_INFER = re.compile("/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/*")

_Handler = Callable[[Request], Awaitable[Response]]


class Application:
    """The ASGI application. `cannot_load` answers a reload that would not reach all replicas."""

    def __init__(self, catalog: Catalog, cannot_load: str | None = None) -> None:
        self._catalog, self._cannot_load = catalog, cannot_load
        self.budget = Budget(catalog.policy)
        models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        guarded = self._guarded
        routes = [
            # Probes cannot keep a secret, and learn nothing here.
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            *(Route(f"{x}/ready", guarded(self._model_ready)) for x in models),
            *(Route(x, guarded(self._metadata)) for x in models),
            Route("/v2", guarded(self._server)),
            Route("/v2/repository/index", guarded(self._index), methods=["POST"]),
            Route("/v2/repository/models/{name}/load", guarded(self._load), methods=["POST"]),
            Route("/metrics", guarded(self._metrics)),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        try:
            if found := _INFER.fullmatch(scope["path"]):
                return await self._infer(scope, receive, send, found[1], found[2])
            # With an `app` in the scope, the router raises its refusals and does not send them.
            scope["app"], scope["path"] = self, scope["path"].rstrip("/")
            return await self._router(scope, receive, send)
        except HTTPException as error:
            refusal = _of_the_router(error, scope)
        except Exception as error:
            refusal = refusal_for(error)
        answer = _json({"error": str(refusal)}, refusal.status, refusal.headers)
        return await answer(scope, receive, send)

    def _guarded(self, handler: _Handler) -> _Handler:
        async def authorized(request: Request) -> Response:
            self._catalog.policy.authorize(request.headers.get("authorization"))
            return await handler(request)

        return authorized

    async def _infer(
        self, scope: Scope, receive: Receive, send: Send, name: str, version: str | None
    ) -> None:
        """In plain ASGI and few calls, as each run leaves all of this code out of the caches."""
        if scope["method"] != "POST":
            raise HTTPException(HTTPStatus.METHOD_NOT_ALLOWED, headers={"Allow": "POST"})
        catalog, headers = self._catalog, dict(scope["headers"])
        start, served, length = time.perf_counter(), None, headers.get(JSON_LENGTH_KEY)
        try:
            catalog.policy.authorize(headers.get(b"authorization", b"").decode("latin-1"))
            served = catalog.find(name, version)
            reader, writer = served.reader, served.writer
            with Body(catalog.policy, self.budget) as held:
                body = await held.receive(headers, receive, has_arrived=HAS_ARRIVED in scope)
                inference = reader.recall(body, length) or await by_effort(
                    reader.effort(len(body), is_raw=length is not None), reader.read, body, length
                )
                results = await served.batcher.run(inference.feed)
            fields, body = writer.recall(inference, results) or await by_effort(
                writing_effort(inference, results), writer.write, inference, results
            )
        except Exception as error:
            raise catalog.refuse("http", served, error) from None
        served.meters.count_success("http", start)
        await send({"type": "http.response.start", "status": 200, "headers": [*fields]})
        await send({"type": "http.response.body", "body": body})

    async def _live(self, request: Request) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request) -> Response:
        try:
            self._catalog.require_ready()
        except Refusal as refusal:
            return _json({"ready": False, "error": str(refusal)}, refusal.status)
        return _json({"ready": True})

    async def _model_ready(self, request: Request) -> Response:
        return _json({"name": self._catalog.find(*_model_of(request)).name, "ready": True})

    async def _metadata(self, request: Request) -> Response:
        return _json(self._catalog.metadata(*_model_of(request)))

    async def _server(self, request: Request) -> Response:
        return _json(SERVER)

    async def _index(self, request: Request) -> Response:
        fault = self._catalog.device_fault
        state = {"state": "READY"} if fault is None else {"state": "UNAVAILABLE", "reason": fault}
        loaded = [
            {"name": name, "version": version, **state}
            for name, versions in self._catalog.models.items()
            for version in versions
        ]
        failed = [
            {"name": name, "state": "UNAVAILABLE", "reason": str(error)}
            for name, error in self._catalog.failures.items()
        ]
        return _json(loaded + failed)

    async def _load(self, request: Request) -> Response:
        if self._cannot_load is not None:
            raise InvalidArgument(self._cannot_load)
        with Body(self._catalog.policy, self.budget) as held:
            body = await held.receive(dict(request.headers.raw), request.receive)
        if b"".join(body.split()) not in (b"", b"{}"):
            raise InvalidArgument("Models are loaded from their files alone. Send no body.")
        try:
            failures = await asyncio.to_thread(self._catalog.load, request.path_params["name"])
        except (LockstepError, OSError) as error:
            raise InvalidArgument(str(error)) from None
        if failures:
            raise InvalidArgument(str(first_failure(failures)))
        return _json({})

    async def _metrics(self, request: Request) -> Response:
        text = self._catalog.metrics.exposition()
        return Response(text, media_type="text/plain; version=0.0.4")


def _model_of(request: Request) -> tuple[str, str | None]:
    return request.path_params["name"], request.path_params.get("version")


def _of_the_router(error: HTTPException, scope: Scope) -> Refusal:
    headers = dict(error.headers or {})
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        cause = f"This route takes {headers['Allow']}, not {scope['method']}."
    else:
        cause = f"There is no route {scope['path']!r:.100}. Send requests to /v2/models/NAME/infer."
    return Refusal(HTTPStatus(error.status_code), cause, headers)


def _json(
    content: object, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), int(status), headers, "application/json")
