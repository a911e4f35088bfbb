"""The threads behind `run_async`."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from lockstep.threads import Threads

# Given the outputs, the caller's own data, and the text of the error, which is empty on success.
Callback = Callable[[list[Any], Any, str], object]

_MOST_THREADS = min(32, (os.cpu_count() or 1) + 4)

_log = logging.getLogger("lockstep")


def run_in_background(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    def work() -> None:
        try:
            outputs, message = run(), ""
        except Exception as error:
            outputs, message = [], str(error) or type(error).__name__
        try:
            callback(outputs, user_data, message)
        except Exception:
            _log.exception("The callback of run_async raised an exception.")

    _executor(os.getpid()).submit(work)


@functools.cache
def _executor(process: int) -> Threads:
    """The pool of this process, as threads do not survive a fork."""
    return Threads(_MOST_THREADS, "lockstep-async")
