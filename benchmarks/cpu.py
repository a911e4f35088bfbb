"""Times lockstep beside onnxruntime and OpenVINO on the CPU, through `run` with NumPy arrays.

Every result is checked against onnxruntime's before it is timed. A peer that cannot run a case, or
gets it wrong, is left out of that case. The exit status is 1 if a result of lockstep's is wrong.
"""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.checking import check, open_lockstep, print_header, print_row
from benchmarks.peers import PEERS
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from benchmarks.zoo.cache import Cache
from lockstep.program.target import CPU_PRECISIONS
from lockstep.runtime.processor import host_target
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.engines import open_onnxruntime


@dataclass(frozen=True)
class Measurement:
    """Of the engines whose result was right."""

    model: str
    threads: int
    milliseconds: dict[str, float]
    errors: dict[str, float]


def open_peers(path: Path, threads: int, arguments) -> dict:
    peers = {}
    for peer in arguments.peers:
        try:
            peers[peer] = PEERS[peer](path, threads, arguments.precision)
        except RuntimeError as error:
            print(
                f"{peer} cannot load {path.name}: {' '.join(str(error).split())}", file=sys.stderr
            )
    return peers


def right_engines(name: str, feed, sessions: dict, judge, precision: str) -> dict[str, float]:
    """With their errors."""
    errors = {}
    for engine, session in sessions.items():
        try:
            worst = check(name, feed, session, judge, precision)
        except RuntimeError as error:
            print(f"{engine} fails on {name}: {' '.join(str(error).split())}", file=sys.stderr)
            continue
        if worst.is_acceptable:
            errors[engine] = worst.error
        else:
            print(f"{engine} is wrong on {name}: {worst}", file=sys.stderr)
    return errors


def time_model(cache: Cache, name: str, threads: int, arguments) -> list[Measurement]:
    path, measurements = cache.path(name), []
    sessions = {"lockstep": open_lockstep(path, "cpu", arguments.precision, threads)}
    sessions |= open_peers(path, threads, arguments)
    judge = sessions.get("onnxruntime") or open_onnxruntime(path)
    for case, feed in cache.read_inputs(name).items():
        errors = right_engines(name, feed, sessions, judge, arguments.precision)
        calls = {x: functools.partial(sessions[x].run, None, feed) for x in errors}
        timings = time_interleaved(calls, arguments.seconds, arguments.rounds)
        times = {engine: timing.median_ms for engine, timing in timings.items()}
        measurements.append(Measurement(name, threads, times, errors))
        cells = [
            f"{times[x]:.4g} ({errors[x]:.1e})" if x in times else "-"
            for x in ("lockstep", *arguments.peers)
        ]
        speeds = [spell(speed(measurements[-1:], peer)) for peer in arguments.peers]
        print_row(name, case, threads, *cells, *speeds)
    return measurements


def speed(measurements: list[Measurement], peer: str) -> float | None:
    """The geometric mean of the peer's time over lockstep's."""
    both = [x.milliseconds for x in measurements if {peer, "lockstep"} <= set(x.milliseconds)]
    return statistics.geometric_mean(x[peer] / x["lockstep"] for x in both) if both else None


def spell(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def summarize(measurements: list[Measurement], names: list[str], arguments) -> dict:
    """The speed for each model and all of them, by peer and number of threads."""
    groups = {name: [x for x in measurements if x.model == name] for name in names}
    return {
        name: {
            (peer, threads): speed([x for x in group if x.threads == threads], peer)
            for peer in arguments.peers
            for threads in arguments.threads
        }
        for name, group in (groups | {"all cases": measurements}).items()
    }


def print_errors(measurements: list[Measurement], names: list[str], engines: list[str]) -> None:
    print("\nThe largest distance from onnxruntime, in the cases that all engines got right.\n")
    print_header("model", *engines)
    for name in names:
        cases = [
            x.errors for x in measurements if x.model == name and len(x.errors) == len(engines)
        ]
        print_row(
            name, *(f"{max(x[engine] for x in cases):.1e}" if cases else "-" for engine in engines)
        )


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    add_model_arguments(parser, default=["resnet50", "bert-base", "minilm"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--precision", choices=CPU_PRECISIONS, default="fp32")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and case")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each engine in a case")
    parser.add_argument("--busy", action="store_true", help="run a busy process beside them")
    parser.add_argument("--chart", type=Path, help="an .svg or .png file for the speeds")
    arguments = parser.parse_intermixed_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return arguments, *chosen_models(parser, arguments)


def main() -> int:
    arguments, cache, names = parse_arguments()
    print(f"Target {host_target().name}. Median milliseconds, and the distance from onnxruntime.")
    print("A speed above 1 means that lockstep is faster.\n")
    versus = [f"speed over {peer}" for peer in arguments.peers]
    print_header("model", "case", "threads", "lockstep", *arguments.peers, *versus)
    with busy_process() if arguments.busy else contextlib.nullcontext():
        measurements = [
            measurement
            for name in names
            for threads in arguments.threads
            for measurement in time_model(cache, name, threads, arguments)
        ]
    speeds = summarize(measurements, names, arguments)
    print("\nGeometric means of the speed.\n")
    print_header("model", *(f"{peer}, {n} thread(s)" for peer, n in speeds["all cases"]))
    for name, row in speeds.items():
        print_row(name, *map(spell, row.values()))
    print_errors(measurements, names, ["lockstep", *arguments.peers])
    if arguments.chart:
        from benchmarks.charts import draw_speeds

        draw_speeds(speeds, arguments.chart, "{} thread(s)")
    return 0 if all("lockstep" in x.milliseconds for x in measurements) else 1


if __name__ == "__main__":
    sys.exit(main())
