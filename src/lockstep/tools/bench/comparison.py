"""Times a model, alone or beside onnxruntime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lockstep.diagnosis.tolerances import Difference
from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.models.runner import Runner
from lockstep.runtime.processor import default_threads
from lockstep.tools.bench.timing import Timing, time_interleaved
from lockstep.tools.engines import Engine, open_onnxruntime
from lockstep.tools.outputs import compare, named_arrays


@dataclass(frozen=True)
class Benchmark:
    """There are no `timings` if the results differ, as the time of a wrong answer means nothing."""

    threads: int
    peer_provider: str | None
    differences: list[Difference]
    timings: dict[str, Timing]


def benchmark(
    runner: Runner,
    engine: Engine,
    feed: Mapping[str, Array],
    *,
    peer_model: Path | None = None,
    seconds: float = 2.0,
    tolerance: float | None = None,
) -> Benchmark:
    """`engine` is what opened `runner`. With a `peer_model`, onnxruntime runs that file too."""
    threads = engine.threads or default_threads()
    calls: dict[str, Callable[[], object]] = {"lockstep": functools.partial(runner.run, feed)}
    actual = named_arrays(runner.signature, runner.run(feed))
    if peer_model is None:
        return Benchmark(threads, None, [], time_interleaved(calls, seconds))
    try:
        peer = open_onnxruntime(peer_model, engine.device, threads)
        expected = named_arrays(runner.signature, peer.run(None, feed))
    except LockstepError:
        raise
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise InvalidArgument(f"onnxruntime cannot run this model: {error}") from error
    calls["onnxruntime"] = functools.partial(peer.run, None, feed)
    differences = compare(actual, expected, engine.precision, tolerance)
    agree = all(difference.is_acceptable for difference in differences)
    timings = time_interleaved(calls, seconds) if agree else {}
    return Benchmark(threads, peer.get_providers()[0], differences, timings)
