"""The child's side: answers the parent's requests, one after another, until it hangs up."""

from __future__ import annotations

import importlib
import os
import queue
import sys
import threading
import traceback
from typing import IO, TYPE_CHECKING, Any

from . import wire

if TYPE_CHECKING:
    from collections.abc import Callable

    # Tells the parent something right away, which it then knows even if the child crashes.
    Report = Callable[[dict[str, Any]], None]


def serve(module_name: str) -> None:
    """Answers requests, each of which names a function of the module and its arguments."""
    _crash_quietly()
    # Whatever a library prints must not end up among the answers.
    answers, sending = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    # On Windows, loading a library waits for as long as a thread is reading the standard input.
    stream = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_listen, args=[stream, requests], daemon=True).start()
    module = importlib.import_module(f"{__package__}.{module_name}")

    def send(**message: Any) -> None:
        with sending:
            wire.send(answers, message)

    while True:
        request = requests.get()
        function = getattr(module, request.pop("function"))
        try:
            send(result=function(lambda facts: send(report=facts), **request))
        except Exception as error:  # An engine under test may raise anything.
            kind = getattr(error, "kind_of_failure", "error")
            send(failure=kind, message=str(error) or type(error).__name__)
        del request


def _crash_quietly() -> None:
    """Switches off core dumps and dialogs. This Python may not have `lockstep.system`."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _listen(stream: IO[bytes], requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    """Ends the process with its parent, even in the middle of a call."""
    try:
        while True:
            requests.put(wire.receive(stream))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
