"""A batch job's workers on Ray Data, which carries only pieces and reports."""

from __future__ import annotations

import logging
import os
import pickle
from collections.abc import Iterator
from typing import Any

import ray.data

from lockstep.batch.pieces import Piece
from lockstep.batch.places import DiskPlace
from lockstep.batch.worker import Assignment, Check, Columns, Report, Worker, WorkersLost
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.ray.cluster import call_on_a_node, capacities


class Actors:
    """A crew of Ray actors. 0 `workers` is as many as fit."""

    def __init__(self, workers: int = 0) -> None:
        self._wanted = workers

    def check(self, assignment: Assignment, tables: set[Columns]) -> Check:
        assignment, _, resources = self._settled(assignment)
        if isinstance(records := assignment.results.records, DiskPlace):
            records.path.mkdir(parents=True, exist_ok=True)
        try:
            return call_on_a_node(_check, assignment, tables, **resources)
        except ray.exceptions.RayError as error:
            raise WorkersLost(f"Ray says: {error}") from error

    def score(self, assignment: Assignment, pieces: list[Piece]) -> Iterator[Report]:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        ray.data.DataContext.get_current().enable_progress_bars = False
        assignment, workers, resources = self._settled(assignment)
        items = [{"piece": pickle.dumps(piece)} for piece in pieces]
        dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(
            _Actor,
            fn_constructor_args=(assignment,),
            compute=ray.data.ActorPoolStrategy(
                min_size=1, max_size=workers, initial_size=min(workers, len(items))
            ),
            **resources,
        )
        try:
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for report in map(pickle.loads, batch["report"]):
                    if isinstance(report, Exception):
                        raise report
                    yield report
        except ray.exceptions.RayError as error:
            raise WorkersLost(f"Ray says: {error}") from error

    def _settled(self, assignment: Assignment) -> tuple[Assignment, int, dict[str, int]]:
        """With the number of workers, and the resources that each takes."""
        device = assignment.recipe.engine.device
        assignment, workers = assignment.shared_among(self._wanted, capacities(device))
        on_cpus = {"num_cpus": assignment.recipe.engine.threads}
        return assignment, workers, on_cpus if device == "cpu" else {"num_gpus": 1, "num_cpus": 0}


def _open_worker(assignment: Assignment) -> Worker:
    records = assignment.results.records
    for place in (assignment.root, records):
        if isinstance(place, DiskPlace) and not place.path.is_dir():
            raise InvalidArgument(
                f"A node cannot see {str(place)!r}. Put the input and the output in an object "
                "store, or on a file system that all nodes share."
            )
    if isinstance(records, DiskPlace):
        # The one folder that all nodes are known to share. Through it, one node compiles for all.
        os.environ.setdefault("LOCKSTEP_CACHE_DIR", str(records / "cache"))
    return Worker(assignment)


def _check(assignment: Assignment, tables: set[Columns]) -> Check:
    return _open_worker(assignment).check(tables)


class _Actor:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._worker: Worker | None = None

    def __call__(self, item: dict[str, Any]) -> dict[str, bytes]:
        if ray.get_runtime_context().was_current_actor_reconstructed:
            # Ray would retry for ever a piece that crashes its worker, and tell nobody.
            return {"report": pickle.dumps(WorkersLost("Ray has restarted a worker."))}
        try:
            self._worker = self._worker or _open_worker(self._assignment)
            return {"report": pickle.dumps(self._worker.score(pickle.loads(item["piece"])))}
        except (LockstepError, OSError) as error:
            # Such as a full disk. Raised here, it would count as a lost worker.
            return {"report": pickle.dumps(error)}
