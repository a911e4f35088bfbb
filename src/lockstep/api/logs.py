"""Applies onnxruntime's severities to the `lockstep` logger, and keeps the log of sessions."""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import os
from collections.abc import Iterator

from lockstep.api import SESSION_LOG_VARIABLE
from lockstep.errors import InvalidArgument

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_lowest = contextvars.ContextVar("lowest_level", default=logging.NOTSET)

logging.getLogger("lockstep").addFilter(lambda record: record.levelno >= _lowest.get())


def set_default_logger_severity(level: int, /) -> None:
    """Sets the log level: 0 is verbose, 1 information, 2 warnings, 3 errors, and 4 fatal ones."""
    if not 0 <= level < len(_LEVELS):
        raise InvalidArgument(f"The severity must be from 0 to 4, not {level}.")
    logging.getLogger("lockstep").setLevel(_LEVELS[level])


def set_default_logger_verbosity(level: int, /) -> None:
    """Has no effect: the severity 0 shows everything."""


@contextlib.contextmanager
def severity(level: int) -> Iterator[None]:
    """Hides what is below a session's `log_severity_level`."""
    if not -1 <= level < len(_LEVELS):
        raise InvalidArgument(f"log_severity_level must be from -1 to 4, not {level}.")
    token = _lowest.set(logging.NOTSET if level < 0 else _LEVELS[level])
    try:
        yield
    finally:
        _lowest.reset(token)


def note_session(model: str | None, device: str, precision: str) -> None:
    """Adds a line to the file that the variable names, which shows that a redirect has worked."""
    if path := os.environ.get(SESSION_LOG_VARIABLE):
        line = json.dumps({"model": model, "device": device, "precision": precision})
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as log:
            log.write(f"{line}\n")
