"""Checks lockstep on the GPU against PyTorch in float64, then times it beside `torch.compile`.

The peer has frozen weights, runs channels last, and is replayed as a CUDA graph. Both keep their
inputs and outputs on the device; a time is the median of launch plus wait. onnxruntime-gpu stands
beside `fp32` with its own default, which is TF32. The exit status is 1 for a wrong result.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.checking import print_header, print_row
from benchmarks.gpu import trials
from benchmarks.gpu.bound import MODES
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.trials import ONNXRUNTIME, PEER, Trial

CONTEXT = multiprocessing.get_context("spawn")
# The first two cases of these networks are timed in more modes than all others are.
MAIN_NETWORKS, MAIN_CASES = ("resnet50", "bert-base"), slice(2)
COMMON_MODES, MAIN_MODES = ("fp16", "tf32"), ("fp16", "tf32", "fp32", "generic")
COMPILES_AT_ONCE = 3
PEERS = PEER, ONNXRUNTIME


def list_trials(arguments, folder):
    for network in arguments.models:
        for case in CASES[network]:
            is_main = network in MAIN_NETWORKS and case in list(CASES[network])[MAIN_CASES]
            by_precision = defaultdict(list)
            for mode in arguments.modes or (MAIN_MODES if is_main else COMMON_MODES):
                by_precision[MODES[mode][1]].append(mode)
            for precision, modes in by_precision.items():
                model, peers = folder / f"{network}.onnx", tuple(arguments.peers)
                yield Trial(network, case, precision, tuple(modes), model, peers)


def fill_cache(chosen):
    models = {x.network: x.model for x in chosen if not x.model.exists()}
    with ProcessPoolExecutor(max(len(models), 1), CONTEXT) as pool:
        list(pool.map(trials.export, models, models.values()))
    jobs = dict.fromkeys((trial.model, mode) for trial in chosen for mode in trial.modes)
    with ProcessPoolExecutor(COMPILES_AT_ONCE, CONTEXT, max_tasks_per_child=1) as pool:
        list(pool.map(trials.fill_cache, *zip(*jobs, strict=True)))


def run_together(chosen, seconds):
    """All compile at once. Then each is timed while the others rest."""
    gpu_lock, connections = CONTEXT.Lock(), {}
    for trial in chosen:
        connections[trial], theirs = CONTEXT.Pipe()
        CONTEXT.Process(
            target=trials.work, args=(trial, seconds, gpu_lock, theirs), daemon=True
        ).start()
        theirs.close()
    fill_cache(chosen)

    def answer(trial):
        try:
            return connections[trial].recv()
        except EOFError:
            del connections[trial]
            return None

    for trial in filter(answer, chosen):
        connections[trial].send("check")
    ready = list(filter(answer, list(connections)))
    for trial in ready:
        connections[trial].send("time")
        connections[trial].poll(None)
    return [(trial, answer(trial) if trial in ready else None) for trial in chosen]


def report(trial, result, speeds):
    """Prints the rows of a trial, and tells whether all were right."""
    if result is None:
        print_row(trial.network, trial.case, trial.precision, "failed")
        return False
    times = result.milliseconds
    for mode in trial.modes:
        ratios = [times[x] / times[mode] if {x, mode} <= times.keys() else None for x in PEERS]
        speeds[f"{trial.network} {trial.case}"][PEER, mode] = ratios[0]
        errors = result.errors[mode], result.distances_from_cpu.get(mode), result.errors.get(PEER)
        print_row(
            trial.network,
            trial.case,
            mode,
            *["" if error is None else f"{error:.1e}" for error in errors],
            *[
                f"{times[x]:.3f}" if x in times else "wrong" * (x in result.errors)
                for x in (mode, *PEERS)
            ],
            *[f"{ratio:.2f}" if ratio else "" for ratio in ratios],
        )
    return times.keys() >= set(trial.modes)


def summarize(speeds, chart):
    for mode in COMMON_MODES:
        if ratios := [row[PEER, mode] for row in speeds.values() if row.get((PEER, mode))]:
            mean = statistics.geometric_mean(ratios)
            print(f"{mode}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}, of {len(ratios)}")
    if chart:
        from benchmarks.charts import draw_speeds

        columns = [(PEER, mode) for mode in COMMON_MODES]
        draw_speeds({name: {x: row.get(x) for x in columns} for name, row in speeds.items()}, chart)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=MODES, help="by default, those of the docs")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="by default, both")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--jobs", type=int, default=4, help="trials at once; each takes 3 GB")
    parser.add_argument("--folder", type=Path, help="keeps the exported models")
    parser.add_argument("--chart", type=Path, help="an image file to write")
    arguments = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    errors = "error", "from the CPU", "peer's error"
    ratios = [f"speed over {peer}" for peer in PEERS]
    print_header("model", "case", "mode", *errors, "lockstep, ms", *PEERS, *ratios)
    speeds, passed = defaultdict(dict), []
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.setdefault("LOCKSTEP_CACHE_DIR", temporary)
        chosen = list(list_trials(arguments, arguments.folder or Path(temporary)))
        for first in range(0, len(chosen), arguments.jobs):
            results = run_together(chosen[first : first + arguments.jobs], arguments.seconds)
            passed += [report(trial, result, speeds) for trial, result in results]
    summarize(speeds, arguments.chart)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
