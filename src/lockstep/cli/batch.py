"""The `batch` command. It imports Arrow, and on a cluster Ray, when it starts."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lockstep.cli import options
from lockstep.cli.commands import FAULT_FOUND
from lockstep.cli.extras import require_extra
from lockstep.cli.operators import OperatorFile
from lockstep.cli.terminal import complain, print_json, progress_lines, say
from lockstep.tools.engines import Engine, Progress
from lockstep.tools.hub import locate_model

if TYPE_CHECKING:
    from lockstep.batch.job import Summary
    from lockstep.batch.worker import Crew

_SHOWN_HIDDEN = 10


def batch(
    model: options.Model,
    source: Annotated[
        str,
        Argument(metavar="INPUT", help="Parquet files or feeds: a file, a folder, or s3://..."),
    ],
    output: Annotated[
        str, Option(metavar="DIR", help="A new folder for the results, or a stopped job's.")
    ],
    address: options.Address = None,
    on: options.CompiledOn = None,
    precision: options.OwnPrecision = None,
    operators: OperatorFile = None,
    only: options.Only = None,
    images: options.Images = None,
    prefix: Annotated[str, Option(help="Goes before the name of each new column.")] = "",
    whole_feeds: Annotated[
        bool, Option("--whole-feeds", help="Cells have all axes, and get no batch axis.")
    ] = False,
    batch_size: options.BatchSize = 32,
    workers: options.Workers = 0,
    threads: options.WorkerThreads = 0,
    as_json: options.Json = False,
) -> None:
    """Score Parquet files or saved feeds, or resume a stopped job."""
    require_extra("serve" if address is None else "ray")
    from lockstep.batch.job import Job, run_job
    from lockstep.batch.places import place_of
    from lockstep.batch.results import FAILURES
    from lockstep.batch.scorer import Layout
    from lockstep.scoring.model import Recipe

    path = locate_model(model)
    engine = Engine.suiting(path, on and on.value, precision and precision.value, threads)
    # Each node of a cluster downloads the model for itself.
    name = model if address is not None and model.startswith("hf://") else str(path)
    recipe = Recipe(name, engine, tuple(only or ()), batch_size)
    job = Job(recipe, place_of(source), place_of(output), Layout(prefix, whole_feeds, images))
    with _row_progress() as progress, _crew(address, workers) as crew:
        summary = run_job(job, crew, progress)
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary, str(job.output))
    counts = {"of the rows": summary.failed, "whole file(s)": summary.failed_files}
    if failed := [f"{count:,} {what}" for what, count in counts.items() if count]:
        complain(f"{' and '.join(failed)} failed. {job.output / FAILURES} lists them all.")
        raise typer.Exit(FAULT_FOUND)


@contextlib.contextmanager
def _crew(address: str | None, workers: int) -> Iterator["Crew"]:
    if address is None:
        from lockstep.batch.processes import Processes

        with Processes(workers) as processes:
            yield processes
        return
    from lockstep.ray.cluster import connected

    # Ray prints its own notices.
    with contextlib.redirect_stdout(sys.stderr), connected(address):
        from lockstep.ray.crew import Actors

        yield Actors(workers)


def _print_summary(summary: "Summary", output: str) -> None:
    say(f"Scored {summary.rows - summary.failed:,} of {summary.rows:,} rows into {output}.")
    if summary.resumed:
        say(f"The job was resumed, with {summary.resumed:,} rows done before.")
    if summary.interruptions:
        say(f"Losses of workers, whose rows others took over: {summary.interruptions}.")
    if hidden := summary.hidden:
        names = ", ".join(hidden[:_SHOWN_HIDDEN] + ["..."] * (len(hidden) > _SHOWN_HIDDEN))
        say(f"Hidden files and folders that were passed over: {len(hidden):,} ({names}).")
    say(*summary.warnings)
    for failure in summary.first_failures:
        row = "" if failure.row is None else f", row {failure.row}"
        say(f"{failure.file}{row}: {failure.error}")


@contextlib.contextmanager
def _row_progress() -> Iterator[Progress]:
    """On stderr: a bar for a terminal, and otherwise lines."""
    if not sys.stderr.isatty():
        with progress_lines() as tell:
            yield lambda done, total: tell(f"{done:,} of {total:,} rows are done")
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda done, total: bar.update(task, description="Rows", completed=done, total=total)
