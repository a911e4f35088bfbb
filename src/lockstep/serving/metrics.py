"""What `/metrics` reports, in Prometheus' format."""

from __future__ import annotations

from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100.0)
_ROWS = tuple(2**power for power in range(11))
_OF_A_MODEL = ("model", "version")


@dataclass(frozen=True)
class Meters:
    """Those of one version of a model."""

    request_seconds: Histogram
    queue_seconds: Histogram
    run_seconds: Histogram
    batch_rows: Histogram
    queued: Gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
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
        self._counters: dict[tuple[str, str, str, int], Counter] = {}

    def meters(self, model: str, version: str) -> Meters:
        return Meters(
            request_seconds=self._request_seconds.labels(model, version),
            queue_seconds=self._queue_seconds.labels(model, version),
            run_seconds=self._run_seconds.labels(model, version),
            batch_rows=self._batch_rows.labels(model, version),
            queued=self._queued.labels(model, version),
        )

    def count(self, model: str, version: str, protocol: str, status: int) -> None:
        labels = model, version, protocol, int(status)
        if labels not in self._counters:
            self._counters[labels] = self._requests.labels(*labels)
        self._counters[labels].inc()
