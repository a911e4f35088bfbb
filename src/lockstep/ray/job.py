"""Scores all pieces of an input on Ray Data, and outlives the loss of workers."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.errors import Fail, InvalidArgument, LockstepError
from lockstep.ray.cluster import capacities, connected
from lockstep.ray.finding import Failure, Inventory, take_inventory
from lockstep.ray.models import Recipe
from lockstep.ray.parts import PARTIAL_FILES, PartWriter, unify_types
from lockstep.ray.pieces import Footer, Piece, cut, read_footers
from lockstep.ray.scoring import Layout, Scorer

# Readers of Parquet pass over names that start like these.
FAILURES, _FINISHED, _SHARED_CACHE = "_failures.jsonl", "_SUCCESS", "_cache"

_USUAL_THREADS = 4
_FRUITLESS_ROUNDS = 3
_SHOWN_FAILURES = 10


@dataclass(frozen=True)
class Job:
    """Without an `address`, Ray is started for the job. 0 `workers` is as many as fit."""

    recipe: Recipe
    source: Path
    output: Path
    layout: Layout = field(default_factory=Layout)
    address: str | None = None
    workers: int = 0


@dataclass
class Summary:
    """`rows` includes the `failed` ones, but not those of the `failed_files`.

    `hidden` are the files and folders that were passed over for their names. `interruptions`
    counts the times that workers were lost.
    """

    rows: int = 0
    failed: int = 0
    failed_files: int = 0
    hidden: list[str] = field(default_factory=list)
    interruptions: int = 0
    first_failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Report:
    piece: Piece
    failures: list[Failure]
    warnings: list[str]


def run_job(job: Job, progress: Callable[[int, int], None] | None = None) -> Summary:
    """`progress` is told how many of how many rows are done."""
    if job.output.exists() and (not job.output.is_dir() or any(job.output.iterdir())):
        raise InvalidArgument(f"{str(job.output)!r} is not an empty folder. Choose a new one.")
    found = take_inventory(job.source)
    footers = read_footers(found)
    _require_input(job, found, footers)
    if job.address is None:
        _set_aside(job, _check(job, footers), found, footers)
    job.output.mkdir(parents=True, exist_ok=True)
    with _tidied(job.output), connected(job.address):
        if job.address is not None:
            _set_aside(job, _check_on_cluster(job, footers), found, footers)
        pieces = cut(footers, found.feeds, job.source, job.output, job.recipe.batch_size)
        summary = Summary(failed_files=len(found.failures), hidden=list(map(str, found.hidden)))
        _record_failures(found.failures, summary, job.output)
        total = sum(piece.count for piece in pieces)
        for report in _reports(job, pieces, summary):
            _record(report, summary, job.output)
            if progress is not None:
                progress(summary.rows, total)
    unify_types(pieces)
    (job.output / _FINISHED).touch()
    return summary


def _require_input(job: Job, found: Inventory, footers: dict[Path, Footer]) -> None:
    if footers or found.feeds:
        return
    if not found.failures:
        raise InvalidArgument(f"{str(job.source)!r} holds no Parquet or .npz file.")
    first, count = found.failures[0], len(found.failures)
    others = f" None of the {count:,} files can be scored." if count > 1 else ""
    raise InvalidArgument(f"{first.file}: {first.error}{others}")


def _set_aside(
    job: Job, unfit: dict[Path, str], found: Inventory, footers: dict[Path, Footer]
) -> None:
    for path, cause in unfit.items():
        del footers[path]
        found.fail(path, cause)
    _require_input(job, found, footers)


@contextlib.contextmanager
def _tidied(output: Path) -> Iterator[None]:
    try:
        yield
    finally:
        shutil.rmtree(output / _SHARED_CACHE, ignore_errors=True)
        for partial in output.rglob(PARTIAL_FILES):
            partial.unlink(missing_ok=True)


def _record(report: _Report, summary: Summary, output: Path) -> None:
    summary.rows += report.piece.count
    summary.failed += len(report.failures)
    summary.warnings = list(dict.fromkeys(summary.warnings + report.warnings))
    _record_failures(report.failures, summary, output)


def _record_failures(failures: list[Failure], summary: Summary, output: Path) -> None:
    summary.first_failures += failures[: _SHOWN_FAILURES - len(summary.first_failures)]
    if failures:
        with (output / FAILURES).open("a") as file:
            file.writelines(f"{json.dumps(vars(failure))}\n" for failure in failures)


def _open_scorer(job: Job) -> Scorer:
    if job.address is not None:
        if not (job.output.is_dir() and job.source.exists()):
            raise InvalidArgument(
                f"A node cannot see {str(job.source)!r} or {str(job.output)!r}. Put both on a "
                "file system that all nodes share."
            )
        # The one folder that all nodes are known to share. Through it, one node compiles for all.
        os.environ.setdefault("LOCKSTEP_CACHE_DIR", str(job.output / _SHARED_CACHE))
    return Scorer(job.recipe, job.layout)


def _check(job: Job, footers: dict[Path, Footer]) -> dict[Path, str]:
    """The tables whose columns would fail every row. It also compiles the model for the workers."""
    scorer, unfit = _open_scorer(job), {}
    for file, footer in footers.items():
        try:
            scorer.passed_through(footer.columns, ["error"])
        except InvalidArgument as error:
            unfit[file] = str(error)
    return unfit


def _check_on_cluster(job: Job, footers: dict[Path, Footer]) -> dict[Path, str]:
    """This machine may lack the workers' hardware."""
    import ray

    job, resources = _sized(job)
    try:
        return dict(ray.get(ray.remote(max_calls=1, **resources)(_check).remote(job, footers)))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, LockstepError):
            raise error.cause from None
        raise Fail(f"A worker cannot open the model: {error.cause!r}.") from error


def _sized(job: Job) -> tuple[Job, dict[str, int]]:
    """The job with its workers and threads settled, and the resources that each worker takes."""
    engine = job.recipe.engine
    counts = capacities(engine.device)
    if engine.device == "cuda":
        fitting, resources = sum(counts), {"num_gpus": 1, "num_cpus": 0}
    else:
        share = max(sum(counts) // job.workers, 1) if job.workers else _USUAL_THREADS
        engine = dataclasses.replace(engine, threads=engine.threads or min(share, *counts))
        fitting, resources = sum(n // engine.threads for n in counts), {"num_cpus": engine.threads}
    if not fitting:
        raise InvalidArgument(
            f"No node has {engine.threads} CPUs; the largest has {max(counts)}. Lower --threads."
        )
    recipe = dataclasses.replace(job.recipe, engine=engine)
    workers = min(job.workers or fitting, fitting)
    return dataclasses.replace(job, recipe=recipe, workers=workers), resources


def _reports(job: Job, pieces: list[Piece], summary: Summary) -> Iterator[_Report]:
    """One for each piece. After a loss, the rest goes to as many workers as fit by then."""
    import ray

    waiting, fruitless = dict.fromkeys(pieces), 0
    while waiting:
        try:
            for report in _round(job, list(waiting)):
                if isinstance(report, Exception):
                    raise report
                if report.piece in waiting:
                    del waiting[report.piece]
                    fruitless = 0
                    yield report
        except ray.exceptions.RayError as error:
            summary.interruptions += 1
            fruitless += 1
            if fruitless == _FRUITLESS_ROUNDS:
                raise Fail(
                    f"Workers were lost {fruitless} times in a row, with {summary.rows} rows "
                    f"done. If memory ran out, lower --batch-size or --workers. Ray says: {error}"
                ) from error


def _round(job: Job, pieces: list[Piece]) -> Iterator[_Report | Exception]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    ray.data.DataContext.get_current().enable_progress_bars = False
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    job, resources = _sized(job)
    items = [{"piece": pickle.dumps(piece)} for piece in pieces]
    dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(
        _Worker,
        fn_constructor_args=(job,),
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=job.workers, initial_size=min(job.workers, len(items))
        ),
        # Ray would hold a lost worker's pieces until it finds room for another, maybe for ever.
        max_restarts=0,
        **resources,
    )
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        yield from map(pickle.loads, batch["report"])


class _Worker:
    """Ray Data carries pieces and reports. The rows go from file to file inside the worker."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._writer: PartWriter | None = None

    def __call__(self, item: dict[str, Any]) -> dict[str, bytes]:
        piece = pickle.loads(item["piece"])
        try:
            with _collected_warnings() as messages:
                self._writer = self._writer or PartWriter(_open_scorer(self._job))
                failures = self._writer.write(piece)
        except (LockstepError, OSError) as error:
            # Such as a full disk. Raised here, it would count as a lost worker.
            return {"report": pickle.dumps(error)}
        return {"report": pickle.dumps(_Report(piece, failures, messages))}


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Nobody reads a worker's own log."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return True

    log = logging.getLogger("lockstep")
    log.addFilter(collect)
    try:
        yield messages
    finally:
        log.removeFilter(collect)
