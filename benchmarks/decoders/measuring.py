"""The measurements of one decoder. Each needs a process of its own, and prints its rows."""

import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

import lockstep
from benchmarks.checking import print_row
from benchmarks.decoders import memory
from benchmarks.decoders.files import SHAPES, write_decoder
from benchmarks.decoders.steps import Step, feed_for, repeater, run_options
from benchmarks.gpu import sharing

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
LONG_PAST = {"cpu": 2048, "cuda": 4095}
# Rounding activations to 8 bits amplifies the last bit, so engines differ by more than usual.
LARGEST_DIFFERENCE = 0.1
# A pause lets the threads of the engine before stop spinning.
TURN_SECONDS, PAUSE_SECONDS = {"cpu": 0.15, "cuda": 0.05}, {"cpu": 0.05, "cuda": 0}
MB = 1e6


@dataclass(frozen=True, kw_only=True)
class Job:
    """One model, with a `folder` for its files and its cache."""

    name: str
    folder: Path
    lock: Path
    device: str
    threads: int
    rounds: int
    has_prompts: bool

    @property
    def is_given(self):
        return Path(self.name).is_file()

    @property
    def model(self):
        return Path(self.name) if self.is_given else self.folder / "model.onnx"

    @property
    def file_bytes(self):
        return memory.folder_bytes(self.model.parent, f"{self.model.stem}.*")

    def print_memory(self, what, nbytes, allowed):
        print_row(self.name, what, f"{nbytes / MB:,.0f} MB", "", "", f"allowed {allowed / MB:,.0f}")


def steps_of(job):
    tokens = [Step(past=x, capacity=y) for y in (None, 4096) for x in (128, LONG_PAST[job.device])]
    tokens.append(Step(past=128, capacity=4096, grows=True))
    return tokens + [Step(past=0, new=128), Step(past=0, new=512)] * job.has_prompts


def write_model(job):
    """As genai's builder makes them: float32 with 8-bit activations for the CPU, else float16."""
    size, _, weights = job.name.partition("-")
    is_for_cpu = job.device == "cpu" and weights == "int4"
    write_decoder(
        job.model,
        SHAPES[size],
        is_quantized=weights == "int4",
        dtype=np.float32 if is_for_cpu else np.float16,
        accuracy_level=4 if is_for_cpu else 0,
    )


def opened(package, job, device):
    """A session, and the seconds up to its first result."""
    os.environ["LOCKSTEP_CACHE_DIR"] = str(job.folder / "cache")
    options, provider, began = package.SessionOptions(), PROVIDERS[device], time.perf_counter()
    options.intra_op_num_threads = job.threads
    if package is onnxruntime and device == "cuda":
        provider = provider, {"enable_cuda_graph": "1"}
    session = package.InferenceSession(str(job.model), options, providers=[provider])
    session.run(None, feed_for(session, job.model, Step(past=0, new=16)), run_options(package))
    return session, time.perf_counter() - began


def milliseconds(runs, job):
    """The median of each."""
    samples = [[] for _ in runs]
    for _ in range(job.rounds):
        for run, times in zip(runs, samples, strict=True):
            time.sleep(PAUSE_SECONDS[job.device])
            end = time.perf_counter() + TURN_SECONDS[job.device]
            while (began := time.perf_counter()) < end:
                run()
                times.append(time.perf_counter() - began)
    return [1e3 * statistics.median(times) for times in samples]


def time_steps(job):
    """Whether the logits agree."""
    has_peer = PROVIDERS[job.device] in onnxruntime.get_available_providers()
    peer_device = job.device if has_peer else "cpu"
    before = memory.resident_bytes()
    ours, our_start = opened(lockstep, job, job.device)
    peak, file = memory.resident_bytes("VmHWM") - before, job.file_bytes
    if peer_device == "cuda":
        onnxruntime.preload_dlls()
    with sharing.shared(job.lock):
        peer, peer_start = opened(onnxruntime, job, peer_device)
    beside = f"{peer_start:.1f} s" if has_peer else ""
    print_row(job.name, "first result, empty cache", f"{our_start:.1f} s", beside, "", "")
    job.print_memory("the host's memory while compiling", peak, 2 * file + 400 * MB)
    is_right = True
    for step in steps_of(job):
        feed = feed_for(ours, job.model, step)
        with sharing.shared(job.lock):
            our_run, logits = repeater(lockstep, ours, feed, step, job.device)
            peer_run, expected = repeater(onnxruntime, peer, feed, step, peer_device)
        expected = expected.astype(np.float32)
        difference = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        is_right &= bool(difference < LARGEST_DIFFERENCE)
        with sharing.alone(job.lock):
            mine, *theirs = milliseconds([our_run, peer_run] if has_peer else [our_run], job)
        beside = [f"{theirs[0]:.3f} ms", f"{theirs[0] / mine:.2f}"] if has_peer else ["", ""]
        print_row(
            job.name, str(step), f"{mine:.3f} ms", *beside, f"logits differ by {difference:.1e}"
        )
    return is_right


def measure_memory(job):
    """What a warm start, a prompt and a token add to a new process."""
    on_gpu = job.device == "cuda"
    gpu_before, before = memory.used_on_the_gpu() if on_gpu else 0, memory.resident_bytes()
    session, _ = opened(lockstep, job, job.device)
    for step in (Step(past=0, new=128), Step(past=128)):
        results = session.run(None, feed_for(session, job.model, step))
    keys_and_values, file = sum(x.nbytes for x in results[1:]), job.file_bytes
    allowed = 1.15 * file + 150 * MB
    job.print_memory(
        "the host's memory when warm", memory.resident_bytes() - before, allowed + keys_and_values
    )
    if on_gpu:
        job.print_memory(
            "the GPU's memory when warm",
            memory.used_on_the_gpu() - gpu_before,
            allowed + keys_and_values,
        )
    cache = job.folder / "cache"
    whole, copy = memory.folder_bytes(cache), memory.folder_bytes(cache, "**/*.model")
    job.print_memory("the cache entry", whole - copy, allowed)
    print_row(job.name, "the cache's copy of the file", f"{copy / MB:,.0f} MB", "", "", "")


def print_bandwidth(jobs):
    rate = memory.bytes_per_second(jobs[0].device, jobs[0].threads or os.cpu_count())
    for job in jobs:
        what = f"reading the file's {job.file_bytes / MB:,.0f} MB at {rate / 1e9:,.0f} GB/s"
        print_row(job.name, what, f"{1e3 * job.file_bytes / rate:.3f} ms", "", "", "")
