"""Closes HTTP connections that stall outside the application, for which uvicorn has no timeout."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    """A client that sends no whole header, or takes no answer, has one to two times `seconds`."""

    class Impatient(HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watch(self._awaited())

        def connection_lost(self, exc: Exception | None) -> None:
            self._alarm.cancel()
            super().connection_lost(exc)

        def _awaited(self) -> object:
            """Identifies the present wait for the client. None while it is the server's turn."""
            if self.cycle is None:
                return self
            is_due = self.cycle.response_complete or self.transport.get_write_buffer_size()
            return self.cycle if is_due else None

        def _watch(self, awaited: object) -> None:
            self._alarm = asyncio.get_running_loop().call_later(seconds, self._look, awaited)

        def _look(self, earlier: object) -> None:
            if (awaited := self._awaited()) is not None and awaited is earlier:
                self.transport.abort()
            else:
                self._watch(awaited)

    return Impatient
