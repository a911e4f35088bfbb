"""What `lockstep serve` costs beside `run`: processor time, rate, start and memory.

The clients share this machine with the server, and send ready-made bytes to take little of it.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
import uvloop

from benchmarks import SOURCE
from benchmarks.checking import PROVIDERS, open_lockstep, print_header, print_row
from benchmarks.zoo.arguments import add_model_arguments, chosen_models
from lockstep.dtypes import DType
from lockstep.serving.protocol import JSON_LENGTH
from lockstep.serving.tensors import DATATYPES

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(SOURCE), *sys.path])}
_CLIENTS, _TURNS, _IDLE_SECONDS = 16, 25, 5
_HOLD_A_MODEL = """
import sys, numpy, lockstep
session = lockstep.InferenceSession(sys.argv[1], providers=[sys.argv[2]])
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def server(model, device, threads=0):
    words = ["serve", model, "--name", "m", "--port", 0, "--on", device, "--threads", threads]
    command = [sys.executable, "-m", "lockstep", *map(str, words)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
            yield psutil.Process(process.pid), port
        finally:
            process.terminate()


def processor_seconds(process):
    """By the process's own clock, as /proc counts only hundredths."""
    return time.clock_gettime((~process.pid << 3) | 2)


def binary_request(feed):
    inputs = [
        {
            "name": name,
            "datatype": DATATYPES[DType.of(array.dtype)],
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in feed.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(array.tobytes() for array in feed.values())
    lines = f"Host: localhost\r\n{JSON_LENGTH}: {len(head)}\r\nContent-Length: {len(body)}"
    return f"POST /v2/models/m/infer HTTP/1.1\r\n{lines}\r\n\r\n".encode() + body


def ask(port, request, last_output, clients, seconds):
    """The number of answers. Each client's last one must end with `last_output`."""

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        count, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"\ncontent-length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200"), body
            count += 1
        writer.close()
        found = np.frombuffer(body[-last_output.nbytes :], last_output.dtype)
        assert np.linalg.norm(found - last_output.ravel()) <= 1e-4 * np.linalg.norm(last_output)
        return count

    async def together():
        return sum(await asyncio.gather(*(client() for _ in range(clients))))

    return uvloop.run(together())


def loop_over_run(session, feed, seconds):
    count, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        session.run(None, feed)
        count += 1
    return count


def seconds_for_each(clock, work):
    start = clock()
    count = work()
    return (clock() - start) / count


def measure_overhead(model, feed, device, seconds):
    """With one thread, as a pool's spinning would count too."""
    session = open_lockstep(model, device, threads=1)
    arguments = binary_request(feed), session.run(None, feed)[-1], 1, seconds
    with server(model, device, threads=1) as (process, port):
        turns = [
            (
                seconds_for_each(lambda: processor_seconds(process), lambda: ask(port, *arguments)),
                seconds_for_each(time.process_time, lambda: loop_over_run(session, feed, seconds)),
            )
            for _ in range(_TURNS)
        ]
    beyond = 1000 * statistics.median(served - direct for served, direct in turns)
    direct = 1000 * statistics.median(direct for _, direct in turns)
    print_row("Processor time for a binary request", f"{beyond:.2f} ms beyond `run`'s {direct:.2f}")


def measure_rate(model, feed, device, seconds):
    session = open_lockstep(model, device)
    arguments = binary_request(feed), session.run(None, feed)[-1], _CLIENTS
    with server(model, device) as (_, port):
        # The first requests that wait together have the proof of independent rows made.
        ask(port, *arguments, 3)
        turns = [
            (
                seconds_for_each(time.perf_counter, lambda: ask(port, *arguments, seconds)),
                seconds_for_each(time.perf_counter, lambda: loop_over_run(session, feed, seconds)),
            )
            for _ in range(_TURNS)
        ]
    served, direct = (1 / statistics.median(times) for times in zip(*turns, strict=True))
    text = f"{served:.0f} requests a second: {served / direct:.2f} times a loop over `run`"
    print_row(f"{_CLIENTS} clients", text)


def measure_start(model, device):
    command = [sys.executable, "-c", _HOLD_A_MODEL, model, PROVIDERS[device]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as holder:
        holder.stdout.readline()
        alone = psutil.Process(holder.pid).memory_info().rss / 1e6
    start = time.perf_counter()
    with server(model, device) as (process, _):
        ready, used = time.perf_counter() - start, processor_seconds(process)
        print_row(
            "Start to ready, warm cache", f"{ready:.2f} s, and {used:.2f} s of processor time"
        )
        time.sleep(1)
        before = processor_seconds(process)
        time.sleep(_IDLE_SECONDS)
        idle = 1000 * (processor_seconds(process) - before)
        print_row(f"Idle for {_IDLE_SECONDS} s", f"{idle:.2f} ms of processor time")
        memory = process.memory_info().rss / 1e6
    print_row("Memory", f"{memory:.0f} MB: {memory - alone:.0f} beyond a process with a session")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    add_model_arguments(parser, default=["minilm"])
    parser.add_argument("--on", choices=PROVIDERS, default="cpu")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each turn")
    cache, names = chosen_models(parser, arguments := parser.parse_intermixed_args())
    for name in names:
        model, feeds = cache.path(name), cache.read_inputs(name).values()
        feed = min(feeds, key=lambda arrays: sum(x.size for x in arrays.values()))
        print_header(name, "lockstep serve")
        measure_overhead(model, feed, arguments.on, arguments.seconds)
        measure_rate(model, feed, arguments.on, arguments.seconds)
        measure_start(model, arguments.on)
    return 0


if __name__ == "__main__":
    sys.exit(main())
