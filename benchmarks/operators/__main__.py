"""Times each operator beside onnxruntime, in float32, with fixed and with free dimensions.

Results are checked against those of onnxruntime on the CPU. On the GPU, inputs and outputs stay on
the device, and a time is that of a launch and the wait for it. `bytes` is the time that memory
needs to read each input and write each result once; a cache can beat it. The exit status is 1 if a
result of lockstep's is wrong.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks.checking import PROVIDERS, print_header, print_row
from benchmarks.operators import measuring
from benchmarks.operators.cases import CASES
from benchmarks.operators.measuring import FIXED, FREE, PEER, Result, Settings
from lockstep.runtime.processor import default_threads

SLOW = 0.8


class Workers(threading.local):
    """A process for each thread. One that fails is replaced, as its GPU context may be broken."""

    process = None

    def call(self, function, *arguments):
        self.process = self.process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.process.submit(function, *arguments).result()
        except Exception:
            self.process.shutdown()
            self.process = None
            raise


def measure_all(names, settings, jobs):
    """Yields the memory's bytes per second, and then the results in order."""
    workers = Workers()

    def measure(name):
        try:
            return workers.call(measuring.measure, name, settings)
        except Exception as error:
            return Result(name, faults=[f"{type(error).__name__}: {measuring.brief(error)}"])

    with ThreadPoolExecutor(jobs) as threads:
        bandwidth = threads.submit(workers.call, measuring.bytes_per_second, settings)
        results = threads.map(measure, names)
        yield bandwidth.result()
        yield from results


def print_titles(forms):
    times = [f"{x}, ms" for x in (*forms, PEER, "bytes")]
    print_header("case", *times, *(f"speed, {form}" for form in forms), "notes")


def print_result(result, forms, bandwidth):
    times = [*map(result.milliseconds.get, (*forms, PEER)), 1000 * result.nbytes / bandwidth]
    print_row(
        result.name,
        *(f"{x:.3g}" if x else "-" for x in times),
        *(f"{x:.2f}" if x else "-" for x in map(result.speed, forms)),
        "; ".join([*(f"FAULT: {x}" for x in result.faults), *result.notes]),
    )


def summarize(results, forms, bandwidth):
    def lowest(result):
        return min(result.speed(form) or float("inf") for form in forms)

    if worst := sorted((x for x in results if x.faults or lowest(x) < SLOW), key=lowest):
        print(f"\n{len(worst)} of {len(results)} cases are below {SLOW} or have a fault.\n")
        print_titles(forms)
        for result in worst:
            print_result(result, forms, bandwidth)
    print()
    plain = [x for x in results if not x.notes]
    groups = {"": results} | ({" without a note": plain} if len(plain) < len(results) else {})
    for form in forms:
        for title, group in groups.items():
            if speeds := [speed for x in group if (speed := x.speed(form))]:
                mean = statistics.geometric_mean(speeds)
                print(f"{form}: geometric mean {mean:.2f} over {len(speeds)} cases{title}")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add(
        "patterns", nargs="*", help="regular expressions for the start of a case's name: 'TopK|Arg'"
    )
    add("--device", choices=PROVIDERS, default="cpu")
    add("--forms", nargs="+", choices=(FIXED, FREE), default=(FIXED, FREE))
    add("--threads", type=int, default=default_threads(), help="on the CPU; default: %(default)s")
    add("--busy", action="store_true", help="for a busy CPU: one thread, and its processor time")
    add("--seconds", type=float, help="for each engine and case")
    add(
        "--jobs", type=int, default=default_threads(), help="cases that compile at once for the GPU"
    )
    add("--list", action="store_true", help="print the names of the cases")
    arguments = parser.parse_intermixed_args()
    names = [x for x in CASES if any(re.match(y, x) for y in arguments.patterns or [""])]
    if not names:
        parser.error("no case has such a name; --list prints them all")
    if arguments.busy and arguments.device != "cpu":
        parser.error("--busy is for the CPU")
    return arguments, names


def main():
    arguments, names = parse_arguments()
    if arguments.list:
        print(*names, sep="\n")
        return 0
    is_threaded = arguments.device == "cpu" and not arguments.busy
    # The threads of NumPy's matrix library spin, and would rob those that are timed.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("LOCKSTEP_CACHE_DIR", folder)
        settings = Settings(
            device=arguments.device,
            threads=arguments.threads if is_threaded else 1,
            is_busy=arguments.busy,
            seconds=arguments.seconds or (0.1 if arguments.device == "cpu" else 0.01),
            forms=tuple(arguments.forms),
            lock=Path(folder, "lock"),
        )
        stream = measure_all(names, settings, arguments.jobs if settings.device == "cuda" else 1)
        bandwidth, results = next(stream), []
        print(f"Memory moves {bandwidth / 1e9:.0f} GB/s. Above a speed of 1, lockstep is faster.\n")
        print_titles(settings.forms)
        for result in stream:
            results.append(result)
            print_result(result, settings.forms, bandwidth)
    summarize(results, settings.forms, bandwidth)
    return 1 if any(x.faults for x in results) else 0


if __name__ == "__main__":
    sys.exit(main())
