"""Where a run spends its time, kernel by kernel."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument
from lockstep.models.runner import Runner
from lockstep.program.placement import Placement
from lockstep.runtime.control import Control, Effort
from lockstep.runtime.processor import default_threads
from lockstep.tools.engines import Engine

if TYPE_CHECKING:
    from lockstep.tools.bench.peaks import Peaks

_FEWEST_RUNS = 3


@dataclass(frozen=True)
class KernelTime:
    """All `calls` of a kernel or a host step in one run. `share_of_peak` is of the arithmetic."""

    kind: str
    nodes: tuple[str, ...]
    functions: tuple[str, ...]
    calls: int
    median_ms: float
    gflops: float
    gigabytes_per_second: float
    share_of_peak: float | None


@dataclass(frozen=True)
class Profile:
    """The kernels' times, the slowest first. Only the CPU has `peaks`."""

    peaks: Peaks | None
    kernels: list[KernelTime]


@dataclass
class Total:
    """What one run has spent on all calls of a kernel or a host step."""

    calls: int = 0
    nanoseconds: int = 0
    operations: int = 0
    nbytes: int = 0


def profile(runner: Runner, engine: Engine, feed: Mapping[str, Array], seconds: float) -> Profile:
    from lockstep.tools.bench.peaks import measure_peaks

    if engine.device == "reference":
        raise InvalidArgument("The reference has no kernels to profile. Choose cpu or cuda.")
    runner.run(feed)
    runs: list[dict[Placement, Total]] = []
    end = time.perf_counter() + seconds
    while len(runs) < _FEWEST_RUNS or time.perf_counter() < end:
        runs.append(observed_run(runner, feed))
    on_cpu = engine.device == "cpu"
    peaks = measure_peaks(engine.threads or default_threads()) if on_cpu else None
    kernels = [_summary(x, [run[x] for run in runs if x in run], peaks) for x in runs[0]]
    return Profile(peaks, sorted(kernels, key=lambda kernel: -kernel.median_ms))


def observed_run(runner: Runner, feed: Mapping[str, Array]) -> dict[Placement, Total]:
    totals: dict[Placement, Total] = {}

    def observe(placement: Placement, began: int, ended: int, effort: Effort) -> None:
        total = totals.setdefault(placement, Total())
        total.calls += 1
        total.nanoseconds += ended - began
        total.operations += effort.operations
        total.nbytes += effort.nbytes

    runner.run(feed, Control(observer=observe))
    return totals


def _summary(placement: Placement, totals: list[Total], peaks: Peaks | None) -> KernelTime:
    nanoseconds, first = max(statistics.median(x.nanoseconds for x in totals), 1), totals[0]
    gflops = first.operations / nanoseconds
    return KernelTime(
        kind=placement.kind,
        nodes=placement.nodes,
        functions=placement.functions,
        calls=first.calls,
        median_ms=nanoseconds / 1e6,
        gflops=gflops,
        gigabytes_per_second=first.nbytes / nanoseconds,
        share_of_peak=None if peaks is None else gflops / peaks.gflops,
    )
