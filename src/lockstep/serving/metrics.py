"""What `/metrics` reports, in Prometheus' format."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass
from http import HTTPStatus

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_SECONDS = (*(round(x * 10.0**power, 6) for power in range(-4, 2) for x in (1, 2.5, 5)), 100.0)
_ROWS = tuple(2**power for power in range(11))
# By the field of `Meters`, which is also the metric's name.
_HISTOGRAMS = {
    "request_seconds": ("From a request's arrival to its answer.", _SECONDS),
    "queue_seconds": ("The wait until a worker takes a request.", _SECONDS),
    "run_seconds": ("One run of the model.", _SECONDS),
    "batch_rows": ("The rows in one run.", _ROWS),
}
_OF_A_MODEL = ("model", "version")
_SAMPLES_AT_ONCE = 64
_OK = int(HTTPStatus.OK)


class Samples:
    """A histogram that takes its samples in bulk, as a run leaves its code out of the caches.

    Any thread may append to `pending`, and the event loop's flushes it.
    """

    def __init__(self, histogram: Histogram) -> None:
        self._histogram, self.pending = histogram, collections.deque[float]()

    def flush(self) -> None:
        while self.pending:
            self._histogram.observe(self.pending.popleft())


@dataclass
class Meters:
    """The metrics of one version of a model. `answers` counts by protocol and status."""

    request_seconds: Samples
    queue_seconds: Samples
    run_seconds: Samples
    batch_rows: Samples
    queued: int
    answers: dict[tuple[str, int], int]

    def count_success(self, protocol: str, arrival: float) -> None:
        self.request_seconds.pending.append(time.perf_counter() - arrival)
        self.answers[protocol, _OK] += 1

    def count_run(self, rows: int, seconds: float) -> None:
        self.batch_rows.pending.append(rows)
        self.run_seconds.pending.append(seconds)

    def dequeue(self, count: int) -> None:
        self.queued -= count
        # Every other sample follows one of these.
        if len(self.queue_seconds.pending) >= _SAMPLES_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        for name in _HISTOGRAMS:
            getattr(self, name).flush()


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "lockstep_requests",
            "Inference requests, by their HTTP status or its like in gRPC.",
            (*_OF_A_MODEL, "protocol", "status"),
            registry=registry,
        )
        self._histograms = {
            name: Histogram(f"lockstep_{name}", text, _OF_A_MODEL, registry=registry, buckets=ends)
            for name, (text, ends) in _HISTOGRAMS.items()
        }
        self._queued = Gauge(
            "lockstep_queued_requests", "Requests that wait or run.", _OF_A_MODEL, registry=registry
        )
        self._meters: dict[tuple[str, str], Meters] = {}

    def meters(self, model: str, version: str) -> Meters:
        """The same ones after a reload."""
        if (model, version) not in self._meters:
            own = {name: Samples(x.labels(model, version)) for name, x in self._histograms.items()}
            answers = collections.defaultdict[tuple[str, int], int](int)
            self._meters[model, version] = Meters(**own, queued=0, answers=answers)
        return self._meters[model, version]

    def has_queued(self) -> bool:
        return any(x.queued for x in list(self._meters.values()))

    def exposition(self) -> bytes:
        for labels, x in list(self._meters.items()):
            x.flush()
            self._queued.labels(*labels).set(x.queued)
            for (protocol, status), count in x.answers.items():
                self._requests.labels(*labels, protocol, int(status)).inc(count)
            x.answers.clear()
        return generate_latest(self._registry)
