"""`lockstep batch`, from its start to its end, beside a loop over `run` on the same batches.

Rows are a model's smallest sample, each with its elements in another order.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as parquet

from benchmarks.checking import PROVIDERS, open_lockstep, print_header, print_row
from benchmarks.serving import ENVIRONMENT
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.batch.columns import stacked_column

_BATCH, _LOOK_SECONDS = 32, 0.25


def make_rows(sample, count):
    random = np.random.default_rng(0)
    return {name: random.permuted(x[:1].repeat(count, 0), axis=-1) for name, x in sample.items()}


def peak_bytes(job, ended):
    peak = 0
    while not ended.wait(_LOOK_SECONDS):
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(x.memory_info().rss for x in [job, *job.children()]))
    return peak


def score(model, rows, device, folder):
    """The wall-clock seconds, and the most MB that the job's processes held together."""
    source, output = folder / "in.parquet", folder / "out"
    shutil.rmtree(output, ignore_errors=True)
    parquet.write_table(pa.table({name: stacked_column(x) for name, x in rows.items()}), source)
    words = ["batch", model, source, "--output", output, "--on", device]
    command, start = [sys.executable, "-m", "lockstep", *words], time.perf_counter()
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as job:
        ended = threading.Event()
        with ThreadPoolExecutor(1) as watcher:
            peak = watcher.submit(peak_bytes, psutil.Process(job.pid), ended)
            try:
                job.wait()
            finally:
                ended.set()
            seconds = time.perf_counter() - start
    assert (output / "_SUCCESS").exists() and not (output / "_failures.jsonl").exists()
    return seconds, peak.result() / 1e6


def loop_over_run(session, rows, firsts):
    start = time.perf_counter()
    for first in firsts:
        session.run(None, {name: x[first : first + _BATCH] for name, x in rows.items()})
    return time.perf_counter() - start


def check_first_part(session, rows, output):
    part, name = parquet.read_table(min(output.glob("*.parquet"))), session.get_outputs()[0].name
    (wanted,) = session.run([name], {key: x[:_BATCH] for key, x in rows.items()})
    found = np.array(part[name][:_BATCH].to_pylist())
    assert np.linalg.norm(found - wanted) <= 1e-4 * np.linalg.norm(wanted)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.batch", description=__doc__)
    add_model_arguments(parser, default=["minilm"])
    parser.add_argument("--on", choices=PROVIDERS, default="cpu")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[100_000], help="memory levels off from 65,536 on"
    )
    cache, names = chosen_models(parser, arguments := parser.parse_intermixed_args())
    print_header("model", "rows", "rows a second", "of the rate of `run`", "peak MB")
    for name in names:
        model, feeds = cache.path(name), cache.read_inputs(name).values()
        sample = min(feeds, key=lambda arrays: sum(x.size for x in arrays.values()))
        if any(x.ndim == 0 or len(x) != 1 for x in sample.values()):
            parser.error(f"not all inputs of {name} have a batch as their first axis")
        session = open_lockstep(model, arguments.on)
        for count in arguments.rows:
            rows = make_rows(sample, count)
            batches = range(0, count, _BATCH)
            loop_over_run(session, rows, batches[:4])
            # Half of the loop comes before the job and half after, as a machine's speed drifts.
            direct = loop_over_run(session, rows, batches[::2])
            with tempfile.TemporaryDirectory() as folder:
                seconds, peak = score(model, rows, arguments.on, Path(folder))
                check_first_part(session, rows, Path(folder, "out"))
            share = (direct + loop_over_run(session, rows, batches[1::2])) / seconds
            print_row(name, f"{count:,}", f"{count / seconds:,.0f}", f"{share:.0%}", f"{peak:.0f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
