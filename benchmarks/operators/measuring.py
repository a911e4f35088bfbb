"""Checks and times one case."""

import functools
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime

import lockstep
from benchmarks.checking import PROVIDERS, open_lockstep
from benchmarks.gpu.bound import Bound, nodes_on_the_cpu, open_peer
from benchmarks.gpu.sharing import alone, shared
from benchmarks.operators.cases import CASES
from lockstep.diagnosis.tolerances import differences, flatten
from lockstep.tools.bench.peaks import measure_peaks
from lockstep.tools.bench.timing import time_interleaved

FIXED, FREE, PEER = "fixed", "free", "onnxruntime"
_ROUNDS, _FEWEST_RUNS = 2, 3
# In deviations. The smallest sample has 4,096 numbers, whose mean is off by a sixtieth of one.
_SAMPLING_ERROR = 0.15
_COPIED_BYTES = 1 << 28


@dataclass(frozen=True)
class Settings:
    """`seconds` are for each engine. Processes take turns by the file `lock`."""

    device: str
    threads: int
    is_busy: bool
    seconds: float
    forms: tuple[str, ...]
    lock: Path


@dataclass
class Result:
    """`faults` are lockstep's. A form with a fault has no time."""

    name: str
    milliseconds: dict[str, float] = field(default_factory=dict)
    nbytes: int = 0
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def speed(self, form):
        times = self.milliseconds
        # A thread's clock may be too coarse for the shortest runs.
        return times[PEER] / times[form] if times.get(PEER) and times.get(form) else None


class OnHost:
    """Runs a session with NumPy arrays."""

    def __init__(self, session, feed):
        self.run = functools.partial(session.run, None, feed)
        self.run()

    def outputs(self):
        return self.run()


def measure(name, settings):
    case, result = CASES[name], Result(name)
    arrays = case.arrays()
    feed = {name: arrays[name] for name in case.fed}
    judge = _open_on_cpu(case.model(arrays, is_free=False), settings.threads)
    expected = judge.run(None, feed)
    models = {form: case.model(arrays, form == FREE, expected) for form in {FIXED, *settings.forms}}
    result.nbytes = case.least_bytes(arrays, _flat(expected).values())
    can_bind = all(
        isinstance(x, np.ndarray) and x.dtype != object for x in (*feed.values(), *expected)
    )

    def runner(package, session):
        if settings.device == "cuda" and can_bind:
            return Bound(package, session, feed, expected)
        return OnHost(session, feed)

    sessions = {
        form: open_lockstep(models[form], settings.device, "fp32", settings.threads)
        for form in settings.forms
    }
    with shared(settings.lock):
        runners = {form: runner(lockstep, session) for form, session in sessions.items()}
        peer = judge if settings.device == "cpu" else None
        if settings.device == "cuda" and case.has_gpu_peer:
            peer = _open_on_gpu(models[FIXED], feed, result)
        if peer is not None:
            runners[PEER] = runner(onnxruntime, peer)
    with alone(settings.lock):
        result.milliseconds = _time({name: x.run for name, x in runners.items()}, settings)
    for engine, each in runners.items():
        if (fault := _fault(case, each.outputs(), expected)) and engine == PEER:
            result.notes.append(f"onnxruntime-gpu differs from its CPU: {fault}")
        elif fault:
            result.faults.append(f"{engine}: {fault}")
            del result.milliseconds[engine]
    return result


def _open_on_cpu(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, [PROVIDERS["cpu"]])


def _open_on_gpu(model, feed, result):
    try:
        session = open_peer(model, use_tf32=0)
        session.run(None, feed)
    except Exception as error:  # onnxruntime's errors share no narrower class.
        result.notes.append(f"onnxruntime-gpu fails: {brief(error)}")
        return None
    if on_cpu := nodes_on_the_cpu(session):
        result.notes.append(f"onnxruntime runs {', '.join(sorted(on_cpu))} on the CPU")
    return session


def brief(error):
    return " ".join(str(error).replace("|", " ").split())[-200:]


def _flat(outputs):
    return flatten({f"y{position}": x for position, x in enumerate(outputs)})


def _fault(case, outputs, expected):
    actual, expected = _flat(outputs), _flat(expected)
    for found in differences(actual, expected, tolerance=case.tolerance):
        if found.is_acceptable:
            continue
        ours, theirs = actual.get(found.name), expected.get(found.name)
        if found.error == np.inf or not _is_as_good(case, ours, theirs):
            return f"{found.name} is off by {found.error:.1e}"
    return None


def _is_as_good(case, ours, theirs):
    if case.random:
        gaps = ours.mean() - theirs.mean(), ours.std() - theirs.std()
        return np.abs(gaps).max() <= _SAMPLING_ERROR * theirs.std()
    return ours.dtype == np.uint8 and np.abs(ours.astype(int) - theirs).max() <= case.steps


def _time(calls, settings):
    if settings.device == "cpu" and not settings.is_busy:
        timings = time_interleaved(calls, settings.seconds, _ROUNDS)
        return {name: timing.median_ms for name, timing in timings.items()}
    # Other work only ever adds to a time.
    clock = time.thread_time if settings.is_busy else time.perf_counter
    turns = [
        {name: _turn(call, clock, settings.seconds / _ROUNDS) for name, call in calls.items()}
        for _ in range(_ROUNDS)
    ]
    typical = min if settings.is_busy else statistics.median
    return {name: 1000 * min(typical(turn[name]) for turn in turns) for name in calls}


def _turn(call, clock, seconds):
    samples, end = [], clock() + seconds
    while (start := clock()) < end or len(samples) < _FEWEST_RUNS:
        call()
        samples.append(clock() - start)
    return samples


def bytes_per_second(settings):
    """Of main memory on the CPU, and of a copy on the GPU, which reads and writes."""
    if settings.device == "cpu":
        return measure_peaks(settings.threads).gigabytes_per_second * 1e9
    source, target = (
        lockstep.OrtValue.ortvalue_from_shape_and_type([_COPIED_BYTES], np.uint8, "cuda")
        for _ in range(2)
    )
    with alone(settings.lock):
        taken = _turn(lambda: target.update_inplace(source), time.perf_counter, 0.05)
    return 2 * _COPIED_BYTES / min(taken)
