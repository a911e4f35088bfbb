"""uvicorn's HTTP connection, with timeouts for clients that stall outside the application."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# The key of the `Connection` in a request's scope, from when its last byte has been read.
ARRIVED_ON = "lockstep.connection"


class Connection(HttpToolsProtocol):
    """An HTTP connection that drops an idle or stalled client after one to two times `seconds`.

    Load balancers keep idle connections for a minute, and must be the ones to close them.
    """

    def __init__(self, seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._seconds = seconds

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(self._awaited())

    def connection_lost(self, exc: Exception | None) -> None:
        self._alarm.cancel()
        super().connection_lost(exc)

    def on_message_complete(self) -> None:
        self.scope[ARRIVED_ON] = self  # type: ignore[literal-required]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            # uvicorn would also start a timer after each answer, whose work `_look` does.
            self.flow.resume_reading()

    def try_answer(self, scope: Scope, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> bool:
        """Sends a whole 200 in one write, where ASGI takes two and checks each header.

        It declines unless the connection stays open, has room and holds no other request.
        """
        cycle = self.cycle
        is_usual = cycle.scope is scope and cycle.keep_alive and not self.flow.write_paused
        if not is_usual or self.transport.is_closing():
            return False
        cycle.response_started = cycle.response_complete = True
        lines = b"\r\n".join(map(b": ".join, headers))
        self.transport.writelines((b"HTTP/1.1 200 OK\r\n" + lines + b"\r\n\r\n", body))
        self.on_response_complete()
        return True

    def _awaited(self) -> object:
        """Identifies the present wait for the client. None while it is the server's turn."""
        if self.cycle is None:
            return self
        is_due = self.cycle.response_complete or self.transport.get_write_buffer_size()
        return self.cycle if is_due else None

    def _watch(self, awaited: object) -> None:
        self._alarm = asyncio.get_running_loop().call_later(self._seconds, self._look, awaited)

    def _look(self, earlier: object) -> None:
        if (awaited := self._awaited()) is not None and awaited is earlier:
            self.transport.abort()
        else:
            self._watch(awaited)
