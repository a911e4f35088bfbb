"""uvicorn's HTTP connection, with the limits and timeouts that lie outside the application."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# The key that a request's scope has from when its last byte has been read.
HAS_ARRIVED = "lockstep.has_arrived"
_MOST_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """An HTTP connection that drops an idle or stalled client after one to two times `seconds`.

    Load balancers keep idle connections for a minute, and must be the ones to close them.
    """

    def __init__(self, seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._seconds, self._header_bytes, self._is_declined = seconds, 0, False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._watch(self._awaited())

    def connection_lost(self, exc: Exception | None) -> None:
        self._alarm.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("This is no valid HTTP/1.1 request.")
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"Headers may have up to {_MOST_HEADER_BYTES} bytes.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again: a request that offers an upgrade, without that.

        Java's client offers HTTP/2 by default, and the parser would skip the request's body.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self._is_declined:
                raise httptools.HttpParserError from None
            parser, self.parser = self.parser, httptools.HttpRequestParser(self)
            version = parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._is_declined = self.parser.should_upgrade() and b"upgrade" in dict(self.headers)
        if not self._is_declined:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_declined:
            self.scope[HAS_ARRIVED] = True  # type: ignore[literal-required]
            super().on_message_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self._expect_no_goodbye()

    def _expect_no_goodbye(self) -> None:
        """TLS would wait half a minute for the client's, and then drop what is still unsent."""
        own = self._socket
        if self.scheme == "https" and self.transport.is_closing() and own is not None:
            with contextlib.suppress(OSError), own.dup() as same:
                same.shutdown(socket.SHUT_RD)

    def on_response_complete(self) -> None:
        if HAS_ARRIVED in self.scope:
            self._expect_no_goodbye()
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
