"""The long mode: `python -m fuzzing --count 20000`, with src and tests on the path."""

import argparse
import os
import pickle
import random
import sys
import tempfile
from pathlib import Path

from fuzzing.graphs import generate
from fuzzing.trial import CPU_ENGINES, ENGINES, Tally
from fuzzing.workers import SELDOM, verdicts

# In a shorter run, the shares of a tally are a matter of chance.
_FEWEST_GRAPHS_FOR_SHARES = 100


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


def summary(tally, engine):
    failed = f"{tally.faults[engine]} graphs failed"
    if not tally.compared[engine]:
        return failed
    compared = f"{tally.runs[engine]} runs of {tally.compared[engine]} graphs compared"
    checked = f"{tally.checked[engine]:,} elements checked"
    return f"{failed}, {compared}, {checked} ({tally.checked_share(engine):.1%} of a graph's)"


def main():
    settings, tally = parse_arguments(), Tally()
    # With this, glibc fills new memory, so that reading what was never written shows.
    os.environ |= {"MALLOC_PERTURB_": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for seed, verdict in verdicts(settings, folder):
            tally.add(verdict)
            if verdict.faults:
                save(seed, verdict.faults, settings.output / str(seed))
                last_line = next(iter(verdict.faults.values())).strip().splitlines()[-1]
                print(f"seed {seed} on {', '.join(verdict.faults)}: {last_line[:240]}", flush=True)
            if tally.graphs % 250 == 0:
                print(f"{tally.graphs} graphs so far", flush=True)
    print(f"{tally.graphs} graphs from seed {settings.first_seed}")
    for engine in dict.fromkeys([*settings.devices, *tally.faults]):
        print(f"{engine:>14}: {summary(tally, engine)}")
    for reason, count in tally.skips.most_common():
        print(f"onnxruntime skipped {count}, as {reason}")
    is_long = tally.graphs >= _FEWEST_GRAPHS_FOR_SHARES
    shortfalls = tally.shortfalls(settings.devices) if is_long else []
    return "; ".join(shortfalls) or bool(tally.faults)


if __name__ == "__main__":
    sys.exit(main())
