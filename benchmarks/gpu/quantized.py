"""Checks and times int8 and fp8 models on the GPU, beside their float originals in `fp16`.

The models have seeded weights, and are quantized as by `lockstep quantize`, on one feed. What is
not quantized runs in `fp16`. Inputs and outputs stay on the device; a time is the median of launch
plus wait. A result is judged by its distance from the original's in float32, which may be 1.2 times
that of the same file on the CPU. The exit status is 1 for a wrong result.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import lockstep
from benchmarks.checking import open_lockstep, print_header, print_row
from benchmarks.gpu import seeded
from benchmarks.gpu.bound import Bound, open_session
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.sharing import alone, shared
from lockstep.diagnosis.tolerances import relative_error
from lockstep.dtypes import Array
from lockstep.quantization.layers import find_layers
from lockstep.quantization.writing import quantized
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.engines import Engine
from lockstep.tools.quantize.calibration import calibrate
from lockstep.tools.quantize.feeds import Sample

ORIGINAL = "float"
NETWORKS = {
    "resnet50": (seeded.resnet50, (ORIGINAL, "int8")),
    "bert-base": (seeded.bert_base, (ORIGINAL, "int8", "fp8")),
}
# Two right engines round a few codes differently, and a network amplifies that.
_MOST_ERROR_RATIO = 1.2
# The original's own distance from float32 in `fp16`.
_ERROR_OF_HALVES = 5e-3
# The CPU runs so many samples of a batch.
_CHECKED_SAMPLES = 2
_CPU_THREADS = 2


@dataclass
class Result:
    """`actual` is the GPU's output for the last samples, and `expected` the CPU's."""

    milliseconds: float
    actual: Array
    expected: Array


def feeds_of(network):
    """At batch 1 and 32."""
    return {case: make() for case, make in list(CASES[network].items())[:2]}


def model_file(network, kind, folder):
    if (path := folder / f"{network}.{kind}.onnx").exists():
        return path
    graph = NETWORKS[network][0]()
    if kind != ORIGINAL:
        layers, _ = find_layers(graph, kind)
        samples = [Sample(*next(iter(CASES[network].items())))]
        engine = Engine("cpu", threads=_CPU_THREADS)
        ranges = calibrate(graph, layers, kind, samples, engine, lambda *_: None)
        graph = quantized(graph, layers, kind, ranges)
    graph.save(path)
    return path


def prepare(network, kind, folder, lock):
    """For each case, the session bound to its feed, and the CPU's output."""
    path, cases = model_file(network, kind, folder), {}
    on_gpu, on_cpu = open_session(path, "fp16"), open_lockstep(path, threads=_CPU_THREADS)
    for case, feed in feeds_of(network).items():
        (expected,) = on_cpu.run(None, {name: x[-_CHECKED_SAMPLES:] for name, x in feed.items()})
        with shared(lock):
            cases[case] = Bound(lockstep, on_gpu, feed, on_gpu.run(None, feed)), expected
    return cases


def measure(network, kind, folder, lock, cores, seconds):
    """The result of each case. By the lock `cores`, timings wait until all have compiled."""
    with shared(cores):
        cases, results = prepare(network, kind, folder, lock), {}
    with alone(cores), alone(lock):
        for case, (bound, expected) in cases.items():
            timing = time_interleaved({kind: bound.run}, seconds, rounds=1)[kind]
            actual = bound.outputs()[0][-_CHECKED_SAMPLES:]
            results[case] = Result(timing.median_ms, actual, expected)
    return results


def report(network, case, kind, result, original):
    """Prints a row, and tells whether the result was right."""
    ours, cpus = (relative_error(x, original.expected) for x in (result.actual, result.expected))
    is_right = ours <= _MOST_ERROR_RATIO * cpus + _ERROR_OF_HALVES
    errors = [f"{x:.1e}" for x in (ours, cpus, relative_error(result.actual, result.expected))]
    speed = f"{original.milliseconds / result.milliseconds:.2f}" if is_right else "WRONG"
    print_row(network, case, kind, *errors, f"{result.milliseconds:.3f}", speed)
    return is_right


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.quantized", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    parser.add_argument("--folder", type=Path, help="keeps the models")
    parser.add_argument("--lock", type=Path, help="a file by which other timings take turns")
    arguments = parser.parse_args()
    errors = "from float32", "the CPU's", "from the CPU"
    print_header("model", "case", "type", *errors, "ms", "speed over fp16")
    trials = [(network, kind) for network in arguments.models for kind in NETWORKS[network][1]]
    context, passed = multiprocessing.get_context("spawn"), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(len(trials), context) as pool,
    ):
        folder = arguments.folder or Path(scratch)
        locks = arguments.lock or Path(scratch, "card"), Path(scratch, "cores")
        jobs = {x: pool.submit(measure, *x, folder, *locks, arguments.seconds) for x in trials}
        for (network, kind), job in jobs.items():
            for case, result in job.result().items():
                original = jobs[network, ORIGINAL].result()[case]
                passed.append(report(network, case, kind, result, original))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
