"""Times a model, alone or beside onnxruntime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.diagnosis.tolerances import Difference
from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.models.runner import Runner
from lockstep.runtime.processor import default_threads
from lockstep.tools.bench.timing import Timing, time_interleaved
from lockstep.tools.engines import Engine, open_onnxruntime
from lockstep.tools.outputs import compare, named_arrays

if TYPE_CHECKING:
    from lockstep.tools.bench.arbitration import Verdict


@dataclass(frozen=True)
class Benchmark:
    """The timings, and a `verdict` on results that differ. A wrong answer of ours is not timed."""

    threads: int
    peer_provider: str | None
    differences: list[Difference]
    timings: dict[str, Timing]
    verdict: Verdict | None = None


def benchmark(
    runner: Runner,
    engine: Engine,
    feed: Mapping[str, Array],
    *,
    peer_model: Path | None = None,
    seconds: float = 2.0,
    tolerance: float | None = None,
    on_difference: Callable[[], None] = lambda: None,
) -> Benchmark:
    """Times the `runner` that `engine` opened, and onnxruntime on any `peer_model`."""
    threads = engine.threads or default_threads()
    calls: dict[str, Callable[[], object]] = {"lockstep": functools.partial(runner.run, feed)}
    actual = named_arrays(runner.signature, runner.run(feed))
    if peer_model is None:
        return Benchmark(threads, None, [], time_interleaved(calls, seconds))

    def run_peer(*, exact_sums: bool) -> tuple[Any, dict[str, Array]]:
        try:
            peer = open_onnxruntime(peer_model, engine.device, threads, exact_sums=exact_sums)
            return peer, named_arrays(runner.signature, peer.run(None, feed))
        except LockstepError:
            raise
        except Exception as error:  # onnxruntime's errors have no base of their own.
            raise InvalidArgument(f"onnxruntime cannot run this model: {error}") from error

    peer, expected = run_peer(exact_sums=False)
    calls["onnxruntime"] = functools.partial(peer.run, None, feed)
    differences, verdict = compare(actual, expected, engine.precision, tolerance), None
    if not all(difference.is_acceptable for difference in differences):
        from lockstep.tools.bench.arbitration import Arbiter

        on_difference()
        verdict = Arbiter(peer_model, engine, feed, tolerance).verdict(
            actual, expected, lambda: run_peer(exact_sums=True)[1]
        )
    timings = {} if verdict and verdict.cause == "lockstep" else time_interleaved(calls, seconds)
    return Benchmark(threads, peer.get_providers()[0], differences, timings, verdict)
