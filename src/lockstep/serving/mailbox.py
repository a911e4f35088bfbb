"""Calls a function on an event loop, from a thread that is about to sleep.

`call_soon_threadsafe` wakes the loop with the GIL held, so the loop's thread sleeps again until it
gets that, which doubles a request's context switches. A write to a pipe releases the GIL first.
"""

from __future__ import annotations

import asyncio
import collections
import os
import weakref
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Callable
from typing import Any

Post = Callable[[Callable[[Any], None], Any], object]

_MOST_SIGNALS_READ = 256


class _Mailbox:
    """A queue of calls with a pipe that wakes the loop. It lives as long as its loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._calls: collections.deque[tuple[Callable[[Any], None], Any]] = collections.deque()
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            weakref.finalize(self, os.close, end).atexit = False
        loop.add_reader(self._reader, self._deliver)

    def post(self, function: Callable[[Any], None], argument: Any) -> None:
        self._calls.append((function, argument))
        os.write(self._writer, b"\0")

    def _deliver(self) -> None:
        for _ in os.read(self._reader, _MOST_SIGNALS_READ):
            function, argument = self._calls.popleft()
            function(argument)


_posts = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Post]()


def post_to(loop: asyncio.AbstractEventLoop) -> Post:
    """What takes the place of its `call_soon_threadsafe`. Ask for it on the loop's thread."""
    if (post := _posts.get(loop)) is None:
        # Windows' loop cannot watch a pipe.
        if isinstance(loop, BaseProactorEventLoop):
            return loop.call_soon_threadsafe
        post = _posts[loop] = _Mailbox(loop).post
    return post
