"""Receives the bodies of HTTP requests, within bounds on their time and their memory."""

from __future__ import annotations

import asyncio
import zlib
from http import HTTPStatus

from starlette.types import Receive

from lockstep.errors import InvalidArgument
from lockstep.serving.policy import Policy
from lockstep.serving.refusals import Refusal, unavailable

# Tells zlib to take both gzip's header and its own.
_ANY_HEADER = zlib.MAX_WBITS | 32
_LARGEST_BODIES_HELD, _LEAST_BUDGET_BYTES = 16, 256 << 20


class Budget:
    """The bytes that all unanswered requests hold. Only those that have arrived count."""

    def __init__(self, policy: Policy) -> None:
        self.left = max(_LARGEST_BODIES_HELD * policy.most_bytes, _LEAST_BUDGET_BYTES)


class Body:
    """A request's body, which holds its share of the budget until the context ends."""

    def __init__(self, policy: Policy, budget: Budget) -> None:
        self._policy, self._budget, self._held = policy, budget, 0

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *failure: object) -> None:
        self._budget.left += self._held

    def hold(self, size: int) -> None:
        if size > self._budget.left:
            raise unavailable("The requests that wait hold too much memory. Try again later.")
        self._budget.left -= size
        self._held += size

    async def receive(
        self, headers: dict[bytes, bytes], receive: Receive, *, has_arrived: bool = False
    ) -> bytes:
        """The body, decompressed. One that `has_arrived` needs no timer."""
        if has_arrived and b"content-encoding" not in headers:
            return await self._gather(receive)
        if (declared := headers.get(b"content-length", b"")).isdigit():
            self._policy.require_room(int(declared))
        encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"The encoding {encoding!r:.40} is unknown here. Use gzip, deflate or none.",
            )
        try:
            async with asyncio.timeout(self._policy.seconds):
                body = await self._gather(receive)
        except TimeoutError:
            raise Refusal(
                HTTPStatus.REQUEST_TIMEOUT,
                f"The request did not arrive within {self._policy.seconds:g} seconds. Send it "
                "faster, or start the server with a higher --client-timeout.",
                {"Connection": "close"},
            ) from None
        if encoding != "identity":
            body = await asyncio.to_thread(self._decompress, body, encoding)
            self.hold(len(body))
        return body

    async def _gather(self, receive: Receive) -> bytes:
        chunks = []
        while (message := await receive())["type"] == "http.request":
            chunks.append(chunk := message.get("body", b""))
            self._policy.require_room(self._held + len(chunk))
            self.hold(len(chunk))
            if not message.get("more_body"):
                return b"".join(chunks)
        raise InvalidArgument("The request was cut off.")

    def _decompress(self, body: bytes, encoding: str) -> bytes:
        stream = zlib.decompressobj(_ANY_HEADER)
        try:
            plain = stream.decompress(body, self._policy.most_bytes + 1)
        except zlib.error as error:
            raise InvalidArgument(f"The request is not valid {encoding}: {error}.") from None
        self._policy.require_room(len(plain))
        if not stream.eof:
            raise InvalidArgument(f"The request is not valid {encoding}: its checksum is cut off.")
        return plain
