"""The long mode: `python -m fuzzing --count 20000`, with src and tests on the path."""

import argparse
import os
import pickle
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from fuzzing.graphs import generate
from fuzzing.trial import CPU_ENGINES, ENGINES
from fuzzing.workers import SELDOM, verdicts


def parse_arguments():
    parser = argparse.ArgumentParser("python -m fuzzing", description=__doc__)
    usual = [*CPU_ENGINES, "onnxruntime", "unfused", "sm_90"]
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--devices", nargs="+", choices=ENGINES, default=usual)
    parser.add_argument("--every", type=int, default=20, help=f"{SELDOM} take each n-th graph")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph later")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"), help="for failures")
    return parser.parse_args()


def save(seed, faults, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "faults.txt").write_text("".join(f"{x}: {text}\n" for x, text in faults.items()))
    if "generator" not in faults:
        case = generate(random.Random(seed))
        (folder / "model.onnx").write_bytes(case.model.SerializeToString())
        # An .npz file cannot hold bfloat16.
        (folder / "feeds.pickle").write_bytes(pickle.dumps(case.feeds))


def main():
    settings, runs, faults, graphs = parse_arguments(), Counter(), Counter(), 0
    # With this, glibc fills new memory, so that reading what was never written shows.
    os.environ |= {"MALLOC_PERTURB_": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for graphs, (seed, verdict) in enumerate(verdicts(settings, folder), 1):
            runs.update(verdict.runs)
            faults.update(list(verdict.faults))
            if verdict.faults:
                save(seed, verdict.faults, settings.output / str(seed))
                last_line = next(iter(verdict.faults.values())).strip().splitlines()[-1]
                print(f"seed {seed} on {', '.join(verdict.faults)}: {last_line[:240]}", flush=True)
            if graphs % 250 == 0:
                print(f"{graphs} graphs so far", flush=True)
    print(f"{graphs} graphs from seed {settings.first_seed}")
    for engine in dict.fromkeys([*settings.devices, *faults]):
        print(f"{engine:>14}: {runs[engine]} runs compared, {faults[engine]} graphs failed")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
