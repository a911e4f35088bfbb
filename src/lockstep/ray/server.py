"""Runs the endpoint on Ray Serve, in a Ray of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any

from lockstep.errors import InvalidArgument
from lockstep.ray.cluster import capacities, connected
from lockstep.ray.endpoint import Endpoint, Service

# For each worker. Beyond this, requests are answered with 503.
_MOST_WAITING = 1024


@contextlib.contextmanager
def serving(
    service: Service,
    host: str,
    port: int,
    workers: int = 0,
    on_start: Callable[[], None] | None = None,
) -> Iterator[str]:
    """Gives the URL once requests are answered. 0 `workers` is one, or one for each GPU.

    `on_start` is called once Ray has set its own signal handlers, and before the port opens.
    """
    if not re.fullmatch(r"[\w.+-]*\w[\w.+-]*", service.name, re.ASCII):
        raise InvalidArgument(
            f"The name {service.name!r} does not fit in a URL. Give one of letters, digits, "
            "dots and dashes with --name."
        )
    port = _free_port(host, port)
    # Finds what is wrong with the model before Ray starts, and compiles it for the workers.
    Endpoint(service).merger.warn_ahead()
    with connected(None):
        from ray import serve

        if on_start is not None:
            on_start()
        logs = {"log_level": "WARNING", "enable_access_log": False}
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config=logs)
        try:
            serve.run(_application(serve, service, workers), logging_config=logs)
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            # Ray prints the end of Serve's controller as if it were a failure.
            with contextlib.redirect_stdout(io.StringIO()):
                serve.shutdown()


def _free_port(host: str, port: int) -> int:
    """Ray would take long to say that a port is taken, and not say which one it picked for 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InvalidArgument(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def _application(serve: Any, service: Service, workers: int) -> Any:
    recipe = service.recipe
    engine, available = recipe.engine, sum(capacities(recipe.engine.device))
    on_gpu = engine.device == "cuda"
    workers = workers or (available if on_gpu else 1)
    if on_gpu and workers > available:
        raise InvalidArgument(f"{workers} workers need a GPU each, and there are {available}.")
    if not on_gpu and not engine.threads:
        engine = dataclasses.replace(engine, threads=max(available // workers, 1))
    deployment = serve.deployment(
        _Replica,
        name="lockstep",
        num_replicas=workers,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(on_gpu)},
        # One batch runs while the next gathers.
        max_ongoing_requests=max(2 * recipe.batch_size, 16),
        max_queued_requests=_MOST_WAITING * workers,
    )
    recipe = dataclasses.replace(recipe, engine=engine)
    return deployment.bind(dataclasses.replace(service, recipe=recipe))


class _Replica(Endpoint):
    def __init__(self, service: Service) -> None:
        _keep_replica_on_loopback()
        super().__init__(service)


def _keep_replica_on_loopback() -> None:
    """Once it is made, each replica opens a gRPC port on all interfaces. Ray has no setting."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
