"""uvicorn's HTTP connection, with timeouts for clients that stall outside the application."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# The key that a request's scope has from when its last byte has been read.
HAS_ARRIVED = "lockstep.has_arrived"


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
        self.scope[HAS_ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            # uvicorn would also start a timer after each answer, whose work `_look` does.
            self.flow.resume_reading()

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
