"""Who may send requests, and how large, how many and how slow they may be."""

from __future__ import annotations

import hmac
from dataclasses import dataclass, field
from http import HTTPStatus

from lockstep.serving.refusals import Refusal


@dataclass(frozen=True)
class Policy:
    """A server's limits. `most_queued` bounds the unanswered requests for a model's version.

    `seconds` is the time that a client has for sending a request, and for taking its answer.
    """

    token: str | None = field(default=None, repr=False)
    most_bytes: int = 64 << 20
    most_queued: int = 1024
    seconds: float = 60.0

    def authorize(self, header: str | None) -> None:
        """Refuses a request whose `Authorization` header lacks the token."""
        if self.token is None:
            return
        scheme, _, given = (header or "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self.token.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(
                HTTPStatus.UNAUTHORIZED,
                "This server needs its token, in the header `Authorization: Bearer TOKEN`.",
                {"WWW-Authenticate": "Bearer"},
            )

    def require_room(self, size: int) -> None:
        if size > self.most_bytes:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request is larger than the limit of {self.most_bytes} bytes. "
                "Split it, or start the server with a higher --max-request-mb.",
            )
