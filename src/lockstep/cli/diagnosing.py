"""The commands compare, bisect and reduce. They import their tools only when they start."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lockstep.cli import findings, options
from lockstep.cli.commands import FAULT_FOUND, open_feed
from lockstep.cli.operators import OperatorFile
from lockstep.cli.options import Mode
from lockstep.cli.terminal import print_json, progress_lines
from lockstep.dtypes import Array
from lockstep.tools.destinations import spare
from lockstep.tools.hub import locate_model
from lockstep.tools.inputs.images import ImageSettings

_RUNNERS = (
    "cpu, cuda, reference, onnxruntime, onnxruntime:cuda, onnxruntime:tensorrt or "
    "onnxruntime==X.Y.Z"
)
On = Annotated[
    str | None, Option(metavar="RUNNER", help=f"The runner to test, by default cpu: {_RUNNERS}.")
]
Against = Annotated[str, Option(metavar="RUNNER", help="The runner to trust.")]
Tolerance = Annotated[
    float | None, Option(help="The relative error allowed. By default, that of each type.")
]
Timeout = Annotated[float, Option(help="The seconds after which a load and run is a hang.")]


def compare(
    model: options.Model,
    on: On = None,
    against: Against = "reference",
    precision: options.Precision = Mode.FP32,
    inputs: options.Inputs = None,
    images: options.Images = None,
    shapes: options.Shapes = None,
    tolerance: Tolerance = None,
    timeout: Timeout = 120.0,
    sweep: Annotated[bool, Option("--sweep", help="Try edge sizes of dynamic axes.")] = False,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write every node's values.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page.")] = None,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Check a model's results, and find the first node that is wrong."""
    from lockstep.tools import diagnose

    with _examining(model, inputs, images, shapes) as (path, feed, tell):
        spare(html, path, [inputs])
        setup = diagnose.Setup(on or "cpu", against, precision.value, tolerance, timeout, tell)
        result = diagnose.compare(path, feed, setup, sweep=sweep, dump=dump, html=html)
    _conclude(result, print_json if as_json else partial(findings.print_comparison, feed))


def bisect(
    model: options.Model,
    on: On = None,
    against: Against = "reference",
    precision: options.Precision = Mode.FP32,
    inputs: options.Inputs = None,
    images: options.Images = None,
    shapes: options.Shapes = None,
    tolerance: Tolerance = None,
    timeout: Timeout = 120.0,
    releases: Annotated[
        str | None,
        Option(metavar="OLD..NEW", help="Find the first bad or fixed release of onnxruntime."),
    ] = None,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Name the cause of a wrong answer, and show how to avoid it."""
    from lockstep.tools import diagnose

    tested = on or ("cpu" if releases is None else "onnxruntime")
    with _examining(model, inputs, images, shapes) as (path, feed, tell):
        setup = diagnose.Setup(tested, against, precision.value, tolerance, timeout, tell)
        result = diagnose.bisect(path, feed, setup, releases=releases)
    _conclude(result, print_json if as_json else partial(findings.print_bisection, path))


def reduce(
    model: options.Model,
    output: Annotated[Path, Option(metavar="DIR", help="Where to write the small model.")],
    on: On = None,
    against: Against = "reference",
    precision: options.Precision = Mode.FP32,
    inputs: options.Inputs = None,
    images: options.Images = None,
    shapes: options.Shapes = None,
    tolerance: Tolerance = None,
    timeout: Timeout = 120.0,
    scrub: Annotated[bool, Option("--scrub", help="Replace weights, inputs and names.")] = False,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Shrink a model while its fault remains, and write a bug report."""
    from lockstep.tools import diagnose

    with _examining(model, inputs, images, shapes) as (path, feed, tell):
        setup = diagnose.Setup(on or "cpu", against, precision.value, tolerance, timeout, tell)
        result = diagnose.reduce(path, feed, setup, output=output, scrub=scrub)
    _conclude(result, print_json if as_json else findings.print_reduction)


def _conclude(result: Any, show: Callable[[Any], None]) -> None:
    show(result)
    raise typer.Exit(FAULT_FOUND * result.is_fault)


@contextlib.contextmanager
def _examining(
    model: str, inputs: Path | None, images: ImageSettings | None, shapes: str | None
) -> Iterator[tuple[Path, dict[str, Array], Callable[[str], None] | None]]:
    """The model's file, its feed, and what shows each run as it begins."""
    from lockstep.compiler.frontend.load import load_model
    from lockstep.tools.diagnose.examination import TrustedFailed

    with progress_lines() as tell:
        signature = load_model(path := locate_model(model)).signature
        with open_feed(signature, inputs, images, shapes, TrustedFailed) as feed:
            yield path, feed, tell
