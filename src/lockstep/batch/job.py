"""Scores those pieces of an input that have no results yet, and outlives the loss of workers."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from lockstep.batch.finding import Failure, Inventory, take_inventory
from lockstep.batch.parts import unify_types
from lockstep.batch.pieces import Footer, Piece, cut, read_footers
from lockstep.batch.places import Place
from lockstep.batch.results import Manifest, Results
from lockstep.batch.scorer import Layout
from lockstep.batch.worker import Assignment, Check, Crew, Report, WorkersLost
from lockstep.errors import Fail, InvalidArgument
from lockstep.scoring.model import Recipe

_FRUITLESS_ROUNDS = 3
_SHOWN_FAILURES = 10


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    source: Place
    output: Place
    layout: Layout = field(default_factory=Layout)


@dataclass
class Summary:
    """A job's report. `rows` includes the `failed` ones, but not those of the `failed_files`.

    It also includes the `resumed` ones, which a stopped job had done. `hidden` are the files and
    folders that were passed over for their names. `interruptions` counts the losses of workers.
    """

    rows: int = 0
    failed: int = 0
    failed_files: int = 0
    resumed: int = 0
    hidden: list[str] = field(default_factory=list)
    interruptions: int = 0
    first_failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def run_job(job: Job, crew: Crew, progress: Callable[[int, int], None] | None = None) -> Summary:
    """Runs or resumes a job. `progress` is told how many of how many rows are done."""
    results = Results(job.output)
    stopped = results.stopped_job()
    found = take_inventory(job.source, job.output, takes_images=job.layout.images is not None)
    assignment, pieces, check = _plan(job, crew, found, results)
    manifest = _manifest(assignment, found, pieces)
    if stopped is None:
        results.begin(manifest)
    elif difference := manifest.difference_from(stopped) or check.changed_file:
        raise InvalidArgument(
            f"{str(job.output)!r} holds a stopped job that cannot be resumed, as {difference}. "
            "Restore that, or choose a new folder."
        )
    failed = {piece: len(receipt.failures) for piece, receipt in results.receipts(pieces)}
    done, total = sum(piece.count for piece in failed), sum(piece.count for piece in pieces)
    summary = Summary(
        rows=done, failed_files=len(found.failures), resumed=done, hidden=found.hidden
    )
    for report in _reports(crew, assignment, [x for x in pieces if x not in failed], summary):
        failed[report.piece] = report.failed
        summary.rows += report.piece.count
        summary.warnings = list(dict.fromkeys(summary.warnings + report.warnings))
        if progress is not None:
            progress(summary.rows, total)
    summary.failed = sum(failed.values())
    unify_types(results, pieces)
    results.finish(_failures(found, results, [x for x in pieces if failed[x]], summary))
    return summary


def _plan(
    job: Job, crew: Crew, found: Inventory, results: Results
) -> tuple[Assignment, list[Piece], Check]:
    """From here on, every worker is held to the model that the first one has loaded."""
    footers = read_footers(found)
    _require_input(job, found, footers)
    assignment = Assignment(job.recipe, job.layout, found.root, results)
    for attempts_left in reversed(range(_FRUITLESS_ROUNDS)):
        try:
            check = crew.check(assignment, {footer.columns for footer in footers.values()})
            break
        except WorkersLost as error:
            if not attempts_left:
                raise Fail(f"No worker lived to load the model. Is memory short? {error}") from None
    for path in [path for path, footer in footers.items() if footer.columns in check.unfit]:
        found.fail(path, check.unfit[footers.pop(path).columns])
    _require_input(job, found, footers)
    _require_own_names(footers, check.added)
    pinned = replace(assignment, recipe=replace(job.recipe, digest=check.digest))
    return pinned, cut(footers, found.feeds, job.recipe.batch_size), check


def _require_input(job: Job, found: Inventory, footers: dict[str, Footer]) -> None:
    if footers or found.feeds:
        return
    if not found.failures:
        raise InvalidArgument(
            f"{str(job.source)!r} holds no Parquet or .npz file, nor other feeds."
        )
    first, count = found.failures[0], len(found.failures)
    others = f" None of the {count:,} files can be scored." if count > 1 else ""
    raise InvalidArgument(f"{first.file}: {first.error}{others}")


def _require_own_names(paths: Iterable[str], added: list[str]) -> None:
    """Readers take a folder such as year=2024 for a column."""
    folders = {folder for path in paths for folder in path.split("/")[:-1] if "=" in folder}
    if clashing := sorted(x for x in folders if x.partition("=")[0] in added):
        raise InvalidArgument(
            f"The folder {clashing[0]!r} names a column that the result would have twice. Tell "
            "the new names apart with --prefix."
        )


def _manifest(assignment: Assignment, found: Inventory, pieces: list[Piece]) -> Manifest:
    """The device and the workers may differ from one start to the next: the answers do not."""
    recipe, layout = assignment.recipe, assignment.layout
    settings = {
        "--precision": recipe.engine.precision,
        "--only": list(recipe.outputs),
        "--batch-size": recipe.batch_size,
        "--prefix": layout.prefix,
        "--whole-feeds": layout.whole_feeds,
        "--images": layout.images and vars(layout.images),
    }
    assert recipe.digest is not None
    return Manifest(
        model=recipe.digest,
        settings={option: repr(value) for option, value in settings.items()},
        stamps=found.stamps,
        pieces=hashlib.sha256(ascii(pieces).encode()).hexdigest(),
    )


def _reports(
    crew: Crew, assignment: Assignment, pieces: list[Piece], summary: Summary
) -> Iterator[Report]:
    """One for each piece. After a loss, the rest goes to as many workers as fit by then."""
    waiting, fruitless = dict.fromkeys(pieces), 0
    while waiting:
        try:
            for report in crew.score(assignment, list(waiting)):
                if report.piece in waiting:
                    del waiting[report.piece]
                    fruitless = 0
                    yield report
        except WorkersLost as error:
            summary.interruptions += 1
            fruitless += 1
            if fruitless == _FRUITLESS_ROUNDS:
                raise Fail(
                    f"Workers were lost {fruitless} times in a row, with {summary.rows} rows done. "
                    f"If memory ran out, lower --workers. The same command resumes the job. {error}"
                ) from error


def _failures(
    found: Inventory, results: Results, pieces: list[Piece], summary: Summary
) -> Iterator[Failure]:
    """All of them in the input's order. The first are noted in the summary."""
    receipts = filter(None, results.folder.map(results.receipt, pieces))
    for failures in itertools.chain([found.failures], (x.failures for x in receipts)):
        summary.first_failures += failures[: _SHOWN_FAILURES - len(summary.first_failures)]
        yield from failures
