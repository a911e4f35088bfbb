"""The server's ASGI application as replicas on Ray Serve."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import queue
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve

from lockstep import system
from lockstep.errors import DeviceError, Fail, InvalidArgument, LockstepError
from lockstep.ray.cluster import call_on_a_node, capacities
from lockstep.scoring.hardware import serving_workers
from lockstep.scoring.model import Recipe
from lockstep.serving.catalog import Catalog, first_failure
from lockstep.serving.listening import Listener, is_loopback
from lockstep.serving.policy import Policy
from lockstep.serving.repository import Listing, Repository
from lockstep.serving.routes import Application
from lockstep.serving.server import MOST_DRAINING_SECONDS, Serving

Recipes = dict[str, dict[int, Recipe]]

_LOGS = {"log_level": "WARNING", "enable_access_log": False}
# Room in a replica for health probes and uploads, beyond its queues.
_SPARE_REQUESTS = 4096
_OPEN_ALL_INTERFACES = ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_ENABLE_DIRECT_INGRESS")
_CANNOT_LOAD = "On Ray, this would reach one replica alone. Send SIGHUP to `lockstep serve`."

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Deployment:
    """What to serve. 0 `workers` is a replica per node or GPU, and 0 `threads` an equal share."""

    repository: Repository
    policy: Policy
    workers: int = 0
    threads: int = 0


def serve_on_ray(
    deployment: Deployment, listener: Listener, announce: Callable[[Serving], None]
) -> None:
    """Returns after SIGINT or SIGTERM. SIGHUP replaces the replicas, if a model has changed."""
    if serve.status().proxies:
        # Its proxies would keep their own host and TLS, whatever was asked for here.
        raise InvalidArgument(
            "Ray Serve runs on this cluster already. Stop it with `serve shutdown`, or use another "
            "cluster."
        )
    opening = [name for name in _OPEN_ALL_INTERFACES if os.environ.get(name) == "1"]
    if opening and deployment.policy.token is None and is_loopback(listener.host):
        raise InvalidArgument(
            f"With {opening[0]}=1, Ray lets other machines in, whatever the --host. Give a token."
        )
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (*system.STOP_SIGNALS, *system.RELOAD_SIGNALS):
        signal.signal(number, lambda received, _: signals.put(received))
    # Ray would take long to say that a port is taken, and not say which one it picked for 0.
    with listener.bind() as probe:
        port = probe.getsockname()[1]
    recipes = _pinned(deployment)
    try:
        serve.start("HeadOnly", _http_options(listener, port), logging_config=_LOGS)
        _deploy(deployment, recipes)
        while True:
            versions = {name: list(map(str, sorted(x))) for name, x in recipes.items()}
            announce(Serving(listener.url(port), None, versions))
            if signals.get() in system.STOP_SIGNALS:
                return
            recipes = _reloaded(deployment, recipes)
    finally:
        # Ray prints the end of Serve's controller as if it were a failure.
        with contextlib.redirect_stdout(io.StringIO()):
            # Unlike a shutdown, this lets the replicas finish their requests.
            serve.delete("lockstep")
            serve.shutdown()


def _http_options(listener: Listener, port: int) -> dict[str, Any]:
    options: dict[str, Any] = {"host": listener.host, "port": port}
    if (certificate := listener.certificate) is not None:
        options["ssl_certfile"] = str(certificate.absolute())
        options["ssl_keyfile"] = str((listener.key or certificate).absolute())
    return options


def _reloaded(deployment: Deployment, present: Recipes) -> Recipes:
    try:
        recipes = _pinned(deployment)
    except (LockstepError, OSError) as error:
        _log.error("The models stay as they were: %s", error)
        return present
    if recipes != present:
        _deploy(deployment, recipes)
    return recipes


def _pinned(deployment: Deployment) -> Recipes:
    """Loaded once on a node, with digests that hold every later replica to the same bytes."""
    listing = deployment.repository.read()
    if (location := deployment.repository.location).startswith("hf://"):
        # Each node downloads the model for itself.
        listing = {
            k: {1: replace(x[1], model=location)} for k, x in listing.items() if isinstance(x, dict)
        }
    try:
        return call_on_a_node(
            _try_out, listing, deployment.policy, num_cpus=0, num_gpus=_gpus(listing)
        )
    except ray.exceptions.RayError as error:
        raise Fail(f"No worker lived to load the models. Ray says: {error}") from error


def _gpus(listing: Listing | Recipes) -> int:
    """For each replica."""
    recipes = [
        x for versions in listing.values() if isinstance(versions, dict) for x in versions.values()
    ]
    if on_gpu := any(recipe.engine.device == "cuda" for recipe in recipes):
        # Without one, this raises, where Ray would wait.
        capacities("cuda")
    return int(on_gpu)


def _loaded(listing: Listing, policy: Policy, threads: int) -> Catalog:
    catalog = Catalog(lambda: listing, policy, workers=1, threads=threads)
    if failures := catalog.load():
        raise first_failure(failures)
    return catalog


def _try_out(listing: Listing, policy: Policy) -> Recipes:
    return {
        name: {int(version): served.model.recipe for version, served in versions.items()}
        for name, versions in _loaded(listing, policy, threads=1).models.items()
    }


def _deploy(deployment: Deployment, recipes: Recipes) -> None:
    gpus = _gpus(recipes)
    counts = capacities("cuda" if gpus else "cpu")
    if gpus:
        replicas = serving_workers("cuda", deployment.workers, sum(counts))
    else:
        replicas = deployment.workers or len(counts)
    threads = deployment.threads or max(min(sum(counts) // replicas, *counts), 1)
    queues = sum(map(len, recipes.values()))
    declared = serve.deployment(
        serve.ingress(_application)(_Replica),
        name="lockstep",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        # A replica's own queues fill first, and refuse in the protocol's JSON.
        max_ongoing_requests=queues * deployment.policy.most_queued + _SPARE_REQUESTS,
        max_queued_requests=deployment.policy.most_queued * replicas,
        graceful_shutdown_timeout_s=MOST_DRAINING_SECONDS,
    )
    application = declared.bind(recipes, deployment.policy, threads)
    try:
        serve.run(application, name="lockstep", logging_config=_LOGS)
    except RuntimeError as error:
        raise Fail(f"The replicas did not start. Ray says: {error}") from error


class _Replica:
    # Ray gives each replica a process, and builds its application by a function of no arguments.
    catalog: Catalog

    def __init__(self, recipes: Recipes, policy: Policy, threads: int) -> None:
        _Replica.catalog = _loaded(dict(recipes), policy, threads)

    def check_health(self) -> None:
        """Raises after a GPU's fault, so that Ray replaces the replica."""
        if (fault := self.catalog.device_fault) is not None:
            raise DeviceError(fault)


def _application() -> Application:
    return Application(_Replica.catalog, _CANNOT_LOAD)
