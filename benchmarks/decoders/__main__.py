"""Times the tokens and prompts of a language model beside onnxruntime, and its first result.

MODEL is a file from onnxruntime-genai's builder, or a Llama-shaped one that is written for the
run, such as 360m-int4 or 1b-fp16. The engines take turns. Without onnxruntime-gpu, the GPU is
timed alone, and checked against onnxruntime's CPU. onnxruntime runs without its CUDA graph.
The exit status is 1 for a wrong result.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import lockstep
from benchmarks.checking import print_header, print_row
from benchmarks.decoders.files import SHAPES, write_decoder
from benchmarks.decoders.steps import Step, feed_for, repeater

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
LONG_PAST = {"cpu": 2048, "cuda": 4095}
# Rounding activations to 8 bits amplifies the last bit, so engines differ by more than usual.
LARGEST_DIFFERENCE = 0.1
TURN_SECONDS = 0.15


def steps_on(device, has_prompts):
    tokens = [Step(past=x, capacity=y) for y in (None, 4096) for x in (128, LONG_PAST[device])]
    tokens.append(Step(past=128, capacity=4096, grows=True))
    return tokens + [Step(past=0, new=128), Step(past=0, new=512)] * has_prompts


def model_file(name, device, folder):
    """As genai's builder makes them: float32 with 8-bit activations for the CPU, else float16."""
    if Path(name).is_file():
        return Path(name)
    size, _, weights = name.partition("-")
    if size not in SHAPES or weights not in ("int4", "fp16"):
        sys.exit(f"{name} is no file, and not one of {', '.join(SHAPES)} with -int4 or -fp16")
    path, is_for_cpu = folder / f"{name}.onnx", device == "cpu" and weights == "int4"
    write_decoder(
        path,
        SHAPES[size],
        is_quantized=weights == "int4",
        dtype=np.float32 if is_for_cpu else np.float16,
        accuracy_level=4 if is_for_cpu else 0,
    )
    return path


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def opened(package, model, device, threads):
    """A session, the seconds up to its first result, and the MiB that it then has added."""
    options, began, before = package.SessionOptions(), time.perf_counter(), resident_mib()
    options.intra_op_num_threads = threads
    session = package.InferenceSession(str(model), options, providers=[PROVIDERS[device]])
    session.run(None, feed_for(session, model, Step(past=0, new=16)))
    return session, time.perf_counter() - began, resident_mib() - before


def milliseconds(runs, rounds):
    """The median of each. A pause lets the threads of the one before stop spinning."""
    samples = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, samples, strict=True):
            time.sleep(0.05)
            end = time.perf_counter() + TURN_SECONDS
            while (began := time.perf_counter()) < end:
                run()
                times.append(time.perf_counter() - began)
    return [1e3 * statistics.median(times) for times in samples]


def measure(name, model, arguments):
    device, threads, rounds = arguments.device, arguments.threads, arguments.rounds
    has_peer = PROVIDERS[device] in onnxruntime.get_available_providers()
    peer_device = device if has_peer else "cpu"
    peer, *peer_start = opened(onnxruntime, model, peer_device, threads)
    ours, *our_start = opened(lockstep, model, device, threads)
    starts = ["{:.1f} s, {:.0f} MiB".format(*x) for x in (our_start, peer_start)]
    print_row(name, "first result, memory added", starts[0], starts[1] if has_peer else "", "", "")
    is_right = True
    for step in steps_on(device, has_prompts=not arguments.no_prompts):
        feed = feed_for(ours, model, step)
        our_run, logits = repeater(lockstep, ours, feed, step, device)
        peer_run, expected = repeater(onnxruntime, peer, feed, step, peer_device)
        expected = expected.astype(np.float32)
        difference = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        is_right &= bool(difference < LARGEST_DIFFERENCE)
        mine, *theirs = milliseconds([our_run, peer_run] if has_peer else [our_run], rounds)
        beside = [f"{theirs[0]:.3f} ms", f"{theirs[0] / mine:.2f}"] if has_peer else ["", ""]
        print_row(name, str(step), f"{mine:.3f} ms", *beside, f"{difference:.1e}")
    return is_right


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.decoders", description=__doc__)
    parser.add_argument("models", nargs="*", default=["360m-int4"], metavar="MODEL")
    parser.add_argument("--device", choices=PROVIDERS, default="cpu")
    parser.add_argument("--threads", type=int, default=0, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--no-prompts", action="store_true", help="time single tokens only")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        onnxruntime.preload_dlls()
    print_header("model", "step", "lockstep", "onnxruntime", "speed-up", "difference of logits")
    passed = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LOCKSTEP_CACHE_DIR"] = f"{folder}/cache"
            model = model_file(name, arguments.device, Path(folder))
            passed.append(measure(name, model, arguments))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
