"""Times the tokens and prompts of a language model beside onnxruntime, and measures its memory.

MODEL is a file from onnxruntime-genai's builder, or a Llama-shaped one that is written for the
run, such as 360m-int4 or 1b-fp16. The engines take turns, and onnxruntime-gpu has its CUDA graph.
Without that package, the GPU is timed alone, and checked against onnxruntime's CPU. For the GPU,
all models load at once, each in a process of its own. The exit status is 1 for a wrong result.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks.checking import print_header
from benchmarks.decoders.files import SHAPES
from benchmarks.decoders.measuring import (
    PROVIDERS,
    Job,
    measure_memory,
    print_bandwidth,
    time_steps,
    write_model,
)

DEFAULT_MODELS = {"cpu": ["360m-int4"], "cuda": ["8b-int4", "1b-int4", "1b-fp16"]}


def in_a_process(function, argument):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def write_and_time(job):
    if not job.is_given:
        in_a_process(write_model, job)
    return in_a_process(time_steps, job)


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.decoders", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {DEFAULT_MODELS}")
    parser.add_argument("--device", choices=PROVIDERS, default="cpu")
    parser.add_argument("--threads", type=int, default=0, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--no-prompts", action="store_true", help="time single tokens only")
    arguments = parser.parse_args()
    written = [f"{size}-{weights}" for size in SHAPES for weights in ("int4", "fp16")]
    for name in arguments.models:
        if name not in written and not Path(name).is_file():
            parser.error(f"{name} is no file, and not one of {', '.join(written)}")
    return arguments


def main():
    arguments = parse_arguments()
    print_header("model", "measure", "lockstep", "onnxruntime", "speed-up", "remark")
    with contextlib.ExitStack() as stack:
        folders = iter(lambda: Path(stack.enter_context(tempfile.TemporaryDirectory())), None)
        lock = next(folders) / "lock"
        jobs = [
            Job(
                name=name,
                folder=next(folders),
                lock=lock,
                device=arguments.device,
                threads=arguments.threads,
                rounds=arguments.rounds,
                has_prompts=not arguments.no_prompts,
            )
            for name in arguments.models or DEFAULT_MODELS[arguments.device]
        ]
        with ThreadPoolExecutor(len(jobs) if arguments.device == "cuda" else 1) as threads:
            passed = list(threads.map(write_and_time, jobs))
        in_a_process(print_bandwidth, jobs)
        for job in jobs:
            in_a_process(measure_memory, job)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
