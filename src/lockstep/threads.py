"""A thread pool that works while the interpreter exits, and a gate that makes `fork` safe."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from llvmlite.binding import ffi

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Threads(Executor):
    """Up to `most` threads, which end when they run out of work.

    The standard pool refuses all work once the main thread has returned, though others go on.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._jobs: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._working, self._changed = 0, threading.Condition()

    def submit(
        self,
        function: Callable[_Arguments, _Result],
        /,
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._changed:
            self._jobs.append((future, lambda: function(*arguments, **keywords)))
            if self._working < self._most:
                threading.Thread(target=self._work, name=self._name).start()
                self._working += 1
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            if cancel_futures:
                for future, _ in self._jobs:
                    future.cancel()
            self._changed.wait_for(lambda: not wait or self._working <= 0)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._jobs:
                    self._working -= 1
                    self._changed.notify_all()
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


class _ForkGate:
    """A readers-writer lock: loads and compiles share it, and a fork takes it alone.

    A child has only the thread that forked. What another one held stays locked in it for ever:
    a module half imported, a `cached_property`, or LLVM.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._forks = 0

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._inside:
            yield
            return
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._forks)
                self._inside.add(thread)
            yield
        finally:
            with self._changed:
                self._inside.discard(thread)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside <= {threading.get_ident()})
        # A run may link code too, and any thread may free it.
        ffi.lib._lock.__enter__()

    def reopen(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()
        ffi.lib._lock.__exit__(None, None, None)

    def reopen_in_child(self) -> None:
        self._changed, self._forks = threading.Condition(), 1
        self.reopen()


_gate = _ForkGate()
# A fork in another thread waits for the end of this context.
without_forks = _gate.entered

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.close, after_in_parent=_gate.reopen, after_in_child=_gate.reopen_in_child
    )
