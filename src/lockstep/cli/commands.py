"""The commands. Each imports the compiler only when it needs it, so a warm `run` does not."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Option

import lockstep
from lockstep.cli import engines, options, reports
from lockstep.cli.operators import OperatorFile
from lockstep.cli.options import Device, Peer
from lockstep.cli.terminal import compile_progress, complain, note, print_json
from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.models.runner import Runner
from lockstep.program.shapes import parse_shapes
from lockstep.program.signature import Signature
from lockstep.store.engine import is_engine
from lockstep.tools.archives import write_arrays
from lockstep.tools.bench.comparison import Benchmark, benchmark
from lockstep.tools.bench.kernel_times import profile
from lockstep.tools.destinations import spare
from lockstep.tools.engines import Engine
from lockstep.tools.feeds import make_feed
from lockstep.tools.hub import locate_model
from lockstep.tools.inputs.images import ImageSettings
from lockstep.tools.outputs import named_arrays, summarize

FAULT_FOUND, BAD_INPUT = 1, 2

_Result = TypeVar("_Result")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lockstep {lockstep.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Compile and run ONNX models on the CPU and on NVIDIA GPUs."""


@app.command()
def run(
    model: options.Model,
    on: options.On = None,
    precision: options.OwnPrecision = None,
    inputs: options.Inputs = None,
    images: options.Images = None,
    shapes: options.Shapes = None,
    threads: options.Threads = 0,
    output: Annotated[Path | None, Option(metavar="FILE.npz", help="Save the outputs.")] = None,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once, and describe its outputs."""
    spare(output, path := locate_model(model), [inputs])
    engine = Engine.suiting(path, on, precision, threads)
    with compile_progress() as progress:
        start = time.perf_counter()
        runner = engine.open(path, progress)
        load_seconds = time.perf_counter() - start
        feed, (results, run_seconds) = _use_fitting_feed(
            lambda feed: _timed_run(runner, feed), runner.signature, path, inputs, images, shapes
        )
    arrays = named_arrays(runner.signature, results)
    if output is not None:
        write_arrays(output, arrays)
    summaries = [summarize(name, array) for name, array in arrays.items()]
    if as_json:
        times = {"load_seconds": load_seconds, "first_run_seconds": run_seconds}
        print_json(_setting(engine), times, {"inputs": _shapes(feed), "outputs": summaries})
    else:
        reports.print_run(engine, feed, summaries, load_seconds, run_seconds)


@app.command()
def bench(
    model: options.Model,
    against: Annotated[Peer | None, Option(help="Check against a peer, then time both.")] = None,
    on: options.On = None,
    precision: options.OwnPrecision = None,
    inputs: options.Inputs = None,
    images: options.Images = None,
    shapes: options.Shapes = None,
    threads: options.Threads = 0,
    seconds: Annotated[float, Option(min=0, help="How long to time each engine.")] = 2.0,
    tolerance: Annotated[
        float | None, Option(min=0, help="The relative L2 error allowed against the peer.")
    ] = None,
    with_profile: Annotated[bool, Option("--profile", help="Time each kernel too.")] = False,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Time a model."""
    path = locate_model(model)
    engine = Engine.suiting(path, on, precision, threads)
    with compile_progress() as progress:
        runner = engine.open(path, progress)

        def measure(feed: dict[str, Array]) -> Benchmark:
            return benchmark(
                runner,
                engine,
                feed,
                peer_model=path if against else None,
                seconds=seconds,
                tolerance=tolerance,
                on_difference=lambda: note("The results differ. Asking the reference..."),
            )

        feed, result = _use_fitting_feed(measure, runner.signature, path, inputs, images, shapes)
        kernels = profile(runner, engine, feed, seconds) if with_profile else None
    if as_json:
        print_json(_setting(engine), {"inputs": _shapes(feed)}, result, {"profile": kernels})
    else:
        reports.print_benchmark(engine, feed, result)
        if kernels is not None:
            reports.print_profile(kernels)
    if not result.timings:
        wrong = [x.name for x in result.differences if not x.is_acceptable]
        _report_fault(
            f"lockstep and {against} differ in {wrong}, and the reference says that lockstep is "
            "wrong, so nothing was timed. `lockstep bisect` names the cause."
        )


@app.command()
def inspect(
    model: options.Model,
    on: options.On = None,
    precision: options.OwnPrecision = None,
    inputs: options.Inputs = None,
    images: options.Images = None,
    shapes: options.Shapes = None,
    target: Annotated[
        str | None,
        Option(metavar="NAME", help="Compile for avx512, avx2, neon, sm_61, sm_80, sm_90, ..."),
    ] = None,
    ir: Annotated[bool, Option("--ir", help="Show the graph of primitives.")] = False,
    schedule: Annotated[
        bool, Option("--schedule", help="Show each kernel's loops, formats and buffers.")
    ] = False,
    code: Annotated[bool, Option("--code", help="Show the generated code.")] = False,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's interface, and the nodes in each kernel."""
    from lockstep.compiler.frontend.load import load_model
    from lockstep.tools.inspection import inspect_model
    from lockstep.tools.targets import named_target

    path = locate_model(model)
    shows_stages = ir or schedule or code
    if is_engine(path) and not (on or precision or inputs or shapes or target or shows_stages):
        engines.show_engine(path, as_json)
        return
    hardware = None if target is None else named_target(target)
    device = hardware.device if hardware else Engine.suiting(path, on).device
    if on not in (None, device):
        raise InvalidArgument(f"--target {target} is for the device {device}. Leave out --on.")
    if (schedule or code) and device == Device.REFERENCE:
        raise InvalidArgument("The reference generates no code. Use --ir, or another device.")
    engine = Engine.suiting(path, device, precision)
    with compile_progress() as progress, contextlib.ExitStack() as stack:
        loaded, feed = load_model(path), None
        if inputs is not None or shapes is not None:
            feed = stack.enter_context(open_feed(loaded.signature, inputs, images, shapes))
        result = inspect_model(
            loaded,
            engine,
            target=hardware,
            feed=feed,
            with_ir=ir,
            with_schedule=schedule,
            with_code=code,
            progress=progress,
        )
    if as_json:
        print_json(_setting(engine), result)
    else:
        reports.print_inspection(engine, result)
    if result.unsupported:
        _report_fault(
            f"The model cannot run, as it uses {', '.join(result.unsupported)}. Export it without "
            "these operators, or add them with --operators, as docs/own-operators.md shows."
        )


@app.command()
def demo(as_json: options.Json = False) -> None:
    """Run a small built-in network on every device found."""
    from lockstep.tools.demo import run_demo

    with compile_progress() as progress:
        result = run_demo(progress)
    if as_json:
        print_json(result)
    else:
        reports.print_demo(result)
    if wrong := [f"{x.device} in {x.precision}" for x in result.trials if not x.is_acceptable]:
        _report_fault(f"Too far from the reference: {', '.join(wrong)}. Please report this.")


@contextlib.contextmanager
def open_feed(
    signature: Signature,
    file: Path | None,
    images: ImageSettings | None,
    shapes: str | None,
    rejection: type[InvalidArgument] = InvalidArgument,
) -> Iterator[dict[str, Array]]:
    """Yields a model's feed. If the model rejects made-up data, the error describes that data."""
    feed = make_feed(signature, file, None if shapes is None else parse_shapes(shapes), images)
    try:
        yield feed
    except rejection as error:
        if file is not None or not feed:
            raise
        raise InvalidArgument(
            f"{str(error).rstrip('.')}. The inputs were seeded data of the shapes "
            f"{reports.spell_feed(feed)}; choose others with --shapes or --inputs."
        ) from error


def _use_fitting_feed(
    use: Callable[[dict[str, Array]], _Result],
    signature: Signature,
    model: Path,
    file: Path | None,
    images: ImageSettings | None,
    shapes: str | None,
) -> tuple[dict[str, Array], _Result]:
    """A feed, and what `use` gives for it. Rejected guesses give way to proved extents.

    The guesses come first, since a proof needs the compiler and takes as long as lowering does.
    """
    try:
        with open_feed(signature, file, images, shapes) as feed:
            return feed, use(feed)
    except InvalidArgument:
        is_seeded = file is None or shapes is not None
        if not is_seeded or (proved := _proved_signature(model)) is None:
            raise
        if proved.inputs == signature.inputs:
            raise
    with open_feed(proved, file, images, shapes) as feed:
        return feed, use(feed)


def _proved_signature(model: Path) -> Signature | None:
    """None if the model cannot be lowered, which must not hide why its feed was rejected."""
    from lockstep.tools.proved_extents import with_proved_extents

    try:
        return with_proved_extents(model)
    except LockstepError:
        return None


def _timed_run(runner: Runner, feed: dict[str, Array]) -> tuple[list[Any], float]:
    start = time.perf_counter()
    return runner.run(feed), time.perf_counter() - start


def _setting(engine: Engine) -> dict[str, object]:
    return {"device": engine.device, "precision": engine.precision}


def _shapes(feed: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feed.items()}


def _report_fault(message: str) -> None:
    complain(message)
    raise typer.Exit(FAULT_FOUND)
