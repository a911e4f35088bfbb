"""A bounded queue whose requests share the next run, so that none waits for company."""

from __future__ import annotations

import asyncio
import collections
import math
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.runtime.cpu.pool import use_pools_of
from lockstep.scoring.merging import Merger
from lockstep.scoring.model import Tensors
from lockstep.serving.metrics import Meters
from lockstep.serving.refusals import unavailable


class _Request(NamedTuple):
    feed: Tensors
    answer: asyncio.Future[Tensors]
    arrival: float


class Batcher:
    """Each of the `mergers` has a thread, which ends when nothing refers to the batcher."""

    def __init__(self, mergers: Sequence[Merger], most_queued: int, meters: Meters) -> None:
        self._mergers, self._most_queued, self._meters = mergers, most_queued, meters
        self._lock = threading.Lock()
        self._waiting: collections.deque[_Request] = collections.deque()
        self._idle = list(reversed(range(len(mergers))))
        # An executor's futures and conditions would take as long as the rest of a request.
        self._calls = [queue.SimpleQueue[Batcher | None]() for _ in mergers]
        for worker, calls in enumerate(self._calls):
            arguments = worker, calls
            threading.Thread(target=_attend, args=arguments, name="lockstep", daemon=True).start()
            weakref.finalize(self, calls.put, None)

    async def run(self, feed: Tensors) -> Tensors:
        if self._meters.queued >= self._most_queued:
            raise unavailable(
                f"{self._most_queued} requests wait for this model already. Try again later, or "
                "start the server with a higher --max-queue."
            )
        loop = asyncio.get_running_loop()
        request = _Request(feed, loop.create_future(), time.perf_counter())
        self._meters.queued += 1
        with self._lock:
            self._waiting.append(request)
            if self._idle:
                # Requests that arrive in this turn of the loop come along.
                loop.call_soon(self._calls[self._idle.pop()].put, self)
        return await request.answer

    def work(self, worker: int) -> None:
        while taken := self._take(worker):
            now, loop, left = time.perf_counter(), taken[0].answer.get_loop(), {}
            for position, request in enumerate(taken):
                self._meters.queue_seconds.observe(now - request.arrival)
                left[position] = request.answer
            try:
                for outcomes in self._mergers[worker].each_run([x.feed for x in taken]):
                    answers = [(left.pop(position), x) for position, x in outcomes.items()]
                    loop.call_soon_threadsafe(self._settle, answers)
            except Exception as error:
                loop.call_soon_threadsafe(self._settle, [(x, error) for x in left.values()])

    def _take(self, worker: int) -> list[_Request]:
        """The worker's share of what waits. With none, it is idle."""
        with self._lock:
            share = math.ceil(len(self._waiting) / len(self._mergers))
            count, taken = min(share, self._mergers[worker].most_rows), list[_Request]()
            while self._waiting and len(taken) < count:
                request = self._waiting.popleft()
                if request.answer.cancelled():
                    request.answer.get_loop().call_soon_threadsafe(self._release, 1)
                else:
                    taken.append(request)
            if not taken:
                self._idle.append(worker)
            return taken

    def _settle(
        self, answers: Sequence[tuple[asyncio.Future[Tensors], Tensors | Exception]]
    ) -> None:
        self._release(len(answers))
        for answer, outcome in answers:
            if answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

    def _release(self, count: int) -> None:
        self._meters.queued -= count


def _attend(worker: int, calls: queue.SimpleQueue[Batcher | None]) -> None:
    use_pools_of(worker)
    while batcher := calls.get():
        batcher.work(worker)
        del batcher
