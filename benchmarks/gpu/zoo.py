"""Times the zoo's models on the GPU beside onnxruntime-gpu, with inputs and outputs on the device.

onnxruntime has its best time of those with and without its CUDA graph, and with its convolutions
channels first and last. It keeps its default of TF32, whatever lockstep's mode. lockstep's results
are checked against onnxruntime's on the CPU, and the exit status is 1 if one is wrong.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnxruntime

import lockstep
from benchmarks.checking import print_header, print_row
from benchmarks.gpu.bound import MODES, Bound, nodes_on_the_cpu, open_peer, open_session
from benchmarks.gpu.sharing import alone, shared
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from benchmarks.zoo.comparisons import worst_difference
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.engines import open_onnxruntime

SMALL = [
    "efficientdet",
    "minilm-int8",
    "osnet-ibn",
    "ppocr-det",
    "ppocr-rec",
    "silero-vad",
    "yolov8n",
]
PEER_OPTIONS = {
    "plain": {},
    "NHWC": {"prefer_nhwc": 1},
    "graph": {"enable_cuda_graph": 1},
    "NHWC, graph": {"prefer_nhwc": 1, "enable_cuda_graph": 1},
}
_DATA_DEPENDENT = {"If", "Loop", "NonMaxSuppression", "NonZero"}
_ROUNDS = 2


@dataclass
class Result:
    """By lockstep's mode or onnxruntime's options."""

    case: str
    milliseconds: dict = field(default_factory=dict)
    differences: dict = field(default_factory=dict)
    on_the_cpu: set = field(default_factory=set)


def peer_runs(path, feed, result):
    """With those of its options that this model allows."""
    plain = open_peer(path)
    result.on_the_cpu, examples = nodes_on_the_cpu(plain), plain.run(None, feed)
    runs = {"plain": Bound(onnxruntime, plain, feed, examples).run}
    # A graph would replay the sizes that it saw, and capturing one fails at a read of the host's.
    needs_host = not _DATA_DEPENDENT.isdisjoint(x.op_type for x in onnx.load(path).graph.node)
    for label, options in PEER_OPTIONS.items():
        if options and not (needs_host and "enable_cuda_graph" in options):
            # Its refusals share no narrower class.
            with contextlib.suppress(Exception):
                runs[label] = Bound(onnxruntime, open_peer(path, **options), feed, examples).run
    return runs


def measure(cache, name, arguments, lock):
    path, results = cache.path(name), []
    judge = open_onnxruntime(path, threads=2)
    names = [output.name for output in judge.get_outputs()]
    with shared(lock):
        sessions = {mode: open_session(path, mode) for mode in arguments.modes}
    for case, feed in itertools.islice(cache.read_inputs(name).items(), arguments.cases):
        with shared(lock):
            result, expected = Result(case), judge.run(None, feed)
            ours = {x: Bound(lockstep, y, feed, y.run(None, feed)) for x, y in sessions.items()}
            runs = {x: y.run for x, y in ours.items()} | peer_runs(path, feed, result)
        with alone(lock):
            timings = time_interleaved(runs, arguments.seconds, _ROUNDS)
        result.milliseconds = {label: x.median_ms for label, x in timings.items()}
        for mode, bound in ours.items():
            outputs = (dict(zip(names, x, strict=True)) for x in (bound.outputs(), expected))
            result.differences[mode] = worst_difference(name, feed, *outputs, MODES[mode][1])
        results.append(result)
    return results


def report(name, result, speeds):
    times = result.milliseconds
    best = min(times.keys() & PEER_OPTIONS.keys(), key=times.get)
    for mode, difference in result.differences.items():
        speed = times[best] / times[mode]
        if difference.is_acceptable:
            speeds[mode].append(speed)
        verdict = f"{difference.error:.1e}" if difference.is_acceptable else f"WRONG: {difference}"
        peer = f"{times['plain']:.3f}", f"{times[best]:.3f} ({best})"
        on_cpu = ", ".join(sorted(result.on_the_cpu))
        print_row(
            name, result.case, mode, verdict, f"{times[mode]:.3f}", *peer, f"{speed:.2f}", on_cpu
        )
    return all(x.is_acceptable for x in result.differences.values())


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.zoo", description=__doc__)
    add_model_arguments(parser, default=[*SMALL, "detectors"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["fp32"])
    parser.add_argument("--cases", type=int, help="only so many of each model's")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    parser.add_argument("--jobs", type=int, default=4, help="models that compile at once")
    arguments = parser.parse_intermixed_args()
    return arguments, *chosen_models(parser, arguments)


def main():
    arguments, cache, names = parse_arguments()
    times = "lockstep, ms", "onnxruntime-gpu", "at its best"
    print_header("model", "case", "mode", "error", *times, "speed", "what it runs on the CPU")
    speeds, passed = {mode: [] for mode in arguments.modes}, []
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(arguments.jobs, context, max_tasks_per_child=1) as pool,
    ):
        jobs = {pool.submit(measure, cache, x, arguments, Path(folder, "lock")): x for x in names}
        for job in as_completed(jobs):
            if error := job.exception():
                print(f"{jobs[job]} failed: {error!r}", file=sys.stderr)
            passed += [False] if error else [report(jobs[job], x, speeds) for x in job.result()]
    for mode, ratios in speeds.items():
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{mode}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}, of {len(ratios)}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
