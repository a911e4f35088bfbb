"""What the GPU costs besides its kernels: `run`'s copies, new shapes, the first result, memory."""

import argparse
import compileall
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import lockstep
from benchmarks.checking import print_header, print_row
from benchmarks.gpu import cases, trials
from benchmarks.gpu.bound import MODES, bound_run, open_session
from lockstep.runtime.cuda.card import open_card
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.building import build_engine

# For each network, the feed of the next larger size that has not been seen.
GROWING = {
    "resnet50": lambda step: cases.images(1, 225 + step, 225),
    "bert-base": lambda step: cases.tokens(1, 129 + step),
    "gpt2": lambda step: cases.decoding(1, 129 + step),
}
CHILD = """
import sys
import numpy as np
import lockstep
model, inputs, precision = sys.argv[1:]
providers = [("CUDAExecutionProvider", {"precision": precision})]
session = lockstep.InferenceSession(model, providers=providers)
assert np.isfinite(session.run(None, dict(np.load(inputs)))[0]).all()
print(flush=True)
"""


def seconds_of(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def first_result(model, inputs, precision, cache):
    """From the start of a process. The driver's own cache of compiled code is off."""
    variables = {"LOCKSTEP_CACHE_DIR": str(cache), "CUDA_CACHE_DISABLE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", CHILD, model, inputs, precision]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as child:
        seconds = seconds_of(child.stdout.readline)
    if child.returncode:
        sys.exit(f"The first run of {model} failed.")
    return seconds


def plain_copies(card, feed, outputs):
    """A function that has the driver copy the inputs in, and the outputs into new arrays."""
    memory = card.allocate(max(array.nbytes for array in (*feed.values(), *outputs)))
    sources = [(array.ctypes.data, array.nbytes) for array in feed.values()]

    def copy():
        for address, nbytes in sources:
            card.driver.call("cuMemcpyHtoDAsync_v2", memory.handle, address, nbytes, None)
        for array in list(map(np.empty_like, outputs)):
            card.driver.call(
                "cuMemcpyDtoHAsync_v2", array.ctypes.data, memory.handle, array.nbytes, None
            )
        card.driver.call("cuStreamSynchronize", None)

    return copy


def run_times(card, session, feed):
    """Microseconds for the copies, and for what `run` takes beyond them and a bound run."""
    bound, outputs = bound_run(lockstep, session, feed)
    calls = {"run": lambda: session.run(None, feed), "bound": bound}
    times = time_interleaved(calls | {"copies": plain_copies(card, feed, outputs)}, 0.3)
    run, bound, copies = (1000 * timing.median_ms for timing in times.values())
    return copies, run - bound - copies


def new_shape_costs(session, make_feed):
    """For each of some growing sizes, the milliseconds of its first run beyond its fifth."""
    costs = []
    for feed in map(make_feed, range(24)):
        times = [seconds_of(session.run, None, feed) for _ in range(5)]
        costs.append(1000 * (times[0] - times[-1]))
    return costs


def free_memory():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value


def memory_use(network, model, precision):
    """A session after all cases, and the MiB of all that it holds, of its weights and its arena."""
    before, session = free_memory(), open_session(model, precision)
    for make_feed in cases.CASES[network].values():
        session.run(None, make_feed())
    weights = session._runner.variants.recent[0].program.weight_bytes
    (workspace,) = (lane.workspace for lane in session._choice.device.idle)
    return session, [x / 2**20 for x in (before - free_memory(), weights, workspace._arena_bytes)]


def measure(network, model, precision, folder):
    feed = next(iter(cases.CASES[network].values()))()
    np.savez(inputs := folder / "inputs.npz", **feed)
    os.environ["LOCKSTEP_CACHE_DIR"] = str(cache := folder / "cache")
    cold = first_result(model, inputs, precision, cache)
    build_engine(model, engine := folder / "model.engine", device="cuda", precision=precision)
    from_engine = first_result(engine, inputs, precision, folder / "empty")
    with (card := open_card(0)).entered():
        session, mebibytes = memory_use(network, model, precision)
        copies, beyond = run_times(card, session, feed)
        costs = new_shape_costs(session, GROWING[network])
    print_row(
        network,
        f"{copies:.0f}",
        f"{beyond:.0f}",
        f"{statistics.median(costs):.2f}, at most {max(costs):.2f}",
        f"{cold:.1f}",
        f"{from_engine:.2f}",
        "{:.0f}: {:.0f} and {:.0f}".format(*mebibytes),
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.overheads", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=GROWING, default=["resnet50", "bert-base"])
    parser.add_argument("--precision", choices=MODES.keys() - {"generic"}, default="fp16")
    parser.add_argument("--folder", type=Path, help="keeps the exported models")
    arguments = parser.parse_args()
    # An installed package has its bytecode.
    compileall.compile_dir(Path(lockstep.__file__).parent, quiet=2)
    times = "copies, µs", "`run` beyond them, µs", "new shape, ms", "empty cache, s", "engine, s"
    print_header("model", *times, "MiB: weights and arena")
    for network in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            model = (arguments.folder or Path(temporary)) / f"{network}.onnx"
            if not model.exists():
                trials.export(network, model)
            measure(network, model, arguments.precision, Path(temporary))


if __name__ == "__main__":
    main()
