"""One case in one precision. It has a process of its own, as compiling the peer takes long."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime

import lockstep
from benchmarks.gpu.bound import Bound, bound_run, open_peer, open_session
from benchmarks.gpu.cases import CASES
from lockstep.diagnosis.tolerances import TOLERANCES, relative_error
from lockstep.tools.bench.timing import time_interleaved

PEER, ONNXRUNTIME = "torch.compile", "onnxruntime-gpu"


@dataclass(frozen=True)
class Trial:
    """`modes` are those of lockstep that the peer's `precision` stands beside."""

    network: str
    case: str
    precision: str
    modes: tuple[str, ...]
    model: Path
    peers: tuple[str, ...]


@dataclass
class Result:
    """By the name of a mode or a peer. One with a wrong result has no time."""

    errors: dict = field(default_factory=dict)
    distances_from_cpu: dict = field(default_factory=dict)
    milliseconds: dict = field(default_factory=dict)


def worst_error(actual, expected):
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))


def export(network, model):
    from benchmarks.gpu.networks import network_named

    network_named(network).export(model)


def fill_cache(model, mode):
    open_session(model, mode)


def work(trial, seconds, gpu_lock, connection):
    """Each stage is reported, and the next waits for word."""
    from benchmarks.gpu.networks import network_named
    from benchmarks.gpu.peer import compiled_run, exact_outputs

    network, feed = network_named(trial.network), CASES[trial.network][trial.case]()
    with gpu_lock:
        expected = exact_outputs(network, feed)
    runs = {}
    if PEER in trial.peers:
        runs[PEER] = compiled_run(network, feed, trial.precision, gpu_lock)
    connection.send("compiled")
    connection.recv()
    runs |= _our_runs(trial, feed)
    result = Result({name: worst_error(outputs, expected) for name, (_, outputs) in runs.items()})
    if trial.precision == "fp32":
        on_cpu = lockstep.InferenceSession(trial.model).run(None, feed)
        result.distances_from_cpu = {x: worst_error(runs[x][1], on_cpu) for x in trial.modes}
    connection.send("checked")
    connection.recv()
    limits = dict.fromkeys(runs, TOLERANCES[trial.precision]) | {ONNXRUNTIME: TOLERANCES["tf32"]}
    right = {name: run for name, (run, _) in runs.items() if result.errors[name] <= limits[name]}
    result.milliseconds = {
        name: x.median_ms for name, x in time_interleaved(right, seconds).items()
    }
    connection.send(result)
    # Ending the process now would disturb the next trial's timing.
    with contextlib.suppress(EOFError):
        connection.recv()


def _our_runs(trial, feed):
    runs = {x: bound_run(lockstep, open_session(trial.model, x), feed) for x in trial.modes}
    if ONNXRUNTIME in trial.peers and trial.precision == "fp32":
        runs[ONNXRUNTIME] = _, examples = bound_run(onnxruntime, open_peer(trial.model), feed)
        # It refuses a graph for some models, with errors that share no narrower class.
        with contextlib.suppress(Exception):
            bound = Bound(onnxruntime, open_peer(trial.model, enable_cuda_graph=1), feed, examples)
            runs[ONNXRUNTIME] = bound.run, bound.outputs()
    return runs
