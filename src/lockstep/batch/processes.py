"""A crew of worker processes on this machine."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

from lockstep.batch.pieces import Piece
from lockstep.batch.worker import Assignment, Check, Columns, Report, Worker, WorkersLost
from lockstep.scoring.hardware import local_capacity

# One piece is scored while the next is on its way.
_PIECES_FOR_A_WORKER = 2


class Processes:
    """0 `workers` is as many as fit. They end with this process, however that ends."""

    def __init__(self, workers: int = 0) -> None:
        self._wanted = workers
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stop(at_once=failure[0] is not None)

    def check(self, assignment: Assignment, tables: set[Columns]) -> Check:
        with self._working(assignment) as (pool, settled, _):
            return pool.submit(_check, settled, tables).result()

    def score(self, assignment: Assignment, pieces: list[Piece]) -> Iterator[Report]:
        waiting, running = iter(pieces), set[Future[Report]]()
        with self._working(assignment) as (pool, settled, workers):
            while True:
                room = _PIECES_FOR_A_WORKER * workers - len(running)
                running |= {
                    pool.submit(_score, settled, x) for x in itertools.islice(waiting, room)
                }
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)

    @contextlib.contextmanager
    def _working(
        self, assignment: Assignment
    ) -> Iterator[tuple[ProcessPoolExecutor, Assignment, int]]:
        capacity = local_capacity(assignment.recipe.engine.device)
        settled, workers = assignment.shared_among(self._wanted, [capacity])
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._lifeline = context.Pipe(duplex=False)
            arguments = self._lifeline[0], context.Value("i")
            self._pool = ProcessPoolExecutor(workers, context, _begin, arguments)
        try:
            yield self._pool, settled, workers
        except BrokenProcessPool:
            self._stop(at_once=True)
            raise WorkersLost("A worker process was killed, or crashed.") from None

    def _stop(self, *, at_once: bool) -> None:
        if self._pool is not None:
            if at_once:
                self._lifeline[1].close()
            self._pool.shutdown()
            for end in self._lifeline:
                end.close()
        self._pool = None


class _ThisProcess:
    """The state of a worker process. Its `position` among the workers chooses its GPU."""

    position = 0
    worker: Worker | None = None


def _begin(lifeline: Any, count: Any) -> None:
    def end_with_the_job() -> None:
        lifeline.poll(None)
        os._exit(1)

    # A terminal sends Ctrl+C to all processes, and it is for the job to act on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_job, daemon=True).start()
    with count.get_lock():
        _ThisProcess.position, count.value = count.value, count.value + 1


def _worker(assignment: Assignment) -> Worker:
    _ThisProcess.worker = _ThisProcess.worker or Worker(assignment, _ThisProcess.position)
    return _ThisProcess.worker


def _check(assignment: Assignment, tables: set[Columns]) -> Check:
    return _worker(assignment).check(tables)


def _score(assignment: Assignment, piece: Piece) -> Report:
    return _worker(assignment).score(piece)
