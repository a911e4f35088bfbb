"""What a call costs beside its kernels: Python's share of `run`, and a shape not seen before."""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser

from benchmarks.checking import open_lockstep, print_header, print_row
from benchmarks.new_shapes import every_length
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.engines import open_onnxruntime

_RELU = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float y) { y = Relu(x) }'
_LENGTHS = 40


def time_one_relu() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, feed = Path(folder, "relu.onnx"), {"x": np.float32([-1, 2])}
        onnx.save(onnx.parser.parse_model(_RELU), path)
        sessions = {"lockstep": open_lockstep(path), "onnxruntime": open_onnxruntime(path)}
    assert all(x.run(None, feed)[0].tolist() == [0, 2] for x in sessions.values())
    calls = {name: functools.partial(x.run, None, feed) for name, x in sessions.items()}
    print_header("engine", "microseconds for a Relu of two elements")
    for name, timing in time_interleaved(calls, 1).items():
        print_row(name, f"{1000 * timing.median_ms:.1f}")


def time_new_lengths(cache, name: str) -> None:
    session, surcharges = open_lockstep(cache.path(name)), []
    for feed in list(every_length(cache.read_inputs(name)))[:_LENGTHS]:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            session.run(None, feed)
            times.append(1000 * (time.perf_counter() - start))
        surcharges.append(times[0] - statistics.median(times[1:]))
    print_row(name, f"{statistics.median(surcharges):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.overheads", description=__doc__)
    add_model_arguments(parser, default=["minilm", "minilm-int8"])
    cache, names = chosen_models(parser, parser.parse_intermixed_args())
    time_one_relu()
    print()
    print_header("model", "median ms that a new length adds")
    for name in names:
        time_new_lengths(cache, name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
