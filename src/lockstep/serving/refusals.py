"""Why a request is not answered, as an HTTP status. gRPC's codes derive from it."""

from __future__ import annotations

import logging
from http import HTTPStatus

from lockstep.errors import InvalidArgument, OperatorError, OutOfMemory, UnsupportedModel

_log = logging.getLogger("lockstep")


class Refusal(Exception):
    def __init__(
        self, status: HTTPStatus, cause: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


def unavailable(cause: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, cause, {"Retry-After": "1"})


def refusal_for(error: Exception) -> Refusal:
    """The refusal for an error, which is logged too if it is no fault of the client's."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InvalidArgument | UnsupportedModel):
        return Refusal(HTTPStatus.BAD_REQUEST, str(error))
    if isinstance(error, OutOfMemory):
        return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))
    _log.error("A request failed.", exc_info=error)
    blame = (
        "" if isinstance(error, OperatorError) else f"lockstep failed with {type(error).__name__}: "
    )
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"{blame}{error}")
