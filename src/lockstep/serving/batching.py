"""A bounded queue whose requests share the next run, so that none waits for company."""

from __future__ import annotations

import asyncio
import collections
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.runtime.cpu.pool import use_pools_of
from lockstep.scoring.merging import Merger
from lockstep.scoring.model import Tensors
from lockstep.serving.mailbox import Post, post_to
from lockstep.serving.metrics import Meters
from lockstep.serving.refusals import unavailable


class _Request(NamedTuple):
    feed: Tensors
    answer: asyncio.Future[Tensors]
    arrival: float
    post: Post


_Answers = Sequence[tuple[asyncio.Future[Tensors], Tensors | Exception]]


class Batcher:
    """A dynamic batcher. Each merger has a thread, which ends once nothing refers to this."""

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
        request = _Request(feed, loop.create_future(), time.perf_counter(), post_to(loop))
        self._meters.queued += 1
        with self._lock:
            self._waiting.append(request)
            if self._idle:
                # Requests that arrive in this turn of the loop come along.
                loop.call_soon(self._calls[self._idle.pop()].put, self)
        return await request.answer

    def work(self, worker: int) -> None:
        merger, taken = self._mergers[worker], self._take(worker)
        while taken:
            if len(taken) > 1:
                self._run_together(merger, taken)
                taken = self._take(worker)
                continue
            feed, answer, _, post = taken[0]
            try:
                outcome: Tensors | Exception = merger.run_alone(feed)
            except Exception as error:
                outcome = error
            if taken := self._take(worker):
                # This keeps the GIL, so that the next run starts before the loop writes.
                post = answer.get_loop().call_soon_threadsafe
            post(self._settle, [(answer, outcome)])

    def _run_together(self, merger: Merger, taken: list[_Request]) -> None:
        """Each is answered as soon as its own run has ended."""
        loop, left = taken[0].answer.get_loop(), dict(enumerate(x.answer for x in taken))
        try:
            for outcomes in merger.each_run([x.feed for x in taken]):
                answers = [(left.pop(position), x) for position, x in outcomes.items()]
                loop.call_soon_threadsafe(self._settle, answers)
        except Exception as error:
            loop.call_soon_threadsafe(self._settle, [(x, error) for x in left.values()])

    def _take(self, worker: int) -> list[_Request]:
        """The worker's share of what waits. With none, it is idle."""
        taken: list[_Request] = []
        with self._lock:
            if waiting := self._waiting:
                share = -(-len(waiting) // len(self._mergers))
                count, now = min(share, self._mergers[worker].most_rows), time.perf_counter()
                while waiting and len(taken) < count:
                    _, answer, arrival, _ = request = waiting.popleft()
                    if answer.cancelled():
                        answer.get_loop().call_soon_threadsafe(self._meters.dequeue, 1)
                    else:
                        taken.append(request)
                        self._meters.queue_seconds.pending.append(now - arrival)
            if not taken:
                self._idle.append(worker)
        return taken

    def _settle(self, answers: _Answers) -> None:
        self._meters.dequeue(len(answers))
        for answer, outcome in answers:
            if answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)


def _attend(worker: int, calls: queue.SimpleQueue[Batcher | None]) -> None:
    use_pools_of(worker)
    while batcher := calls.get():
        batcher.work(worker)
        del batcher
