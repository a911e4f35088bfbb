"""What a worker does, in a local process or on Ray. Only pieces and reports pass to and from it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from lockstep.batch.operator_data import OperatorData
from lockstep.batch.parts import PartWriter
from lockstep.batch.pieces import Piece
from lockstep.batch.places import Place
from lockstep.batch.results import Results
from lockstep.batch.scorer import Layout, Scorer
from lockstep.errors import InvalidArgument
from lockstep.scoring.model import Recipe

Columns = tuple[str, ...]

_USUAL_THREADS = 4


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs for a job. The paths in pieces are relative to `root`."""

    recipe: Recipe
    layout: Layout
    root: Place
    results: Results

    def shared_among(self, workers: int, capacities: list[int]) -> tuple[Assignment, int]:
        """Settles the threads, and the number of `workers`, of which 0 is as many as fit.

        `capacities` has each machine's number of cores, or for cuda of GPUs.
        """
        engine, fitting = self.recipe.engine, sum(capacities)
        if engine.device == "cpu":
            share = max(fitting // workers, 1) if workers else _USUAL_THREADS
            engine = replace(engine, threads=engine.threads or min(share, *capacities))
            fitting = sum(count // engine.threads for count in capacities)
        if not fitting:
            raise InvalidArgument(
                f"No machine has {engine.threads} cores; the largest has {max(capacities)}. "
                "Lower --threads."
            )
        settled = replace(self, recipe=replace(self.recipe, engine=engine))
        return settled, min(workers or fitting, fitting)


@dataclass(frozen=True)
class Check:
    """The model's digest, the columns that it adds, and why certain tables would fail whole.

    `changed_file` tells of one that the operators of a stopped job have read. A worker looks, as
    the job's own machine may lack those files.
    """

    digest: str
    added: list[str]
    unfit: dict[Columns, str]
    changed_file: str | None


@dataclass(frozen=True)
class Report:
    piece: Piece
    failed: int
    warnings: list[str]


class WorkersLost(Exception):
    """A worker ended without a word, as when it is killed."""


class Crew(Protocol):
    """A job's pool of workers, local or on Ray."""

    def check(self, assignment: Assignment, tables: set[Columns]) -> Check:
        """Has a worker do so, which also compiles the model for the others."""

    def score(self, assignment: Assignment, pieces: list[Piece]) -> Iterable[Report]:
        """In any order. May raise `WorkersLost`, and be called again for the rest."""


class Worker:
    """Holds the model, and scores pieces. Several threads may `score` at once."""

    def __init__(self, assignment: Assignment, gpu: int = 0) -> None:
        self._warnings: list[str] = []
        self._operator_data = OperatorData.watch(assignment.results)
        with self._collecting_warnings():
            scorer = Scorer(assignment.recipe, assignment.layout, gpu)
        self._writer = PartWriter(scorer, assignment.root, assignment.results, self._operator_data)

    def check(self, tables: set[Columns]) -> Check:
        scorer, unfit = self._writer.scorer, {}
        for columns in tables:
            try:
                scorer.passed_through(columns, ["error"])
            except InvalidArgument as error:
                unfit[columns] = str(error)
        assert scorer.model.recipe.digest is not None
        changed_file = self._operator_data.difference() if self._operator_data else None
        return Check(scorer.model.recipe.digest, scorer.added(["error"]), unfit, changed_file)

    def score(self, piece: Piece) -> Report:
        with self._collecting_warnings():
            failures = self._writer.write(piece)
        warnings, self._warnings = self._warnings, []
        return Report(piece, len(failures), warnings)

    @contextlib.contextmanager
    def _collecting_warnings(self) -> Iterator[None]:
        """They go into the summary, once for all workers."""

        def collect(record: logging.LogRecord) -> bool:
            self._warnings.append(record.getMessage())
            return False

        log = logging.getLogger("lockstep")
        log.addFilter(collect)
        try:
            yield
        finally:
            log.removeFilter(collect)
