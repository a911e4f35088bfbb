"""The memory that this process takes, and how fast the device's can be read."""

import ctypes
import time
from pathlib import Path

from lockstep.runtime.cuda.card import open_card
from lockstep.tools.bench.peaks import measure_peaks

_COPIED_BYTES, _COPIES = 1 << 30, 10


def resident_bytes(field="VmRSS"):
    """`VmHWM` is the most so far."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def folder_bytes(folder, pattern="**/*"):
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def used_on_the_gpu():
    """By all processes."""
    card, free, total = open_card(0), ctypes.c_size_t(), ctypes.c_size_t()
    with card.entered():
        ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def bytes_per_second(device, threads):
    """On the GPU, those that a large copy reads and writes."""
    if device == "cpu":
        return measure_peaks(threads).gigabytes_per_second * 1e9
    card, seconds = open_card(0), []
    with card.entered():
        source, target = card.allocate(_COPIED_BYTES), card.allocate(_COPIED_BYTES)
        for _ in range(3):
            began = time.perf_counter()
            for _ in range(_COPIES):
                copy = target.handle, source.handle, _COPIED_BYTES, None
                card.driver.call("cuMemcpyDtoDAsync_v2", *copy)
            card.synchronize()
            seconds.append(time.perf_counter() - began)
    return 2 * _COPIES * _COPIED_BYTES / min(seconds)
