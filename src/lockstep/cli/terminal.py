"""All that reaches the terminal passes through here, since a model's names may hold anything."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from lockstep.text import harmless
from lockstep.tools.engines import Progress

_PROGRESS_SECONDS = 10.0


def say(*lines: str) -> None:
    for line in lines:
        print(harmless(line))


def note(line: str) -> None:
    """Prints a remark to stderr, if someone waits at a terminal."""
    if sys.stderr.isatty():
        print(harmless(line), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    sys.stdout.flush()
    print(f"error: {harmless(' '.join(message.split()))}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints aligned columns. Nothing is wrapped or cut, so that grep finds each row."""
    table = [list(map(harmless, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = [cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


def print_json(*parts: object) -> None:
    """One object with the fields of all parts. JSON has no NaN or infinity: they become null."""
    fields = {name: value for part in parts for name, value in _plain(part).items()}
    print(json.dumps(fields, indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[str, int, int], None]]:
    """It has no thread that could disturb a timing."""
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("Loading", total=1)
        yield lambda doing, done, total: bar.update(
            task, description=doing, completed=done, total=total, refresh=True
        )


@contextlib.contextmanager
def compile_progress() -> Iterator[Progress | None]:
    """A bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with _bar() as show:
        yield lambda done, total: show(
            f"Compiling {done}/{total}" if done < total else "Running", done, total
        )


@contextlib.contextmanager
def step_progress() -> Iterator[Callable[[str, int, int], None]]:
    """For work in several stages: a bar on a terminal, and otherwise a line now and then."""

    def spell(doing: str, done: int, total: int) -> str:
        return f"{doing} {done}/{total}" if total > 1 else doing

    if sys.stderr.isatty():
        with _bar() as show:
            yield lambda doing, done, total: show(spell(doing, done, total), done, total)
    else:
        with progress_lines() as tell:
            yield lambda doing, done, total: tell(spell(doing, done, total))


@contextlib.contextmanager
def progress_lines() -> Iterator[Callable[[str], None]]:
    """Prints what it was last told to stderr now and then, so a log shows that work goes on."""
    start, doing, finished = time.monotonic(), "Starting", threading.Event()

    def tell(text: str) -> None:
        nonlocal doing
        doing = text

    def report() -> None:
        while not finished.wait(_PROGRESS_SECONDS):
            line = f"[{time.monotonic() - start:.0f} s] {harmless(doing)}"
            print(line, file=sys.stderr, flush=True)

    (reporter := threading.Thread(target=report, daemon=True)).start()
    try:
        yield tell
    finally:
        finished.set()
        reporter.join()
