"""Finds out whether a GPU is usable, and leaves CUDA in this process as it was.

Starting the driver would deny CUDA to every child that the process forks afterwards. So unless it
runs already, a child process starts it, which sees the same `CUDA_VISIBLE_DEVICES`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys

from lockstep.errors import DeviceError
from lockstep.runtime.cuda.card import identify, shortcoming
from lockstep.runtime.cuda.driver import LIBRARY, OLDEST_DRIVER, Driver

_COUNT_GPUS = """
import ctypes, sys
driver, count = ctypes.CDLL(sys.argv[1]), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def triton_version() -> str | None:
    """Read from the package's metadata, since a warm start must not import it."""
    import importlib.metadata

    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def has_usable_gpu() -> bool:
    try:
        driver = Driver()
    except DeviceError:
        return False
    if driver.version < OLDEST_DRIVER:
        return False
    count = ctypes.c_int()
    if driver.attempt("cuDeviceGetCount", ctypes.byref(count)):
        counted = _count_in_child(os.environ.get("CUDA_VISIBLE_DEVICES"))
        if counted is not None:
            # No driver that is new enough supports a card that is too old.
            return counted > 0
        driver.start()
        driver.attempt("cuDeviceGetCount", ctypes.byref(count))
    return count.value > 0 and shortcoming(identify(driver, 0), driver.version) is None


@functools.cache
def _count_in_child(visible_devices: str | None) -> int | None:
    """None where Python is embedded, and `sys.executable` is no interpreter."""
    command = [sys.executable or "", "-I", "-S", "-c", _COUNT_GPUS, LIBRARY]
    try:
        return int(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout)
    except (FileNotFoundError, PermissionError, ValueError):
        return None
