"""Times a C++ program and onnxruntime-genai on lockstep's library and on onnxruntime's, in turns.

Run it with the Python that `make native` installs. The exit status is 1 for a wrong result.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser

import lockstep
from benchmarks.checking import print_header, print_row
from benchmarks.first_result import SETTLING_SECONDS
from benchmarks.native.language_model import CHAT, exact_copy, smollm2
from benchmarks.native.toolchain import compile_cpp, link
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.compat import real_folders
from lockstep.diagnosis.tolerances import TOLERANCES, relative_error
from lockstep.dtypes import DType
from lockstep.native.library import write_stand_in
from lockstep.tools.bench.timing import time_interleaved

RELU = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
EXEC = (sys.executable, "-m", "lockstep", "exec")
PARTS = ("runs", "start", "genai")
TOKENS = 64


class Timer:
    """`timer.cpp`, with the two libraries that it may open."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self.threads = folder, threads
        source = Path(__file__).with_name("timer.cpp")
        self.program = link(compile_cpp(source, folder, "-O2"), folder / "timer", "-Wl,--as-needed")
        self.ours = write_stand_in(folder / "lockstep").library
        (self.theirs,) = Path(real_folders()[0]).glob("capi/libonnxruntime.so*")

    def time(self, library, model, feed, seconds, launcher=()):
        """The seconds up to the first result, the microseconds of a run, and the first output."""
        words = [*launcher, self.program, library, model, self.threads, seconds]
        for number, (name, array) in enumerate(feed.items()):
            array.tofile(file := self.folder / f"input{number}")
            words += [name, file, DType.of(array.dtype).value, array.ndim, *array.shape]
        began = time.perf_counter()
        with subprocess.Popen(map(str, words), stdout=subprocess.PIPE, cwd=self.folder) as child:
            child.stdout.readline()
            first, median = time.perf_counter() - began, child.stdout.read()
        if child.returncode:
            sys.exit(f"{library} failed on {model}")
        return first, float(median or "nan"), np.fromfile(self.folder / "output0", np.float32)


def in_turns(contenders, rounds):
    """Each one's results, after a round that fills the caches."""
    results = [[contender() for contender in contenders] for _ in range(1 + rounds)]
    return list(zip(*results[1:], strict=True))


def time_runs(timer, cases, rounds):
    def from_python(session, feed):
        timing = time_interleaved({"": functools.partial(session.run, None, feed)}, 1)[""]
        return None, 1000 * timing.median_ms

    print_header("µs for a run", "C++", "Python", "C++ on onnxruntime", "speedup", "error")
    options = lockstep.SessionOptions(intra_op_num_threads=timer.threads)
    for name, (model, feed) in cases.items():
        contenders = [
            functools.partial(timer.time, timer.ours, model, feed, 1),
            functools.partial(from_python, lockstep.InferenceSession(model, options), feed),
            functools.partial(timer.time, timer.theirs, model, feed, 1),
        ]
        results = in_turns(contenders, rounds)
        times = [statistics.median(result[1] for result in own) for own in results]
        error = relative_error(results[0][0][2], results[2][0][2])
        print_row(name, *(f"{x:.2f}" for x in times), f"{times[2] / times[0]:.2f}", f"{error:.0e}")
        yield error < TOLERANCES["fp32"]


def time_starts(timer, cases, rounds):
    print_header("seconds to the first result", "the library", "lockstep exec", "onnxruntime")
    time.sleep(SETTLING_SECONDS)
    for name, (model, feed) in cases.items():
        ways = [(timer.ours, ()), (timer.theirs, EXEC), (timer.theirs, ())]
        contenders = [functools.partial(timer.time, x, model, feed, 0, how) for x, how in ways]
        results = in_turns(contenders, rounds)
        print_row(name, *(f"{statistics.median(x[0] for x in own):.2f}" for own in results))
        yield all(relative_error(x[0][2], results[2][0][2]) < TOLERANCES["fp32"] for x in results)


def time_genai(timer, cases, rounds):
    def chat(model, *launcher):
        command = [*launcher, sys.executable, CHAT, model, TOKENS, timer.threads]
        return json.loads(subprocess.check_output(list(map(str, command))))

    exact = np.array(chat(exact_copy(smollm2(), timer.folder / "exact"))["logits"])
    results = in_turns([functools.partial(chat, smollm2(), *how) for how in (EXEC, ())], rounds)
    rates = [1 / statistics.median(s for x in own for s in x["seconds"]) for own in results]
    errors = [relative_error(np.array(own[0]["logits"]), exact) for own in results]
    print_header("tokens a second", "lockstep", "onnxruntime", "speedup", "errors of the logits")
    cells = [*(f"{x:.1f}" for x in rates), f"{rates[0] / rates[1]:.2f}"]
    print_row("SmolLM2 in int4", *cells, " and ".join(f"{x:.0e}" for x in errors))
    yield errors[0] < 2 * errors[1]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.native", description=__doc__)
    add_model_arguments(parser, default=["silero-vad", "minilm", "yolov8n"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    arguments = parser.parse_intermixed_args()
    zoo, names = chosen_models(parser, arguments)
    parts = dict(zip(PARTS, (time_runs, time_starts, time_genai), strict=True))
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        # Bytecode is kept, as it is in an installed package.
        os.environ.update(ORT_DISABLE_TELEMETRY="1", PYTHONDONTWRITEBYTECODE="")
        onnx.save(onnx.parser.parse_model(RELU), relu := Path(scratch, "relu.onnx"))
        cases = {"Relu of 8 floats": (relu, {"x": np.arange(-3, 5, dtype=np.float32)})}
        for name in names:
            feeds = zoo.read_inputs(name).values()
            smallest = min(feeds, key=lambda feed: sum(x.size for x in feed.values()))
            cases[name] = zoo.path(name), smallest
        timer = Timer(Path(scratch), arguments.threads)
        for part in arguments.parts:
            verdicts += parts[part](timer, cases, max(arguments.rounds, 1))
            print()
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
