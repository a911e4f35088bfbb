"""A crew of worker processes on this machine."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any, Self

from lockstep.batch.pieces import Piece
from lockstep.batch.worker import Assignment, Check, Columns, Report, Worker, WorkersLost
from lockstep.scoring.hardware import local_capacity

# One piece is in the model while the other is being written, or read.
_PIECES_FOR_A_WORKER = 2


class _Child:
    """The job's side of a worker process. Its first answer, None, says that it has the model."""

    def __init__(self, assignment: Assignment, gpu: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, other_end = context.Pipe()
        self._process = context.Process(target=_attend, args=(other_end, assignment, gpu))
        self.is_ready, self.unanswered = False, 0
        with other_end:
            self._process.start()

    def ask(self, method: Callable[[Worker, Any], object], argument: object) -> None:
        with _noticing_a_loss():
            self.connection.send((method, argument))
        self.unanswered += 1

    def answer(self) -> Any:
        with _noticing_a_loss():
            answer = self.connection.recv()
        if isinstance(answer, Exception):
            raise answer
        self.is_ready = True
        self.unanswered -= answer is not None
        return answer

    def stop(self) -> None:
        """Ends it. Only an idle one gets the time to finish its writes to the cache."""
        if self.is_ready and not self.unanswered:
            with contextlib.suppress(OSError):
                self.connection.send(None)
        else:
            self._process.kill()

    def join(self) -> None:
        self._process.join()
        self.connection.close()


@contextlib.contextmanager
def _noticing_a_loss() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise WorkersLost("A worker process was killed, or crashed.") from None


class Processes:
    """A crew of local processes, which end with this one. 0 `workers` is as many as fit."""

    def __init__(self, workers: int = 0) -> None:
        self._wanted = workers
        self._children: list[_Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stop()

    def check(self, assignment: Assignment, tables: set[Columns]) -> Check:
        with self._working(assignment, most_workers=1):
            if not (first := self._children[0]).is_ready:
                first.answer()
            first.ask(Worker.check, tables)
            check: Check = first.answer()
            return check

    def score(self, assignment: Assignment, pieces: list[Piece]) -> Iterator[Report]:
        waiting, unreported = collections.deque(pieces), len(pieces)
        with self._working(assignment, most_workers=len(pieces)):
            by_connection: dict[Any, _Child] = {x.connection: x for x in self._children}
            while unreported:
                self._deal(waiting)
                for connection in wait(by_connection):
                    if (report := by_connection[connection].answer()) is not None:
                        unreported -= 1
                        yield report

    def _deal(self, waiting: collections.deque[Piece]) -> None:
        """A worker gets a second piece only while there are enough for the others."""
        for held in range(_PIECES_FOR_A_WORKER):
            for child in self._children:
                is_plenty = len(waiting) > held * (len(self._children) - 1)
                if child.is_ready and child.unanswered == held and is_plenty:
                    child.ask(Worker.score, waiting.popleft())

    @contextlib.contextmanager
    def _working(self, assignment: Assignment, most_workers: int) -> Iterator[None]:
        capacity = local_capacity(assignment.recipe.engine.device)
        settled, workers = assignment.shared_among(self._wanted, [capacity])
        try:
            for position in range(len(self._children), min(workers, most_workers)):
                self._children.append(_Child(settled, gpu=position))
            yield
        except WorkersLost:
            self._stop()
            raise

    def _stop(self) -> None:
        children, self._children = self._children, []
        for child in children:
            child.stop()
        for child in children:
            child.join()


def _attend(connection: Any, assignment: Assignment, gpu: int) -> None:
    """A worker process's main thread. It only listens, so it notices at once if the job is gone."""
    # A terminal sends Ctrl+C to all processes, and it is for the job to act on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sending, workers = threading.Lock(), list[Worker]()

    def answer(work: Callable[..., object], *arguments: object) -> None:
        try:
            result = work(*arguments)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            result = error
        try:
            with sending:
                connection.send(result)
        except Exception:  # The job would wait for ever, where it outlives a lost worker.
            os._exit(1)

    with ThreadPoolExecutor(_PIECES_FOR_A_WORKER) as threads:
        threads.submit(answer, lambda: workers.append(Worker(assignment, gpu)))
        try:
            while (request := connection.recv()) is not None:
                method, argument = request
                threads.submit(answer, method, workers[0], argument)
        except (EOFError, OSError):
            os._exit(1)
