"""Serves on one machine: live at once, ready when warm, and drained before it stops."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import uvicorn

from lockstep import system
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.serving.catalog import Catalog, first_failure
from lockstep.serving.connections import Connection
from lockstep.serving.listening import Listener
from lockstep.serving.routes import Application

# Requests that the kernel has accepted need a moment to be read.
_LAST_ARRIVALS_SECONDS = 0.1
MOST_DRAINING_SECONDS = 3600

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Serving:
    """What a server says once it is ready, and after each reload."""

    url: str
    grpc_address: str | None
    versions: dict[str, list[str]]


def serve_here(catalog: Catalog, listener: Listener, announce: Callable[[Serving], None]) -> None:
    """Returns after SIGINT or SIGTERM. SIGHUP reloads the models."""
    with listener.bind() as bound, asyncio.Runner(loop_factory=system.new_event_loop) as runner:
        runner.run(_Lifetime(catalog, listener, announce).run(bound))


class _Http(uvicorn.Server):
    """uvicorn's server, without its signal handlers or its ten wake-ups a second."""

    def __init__(self, config: uvicorn.Config, stopping: asyncio.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._stopping.wait()
        await asyncio.sleep(_LAST_ARRIVALS_SECONDS)


class _Lifetime:
    def __init__(
        self, catalog: Catalog, listener: Listener, announce: Callable[[Serving], None]
    ) -> None:
        self._catalog, self._listener, self._announce = catalog, listener, announce
        self._application = Application(catalog)
        self._stopping, self._reloading = asyncio.Event(), asyncio.Event()

    async def run(self, bound: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for number in system.STOP_SIGNALS:
            system.on_signal(loop, number, self._stop)
        for number in system.RELOAD_SIGNALS:
            system.on_signal(loop, number, self._reloading.set)
        url, (rpc, rpc_address) = self._listener.url(bound.getsockname()[1]), self._open_rpc()
        if rpc is not None:
            await rpc.start()
        http = asyncio.create_task(_Http(self._config(), self._stopping).serve([bound]))
        http.add_done_callback(lambda _: self._stopping.set())
        loading = asyncio.create_task(self._keep_loaded(url, rpc_address))
        loading.add_done_callback(lambda _: self._stopping.set())
        await self._stopping.wait()
        self._catalog.is_draining = True
        self._reloading.set()
        if rpc is not None:
            await self._drain(rpc)
        await http
        # A run goes on even if its client has left.
        while self._catalog.metrics.has_queued():
            await asyncio.sleep(_LAST_ARRIVALS_SECONDS)
        await loading

    async def _drain(self, rpc: Any) -> None:
        """After the last run, gRPC's clients have their timeout for taking the answers."""
        stopped, quiet = asyncio.create_task(rpc.stop(MOST_DRAINING_SECONDS)), 0.0
        while not stopped.done() and quiet <= self._catalog.policy.seconds:
            await asyncio.wait([stopped], timeout=_LAST_ARRIVALS_SECONDS)
            quiet = 0 if self._catalog.metrics.has_queued() else quiet + _LAST_ARRIVALS_SECONDS
        await rpc.stop(0)
        await stopped

    def _stop(self) -> None:
        self._stopping.set()
        # Another Ctrl+C ends the process at once.
        system.reset_signal(asyncio.get_running_loop(), signal.SIGINT)

    def _config(self) -> uvicorn.Config:
        listener = self._listener
        # uvicorn declares a class, and only calls it.
        connect: Any = functools.partial(Connection, self._catalog.policy.seconds)
        return uvicorn.Config(
            self._application,
            interface="asgi3",
            http=connect,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ssl_certfile=listener.certificate,
            ssl_keyfile=listener.key,
        )

    def _open_rpc(self) -> tuple[Any, str | None]:
        listener = self._listener
        if listener.grpc_port is None:
            return None, None
        import grpc

        from lockstep.serving.rpc import new_server

        server = new_server(self._catalog, self._application.budget)
        address = listener.address(listener.grpc_port)
        try:
            if listener.certificate is None:
                port = server.add_insecure_port(address)
            else:
                key, chain = listener.key or listener.certificate, listener.certificate
                pair = key.read_bytes(), chain.read_bytes()
                port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise InvalidArgument(
                f"Cannot listen on {address}. Choose another --grpc-port."
            ) from None
        return server, listener.address(port)

    async def _keep_loaded(self, url: str, rpc_address: str | None) -> None:
        catalog = self._catalog
        if failures := await asyncio.to_thread(catalog.load):
            raise first_failure(failures)
        while not catalog.is_draining:
            self._announce(
                Serving(url, rpc_address, {k: list(x) for k, x in catalog.models.items()})
            )
            await self._reloading.wait()
            self._reloading.clear()
            if not catalog.is_draining:
                await asyncio.to_thread(self._reload)

    def _reload(self) -> None:
        try:
            for name, error in self._catalog.load().items():
                _log.error("The model %r stays as it was, as it cannot be loaded: %s", name, error)
        except (LockstepError, OSError) as error:
            _log.error("The models stay as they were: %s", error)
        except Exception:
            _log.exception("The reload failed.")
