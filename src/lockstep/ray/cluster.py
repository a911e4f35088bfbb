"""Joins the user's Ray cluster."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lockstep.errors import DeviceError, Fail, InvalidArgument, LockstepError
from lockstep.host.operator_file import FILE_VARIABLE
from lockstep.serving.listening import is_loopback

_CONNECT_SECONDS = 10

_Result = TypeVar("_Result")


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins a cluster. It must come before Ray's import, which reads Ray's variables."""
    if address != "auto":
        _require_listening(address)
    # Under `uv run`, Ray would upload the working folder and build the environment again.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if is_loopback(address.rpartition(":")[0].strip("[]")):
        # Despite its name, this keeps the process on 127.0.0.1 on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    operators = os.environ.get(FILE_VARIABLE)
    environment = {"env_vars": {FILE_VARIABLE: operators}} if operators else None
    try:
        try:
            ray.init(
                address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False
            )
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InvalidArgument(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield
    finally:
        ray.shutdown()


def _require_listening(address: str) -> None:
    """Ray itself keeps trying a wrong address."""
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdecimal():
        raise InvalidArgument(
            f"{address!r} is not the address of a cluster. Run this on one of its nodes, and give "
            "the head's HOST:PORT, or auto."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InvalidArgument(f"Cannot join the Ray cluster at {address}: {error}") from error


def capacities(device: str) -> list[int]:
    """The number of CPUs, or for cuda of GPUs, on each live node that has any."""
    import ray

    kind = "GPU" if device == "cuda" else "CPU"
    counts = [int(node["Resources"].get(kind, 0)) for node in ray.nodes() if node["Alive"]]
    if not any(counts):
        raise DeviceError(f"Ray has no node with a {kind}. Add one, or choose another device.")
    return [count for count in counts if count]


def call_on_a_node(function: Callable[..., _Result], *arguments: Any, **resources: int) -> _Result:
    """Calls a function in a process of its own, on hardware that this machine may lack."""
    import ray

    try:
        result: _Result = ray.get(ray.remote(max_calls=1, **resources)(function).remote(*arguments))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, LockstepError | OSError):
            raise error.cause from None
        raise Fail(f"A worker cannot open the model: {error.cause!r}.") from error
    return result
