"""Spreads seeds over processes, any of which may crash or hang."""

import multiprocessing
import os
import random
import shutil
import tempfile
import time
from multiprocessing.connection import wait

from fuzzing.graphs import generate
from fuzzing.trial import COMPILERS, Verdict, try_case

SELDOM = (*COMPILERS, "unfused")
# A worker retires after this many graphs, so that a long run cannot pile up memory.
_GRAPHS_FOR_A_WORKER = 500
_PATIENCE = 240


def serve(connection, cache):
    os.environ["LOCKSTEP_CACHE_DIR"] = cache
    while job := connection.recv():
        seed, engines = job
        connection.send(try_case(generate(random.Random(seed)), engines, connection.send))
        shutil.rmtree(cache, ignore_errors=True)


class Worker:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(other_end, tempfile.mkdtemp(dir=folder)))
        self.process.start()
        other_end.close()
        self.served = 0

    def start(self, seed, engines):
        self.seed, self.engine, self.deadline = seed, "generator", time.monotonic() + _PATIENCE
        self.served += 1
        self.connection.send((seed, engines))

    def verdict(self):
        """None while it is still at work."""
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, Verdict):
                    return message
                self.engine = message
        except (EOFError, ConnectionError):
            self.process.join()
            return Verdict({self.engine: f"the process ended with {self.process.exitcode}"})
        if time.monotonic() > self.deadline:
            return Verdict({self.engine: f"no answer in {_PATIENCE} seconds"})
        return None

    def stop(self):
        self.process.kill()
        self.process.join()


def verdicts(settings, folder):
    seeds = iter(range(settings.first_seed, settings.first_seed + settings.count))
    end, busy = time.monotonic() + settings.seconds, []

    def employ(worker=None):
        seed = next(seeds, None) if time.monotonic() < end else None
        if worker and (seed is None or worker.served >= _GRAPHS_FOR_A_WORKER):
            worker = worker.stop()
        if seed is not None:
            takes_all = seed % settings.every == 0
            busy.append(worker or Worker(folder))
            busy[-1].start(seed, [x for x in settings.devices if takes_all or x not in SELDOM])

    try:
        for _ in range(settings.workers):
            employ()
        while busy:
            wait([worker.connection for worker in busy], timeout=5)
            for worker in list(busy):
                if (verdict := worker.verdict()) is not None:
                    yield worker.seed, verdict
                    busy.remove(worker)
                    # A fault may have spoilt the process's memory or its GPU context.
                    is_spoilt = any(not x.startswith("feed") for x in verdict.faults.values())
                    employ(worker.stop() if is_spoilt else worker)
    finally:
        for worker in busy:
            worker.stop()
