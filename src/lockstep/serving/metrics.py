"""What `/metrics` reports, in Prometheus' format."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass, field
from http import HTTPStatus

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_SECONDS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100.0)
_ROWS = tuple(2**power for power in range(11))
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
    """Those of one version of a model. `answers` counts by protocol and status."""

    request_seconds: Samples
    queue_seconds: Samples
    run_seconds: Samples
    batch_rows: Samples
    queued: int = 0
    answers: dict[tuple[str, int], int] = field(
        default_factory=lambda: collections.defaultdict(int)
    )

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
        for samples in (
            self.request_seconds,
            self.queue_seconds,
            self.run_seconds,
            self.batch_rows,
        ):
            samples.flush()


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            rounded = [round(bound, 6) for bound in buckets]
            return Histogram(name, text, _OF_A_MODEL, registry=registry, buckets=rounded)

        self._requests = Counter(
            "lockstep_requests",
            "Inference requests, by their HTTP status or its like in gRPC.",
            (*_OF_A_MODEL, "protocol", "status"),
            registry=registry,
        )
        self._request_seconds = histogram(
            "lockstep_request_seconds", "From a request's arrival to its answer.", _SECONDS
        )
        self._queue_seconds = histogram(
            "lockstep_queue_seconds", "The wait until a worker takes a request.", _SECONDS
        )
        self._run_seconds = histogram("lockstep_run_seconds", "One run of the model.", _SECONDS)
        self._batch_rows = histogram("lockstep_batch_rows", "The rows in one run.", _ROWS)
        self._queued = Gauge(
            "lockstep_queued_requests", "Requests that wait or run.", _OF_A_MODEL, registry=registry
        )
        self._meters: dict[tuple[str, str], Meters] = {}

    def meters(self, model: str, version: str) -> Meters:
        """The same ones after a reload."""
        if (model, version) not in self._meters:
            self._meters[model, version] = Meters(
                request_seconds=Samples(self._request_seconds.labels(model, version)),
                queue_seconds=Samples(self._queue_seconds.labels(model, version)),
                run_seconds=Samples(self._run_seconds.labels(model, version)),
                batch_rows=Samples(self._batch_rows.labels(model, version)),
            )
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
