"""How many workers this machine, or a cluster's nodes, can hold."""

from __future__ import annotations

from lockstep.errors import DeviceError, InvalidArgument
from lockstep.runtime.processor import default_threads


def require_compiled(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise InvalidArgument(f"For batch and serve, the device is cpu or cuda, not {device}.")


def local_capacity(device: str) -> int:
    """The number of cores, or for cuda of GPUs."""
    require_compiled(device)
    if device == "cpu":
        return default_threads()
    from lockstep.runtime.cuda.driver import load_driver

    try:
        return max(load_driver().integer("cuDeviceGetCount"), 1)
    except DeviceError as error:
        raise DeviceError(f"The GPU cannot be used: {error}.") from error


def serving_workers(device: str, workers: int, capacity: int) -> int:
    """The number of a server's workers. 0 means one on the CPU, or one for each GPU."""
    if device == "cpu":
        return workers or 1
    if workers > capacity:
        raise InvalidArgument(f"{workers} workers need a GPU each, and there are {capacity}.")
    return workers or capacity
