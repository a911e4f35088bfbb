"""Repeats a run for as long as is asked, and keeps the times of each."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

# The first run in a workspace allocates, and the second builds a CUDA graph.
_FEWEST_WARM_UPS = 2


@dataclass(frozen=True)
class Pace:
    """How to measure, in seconds. `duration` and each stream's `iterations` are minimums."""

    warm_up: float
    duration: float
    iterations: int
    idle: float
    streams: int
    has_transfers: bool


class Iteration(NamedTuple):
    """One run's times in milliseconds. From `start` on, its copies and kernels follow at once."""

    enqueue_start: float
    enqueue: float
    start: float
    h2d: float
    compute: float
    d2h: float

    @property
    def latency(self) -> float:
        return self.h2d + self.compute + self.d2h


@dataclass(frozen=True)
class Measurement:
    warm_ups: int
    iterations: list[Iteration]

    @property
    def wall_ms(self) -> float:
        runs = self.iterations
        return max(x.start + x.latency for x in runs) - min(x.start for x in runs)


class Lane(Protocol):
    """Takes runs one after another. Both methods give those that have ended since the last call."""

    def submit(self) -> list[Iteration]: ...

    def drain(self) -> list[Iteration]: ...


class HostLane:
    """Runs on the CPU, where nothing is copied and a run has ended when it is submitted."""

    def __init__(self, run: Callable[[], object]) -> None:
        self._run, self._origin = run, time.perf_counter()

    def submit(self) -> list[Iteration]:
        began = time.perf_counter()
        self._run()
        start, taken = 1000 * (began - self._origin), 1000 * (time.perf_counter() - began)
        return [Iteration(start, taken, start, 0.0, taken, 0.0)]

    def drain(self) -> list[Iteration]:
        return []


def measure(lanes: Sequence[Lane], pace: Pace) -> Measurement:
    warm_ups = _repeat(lanes, _FEWEST_WARM_UPS, pace.warm_up, pace.idle)
    timed = _repeat(lanes, max(pace.iterations, 1), pace.duration, pace.idle)
    return Measurement(len(warm_ups), timed)


def _repeat(lanes: Sequence[Lane], rounds: int, seconds: float, idle: float) -> list[Iteration]:
    ended: list[Iteration] = []
    end = time.perf_counter() + seconds
    try:
        while rounds > 0 or time.perf_counter() < end:
            for lane in lanes:
                ended += lane.submit()
            rounds -= 1
            if idle:
                ended += [run for lane in lanes for run in lane.drain()]
                time.sleep(idle)
    except KeyboardInterrupt:
        # That is how an endless measurement ends.
        if seconds != math.inf or not ended:
            raise
    ended += [run for lane in lanes for run in lane.drain()]
    return sorted(ended, key=lambda run: run.start)
