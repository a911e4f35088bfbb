"""The `batch` and `serve` commands. They import Ray, and what needs it, when they start."""

import contextlib
import dataclasses
import importlib.util
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lockstep.cli import options
from lockstep.cli.commands import FAULT_FOUND
from lockstep.cli.options import Device, Mode
from lockstep.cli.terminal import complain, print_json, say
from lockstep.errors import InvalidArgument
from lockstep.tools.engines import Engine, Progress
from lockstep.tools.hub import locate_model

if TYPE_CHECKING:
    from lockstep.ray.models import Recipe

_SHOWN_HIDDEN = 10

_On = Annotated[
    Device | None, Option(metavar="cpu|cuda", help="By default cpu, or an engine's own.")
]
_Only = Annotated[
    list[str] | None, Option(metavar="OUTPUT", help="Give this output alone. May be repeated.")
]
_BatchSize = Annotated[int, Option(min=1, help="The most rows that are merged into one run.")]
_Workers = Annotated[int, Option(min=0, help="Copies of the model. 0 chooses by the hardware.")]
_Threads = Annotated[
    int, Option(min=0, max=4096, help="CPU threads of each worker. 0 chooses by the hardware.")
]


def batch(
    model: options.Model,
    source: Annotated[
        Path,
        Argument(metavar="INPUT", help="A Parquet file, or a folder of Parquet or .npz files."),
    ],
    output: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the results.")],
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A Ray cluster to use, or auto.")
    ] = None,
    on: _On = None,
    precision: options.OwnPrecision = None,
    only: _Only = None,
    prefix: Annotated[str, Option(help="Goes before the name of each new column.")] = "",
    whole_feeds: Annotated[
        bool, Option("--whole-feeds", help="Cells have all axes, and get no batch axis.")
    ] = False,
    batch_size: _BatchSize = 32,
    workers: _Workers = 0,
    threads: _Threads = 0,
    as_json: options.Json = False,
) -> None:
    """Score Parquet files or .npz feeds on Ray."""
    recipe = _recipe(model, on, precision, threads, only, batch_size)
    if address is not None and model.startswith("hf://"):
        # Each node downloads the model for itself.
        recipe = dataclasses.replace(recipe, model=model)
    from lockstep.ray.job import FAILURES, Job, run_job
    from lockstep.ray.scoring import Layout

    layout = Layout(prefix, whole_feeds)
    job = Job(recipe, source.absolute(), output.absolute(), layout, address, workers)
    # Ray prints its own notices.
    with _row_progress() as progress, contextlib.redirect_stdout(sys.stderr):
        summary = run_job(job, progress)
    if as_json:
        print_json(summary)
    else:
        say(f"Scored {summary.rows - summary.failed:,} of {summary.rows:,} rows into {output}.")
        if summary.interruptions:
            say(f"Losses of workers, whose rows others took over: {summary.interruptions}.")
        if hidden := summary.hidden:
            names = ", ".join(hidden[:_SHOWN_HIDDEN] + ["..."] * (len(hidden) > _SHOWN_HIDDEN))
            say(f"Hidden files and folders that were passed over: {len(hidden):,} ({names}).")
        say(*summary.warnings)
        for failure in summary.first_failures:
            row = "" if failure.row is None else f", row {failure.row}"
            say(f"{failure.file}{row}: {failure.error}")
    counts = {"of the rows": summary.failed, "whole file(s)": summary.failed_files}
    if failed := [f"{count:,} {what}" for what, count in counts.items() if count]:
        complain(f"{' and '.join(failed)} failed. {output / FAILURES} lists them all.")
        raise typer.Exit(FAULT_FOUND)


def serve(
    model: options.Model,
    name: Annotated[
        str | None, Option(help="The model's name in URLs, by default that of its file.")
    ] = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    on: _On = None,
    precision: options.OwnPrecision = None,
    only: _Only = None,
    max_request_mb: Annotated[int, Option(min=1, help="The largest request, in MiB.")] = 64,
    batch_size: _BatchSize = 32,
    workers: _Workers = 0,
    threads: _Threads = 0,
) -> None:
    """Serve a model over HTTP, in the Open Inference Protocol."""
    recipe = _recipe(model, on, precision, threads, only, batch_size)
    from lockstep.ray.endpoint import Service
    from lockstep.ray.server import serving

    service = Service(recipe, name or Path(model).stem, max_request_mb << 20)
    stopped = threading.Event()

    def catch_signals() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())

    with serving(service, host, port, workers, catch_signals) as url:
        say(f"Serving {url}/v2/models/{service.name} until Ctrl+C.")
        sys.stdout.flush()
        stopped.wait()


def _recipe(
    model: str,
    on: Device | None,
    precision: Mode | None,
    threads: int,
    only: list[str] | None,
    size: int,
) -> "Recipe":
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "starlette"))):
        raise InvalidArgument("This command needs Ray. Install lockstep with the extra [ray].")
    from lockstep.ray.models import Recipe

    path = locate_model(model)
    engine = Engine.suiting(path, on and on.value, precision and precision.value, threads)
    return Recipe(str(path), engine, tuple(only or ()), size)


@contextlib.contextmanager
def _row_progress() -> Iterator[Progress | None]:
    """A bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda done, total: bar.update(task, description="Rows", completed=done, total=total)
