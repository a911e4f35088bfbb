"""The loaded models. A reload swaps one only once its successor is warm."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

import lockstep
from lockstep.errors import (
    CompilerError,
    DeviceError,
    Fail,
    InvalidArgument,
    LockstepError,
    UnsupportedModel,
)
from lockstep.host.operator_file import file_in_effect, forget_file
from lockstep.models.loading import model_digest
from lockstep.scoring.hardware import local_capacity, serving_workers
from lockstep.scoring.merging import Merger
from lockstep.scoring.model import Model, Recipe
from lockstep.serving.batching import Batcher
from lockstep.serving.metrics import Meters, Metrics
from lockstep.serving.policy import Policy
from lockstep.serving.protocol import RequestReader, describe
from lockstep.serving.refusals import Refusal, refusal_for, unavailable
from lockstep.serving.repository import Listing
from lockstep.serving.responses import ResponseWriter

SERVER = {
    "name": "lockstep",
    "version": lockstep.__version__,
    "extensions": ["binary_tensor_data"],
}

_log = logging.getLogger("lockstep")


class Served:
    """One version of a model. It lives as long as a request uses it."""

    def __init__(
        self, name: str, version: str, copies: list[Model], most_queued: int, meters: Meters
    ) -> None:
        self.name, self.version, self.meters = name, version, meters
        self.copies, self.model = copies, copies[0]
        self.reader, self.writer = RequestReader(self.model), ResponseWriter(name, version)
        self.interface = {
            "inputs": list(map(describe, self.model.inputs)),
            "outputs": list(map(describe, self.model.outputs)),
        }
        size = self.model.recipe.batch_size
        merger_of = {x: Merger(x, size, meters.count_run, waits_for_proof=False) for x in copies}
        merger_of[self.model].warn_ahead()
        for model in merger_of:
            model.warm_up()
        self.batcher = Batcher([merger_of[x] for x in copies], most_queued, meters)


class Catalog:
    """The served models. `workers` and `threads` are for each, and 0 chooses by the hardware."""

    def __init__(
        self, read: Callable[[], Listing], policy: Policy, workers: int = 0, threads: int = 0
    ) -> None:
        self._read, self.policy, self._workers, self._threads = read, policy, workers, threads
        self.metrics = Metrics()
        # Replaced whole, so that the loop's thread never sees it change.
        self.models: dict[str, dict[str, Served]] = {}
        self.failures: dict[str, Exception] = {}
        self.is_draining = self._has_loaded = False
        self.device_fault: str | None = None
        self._loading = threading.Lock()

    def load(self, only: str | None = None) -> dict[str, Exception]:
        """Brings all models, or one, up to date. Returns failures, which change nothing."""
        with self._loading:
            if self._has_loaded:
                forget_file()
            listing, failures = self._read(), dict[str, Exception]()
            if only is not None and only not in listing:
                raise InvalidArgument(f"There is no model {only!r:.100} among {list(listing)}.")
            for name in listing if only is None else [only]:
                if self.is_draining:
                    return {}
                try:
                    self.models = self.models | {name: self._versions(name, listing[name])}
                except (LockstepError, OSError, MemoryError) as error:
                    failures[name] = error
            if only is None:
                self.models = {name: x for name, x in self.models.items() if name in listing}
            others = {name: x for name, x in self.failures.items() if only not in (None, name)}
            self.failures = others | failures
            self._has_loaded |= not failures
            return failures

    def _versions(self, name: str, listed: dict[int, Recipe] | Exception) -> dict[str, Served]:
        if isinstance(listed, Exception):
            raise listed
        return {str(x): self._version(name, str(x), listed[x]) for x in sorted(listed)}

    def _version(self, name: str, version: str, recipe: Recipe) -> Served:
        present = self.models.get(name, {}).get(version)
        # No digest tells whether a user's operators still do the same.
        present = present if file_in_effect() is None else None
        if present and present.model.recipe.digest == model_digest(Path(recipe.model)):
            return present
        copies, meters = self._open(recipe), self.metrics.meters(name, version)
        return Served(name, version, copies, self.policy.most_queued, meters)

    def _open(self, recipe: Recipe) -> list[Model]:
        """The model of each worker. On the CPU they share one."""
        device = recipe.engine.device
        capacity = local_capacity(device)
        workers = serving_workers(device, self._workers, capacity)
        if device == "cuda":
            first = Model(recipe)
            return [first, *(Model(first.recipe, gpu) for gpu in range(1, workers))]
        engine = replace(recipe.engine, threads=self._threads or max(capacity // workers, 1))
        return [Model(replace(recipe, engine=engine))] * workers

    def require_ready(self) -> None:
        self._require_device()
        if self.is_draining:
            raise unavailable("The server is stopping.")
        if not self._has_loaded:
            raise unavailable("The server is still loading.")

    def _require_device(self) -> None:
        if self.device_fault is not None:
            raise unavailable(f"The GPU fails until the server is restarted: {self.device_fault}")

    def find(self, name: str, version: str | None) -> Served:
        """A model's version, by default the latest."""
        self._require_device()
        if (versions := self.models.get(name)) is None:
            if not self._has_loaded:
                raise unavailable("The server is still loading.")
            cause = f"There is no model {name!r:.100}. There are {list(self.models)}."
            raise Refusal(HTTPStatus.NOT_FOUND, cause)
        if (served := versions.get(version or next(reversed(versions)))) is None:
            cause = f"{name!r} has no version {version!r:.40}. It has {list(versions)}."
            raise Refusal(HTTPStatus.NOT_FOUND, cause)
        return served

    def metadata(self, name: str, version: str | None) -> dict[str, object]:
        served = self.find(name, version)
        versions = list(self.models.get(name, [served.version]))
        return {"name": name, "versions": versions, "platform": "onnx_onnxv1", **served.interface}

    def refuse(self, protocol: str, served: Served | None, error: Exception) -> Refusal:
        """The answer to an inference request that has failed, which is counted."""
        if served is not None and isinstance(error, DeviceError):
            self._check_devices(served)
        refusal = refusal_for(error)
        # Names that clients make up must not become labels.
        meters = served.meters if served else self.metrics.meters("", "")
        meters.answers[protocol, refusal.status] += 1
        return refusal

    def _check_devices(self, served: Served) -> None:
        try:
            for model in served.copies:
                model.check_device()
        except DeviceError as error:
            self.device_fault = str(error)
            _log.error("The GPU has failed for good, so the server is no longer ready: %s", error)


def first_failure(failures: dict[str, Exception]) -> Exception:
    """The first model's error, with the model's name in it."""
    name, error = next(iter(failures.items()))
    others = f" {list(failures)[1:]} cannot be loaded either." if len(failures) > 1 else ""
    kind = UnsupportedModel if isinstance(error, UnsupportedModel | CompilerError) else Fail
    return kind(f"The model {name!r} cannot be loaded: {error}{others}")
