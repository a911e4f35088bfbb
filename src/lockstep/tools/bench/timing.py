"""Times several engines in one process, so that each is at its best and none hinders another."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

_GLANCE_SECONDS = 0.02
_MOST_GLANCES = 100


@dataclass(frozen=True)
class Timing:
    """The statistics of some runs' times. Nine in ten took at most `slow_ms`."""

    runs: int
    median_ms: float
    fastest_ms: float
    slow_ms: float

    @staticmethod
    def of(seconds: Sequence[float]) -> Timing:
        times = sorted(1000 * taken for taken in seconds)
        return Timing(len(times), statistics.median(times), times[0], times[len(times) * 9 // 10])


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float = 2.0, rounds: int = 5
) -> dict[str, Timing]:
    """Times each call for about `seconds`, in `rounds` turns that alternate with the others'.

    Thread pools spin for a while after a run. That helps their own next run and robs a peer's. So
    spinning stays on, but a turn starts only once the process is idle, and with an untimed run.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(rounds):
        for name in order:
            _wait_until_idle()
            samples[name] += _turn(calls[name], seconds / rounds)
        order = order[1:] + order[:1]
    return {name: Timing.of(taken) for name, taken in samples.items()}


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    call()
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not samples:
        call()
        samples.append(time.perf_counter() - start)
    return samples


def _wait_until_idle() -> None:
    """Waits until the process is idle, but not for ever, as the caller's threads may never be."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 20:
            return
